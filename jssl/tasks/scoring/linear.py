"""The linear probe: one classifier for each number of last blocks and learning rate, all trained on one encoder pass.

`params.probe.last_N` holds the classifiers that read N blocks. T tries, L rates, F features, C classes, B images.
"""

import functools
import logging
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jssl import data
from jssl.compute import Compute
from jssl.errors import require
from jssl.evals import accuracy, frozen
from jssl.evals.features import Encoded, Predictor
from jssl.evals.sets import Labelled
from jssl.task import Clock, Evaluation, Evaluator, Group, Metrics
from jssl.tasks.scoring import results
from jssl.tasks.scoring.base import ScoringTask
from jssl.tasks.scoring.config import LinearConfig
from jssl.tasks.scoring.feed import CropFeed
from jssl.tasks.scoring.sgd import RATES_BATCH, SweepSgd
from jssl.trees import Tree

logger = logging.getLogger(__name__)

UNIT, VAL = "probe", "val"
INITIAL_STD = 0.01
_ASSUMED_CLASSES = 1000  # For a plan that is made without data.


class LinearTask(ScoringTask[LinearConfig]):
    Config = LinearConfig
    fixed_keys = "encoder", "linear", "few_shot", "evaluation.crop_size", "evaluation.max_images"
    free_keys = ("linear.test_paths",)
    constants = (frozen.PATH,)

    def __init__(self, config: LinearConfig, *, inputs: bool = True) -> None:
        super().__init__(config)
        self.depths = config.linear.n_last_blocks_list
        require(
            max(self.depths) <= self.frozen.n_layers,
            f"linear.n_last_blocks_list holds {max(self.depths)}, but can go up to {self.frozen.n_layers} for this "
            "encoder. Use a smaller number.",
        )
        self.dataset, self.n_classes = None, _ASSUMED_CLASSES
        self.subsets = [np.arange(0)] * config.few_shot.n_tries
        self.scored: dict[str, Labelled] = {}
        if inputs or config.evaluation.val_path:
            train, self.scored[VAL] = self.open_pair(config.evaluation, "evaluation")
            for name, path in config.linear.test_paths.items():
                self.scored[name] = self.open_set(path, f"linear.test_paths.{name}", train)
            self.dataset, self.n_classes = train.dataset, len(train.classes)
            self.subsets = self.tries(train)
            self.n_images, self.data_fingerprint = len(self.subsets[0]), train.dataset.fingerprint
        self._unreadable = data.UnreadableLog(config.data)
        self._encoded: dict[str, Encoded] = {}  # The encoder never changes, so each set is encoded once.

    def setup(self, config: LinearConfig, compute: Compute, n_devices: int) -> None:
        super().setup(config, compute, n_devices)
        self.predictor = Predictor(self.features, frozen.params_of, compute.dtype)
        self.feed = CropFeed(self.dataset, self.subsets, self.frozen.pixels, self.crop, config.linear, config.train)

    @property
    def width(self) -> int:
        return self._width(max(self.depths))

    def features(self, params: Tree, raw_BHWC: jax.Array) -> jax.Array:
        """The last blocks' CLS tokens, then the last one's mean patch token. Fewer blocks are the last columns."""
        count = self.frozen.n_layers
        layers = self.frozen.layers(params, raw_BHWC, range(count - max(self.depths), count))
        mean_patch = layers[-1].patches.astype(jnp.float32).mean(1)
        return jnp.concatenate([*(layer.cls.astype(jnp.float32) for layer in layers), mean_patch], 1)

    def init(self, key: jax.Array) -> tuple[dict[str, Tree], Tree]:
        leading = len(self.subsets), len(self.config.linear.learning_rates)

        def classifiers(depth: int) -> Tree:
            # Not `kernel`, which would be gathered and multiplied in half precision.
            weight = jax.random.normal(jax.random.fold_in(key, depth), (*leading, self._width(depth), self.n_classes))
            return {"weight": INITIAL_STD * weight, "bias": jnp.zeros((*leading, self.n_classes))}

        return {UNIT: {f"last_{depth}": classifiers(depth) for depth in self.depths}}, {
            frozen.AUX: self.frozen.init(key)
        }

    def optimizer(self, unit: str, params: Tree) -> SweepSgd:
        train = self.config.train
        return SweepSgd(params, self.config.linear.learning_rates, train.batch_size, train.steps)

    def loss(
        self, params: dict[str, Tree], aux: Tree, batch_G: Group, targets: Any, keys_G: jax.Array, clock: Clock
    ) -> tuple[dict[str, jax.Array], Metrics]:
        images_TB, labels_TB = (jnp.concatenate(batch_G[name], 1) for name in ("images", "labels"))
        x_TBF = jax.lax.map(functools.partial(self.features, aux[frozen.AUX]), images_TB)
        total = jnp.float32(0)
        for layer in params[UNIT].values():
            weight_TLFC, bias_TLC = layer["weight"], layer["bias"]
            logits = jnp.einsum("tbf,tlfc->tlbc", x_TBF[..., -weight_TLFC.shape[2] :], weight_TLFC)
            labels = jnp.broadcast_to(labels_TB[:, None], logits.shape[:3])
            total += (
                optax.softmax_cross_entropy_with_integer_labels(logits + bias_TLC[:, :, None], labels).mean(2).sum()
            )
        return {UNIT: total}, {}

    def check_group(self, group: Group) -> None:
        self._unreadable.add(group, group["labels"].size)

    def evaluators(self) -> dict[str, Evaluator]:
        return {"linear": self._evaluate} if self.scored else {}

    def on_finish(self, workdir: Path, evaluations: list[Metrics]) -> None:
        if evaluations and evaluations[-1]["step"] == self.config.train.end:
            logger.info("The best classifier's top-1 accuracy is %.2f%%.", evaluations[-1]["top1"])
        else:
            logger.info("The classifiers have not been scored. Run the same command with --config.mode=eval.")

    def _width(self, depth: int) -> int:
        backbone = self.frozen.spec.backbone
        return backbone.width + (
            sum(backbone.stage_widths[-depth:]) if backbone.is_convnext else depth * backbone.width
        )

    def _accuracy(self, run: Evaluation, name: str) -> np.ndarray:
        """[T, classifiers, len(TOP)] percentages."""
        if name not in self._encoded:
            self._encoded[name] = self.encode(run, self.scored[name])
        encoded = self._encoded[name]
        rows = accuracy.shard_rows(run.mesh, encoded.x_ND, encoded.labels_N)
        layers = (run.state.params[UNIT][f"last_{depth}"] for depth in self.depths)
        found = (accuracy.linear_accuracy(run.mesh, rows, layer["weight"], layer["bias"]) for layer in layers)
        return np.concatenate(list(found), 1)

    def _evaluate(self, run: Evaluation) -> Metrics:
        config, step = self.config, int(run.state.step)
        is_training = config.mode == "train"
        require(
            is_training or step > config.train.start,
            f"mode is eval, but {run.folder} holds no trained classifiers. Train them first, with mode=train.",
        )
        scale = config.train.batch_size / RATES_BATCH
        grid = [(depth, rate) for depth in self.depths for rate in config.linear.learning_rates]
        names = [VAL] if is_training and step < config.train.end else list(self.scored)
        scores = {name: self._accuracy(run, name) for name in names}
        best_T, rows, metrics = scores[VAL][..., 0].argmax(1), [], Metrics()
        for name, found in scores.items():
            metrics |= results.over_tries(found[np.arange(len(found)), best_T], "{}" if name == VAL else name + "/{}")
            for number, index in np.ndindex(found.shape[:2]):
                (depth, rate), is_best = grid[index], bool(index == best_T[number])
                if name == VAL or is_best:
                    row = {"try": number + 1, "set": name, "last_blocks": depth, "lr": rate, "scaled_lr": rate * scale}
                    rows.append(row | results.by_name(found[number, index]) | {"best": is_best})
        if step > config.train.start:
            results.write_table(run, "linear" if is_training else "linear-eval", rows)
        if len(best_T) == 1:
            metrics["best_last_blocks"], metrics["best_lr"] = grid[best_T[0]]
        unreadable = sum(self._encoded[name].unreadable for name in names)
        return metrics | {"val_images": self._encoded[VAL].total} | ({"unreadable": unreadable} if unreadable else {})
