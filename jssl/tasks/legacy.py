"""The class form of a task and of its optimiser, for those tasks that are not yet records."""

import abc
import collections
import copy
import math
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jssl import schedules, task, trees
from jssl.compute import Compute
from jssl.config.run import RunConfig
from jssl.errors import require
from jssl.optim import Flat, Layer, OptimConfig, Rates, Rule
from jssl.schedules import Schedule, ScheduleConfig
from jssl.task import Clock, Evaluator, Feed, Group, Metrics, TrainState
from jssl.trees import Tree

C = TypeVar("C", bound=RunConfig)


class Task(abc.ABC, Generic[C]):
    """What is learned, and how it is scored. Methods that take arrays are pure, and run inside the jitted step.

    `targets` and `loss` see one device's share, under `shard_map`. Their weights come ready to use, except for stacked
    blocks, which a network passes through `sharding.whole` one at a time.
    """

    Config: ClassVar[type[RunConfig]]
    # Keys whose None is settled at the first start and then stored.
    settled_keys: ClassVar[tuple[str, ...]] = ()
    # Patterns of keys that must not change on resume, and the exceptions among them.
    fixed_keys: ClassVar[tuple[str, ...]] = ()
    free_keys: ClassVar[tuple[str, ...]] = ()
    # Patterns of paths in the state, such as `aux.encoder`, that training never changes.
    constants: ClassVar[tuple[str, ...]] = ()

    config: C
    feed: Feed
    n_images: int | None = None
    data_fingerprint: str | None = None
    workers: int | None = 0
    unused: tuple[str, ...] = ()  # Patterns of `unit.path` for parameters that are meant to get no gradient.

    @abc.abstractmethod
    def __init__(self, config: C, *, inputs: bool = True) -> None:
        """Opens and checks data and weights, touching no device, and completes `self.config` from them.

        With `inputs` false it must do without those that are missing: enough to compile the step, not to run it.
        """

    @abc.abstractmethod
    def setup(self, config: C, compute: Compute, n_devices: int) -> None:
        """Takes the final config, with durations in steps and sizes that fit the devices, and sets `feed`."""

    @abc.abstractmethod
    def init(self, key: jax.Array) -> tuple[dict[str, Tree], Tree]:
        """Random `params` and `aux`."""

    @abc.abstractmethod
    def optimizer(self, unit: str, params: Tree) -> Any:
        """The `optim.Optimizer` of a unit with these shapes."""

    @abc.abstractmethod
    def loss(
        self, params: dict[str, Tree], aux: Tree, batch_G: Group, targets: Any, keys_G: jax.Array, clock: Clock
    ) -> tuple[dict[str, jax.Array], Metrics]:
        """Each unit's loss, and metrics, as means over a micro-batch. `targets` is (shared, this micro-step's)."""

    def targets(self, aux: Tree, batch_AG: Group, clock: Clock) -> tuple[Any, Any]:
        """A pass without gradients over the whole batch: what all micro-steps share, and what each gets, stacked."""
        return None, None

    def after_update(self, params: dict[str, Tree], aux: Tree, applied: dict[str, jax.Array], clock: Clock) -> Tree:
        """The new `aux`. `applied` is false for a unit whose update was skipped."""
        return aux

    def at_first_step(self, aux: Tree) -> Tree:
        """The `aux` that a stage begins with, once initial or inherited weights are in place."""
        return aux

    def scheduled(self, clock: Clock) -> Metrics:
        """Scheduled values, for the log."""
        return {}

    def phase(self, step: int) -> Hashable:
        """Selects the compiled program for a step. Steps of one phase share the feed's variant."""
        return self.feed.variant(step)

    def initial_weights(self, shapes: Mapping[str, Any]) -> dict[str, Any]:
        """Sliceable tensors that replace random weights, by path in the state. `shapes` is the flat state."""
        return {}

    def evaluators(self) -> dict[str, Evaluator]:
        return {}

    def inspectors(self) -> dict[str, Evaluator]:
        """Evaluators that need no labels and take a moment, so that no checkpoint is saved for their sake.

        They run in training only, before the others, and their `keep_going` never raises.
        """
        return {}

    def check_group(self, group: Group) -> None:
        """Sees each group on the host, with its host-only keys. A UsageError saves the run and stops it."""
        return None

    def checkpoint_metadata(self) -> dict[str, Any]:
        """What readers of a checkpoint need, besides the config."""
        return {}

    def export(self, state: TrainState, directory: Path) -> None:
        """Writes the weights that users take away. All processes call it together."""
        return None

    def on_start(self, workdir: Path, step: int) -> None:
        """Called by the first process before it trains."""
        return None

    def on_finish(self, workdir: Path, evaluations: list[Metrics]) -> None:
        """Called by the first process after the last step's evaluation."""
        return None


class Optimizer:
    """The optimiser of one trainable unit. It works on flat dictionaries that hold the trainable parameters only.

    `multipliers` gives the task's own (lr, weight decay) multipliers for a path such as `blocks.3.norm1.scale`.
    """

    def __init__(
        self,
        params: Tree,
        config: OptimConfig,
        rates: Rates,
        multipliers: Callable[[str], tuple[float, float]],
        task_rules: Mapping[str, Rule],
    ) -> None:
        self.config, self.rates, self.rules = config, rates, {**task_rules, **config.rules}
        self.layers = {
            path: [
                self._layer(name, multipliers(name), math.prod(leaf.shape[trees.is_stacked(path) :]))
                for name in trees.layer_paths(path, leaf.shape)
            ]
            for path, leaf in trees.flatten(params).items()
        }
        self.trainable = [path for path, layers in self.layers.items() if not all(x.frozen for x in layers)]
        require(self.trainable, "optim.rules freezes every parameter. Leave something to train.")
        groups = sorted({layer.rules for layers in self.layers.values() for layer in layers})
        for name in config.rules:
            require(
                any(name in group for group in groups),
                f"optim.rules.{name} matches no parameter. Patterns are shell patterns over paths such as "
                f"{trees.layer_paths(self.trainable[0], (1,))[0]}.",
            )
        self._groups = {group: self._group_schedules(group) for group in groups}
        self.tx = optax.named_chain(
            ("mask", optax.stateless(lambda grads, _: self._mask(grads))),
            ("clip", optax.stateless(lambda grads, _: self._clip(grads))),
            ("adam", optax.scale_by_adam(config.adamw_beta1, config.adamw_beta2, eps=1e-8)),
            ("rates", optax.GradientTransformationExtraArgs(optax.init_empty_state, self._decay_and_scale)),
        )

    def split(self, params: Tree) -> tuple[Flat, Flat]:
        """The trainable and the frozen parameters."""
        frozen = trees.flatten(params)
        return {path: frozen.pop(path) for path in self.trainable}, frozen

    def norms(self, grads: Flat) -> dict[str, jax.Array]:
        """The gradient norm of each submodel, which is a path's first name."""
        squares = collections.defaultdict(list)
        for path, grad in self._mask(grads).items():
            squares[path.partition(".")[0]].append(jnp.square(grad).sum())
        return {name: jnp.sqrt(jnp.stack(parts).sum()) for name, parts in squares.items()}

    def scheduled(self, step: jax.Array) -> Metrics:
        return self.rule_rates(step) | {"lr": self.rates.lr(step), "wd": self.rates.weight_decay(step)}

    def rule_rates(self, step: jax.Array) -> dict[str, jax.Array]:
        """The rate under each rule alone, for the log."""
        return {f"{name}_lr": self._group_schedules((name,))[0](step) for name in self.rules}

    def _layer(self, path: str, multipliers: tuple[float, float], size: int) -> Layer:
        names = tuple(name for name, rule in self.rules.items() if trees.matches(path, rule.pattern or [name]))
        frozen = any(self.rules[name].lr == 0 or self.rules[name].lr_multiplier == 0 for name in names)
        return Layer(
            names,
            0.0 if frozen else multipliers[0],
            multipliers[1],
            size,
            frozen,
            self.rates.peak_lr * self.rates.lr_scale,
        )

    def _own(self, group: tuple[str, ...], key: str) -> tuple[str, float | ScheduleConfig | None]:
        setters = [name for name in group if getattr(self.rules[name], key) is not None]
        if any(self.rules[name].lr == 0 for name in group):
            setters = setters[:1]  # Frozen, whatever the others say.
        require(
            len(setters) < 2,
            f"The rules {' and '.join(setters)} both set {key} for some parameters. Narrow a pattern in optim.rules.",
        )
        return (f"optim.rules.{setters[0]}.{key}", getattr(self.rules[setters[0]], key)) if setters else ("", None)

    def _group_schedules(self, group: tuple[str, ...]) -> tuple[Schedule, Schedule]:
        rates, rules = self.rates, [self.rules[name] for name in group]
        base, decay, factor = rates.lr, rates.weight_decay, math.prod(rule.lr_multiplier for rule in rules)
        key, own = self._own(group, "lr")
        if isinstance(own, ScheduleConfig):
            base = own.build(rates.total_steps, key, rates.lr_scale)
        elif own is not None:
            require(rates.peak_lr > 0, f"{key} rescales the run's schedule, whose rate is 0. Give it a schedule.")
            factor *= own / rates.peak_lr
        key, own = self._own(group, "weight_decay")
        if own is not None:
            decay = own.build(rates.total_steps, key) if isinstance(own, ScheduleConfig) else schedules.constant(own)

        def lr(step: jax.Array) -> jax.Array:
            gates = ((step + 1 - int(rule.freeze_steps)) / max(int(rule.ramp_steps), 1) for rule in rules)
            return math.prod((jnp.clip(gate, 0, 1) for gate in gates), start=base(step) * factor)

        return lr, decay

    def _column(self, path: str, field: Callable[[Layer], Any], ndim: int) -> np.ndarray:
        """One value for each layer of a parameter, shaped to broadcast against it."""
        return np.array([field(layer) for layer in self.layers[path]]).reshape(-1, *[1] * (ndim - 1))

    def _mask(self, grads: Any) -> Flat:
        """Frozen blocks of a stack that is still trained must not enter the clipping norm."""
        frozen = {path: self._column(path, lambda layer: layer.frozen, grad.ndim) for path, grad in grads.items()}
        return {path: jnp.where(frozen[path], 0, grad) if frozen[path].any() else grad for path, grad in grads.items()}

    def _clip(self, grads: Any) -> Flat:
        if not self.config.clip_grad:
            return grads
        scales = {name: jnp.minimum(1, self.config.clip_grad / (n + 1e-6)) for name, n in self.norms(grads).items()}
        return {path: grad * scales[path.partition(".")[0]] for path, grad in grads.items()}

    def _decay_and_scale(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Flat, Any]:
        """Reads the schedules at the trainer's `step`, which unlike Adam's count also advances on a skipped update."""
        groups = list(self._groups)
        lrs, decays = jnp.array([[schedule(extra["step"]) for schedule in pair] for pair in self._groups.values()]).T
        scaled = {}
        for path, update in updates.items():
            group = self._column(path, lambda layer: groups.index(layer.rules), update.ndim)
            pick = int(group.flat[0]) if np.ptp(group) == 0 else group
            lr = lrs[pick] * self._column(path, lambda layer: layer.lr_multiplier, update.ndim)
            decay = decays[pick] * self._column(path, lambda layer: layer.decay_multiplier, update.ndim)
            scaled[path] = -lr * (update + decay * params[path])
        return scaled, state


class _Kind(task.TaskKind):
    def __call__(self, config: Any, inputs: bool = True) -> Any:
        return self.open.cls(config, inputs=inputs)  # type: ignore[attr-defined]


def as_kind(cls: Any) -> task.TaskKind:
    def open_inputs(config: Any, complete: bool = True) -> task.Inputs:
        opened = cls(config, inputs=complete)

        def build(config: Any, compute: Compute, n_devices: int) -> task.Task:
            own = copy.copy(opened)
            own.setup(config, compute, n_devices)
            objective = task.Objective(
                init=own.init,
                optimizer=own.optimizer,
                loss=lambda *arguments: task.Losses(*own.loss(*arguments)),
                after_update=lambda params, aux, update, clock: own.after_update(params, aux, update.applied, clock),
                scheduled=own.scheduled,
            )
            return task.Task(
                objective=objective,
                feed=getattr(own, "feed", None),  # type: ignore[arg-type]
                phase=own.phase,
                weights=task.Weights(initial=own.initial_weights, constants=own.constants),
                evaluators=own.evaluators(),
                exporter=task.Exporter(own.export, own.checkpoint_metadata()),
                hooks=task.Hooks(check_group=own.check_group, on_start=own.on_start, on_finish=own.on_finish),
            )

        return task.Inputs(
            config=opened.config,
            build=build,
            n_images=opened.n_images,
            fingerprint=opened.data_fingerprint,
            workers=opened.workers,
        )

    keys = {name: getattr(cls, name) for name in ("settled_keys", "fixed_keys", "free_keys")}
    open_inputs.cls = cls  # type: ignore[attr-defined]
    return _Kind(Config=cls.Config, open=open_inputs, **keys)
