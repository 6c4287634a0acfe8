"""ConvNeXt-T distilled from a ViT, as in the reference's `convnext_tiny_p16`. A /16 teacher sees 256 × 256 pixels.

python -m jssl.main --config=configs/distill_convnext.py --config.data.path=FOLDER \\
    --config.distillation.checkpoint_path=TEACHER
"""

from ml_collections import ConfigDict

import jssl


def get_config() -> ConfigDict:
    config = jssl.base_config("vitl")
    config.distillation.update(enabled=True, full_cfg_path="vitl")
    config.train.update(steps=625_000, batch_size=4096, group_size=jssl.AtMost(32), micro_batch_size=jssl.AtMost(32))
    config.student.update(arch="convnext_tiny", drop_path_rate=0.0)
    config.crops.update(global_crops_size=512, local_crops_size=224)
    config.optim.update(layerwise_decay=1.0, freeze_last_layer_steps="0.2%")
    config.schedules = {
        "lr": {"start": 1e-6, "peak": 2e-4, "end": 1e-6, "warmup_steps": "16%"},
        "weight_decay": {"start": 0.04, "peak": 0.2, "end": 0.2, "warmup_steps": "100%"},
        "momentum": {"start": 0.994, "peak": 1.0, "end": 1.0, "warmup_steps": "100%"},
        "teacher_temp": {"start": 0.04, "peak": 0.07, "end": 0.07, "warmup_steps": "24%"},
    }
    return config
