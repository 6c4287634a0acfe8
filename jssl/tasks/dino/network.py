"""A backbone with DINO's two heads, if its terms need them."""

import dataclasses

import jax

from jssl.compute import Compute
from jssl.data import PixelInfo
from jssl.models import head
from jssl.models.backbone import make_backbone
from jssl.models.config import HeadConfig
from jssl.models.views import Features, View
from jssl.tasks.dino.config import DinoConfig
from jssl.tasks.encoder import initial
from jssl.trees import Tree
from jssl.weights import ModelSpec
from jssl.weights.model import HEADS


def model_spec(config: DinoConfig, pixels: PixelInfo) -> ModelSpec:
    if not config.has_heads:
        return initial.model_spec(config, pixels)
    dino_head, ibot_head = (
        HeadConfig(**{key: getattr(section, key) for key in vars(HeadConfig())})
        for section in (config.dino, config.ibot)
    )
    return dataclasses.replace(initial.model_spec(config, pixels), dino_head=dino_head, ibot_head=ibot_head)


class Network:
    """Stateless: each method takes a tree with `backbone` and any `dino_head` and `ibot_head`."""

    def __init__(self, spec: ModelSpec, compute: Compute, lora_dropout: float = 0.0) -> None:
        self.spec, self.backbone = spec, make_backbone(spec.backbone, compute, lora_dropout)
        self.heads = {name: head.Head(config) for name in HEADS if (config := getattr(spec, name))}

    def init(self, key: jax.Array) -> Tree:
        key, *head_keys = jax.random.split(key, 3)
        heads = {
            name: module.initial_params(head_key, self.spec.backbone.width)
            for (name, module), head_key in zip(self.heads.items(), head_keys, strict=False)
        }
        return {"backbone": self.backbone.initial_params(key), **heads}

    def features(self, params: Tree, views: list[View]) -> list[Features]:
        return self.backbone.apply({"params": params["backbone"]}, views, method="views")  # type: ignore[return-value]

    def bottleneck(self, params: Tree, name: str, x: jax.Array, normalize: bool = True) -> jax.Array:
        return self.heads[name].apply({"params": params[name]}, x, normalize)  # type: ignore[return-value]
