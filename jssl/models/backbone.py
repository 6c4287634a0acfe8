"""Chooses the network for an architecture."""

from jssl.compute import Compute
from jssl.models.config import BackboneConfig
from jssl.models.convnext import ConvNeXt
from jssl.models.vit import ViT

Backbone = ViT | ConvNeXt


def make_backbone(config: BackboneConfig, compute: Compute, lora_dropout: float = 0.0) -> Backbone:
    return ConvNeXt(config, compute) if config.is_convnext else ViT(config, compute, lora_dropout)


def n_layers(config: BackboneConfig) -> int:
    """How many outputs `intermediate` can choose from: a ViT's blocks, or a ConvNeXt's stages."""
    return len(config.stage_depths) if config.is_convnext else config.n_blocks
