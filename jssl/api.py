"""The types that users' own loss terms and tasks are written against. docs/extending.md is their manual.

Arrays begin with G, the groups of B images that one device holds at a time. Crops come view by view, so view v of a
group's image i is row v·B + i, and C = 2B for the global crops. P patches, D width. Fields that begin with `_` are
internal.
"""

import dataclasses
from collections.abc import Callable, Mapping

import jax

from jssl.models.backbone import Backbone as Module
from jssl.models.views import Draws, Features, View
from jssl.sharding import AXES
from jssl.trees import Tree

Loss = jax.Array | tuple[jax.Array, Mapping[str, jax.Array]]  # A scalar, perhaps with more scalars for the log.


@dataclasses.dataclass(frozen=True)
class Backbone:
    """The network that is being trained, without its weights."""

    _module: Module

    @property
    def width(self) -> int:
        return self._module.config.width

    @property
    def patch_size(self) -> int:
        return self._module.config.stride

    @property
    def channels(self) -> int:
        return self._module.config.channels

    def __call__(
        self, params: Tree, crops: jax.Array, masks: jax.Array | None = None, keys: jax.Array | None = None
    ) -> Features:
        """`crops` is [G, C, H, W, channels]. Patches where `masks` [G, C, P] is true are replaced by the mask token.
        With `keys` [G], it applies stochastic depth and RoPE's augmentation."""
        draws = Draws() if keys is None else self._module.draw(keys, crops.shape[1])
        return self._module.apply({"params": params}, [View(crops, masks, draws)], method="views")[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeacherPass:
    """The teacher's pass over one micro-batch's global crops, which it sees unmasked."""

    # Normalised `global_crops` and `local_crops`, the global ones' `masks`, and any `classes` and `numbers` by column.
    crops: Mapping[str, Tree]
    features: Features  # `cls` is [G, C, D], and `patches` [G, C, P, D].
    _head: Callable[[str, jax.Array], jax.Array]  # The bottleneck of `dino_head` or `ibot_head`.
    _pick: Callable[[jax.Array], jax.Array]  # The patches at a term's `_picks`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class WholeBatch:
    """What a term has kept of the teacher's pass over the whole batch."""

    targets: Tree  # This device's share, with all of its groups on the first axis.
    step: jax.Array
    _weights: Tree  # The teacher's.

    @staticmethod
    def mean(x_G: jax.Array) -> jax.Array:
        """Over the groups of all devices."""
        return jax.lax.pmean(x_G.mean(0), AXES)

    @staticmethod
    def gather(x_G: jax.Array) -> jax.Array:
        """The groups of all devices, in an order that depends on the hardware."""
        return jax.lax.all_gather(x_G, AXES, tiled=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudentPass:
    """The student's pass over one micro-batch, and what belongs to the term that is given it."""

    crops: Mapping[str, Tree]
    global_features: Features  # Of the masked global crops.
    local_features: Features
    keys: jax.Array  # [G]
    step: jax.Array  # Counted from the start of the stage.
    anchor: Features | None = None  # The Gram teacher's, of its own crops, for a term that `needs_anchor`.
    params: Tree = None  # The term's own, as are the next five.
    heads: Tree = None
    state: Tree = None
    targets: Tree = None
    statistics: Tree = None
    means: Tree = None  # Over the whole batch. Gradients through them add up to the whole batch's.
    _head: Callable[..., jax.Array]  # As the teacher's.
    _weights: Tree  # The student's, beside its `teacher` and any `gram_teacher`.

    def bottleneck(self, cls: jax.Array) -> jax.Array:
        """What the student's DINO head makes of CLS tokens before it normalises them, in float32."""
        return self._head("dino_head", cls, normalize=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossTerm:
    """One term of DINO's loss, as pure functions. Only `loss` is needed."""

    loss: Callable[[StudentPass], Loss]  # A mean over the groups.
    weight: float | Callable[[jax.Array], jax.Array] = 1.0  # Or a function of the step.
    init: Callable[[jax.Array], Tree] | None = None  # A key to parameters, which are trained but not exported.
    # More such networks by name, each clipped alone and trained at the rate of DINO's heads.
    heads: Mapping[str, Callable[[jax.Array], Tree]] = dataclasses.field(default_factory=dict)
    targets: Callable[[TeacherPass], Tree] | None = None  # What to keep of the teacher's pass, with G first.
    statistics: Callable[[WholeBatch], Tree] | None = None  # Found from all targets, before any loss.
    # Means over the groups, from the student's global crops. With several micro-steps they take a pass of their own.
    means: Callable[[StudentPass], Tree] | None = None
    needs_anchor: bool = False  # The term reads the Gram teacher's features, and waits until there are any.
    # The first value of arrays that are saved with the run and get no gradient, or a function from a key to that.
    state: Tree = None
    update: Callable[[Tree, Tree], Tree] | None = None  # (state, statistics) to the next step's state.
    # The last block skips the teacher's other patches, and the local ones, unless some term may read them all.
    _all_patches: bool = True
    _picks: Callable[[Mapping[str, jax.Array]], jax.Array] | None = None  # From the crops: [G, M] teacher's patches.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """A way to train an encoder, in place of DINO's."""

    # (params, their moving average, crops, keys_G) to a mean over the groups.
    loss: Callable[[Tree, Tree, Mapping[str, jax.Array], jax.Array], Loss]
    init: Callable[[jax.Array], Tree] | None = None  # A key to more networks by name, beside `backbone`.
