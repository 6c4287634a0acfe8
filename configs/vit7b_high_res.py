"""ViT-7B/16, stage 3 of 3: high-resolution adaptation, as in the reference's `dinov3_vit7b16_high_res_adapt`.

python -m jssl.main --config=configs/vit7b_high_res.py --config.data.path=FOLDER \\
    --config.student.init=runs/vit7b_gram --config.gram.ckpt=runs/vit7b_gram
"""

from ml_collections import ConfigDict

import jssl


def get_config() -> ConfigDict:
    config = jssl.base_config("vit7b_gram")
    config.train.update(
        steps=30_000, first_step=0, batch_size=2048, group_size=jssl.AtMost(8), micro_batch_size=jssl.AtMost(8)
    )
    config.schedules.lr.update(start=0.0, peak=0.0, end=1.25e-5, cosine_steps="33.3333%")
    config.crops.update(
        global_crops_size=(512, 768, 768, 768, 768),
        local_crops_size=(112, 112, 160, 224, 336),  # The reference has 168 for 160, and drops the 8 spare pixels.
        gram_teacher_crops_size=(768, 1152, 1152, 1152, 1152),
        global_local_crop_pairs_ratios=(0.3, 0.3, 0.3, 0.05, 0.05),
    )
    config.gram.update(loss_weight=1.5, rep_update=False)
    config.gram.loss_weight_schedule = None
    config.dino.local_loss_weight_schedule.update(start=0.5, peak=0.5)
    config.dino.update(koleo_loss_distributed=True, koleo_distributed_loss_group_size=jssl.AtMost(16))
    config.checkpointing.period = 250
    return config
