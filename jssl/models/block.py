"""A transformer block that runs crops of several sizes through one set of weights.

G groups, B images in a group, K of them kept by stochastic depth, N tokens, D width, e half a head.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jssl.compute import Compute
from jssl.errors import require
from jssl.kernels.dense import Affine
from jssl.kernels.feed_forward import feed_forward
from jssl.kernels.norm import add_at, standardize, take_standardized
from jssl.kernels.self_attention import Rope, self_attention
from jssl.models import layers
from jssl.models.config import BackboneConfig

Tokens = list[jax.Array]  # [G, B, N, D] for each crop size.


class BlockInputs(NamedTuple):
    """What one block needs to know about crops of one size, besides their tokens."""

    kept_G2K: jax.Array | None
    rope_GNe: Rope
    # Takes the tokens that are still needed after attention. It keeps the images' axis if any are dropped.
    narrow: Callable[[jax.Array], jax.Array] = lambda x: x


def make_norm(config: BackboneConfig, name: str) -> layers.Norm:
    return layers.Norm(config.norm_eps, config.norm_layer == "rmsnorm", name=name)


def _linear(config: BackboneConfig, path: str, features: int, use_bias: bool) -> layers.Linear:
    use_fp8 = config.fp8_enabled and re.search(config.fp8_filter, f"blocks.{path}") is not None
    require(
        not use_fp8 or features % 64 == config.width % 64 == 0,
        f"fp8 needs sizes that 64 divides, but blocks.{path} has {config.width} and {features}. "
        "Change the sizes, or student.fp8_filter, or set student.fp8_enabled=False.",
    )
    return layers.Linear(features, use_bias, use_fp8, name=path.rpartition(".")[2])


class Attention(nn.Module):
    config: BackboneConfig
    compute: Compute

    @nn.compact
    def __call__(
        self, xs: Tokens, norm: Affine, gain: jax.Array | None, inputs: Sequence[BlockInputs], lengths: Sequence[int]
    ) -> Tokens:
        config = self.config
        bias_mask = jnp.repeat(jnp.array([1.0, 0.0, 1.0]), config.width) if config.mask_k_bias else None
        qkv = _linear(config, "attn.qkv", 3 * config.width, config.qkv_bias).weights(xs, norm, bias_mask=bias_mask)
        mixed = [
            own.narrow(self_attention(self.compute, x, qkv, own.rope_GNe, config.heads, length))
            for x, own, length in zip(xs, inputs, lengths, strict=True)
        ]
        return _linear(config, "attn.proj", config.width, config.proj_bias)(mixed, after=gain)


class FeedForward(nn.Module):
    config: BackboneConfig
    compute: Compute

    @nn.compact
    def __call__(self, xs: Tokens, norm: Affine, gain: jax.Array | None) -> Tokens:
        config = self.config
        *first, last = ("fc1", "fc2") if config.ffn_layer == "mlp" else ("w1", "w2", "w3")
        ups = [_linear(config, f"mlp.{name}", config.hidden, config.ffn_bias).weights(xs, norm) for name in first]
        hidden = [jax.ShapeDtypeStruct((*x.shape[:-1], config.hidden), x.dtype) for x in xs]
        down = _linear(config, f"mlp.{last}", config.width, config.ffn_bias).weights(hidden, after=gain)
        return [feed_forward(self.compute, x, ups, down) for x in xs]


class Block(nn.Module):
    """Pre-norm (Dosovitskiy et al., 2021), with LayerScale (Touvron et al., 2021) and stochastic depth (Huang et al.,
    2016) that skips the dropped images' work, as in DINOv2 (Oquab et al., 2023)."""

    config: BackboneConfig
    compute: Compute

    @nn.compact
    def __call__(self, xs: Tokens, inputs: Sequence[BlockInputs], lengths: Sequence[int]) -> Tokens:
        config = self.config
        norm1, attn = make_norm(config, "norm1"), Attention(config, self.compute, name="attn")
        norm2, mlp = make_norm(config, "norm2"), FeedForward(config, self.compute, name="mlp")
        gain1, gain2 = (self._layer_scale(name) for name in ("ls1", "ls2"))
        kept1, kept2 = ([None if x.kept_G2K is None else x.kept_G2K[:, branch] for x in inputs] for branch in (0, 1))
        xs, chosen = self._choose(norm1, xs, kept1)
        xs = [own.narrow(x) for x, own in zip(xs, inputs, strict=True)]
        xs = list(map(_add, xs, attn(chosen, norm1.affine(config.width), gain1, inputs, lengths), kept1))
        xs, chosen = self._choose(norm2, xs, kept2)
        return list(map(_add, xs, mlp(chosen, norm2.affine(config.width), gain2), kept2))

    @nn.nowrap
    def _choose(self, norm: layers.Norm, xs: Tokens, kept: Sequence[jax.Array | None]) -> tuple[Tokens, Tokens]:
        """The residual stream, and the images that run a branch, standardised."""

        def choose(x_GBND: jax.Array, kept_GK: jax.Array | None) -> tuple[jax.Array, jax.Array]:
            if kept_GK is None:
                return x_GBND, standardize(x_GBND, norm.eps, not norm.rms)
            x, y = take_standardized(self.compute, _flat(x_GBND), _rows(x_GBND, kept_GK), norm.eps, not norm.rms)
            return x.reshape(x_GBND.shape), y.reshape(*kept_GK.shape, *y.shape[1:])

        streams, chosen = zip(*map(choose, xs, kept), strict=True)
        return list(streams), list(chosen)

    @nn.nowrap
    def _layer_scale(self, name: str) -> jax.Array | None:
        if not (initial := self.config.layerscale):
            return None
        return self.param(name, lambda _: {"gamma": jnp.full(self.config.width, initial, jnp.float32)})["gamma"]


def _add(x_GBND: jax.Array, y_GKND: jax.Array, kept_GK: jax.Array | None) -> jax.Array:
    """Adds a branch's result. If only the kept images ran it, it is scaled by B/K."""
    if kept_GK is None:
        return x_GBND + y_GKND
    scaled = _flat(y_GKND).astype(jnp.float32) * (x_GBND.shape[1] / kept_GK.shape[1])
    return add_at(_flat(x_GBND), _rows(x_GBND, kept_GK), scaled.astype(x_GBND.dtype)).reshape(x_GBND.shape)


def _flat(x_GB: jax.Array) -> jax.Array:
    return jax.lax.collapse(x_GB, 0, 2)


def _rows(x_GB: jax.Array, kept_GK: jax.Array) -> jax.Array:
    return _flat(kept_GK + x_GB.shape[1] * jnp.arange(len(x_GB))[:, None])
