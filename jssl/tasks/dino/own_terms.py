"""The loss terms that the config names under `losses`."""

import functools
from typing import Any

import jax

from jssl import api
from jssl.api import LossTerm, StudentPass, TeacherPass, WholeBatch
from jssl.errors import require
from jssl.schedules import ScheduleConfig
from jssl.task import Metrics
from jssl.tasks.dino.config import DinoConfig, LossTermConfig
from jssl.tasks.encoder import checked
from jssl.trees import Tree


def own_terms(config: DinoConfig, backbone: api.Backbone) -> dict[str, LossTerm]:
    return {name: _term(name, own, backbone, config.train.steps) for name, own in sorted(config.losses.items())}


def _term(name: str, config: LossTermConfig, backbone: api.Backbone, steps: int) -> LossTerm:
    """The user's term, with each of its functions checked, and with its weight from the config."""
    code, factor = config.code(name), config.weight
    term: Any = checked.make(code, LossTerm, backbone, config.options)
    call = functools.partial(checked.call, code)
    schedule = factor.build(steps, f"losses.{name}.weight") if isinstance(factor, ScheduleConfig) else lambda _: factor
    require(not term.update or term.state is not None, f"{code} has an update, but no state. Give its first value.")

    def loss(student: StudentPass) -> tuple[jax.Array, Metrics]:
        value, metrics = checked.loss(code, call(term.loss, student))
        return value, {f"{name}_loss": value} | {f"{name}_{key}": x for key, x in metrics.items()}

    def weight(step: jax.Array) -> jax.Array:
        return (call(term.weight, step) if callable(term.weight) else term.weight) * schedule(step)

    def init(key: jax.Array) -> Tree:
        return checked.arrays(code, call(term.init, key), "the result of init", "float32")

    def targets(teacher: TeacherPass) -> Tree:
        kept, groups = call(term.targets, teacher), len(teacher.features.cls)
        require(
            all(getattr(x, "shape", ())[:1] == (groups,) for x in jax.tree.leaves(kept)),
            f"{code}: every target must be an array that keeps the first axis, of the groups. Means over that axis "
            "belong in `statistics`.",
        )
        return kept

    def statistics(batch: WholeBatch) -> Tree:
        return call(term.statistics, batch)

    def update(state: Tree, found: Tree) -> Tree:
        new = checked.arrays(code, call(term.update, state, found), "the result of update")
        before, after = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree) for tree in (state, new))
        require(before == after, f"{code}: update must keep the state's form, {before}, but gives {after}.")
        return new

    given = {"init": init, "targets": targets, "statistics": statistics, "update": update}
    optional: Any = {key: function for key, function in given.items() if getattr(term, key)}
    state = None if term.state is None else checked.arrays(code, term.state, "the state")
    return LossTerm(loss=loss, weight=weight, state=state, **optional)
