"""ViT-L/16 with the reference's ImageNet recipe (`vitl_im1k_lin834`), which is also the DINO task's defaults.

python -m jssl.main --config=configs/vitl.py --config.data.path=FOLDER
"""

from ml_collections import ConfigDict

import jssl


def get_config() -> ConfigDict:
    config = jssl.base_config("task:dino")
    config.student.arch = "vit_large"
    config.student.drop_path_rate = 0.3
    config.train.steps = 125_000
    config.train.batch_size = 2048
    config.optim.lr = 1e-3
    return config
