"""The attentive probe as a task of the trainer. The state holds `params.probe`, and the constant `aux.encoder`."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jssl import data
from jssl.compute import Compute
from jssl.config import schema
from jssl.errors import require
from jssl.evals import frozen
from jssl.evals.sets import fixed_sample
from jssl.models import attention
from jssl.models.attentive import AttentiveClassifier
from jssl.report import tables
from jssl.task import Clock, Evaluation, Evaluator, Group, Metrics
from jssl.tasks.legacy import Task
from jssl.tasks.probe import results, sweep, validation
from jssl.tasks.probe.config import ProbeConfig
from jssl.tasks.probe.encoders import Tokens, open_encoder
from jssl.tasks.probe.feed import ClipFeed
from jssl.tasks.probe.reading import Clips, clip_shape, takes_randaugment
from jssl.trees import Tree

logger = logging.getLogger(__name__)

_ASSUMED_CLASSES = 400  # For compiling without data.
_LARGE_SCORES_GIB = 2
_NOTHING_TO_SCORE = (
    "mode is eval, but there are no trained heads to score. Give the --workdir of a probe that has a checkpoint, or "
    "name one with --config.checkpointing.resume_from."
)


class ProbeTask(Task[ProbeConfig]):
    Config = ProbeConfig
    settled_keys = ("probe.classes",)
    fixed_keys = "media", "probe", "custom_encoder.takes", "clips.rgb_*"
    constants = (frozen.PATH,)
    feed: ClipFeed

    def __init__(self, config: ProbeConfig, *, inputs: bool = True) -> None:
        path, key = config.evaluation.train_path, "evaluation.train_path"
        path, key = (config.data.path, "data.path") if config.data.path else (path, key)  # type: ignore[assignment]
        if inputs:
            only_validates = config.mode == "eval"
            only_trains = not only_validates and config.evaluation.period == 0
            given = {key: path or only_validates, "evaluation.val_path": config.evaluation.val_path or only_trains}
            for name, is_given in given.items():
                require(is_given, f"{name} is not set. Name labelled {config.media}s with --config.{name}=PATH.")
        self.encoder = open_encoder(config)
        config = self._with_encoder(config)
        self.training = Clips(config, self.pixels, path, key) if path else None
        val_path = config.evaluation.val_path
        self.val = Clips(config, self.pixels, val_path, "evaluation.val_path") if val_path else None
        self.workers, self._unreadable = config.data.workers, data.UnreadableLog(config.data)
        self.config = self._with_data(config)

    def _with_encoder(self, config: ProbeConfig) -> ProbeConfig:
        own, is_video = self.encoder.pixels, config.media == "video"
        require(
            not is_video or (own.channels, own.dtype) == (3, "uint8"),
            f"Videos are read as 8-bit RGB, but the encoder takes {own.channels} channels of {own.dtype}. "
            "Use another encoder, or probe it on images with --config=probe_image.",
        )
        for key in ("rgb_mean", "rgb_std"):
            values = getattr(config.clips, key)
            require(values is None or len(values) == own.channels, f"clips.{key} needs {own.channels} values.")
        if config.augment.operations and not takes_randaugment(own):
            logger.info("RandAugment is left out, because the encoder does not take 8-bit RGB.")
        self.pixels = dataclasses.replace(
            own, mean=config.clips.rgb_mean or own.mean, std=config.clips.rgb_std or own.std
        )
        time_code = config.probe.time_code
        changes = {
            "clips.resolution": config.clips.resolution or self.encoder.resolution,
            "probe.time_code": is_video and not self.encoder.takes_clips if time_code is None else time_code,
        }
        config = schema.replace(config, changes)
        shape = (1, *clip_shape(config, self.pixels))
        tokens = self._tokens(config, Compute())
        _, self.n_tokens, self.width = jax.eval_shape(
            lambda: tokens(self.encoder.init(jax.random.key(0)), jnp.zeros(shape), jnp.zeros(shape[:3], int))
        ).shape
        require(
            self.width % config.probe.num_heads == 0,
            f"probe.num_heads is {config.probe.num_heads}, which does not divide the encoder's width, {self.width}. "
            f"Use one of {[count for count in range(1, 33) if self.width % count == 0]}.",
        )
        return config

    def _with_data(self, config: ProbeConfig) -> ProbeConfig:
        """Turns epochs into steps, and takes the classes from the training set."""
        changes: dict[str, Any] = {}
        epoch = 0
        if self.training:
            self.n_images, self.data_fingerprint = (
                len(self.training.labelled.indices),
                self.training.dataset.fingerprint,
            )
            epoch, classes = -(-self.n_images // config.train.batch_size), self.training.dataset.classes
            if config.train.passes:
                changes |= {"train.steps": max(round(config.train.passes * epoch), 1), "train.passes": None}
            if config.mode == "train" and config.probe.classes is None:
                require(
                    len(classes) > 1,
                    f"{self.training.labelled.key} has only the class {classes[0]!r}, and a probe needs two. Name "
                    "the folder that holds one subfolder for each class, or a list of `path label`.",
                )
                changes["probe.classes"] = classes
        if config.evaluation.period is None:
            changes["evaluation.period"] = epoch
        return schema.replace(config, changes)

    def _tokens(self, config: ProbeConfig, compute: Compute) -> Tokens:
        frames = config.clips.frames_per_clip if config.media == "video" or self.encoder.takes_clips else 1
        return Tokens(self.encoder, compute, frames, bool(config.probe.time_code))

    def setup(self, config: ProbeConfig, compute: Compute, n_devices: int) -> None:
        self.config, own = config, config.probe
        require(own.classes or config.mode == "train", _NOTHING_TO_SCORE)
        require(
            compute.dtype != jnp.float16,
            "The probe computes in bf16 or fp32, not in fp16. Pass --config.compute_precision.param_dtype=fp32.",
        )
        self._check_classes()
        self.tokens = self._tokens(config, compute)
        self.classifier = AttentiveClassifier(
            own.depth, own.num_heads, len(own.classes or ()) or _ASSUMED_CLASSES, compute
        )
        self.feed = ClipFeed(self.training, config, self.pixels)
        scores_gib = 4 * config.train.micro_batch_size * own.num_heads * self.n_tokens**2 / 2**30
        is_plain = attention.for_heads(compute.attention, self.width // own.num_heads) == "xla"
        if own.depth > 1 and is_plain and scores_gib > _LARGE_SCORES_GIB:
            logger.warning(
                "Without cuDNN, attention over a sample's %d tokens takes at least %.0f GiB for each block. If memory "
                "runs out, lower train.micro_batch_size, clips.resolution or clips.frames_per_clip, or set "
                "probe.depth=1.",
                *(self.n_tokens, scores_gib),
            )

    def _check_classes(self) -> None:
        if not (known := set(self.config.probe.classes or ())):
            return
        if self.training and self.config.mode == "train":
            new = [name for name in self.training.dataset.classes if name not in known]
            require(
                not new,
                f"{self.training.labelled.key} has classes that probe.classes lacks, such as {new[:3]}. Add them "
                "there, or start afresh in another --workdir.",
            )
        if self.val:
            val = self.val.labelled.matched(self.config.probe.classes, "probe.classes")
            self._scored = val.only(fixed_sample(val.indices, self.config.evaluation.max_images))

    def init(self, key: jax.Array) -> tuple[dict[str, Tree], Tree]:
        params = sweep.initial_params(self.classifier, key, len(self.config.probe.heads), self.width)
        return {sweep.UNIT: params}, {frozen.AUX: self.encoder.init(key)}

    def initial_weights(self, shapes: Mapping[str, Any]) -> dict[str, Any]:
        return self.encoder.initial_weights()

    def optimizer(self, unit: str, params: Tree) -> sweep.SweepOptimizer:
        return sweep.SweepOptimizer(params, self.config.probe.heads, self.feed.epoch_steps, self.config.train.steps)

    def loss(
        self, params: dict[str, Tree], aux: Tree, batch_G: Group, targets: Any, keys_G: jax.Array, clock: Clock
    ) -> tuple[dict[str, jax.Array], Metrics]:
        with jax.named_scope("augment"):
            batch = self.feed.on_device({key: jax.lax.collapse(x, 0, 2) for key, x in batch_G.items()})
        tokens = self.tokens(aux[frozen.AUX], batch["clips"], batch["frames"])
        micro_batches = self.config.train.batch_size // len(tokens)
        total, metrics = sweep.loss(
            self.classifier, params[sweep.UNIT], tokens, batch["labels"], batch["weights"], micro_batches
        )
        return {sweep.UNIT: total}, metrics

    def check_group(self, group: Group) -> None:
        self._unreadable.add(group, int((group["labels"] >= 0).sum()))

    def evaluators(self) -> dict[str, Evaluator]:
        if self.val is None:
            return {}
        heads = validation.predictor(self.pixels, self.tokens, self.classifier)
        count = functools.partial(validation.count, heads, self.val, self._scored, self.config)
        return {"probe": lambda run: self._evaluate(count, run)}

    def _evaluate(self, count: Callable[[Evaluation], validation.Counts], run: Evaluation) -> Metrics:
        config, age = self.config, int(run.state.step) - self.config.train.start
        is_training = config.mode == "train"
        require(age or is_training, _NOTHING_TO_SCORE)
        counts = count(run)
        val_K = 100 * counts.correct_K / counts.scored
        train_K = sweep.training_accuracy(np.asarray(run.state.params[sweep.UNIT][sweep.TALLY], np.float64))
        if age and jax.process_index() == 0:
            table, folder = results.head_table(config.probe.heads, train_K, val_K), run.folder / "results"
            name = "probe" if is_training else "probe_eval"
            epoch, train = (age / self.feed.epoch_steps, train_K.max()) if is_training else (1, results.NOT_TRAINED)
            tables.write(folder / f"{name}_heads.csv", table)
            results.write_log(folder / f"{name}_log.csv", epoch, train, val_K.max())
            if age == config.train.steps or not is_training:
                logger.info("All heads, as in %s:\n%s", folder / f"{name}_heads.csv", results.as_text(table))
        scores = {"top1": float(val_K.max()), "top1_mean": float(val_K.mean()), "top1_min": float(val_K.min())}
        scores |= {"best_head": int(val_K.argmax()), "val_samples": counts.scored}
        if age and is_training:
            scores["train_top1"] = float(train_K.max())
        return scores | ({"val_unreadable": counts.unreadable} if counts.unreadable else {})

    def on_start(self, workdir: Path, step: int) -> None:
        own = self.config.probe
        logger.info(
            "%d heads, each on %d tokens of width %d, %s the time code. An epoch is %d steps.",
            *(len(own.heads), self.n_tokens, self.width, "with" if own.time_code else "without", self.feed.epoch_steps),
        )

    def on_finish(self, workdir: Path, evaluations: list[Metrics]) -> None:
        if evaluations:
            last = evaluations[-1]
            head = self.config.probe.heads[last["best_head"]]
            logger.info(
                "Top-1 is %.2f%% on %d samples, by head %d (lr %g, weight decay %g).",
                *(last["top1"], last["val_samples"], last["best_head"], head.lr, head.weight_decay),
            )
