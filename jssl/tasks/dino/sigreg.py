"""The SIGReg term. It uses only what `api` gives any user's term. G groups of B images, E bottleneck size."""

import jax

from jssl.api import LossTerm, StudentPass
from jssl.losses.sigreg import Sigreg
from jssl.task import Metrics
from jssl.tasks.dino.config import DinoConfig
from jssl.trainer.step import root_key

_DIRECTIONS = 3  # The purpose of its key.


def sigreg_term(config: DinoConfig) -> LossTerm:
    own, train = config.sigreg, config.train
    sigreg = Sigreg(own.range_max, own.n_knots)

    def means(student: StudentPass) -> jax.Array:
        z_GCE = student.bottleneck(student.global_features.cls)
        key = jax.random.fold_in(root_key(train.seed, _DIRECTIONS), train.start + student.step)
        draws_EM = jax.random.normal(key, (z_GCE.shape[-1], own.num_slices))
        z_2NE = jax.lax.collapse(z_GCE.reshape(len(z_GCE), 2, -1, z_GCE.shape[-1]).swapaxes(0, 1), 1, 3)
        return jax.vmap(sigreg.means, (0, None))(z_2NE, draws_EM)

    def loss(student: StudentPass) -> tuple[jax.Array, Metrics]:
        value = jax.vmap(sigreg.loss)(student.means).mean()
        return value, {"sigreg_loss": value}

    groups = train.batch_size // train.group_size if own.divide_by_groups else 1
    # The reference sums over the two global views.
    return LossTerm(loss=loss, means=means, weight=2 * own.loss_weight / groups, _all_patches=False)
