"""What the three protocols share: a frozen encoder, the test transform, and the features of labelled sets."""

import abc
import functools
import logging
import os
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jssl import data
from jssl.compute import Compute
from jssl.config import links, schema
from jssl.config.run import PerDevice
from jssl.errors import UsageError, require
from jssl.evals import features, frozen
from jssl.evals.features import Encoded
from jssl.evals.sets import Labelled
from jssl.task import Evaluation, Evaluator, Metrics
from jssl.tasks.legacy import Task
from jssl.tasks.scoring.config import ScoringConfig
from jssl.trees import Tree

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=ScoringConfig)

RESIZE, CROP = 256, 224


class ScoringTask(Task[C]):
    resizes_to_crop: ClassVar[bool] = False

    def __init__(self, config: C, *, inputs: bool = True) -> None:
        links.require_resolved("encoder", config.encoder)
        self.frozen, self.workers = frozen.Frozen.open(config.encoder), config.data.workers
        resize, crop = self._sizes(config.evaluation.resize_size, config.evaluation.crop_size)
        self.config = schema.replace(config, {"evaluation.resize_size": resize, "evaluation.crop_size": crop})
        self.resize, self.crop = resize, crop

    def setup(self, config: C, compute: Compute, n_devices: int) -> None:
        self.config, self.frozen = config, self.frozen.with_compute(compute)
        self.predictor = self.frozen.cls_predictor()

    def initial_weights(self, shapes: Mapping[str, Any]) -> dict[str, Any]:
        return self.frozen.initial_weights()

    @property
    def width(self) -> int:
        return self.frozen.spec.backbone.width

    def open_set(self, path: str, key: str, train: Labelled | None = None) -> Labelled:
        """A set that is scored has its classes matched to those of `train`."""
        config = self.config
        key = "data.path" if not path and train is None and config.data.path else key
        dataset = data.open_dataset(config.data, None if key == "data.path" else path, key=key, like=self.frozen.pixels)
        images = Labelled.of(dataset, key, config.evaluation.max_images)
        require(train or len(images.classes) > 1, f"{key} has one class only. Name images of two classes or more.")
        return images.matched(train.classes, train.key) if train else images

    def tries(self, train: Labelled) -> list[np.ndarray]:
        return train.tries(self.config.few_shot.k_or_percent, self.config.few_shot.n_tries, self.config.train.seed)

    def open_pair(self, paths: Any, section: str) -> tuple[Labelled, Labelled]:
        train = self.open_set(paths.train_path, f"{section}.train_path")
        return train, self.open_set(paths.val_path, f"{section}.val_path", train)

    def encode(self, run: Evaluation, images: Labelled) -> Encoded:
        count, config, local = len(images.indices), self.config, run.mesh.local_devices
        on_node = len(local) * run.processes_per_node / run.mesh.size
        require_room(images, 4 * self.width * count * on_node, _host_memory(), "a node")
        dtype = jnp.dtype(self.predictor.dtype).name
        logger.info(
            "Encoding %s images of %s, resized to %d and cropped to %d pixels, in %s on %d × %s.",
            *(f"{count:,}", images.key, self.resize, self.crop, dtype, run.mesh.size, local[0].device_kind),
        )
        with jax.default_matmul_precision(config.compute_precision.for_jax):
            sizes = self.resize, self.crop
            encoded = features.encode(self.predictor, run, images, sizes, config.evaluation.batch_size, self.workers)
        features.require_readable(images, encoded.total, config.data.max_unreadable)
        broken = features.total(np.count_nonzero(~np.isfinite(encoded.x_ND.sum(1))))
        require(
            not broken,
            f"The encoder's features are not finite for {broken} images of {images.key}, computed in {dtype}. Check "
            "its weights, and that --config.compute_precision.param_dtype is bf16 or fp32.",
        )
        return encoded

    def _sizes(self, resize: int | None, crop: int | None) -> tuple[int, int]:
        spec, stride = self.frozen.spec, self.frozen.spec.backbone.stride
        own = crop is None and spec.crop_size < CROP
        crop = crop or max(min(spec.crop_size, CROP) // stride, 1) * stride
        if resize is None:
            resize = crop if self.resizes_to_crop else max(spec.resize_size, crop) if own else crop * RESIZE // CROP
        require(
            crop % stride == 0,
            f"evaluation.crop_size is {crop}, which the encoder's patch size {stride} does not divide. "
            f"Use a multiple, such as {max(round(crop / stride), 1) * stride}.",
        )
        require(
            crop <= resize,
            f"evaluation.resize_size is {resize}, which is less than the crop of {crop}. Set evaluation.crop_size too.",
        )
        return resize, crop


class StepFreeTask(ScoringTask[C]):
    """A protocol without parameters in the state: all of its work is done by evaluators, one for each pair of sets."""

    def __init__(self, config: C, *, inputs: bool = True) -> None:
        super().__init__(config)
        sizes = {"train.batch_size": PerDevice(1), "train.group_size": 1, "train.micro_batch_size": 1}
        self.config = schema.replace(self.config, sizes)  # No step is taken, and these fit any devices.
        evaluation = config.evaluation
        self.pairs: dict[str, tuple[Labelled, Labelled]] = {}
        if evaluation.val_path or (inputs and not evaluation.sets):
            self.pairs[""] = self.open_pair(evaluation, "evaluation")
        for name, paths in evaluation.sets.items():
            self.pairs[name] = self.open_pair(paths, f"evaluation.sets.{name}")

    @abc.abstractmethod
    def score(self, run: Evaluation, table: str, train: Labelled, val: Labelled) -> Metrics:
        """Also writes the table of that name."""

    def evaluators(self) -> dict[str, Evaluator]:
        def evaluate(name: str, run: Evaluation) -> Metrics:
            table = "-".join(filter(None, [self.protocol, name]))
            scores = self.score(run, table, *self.pairs[name])
            return {f"{name}/{key}" if name else key: value for key, value in scores.items()}

        return {name or self.protocol: functools.partial(evaluate, name) for name in self.pairs}

    @property
    def protocol(self) -> str:
        return self.Config.task

    def init(self, key: jax.Array) -> tuple[dict[str, Tree], Tree]:
        return {}, {frozen.AUX: self.frozen.init(key)}

    def phase(self, step: int) -> Hashable:
        self._no_step()

    def optimizer(self, unit: str, params: Tree) -> NoReturn:
        self._no_step()

    def loss(self, *arguments: Any, **options: Any) -> NoReturn:
        self._no_step()

    def _no_step(self) -> NoReturn:
        raise UsageError(f"{self.protocol} has no training step to plan or time. `jssl bench embed` times an encoder.")


def require_room(images: Labelled, needed: float, available: float | None, place: str) -> None:
    require(
        available is None or needed <= available,
        f"The features of {images.key} need {needed / 2**30:.1f} GiB on {place}, which has "
        f"{(available or 0) / 2**30:.1f}. Use more of them, or a sample with --config.evaluation.max_images=N.",
    )


def _host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
