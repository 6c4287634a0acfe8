"""ViT-7B/16, stage 1 of 3: pretraining, as in the reference's `dinov3_vit7b16_pretrain`. Meant for 256 H100s.

python -m jssl.main --config=configs/vit7b.py --config.data.path=FOLDER
"""

from ml_collections import ConfigDict

import jssl


def get_config() -> ConfigDict:
    config = jssl.base_config("vitl")
    config.train.update(steps=1_000_000, batch_size=4096, group_size=jssl.AtMost(16), micro_batch_size=jssl.AtMost(16))
    config.train.remat = "matmuls"
    config.student.update(arch="vit_7b", ffn_layer="swiglu64", norm_layer="layernormbf16", drop_path_rate=0.4)
    config.student.update(n_storage_tokens=4, qkv_bias=False, mask_k_bias=True, untie_global_and_local_cls_norm=True)
    config.student.update(pos_embed_rope_rescale_coords=2.0, fp8_enabled=True)
    config.dino.update(head_n_prototypes=262_144, head_hidden_dim=8192, head_bottleneck_dim=512)
    config.ibot.update(head_n_prototypes=98_304, head_hidden_dim=4096, head_bottleneck_dim=384)
    config.crops.update(global_crops_size=256, local_crops_size=112, horizontal_flips=False)
    config.optim.update(clip_grad=30.0, layerwise_decay=0.98, adamw_beta2=0.99, freeze_last_layer_steps="0.5%")
    config.schedules = {
        "lr": {"start": 0.0, "peak": 5e-5, "end": 5e-5, "warmup_steps": "10%"},
        "weight_decay": {"start": 0.04, "peak": 0.04, "end": 0.04},
        "momentum": {"start": 0.994, "peak": 0.994, "end": 0.994},
        "teacher_temp": {"start": 0.04, "peak": 0.07, "end": 0.07, "warmup_steps": "10%"},
    }
    config.checkpointing.update(period=1000, keep_every=50_000)
    return config
