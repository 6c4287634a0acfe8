"""Trains a probe's encoder with its head: all of it, its last blocks, or adapters. G groups of B images.

A task keeps the encoder at `params.UNIT.backbone`, and is written as if all of it trained. `Trainable.applied` then
adds its initial weights and what makes the run a source of `jssl.load`, and freezes what is not to train.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jssl import data, trees
from jssl.compute import Compute
from jssl.config import schema
from jssl.config.durations import Duration
from jssl.config.intent import Overruled
from jssl.config.policy import Free, Settled
from jssl.config.run import TrainConfig
from jssl.config.schema import settings
from jssl.errors import require
from jssl.evals.frozen import Frozen
from jssl.models.backbone import make_backbone
from jssl.models.views import Features, View
from jssl.optim import optimizers, schedules
from jssl.optim.optimizers import OptimConfig, Optimizer
from jssl.optim.rules import Rates
from jssl.task import Exporter, Task, TrainState
from jssl.tasks.encoder import initial, partial_finetune, rates
from jssl.tasks.encoder.config import PartsConfig, StudentConfig
from jssl.trees import Tree
from jssl.weights import ModelSpec

UNIT = "encoder"
SECTION = "finetune"

# Of the head and the final norm, at `_BATCH_OF_RATES` images a step.
_WHOLE_LR = 1e-4
_ADAPTERS_LR = 1e-3
_BATCH_OF_RATES = 64
_FIRST_BLOCK_FRACTION = 0.1  # Of the last block's learning rate, whatever the depth.
_TOKENS = ("backbone.cls_token", "backbone.storage_tokens", "backbone.pos_embed", "backbone.mask_token")
_UNUSED = ("mask_token", "local_cls_norm", "cls_norm", "norm")  # A head reads one of the final norms.


@settings
class FinetuneSettings(PartsConfig):
    drop_path_rate: Free[float] = 0.1  # Stochastic depth: the fraction of the images that skip each residual branch.

    def __post_init__(self) -> None:
        self.check_parts(SECTION)
        rate = self.drop_path_rate
        require(0 <= (rate or 0) < 1, f"{SECTION}.drop_path_rate is {rate}; it must be in [0, 1).")

    def overruled(self) -> Iterator[Overruled]:
        if not self.lora_rank:
            keys = tuple(f"{SECTION}.lora_{name}" for name in ("alpha", "targets", "blocks", "dropout"))
            yield Overruled(keys, f"{SECTION}.lora_rank", f"{SECTION}.lora_rank is 0. Set it, such as to 8.")


@settings
class OptionalFinetuneSettings(FinetuneSettings):
    """For a probe whose encoder is frozen unless the user asks."""

    enabled: bool = False  # Trains the encoder with the head. `lora_rank` and `train_last_blocks` also turn that on.

    @property
    def is_on(self) -> bool:
        return self.enabled or self.is_partial_finetune

    def overruled(self) -> Iterator[Overruled]:
        yield from super().overruled()
        if not self.is_on:
            advice = f"the encoder is frozen. To train it, set {SECTION}.enabled=True."
            yield Overruled(("optim.*", f"{SECTION}.drop_path_rate"), f"{SECTION}.enabled", advice)


@settings
class FinetuneOptimConfig(OptimConfig):
    """The optimiser of an encoder that trains with its head."""

    # The encoder's peak learning rate. None: 1e-4, or 1e-3 for adapters alone, times √(batch size / 64).
    lr: Settled[float | None] = None
    # Each block of a ViT has this fraction of the next block's learning rate. None: the first block gets a tenth of the
    # last one's, and adapters all get the same.
    layerwise_decay: Settled[float | None] = None
    warmup_steps: Duration = "10%"  # The learning rate rises linearly for this long, and then falls to 0 as a cosine.
    weight_decay: float = 0.05  # The weight decay of the matrices.
    clip_grad: float | None = 1.0
    scaling_rule: Literal["sqrt_wrt_1024", "linear_wrt_256", "none"] = "none"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.lr is None or self.lr > 0, f"optim.lr is {self.lr}, but must be positive.")
        require(self.weight_decay >= 0, f"optim.weight_decay is {self.weight_decay}, but must not be negative.")
        decay = self.layerwise_decay
        require(decay is None or 0 < decay <= 1, f"optim.layerwise_decay is {decay}; it must be in (0, 1].")


@settings
class _Student(StudentConfig):
    @property
    def _section(self) -> str:
        return SECTION


@dataclasses.dataclass(frozen=True, eq=False)
class Trainable:
    """`encoder` runs it outside training, on `params_of(state)`. Methods that take `params` take the unit's."""

    encoder: Frozen
    student: StudentConfig

    @classmethod
    def of(cls, encoder: Frozen, finetune: FinetuneSettings, compute: Compute) -> "Trainable":
        """It refuses settings that do not suit the encoder, and touches no device."""
        require(
            encoder.source.tensors or not finetune.is_partial_finetune,
            f"{SECTION}.lora_rank and {SECTION}.train_last_blocks freeze weights, which in a random: encoder would "
            "stay random. Name a trained encoder, or train all of it.",
        )
        values = vars(encoder.spec.backbone) | {key: getattr(finetune, key) for key in schema.hints(FinetuneSettings)}
        values["drop_path_rate"] = finetune.drop_path_rate or 0.0
        # A head is scored and used at the positions that it has learned.
        values |= {f"pos_embed_rope_{name}_coords": None for name in ("shift", "jitter", "rescale")}
        return cls(dataclasses.replace(encoder, compute=compute), _Student(**values))

    def init(self, key: jax.Array) -> Tree:
        """The unit's random parameters, to which a task may add those of its head."""
        return {"backbone": self.encoder.init(key)}

    def params_of(self, state: TrainState) -> Tree:
        """The whole backbone, in the state that an evaluator or an exporter is given."""
        return state.params[UNIT]["backbone"]

    def merged(self, state: TrainState) -> dict[str, Any]:
        """An evaluator's encoder as `write_export` takes it, with any adapters merged. All processes call it."""
        backbone = self.params_of(state)
        if self.student.is_partial_finetune:
            return self._parts.merged(backbone)
        return trees.flatten(backbone, "backbone.")

    def __call__(self, params: Tree, images_GBHWC: jax.Array, keys_G: jax.Array, *, cls_only: bool = False) -> Features:
        """The final tokens of normalised images in training, with stochastic depth and the adapters' dropout."""
        module = make_backbone(initial.backbone_of(self.student), self.encoder.compute, self.student.lora_dropout)
        groups, batch = images_GBHWC.shape[:2]
        picks_GM = jnp.zeros((groups, 0), jnp.int32) if cls_only else None
        view = View(images_GBHWC, draws=module.draw(keys_G, batch), picks_GM=picks_GM)
        output: Any = module.apply({"params": params["backbone"]}, [view], method="views")
        return output[0]

    def settled(self, optim: FinetuneOptimConfig, batch_size: int) -> dict[str, float]:
        """The values of the keys that may be None, by dotted key."""
        student = self.student
        trains_adapters_only = student.lora_rank and not student.train_last_blocks
        lr = _ADAPTERS_LR if trains_adapters_only else _WHOLE_LR
        lr *= math.sqrt(batch_size / _BATCH_OF_RATES) / optim.lr_scale(batch_size)
        decay = 1.0 if trains_adapters_only else _FIRST_BLOCK_FRACTION ** (1 / max(student.n_blocks - 1, 1))
        return {
            "optim.lr": optim.lr or float(f"{lr:.2g}"),
            "optim.layerwise_decay": optim.layerwise_decay or round(decay, 3),
        }

    def optimizer(self, params: Tree, optim: FinetuneOptimConfig, train: TrainConfig) -> Optimizer:
        lr, layerwise_decay = self.settled(optim, train.batch_size).values()
        scale = optim.lr_scale(train.batch_size)
        warmup = int(optim.warmup_steps)
        shape = schedules.v1(1 / max(warmup, 1), 1.0, 0.0, warmup, train.steps)
        decay = schedules.constant(optim.weight_decay)
        run_rates = Rates(lambda step: lr * scale * shape(step), decay, lr, scale, train.steps)
        multipliers = functools.partial(self._multipliers, layerwise_decay)
        return optimizers.make_optimizer(params, optim, run_rates, multipliers)

    def _multipliers(self, layerwise_decay: float, path: str) -> tuple[float, float]:
        of_lr, of_decay = rates.layerwise_multipliers(self.student, layerwise_decay, 1.0, path)
        is_adapter_beside_blocks = self.student.train_last_blocks and ".lora_" in path
        if is_adapter_beside_blocks:
            of_lr = _ADAPTERS_LR / _WHOLE_LR
        return of_lr, 0.0 if trees.matches(path, _TOKENS) else of_decay

    def applied(self, task: Task, spec: ModelSpec) -> Task:
        """Completes a task. `spec` is the encoder's, with the sizes at which the trained one is to be used."""
        source = self.encoder.source
        place = f"params.{UNIT}."
        given = task.weights
        weights = dataclasses.replace(
            given,
            initial=lambda shapes: given.initial(shapes) | trees.flatten(source.tensors, place),
            stored=(*given.stored, f"{place}*"),
            unused=(*given.unused, *(f"{UNIT}.backbone.{name}" for name in _UNUSED)),
        )
        encoders = {UNIT: {"prefix": f"params.{UNIT}", "spec": schema.to_plain(spec)}}
        exporter = Exporter(task.exporter.write, trees.merged(dict(task.exporter.metadata), {"encoders": encoders}))
        task = dataclasses.replace(task, weights=weights, exporter=exporter, description=(self.text, *task.description))
        return partial_finetune.applied(task, {UNIT: self._parts}, self.encoder.compute)

    @functools.cached_property
    def _parts(self) -> partial_finetune.Unit:
        source = self.encoder.source
        return partial_finetune.Unit(self.student, initial.Start(source, source.spec.pixels, source.origin))

    @property
    def text(self) -> str:
        student = self.student
        parts = []
        if student.lora_rank:
            parts.append(f"adapters of rank {student.lora_rank} in {len(student.adapted_blocks)} blocks")
        if student.train_last_blocks:
            parts.append(f"the last {student.train_last_blocks} of {student.n_blocks} blocks")
        return f"Fine-tuning {' and '.join(parts) or 'all'} of the encoder."


def trained_spec(encoder: Frozen, dataset: data.Dataset | None, resize: int, crop: int) -> ModelSpec:
    """The trained encoder takes images as this run gives them, whatever preprocessing it was released with."""
    pixels = dataset.pixels if dataset else encoder.pixels
    spec = ModelSpec(backbone=encoder.spec.backbone, pixels=pixels, resize_size=resize, crop_size=crop)
    if dataset and dataset.has_windows:
        config = dataset.config
        return dataclasses.replace(spec, window_size=config.window_size or None, pixel_size=config.pixel_size or None)
    return spec
