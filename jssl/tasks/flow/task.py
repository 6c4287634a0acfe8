"""Flow matching as a task of the trainer. G groups of B images.

The state holds `params.generator.unet` and, with `optim.ema_decay`, its average `aux.ema`.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jssl import data, schedules
from jssl.compute import Compute
from jssl.config import schema
from jssl.errors import require
from jssl.optim import Rates
from jssl.task import Clock, Evaluator, Group, Metrics, TrainState
from jssl.tasks.flow import continuous, discrete, features, stored
from jssl.tasks.flow.config import FlowConfig
from jssl.tasks.flow.evaluation import Evaluators
from jssl.tasks.flow.generator import Generator, GeneratorSpec
from jssl.tasks.flow.images import ImageFeed, Images, count_classes
from jssl.tasks.legacy import Optimizer, Task
from jssl.trees import Tree

UNIT = "generator"
FINAL_LR = 1e-8


def ema_decay(update: jax.Array, most: float) -> jax.Array:
    """The share of the average that update 1, 2, ... keeps."""
    return jnp.minimum(most, (1 + update) / (10 + update))


def linear_decay(start: float, total: int) -> schedules.Schedule:
    return lambda step: FINAL_LR + (start - FINAL_LR) * ((total - step) / total)


class FlowTask(Task[FlowConfig]):
    Config = FlowConfig
    fixed_keys = "model", "flow.discrete", "data.channels"
    free_keys = ("model.dropout",)

    def __init__(self, config: FlowConfig, *, inputs: bool = True) -> None:
        model, channels, classes = config.model, config.data.channels or 3, config.model.num_classes or 0
        self.images = self.real = None
        if inputs or config.data.path:
            dataset = data.open_dataset(config.data)
            self.images = self.real = Images(dataset, model.image_size)
            self.images.check("data.path")
            channels, classes = dataset.pixels.channels, count_classes(dataset, model.num_classes)
            self.n_images, self.data_fingerprint = len(dataset), dataset.fingerprint
            if path := config.evaluation.val_path:
                key = "evaluation.val_path"
                self.real = Images(data.open_dataset(config.data, path, key=key, like=dataset.pixels), model.image_size)
                self.real.check(key)
        require(
            not config.flow.discrete or model.widths[0] % channels == 0,
            f"The discrete model shares its first level's {model.widths[0]} channels among {channels} colours. Make "
            f"model.model_channels a multiple of {channels}.",
        )
        self.spaces = features.open_spaces(config, channels) if inputs else []
        self.workers, self._unreadable = config.data.workers, data.UnreadableLog(config.data)
        self.config = schema.replace(config, {"model.num_classes": classes, "data.channels": channels})

    def setup(self, config: FlowConfig, compute: Compute, n_devices: int) -> None:
        self.config, train, labelled = config, config.train, bool(config.model.num_classes)
        spec = GeneratorSpec(
            model=config.model,
            flow=config.flow,
            sampling=config.sampling,
            compute_precision=config.compute_precision,
            channels=config.data.channels or 3,
            classes=self.images.dataset.classes if self.images and labelled else (),
        )
        self.generator, self.network = Generator(spec, compute), spec.network(compute)
        self.feed = ImageFeed(self.images, spec.shape, train, labelled=labelled, flips=config.flow.horizontal_flips)

    def init(self, key: jax.Array) -> tuple[dict[str, Tree], Tree]:
        weights = self.network.initial_params(key)
        return {UNIT: {"unet": weights}}, {"ema": weights} if self.config.optim.ema_decay else {}

    def optimizer(self, unit: str, params: Tree) -> Optimizer:
        optim, train = self.config.optim, self.config.train
        scale = optim.lr_scale(train.batch_size)
        peak = scale * optim.lr
        lr = linear_decay(peak, train.steps) if optim.lr_schedule == "linear" else schedules.constant(peak)
        rates = Rates(lr, schedules.constant(optim.weight_decay), optim.lr, scale, train.steps)
        return Optimizer(params, optim, rates, lambda path: (1.0, 1.0), {})

    def loss(
        self, params: dict[str, Tree], aux: Tree, batch_G: Group, targets: Any, keys_G: jax.Array, clock: Clock
    ) -> tuple[dict[str, jax.Array], Metrics]:
        drawn_G = jax.vmap(self.draw)(keys_G, jax.vmap(self.feed.on_device)(batch_G))
        batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), drawn_G)
        return {UNIT: self.objective(params[UNIT]["unet"], batch)}, {}

    def draw(self, key: jax.Array, group: Group) -> Group:
        """Adds all that is random to a group, and drops classes image by image."""
        flow, count, shape = self.config.flow, len(group["images"]), group["images"].shape
        noise_key, time_key, class_key, dropout_key = jax.random.split(key, 4)
        if flow.skewed_timesteps:
            t = continuous.skewed_time(jax.random.normal(time_key, (count,)))
        else:
            t = jax.random.uniform(time_key, (count,))
        dropped = jax.random.bernoulli(class_key, flow.class_drop_prob, (count,))
        return {
            "images": group["images"],
            "labels": jnp.where(dropped, self.config.model.num_classes or 0, group["labels"]),
            "noise": (jax.random.uniform if flow.discrete else jax.random.normal)(noise_key, shape),
            "t": t,
            "dropout": jax.random.split(dropout_key, count),
        }

    def objective(self, weights: Tree, batch: Group) -> jax.Array:
        apply: Any = functools.partial(self.network.apply, {"params": weights})
        network = functools.partial(apply, labels_B=batch["labels"], keys_B=batch["dropout"])
        if self.config.flow.discrete:
            return discrete.loss(functools.partial(network, t_B=None), batch["images"], batch["noise"], batch["t"])
        return continuous.loss(network, batch["images"] / 255, batch["noise"], batch["t"])

    def after_update(self, params: dict[str, Tree], aux: Tree, applied: dict[str, jax.Array], clock: Clock) -> Tree:
        if not (most := self.config.optim.ema_decay):
            return aux
        rate = jnp.where(applied[UNIT], 1 - ema_decay(clock.step + 1, most), 0)
        return jax.tree.map(lambda old, new: old + rate * (new - old), aux, {"ema": params[UNIT]["unet"]})

    def scheduled(self, clock: Clock) -> Metrics:
        most = self.config.optim.ema_decay
        return {"ema_decay": ema_decay(clock.step + 1, most)} if most else {}

    def evaluators(self) -> dict[str, Evaluator]:
        if not (self.images and self.real):
            return {}
        own = Evaluators(self.config, self.generator, self._weights, self.images, self.real, self.spaces)
        return {"samples": own.grid} | ({"frechet": own.distance} if self.config.evaluation.samples else {})

    def check_group(self, group: Group) -> None:
        self._unreadable.add(group, self.config.train.group_size)

    def checkpoint_metadata(self) -> dict[str, Any]:
        prefix = "aux.ema" if self.config.optim.ema_decay else f"params.{UNIT}.unet"
        return {"generator": {"prefix": prefix, "spec": schema.to_plain(self.generator.spec)}}

    def export(self, state: TrainState, directory: Path) -> None:
        stored.write_export(directory, self.generator.spec, self._weights(state))

    def _weights(self, state: TrainState) -> Tree:
        """Those that generate."""
        return state.aux["ema"] if self.config.optim.ema_decay else state.params[UNIT]["unet"]
