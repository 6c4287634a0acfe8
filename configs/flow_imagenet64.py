"""The published class-conditional generator of face-blurred ImageNet at 64 pixels, also the flow task's defaults.

python -m jssl.main --config=configs/flow_imagenet64.py --config.data.path=FOLDER --config.inception=FILE
"""

from ml_collections import ConfigDict

import jssl

PASS = 625  # Steps in one pass over ImageNet.


def get_config() -> ConfigDict:
    config = jssl.base_config("task:flow")
    config.model.update(image_size=64, num_classes=1000)
    config.train.update(steps=921 * PASS, batch_size=2048)
    config.optim.update(lr=1e-4, lr_schedule="linear")
    config.sampling.update(method="dopri5", guidance=0.2)
    config.evaluation.period = config.checkpointing.export_period = 50 * PASS
    return config
