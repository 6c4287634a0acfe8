"""The Gram term's options: the teacher's grid, which patches count, and which similarities."""

import functools
import math

import jax

from jssl.losses.gram import gram
from jssl.models.resize import resize_grid
from jssl.task import Metrics
from jssl.tasks.dino.gram_config import GramConfig


def gram_terms(config: GramConfig, student_GCPD: jax.Array, teacher_GCPD: jax.Array, masks_GCP: jax.Array) -> Metrics:
    side, teacher_side = math.isqrt(student_GCPD.shape[2]), math.isqrt(teacher_GCPD.shape[2])
    teacher_GCPD = resize_grid(
        teacher_GCPD.reshape(*teacher_GCPD.shape[:2], teacher_side, teacher_side, -1),
        (side, side),
        config.global_teacher_resize_method,
        config.global_teacher_resize_antialias,
    ).reshape(*student_GCPD.shape[:3], -1)

    def term(tokens: str, img_level: bool) -> jax.Array:
        of_group = functools.partial(
            gram,
            img_level=img_level,
            normalized=config.normalized,
            clamp_student=config.remove_neg,
            clamp_teacher=config.remove_neg or config.remove_only_teacher_neg,
        )
        selected = {"all": None, "masked": masks_GCP, "unmasked": ~masks_GCP}[tokens]
        return jax.vmap(of_group)(student_GCPD, teacher_GCPD, selected).mean()

    terms = {"gram_loss": term(config.tokens_used, config.img_level)}
    if config.compute_stats:
        terms |= {f"stats_only/{tokens}_gram_loss": term(tokens, False) for tokens in ("masked", "unmasked")}
    return terms
