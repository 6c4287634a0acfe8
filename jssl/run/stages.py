"""Reads a config into its stages. An ordinary config is one stage, without a name.

A staged config has `stages`, whole configs by name, and `stage_order`. Its other keys hold for every stage.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jssl import trees
from jssl.config import links, loading, schema
from jssl.config.run import RunConfig
from jssl.errors import UsageError, require
from jssl.task import Task
from jssl.tasks import task_class
from jssl.tasks.dino import reference_yaml
from jssl.tasks.dino.config import merged

_RESERVED = "checkpoints", "export", "previous", "smoke"  # Stages are folders, and these are in use.


class Stage(NamedTuple):
    name: str
    task: type[Task]
    config: RunConfig

    def links(self) -> dict[str, links.Link]:
        flat = trees.flatten(schema.to_plain(self.config))
        return {key: link for key, value in flat.items() if (link := links.parse(value))}


def read(name: str, *, quiet: bool = False) -> ConfigDict:
    """A Python config, a shipped one, or a YAML file of the reference."""
    if reference_yaml.is_yaml(name):
        return ConfigDict(reference_yaml.read(Path(name), quiet), type_safe=False)
    return loading.read(name)


def load(name: str, overrides: Mapping[str, str], *, quiet: bool = False) -> list[Stage]:
    """The stages that are to run, in order, with the overrides applied and checked."""
    values = read(name, quiet=quiet).to_dict()
    if reference_yaml.is_yaml(name) and not {"train.steps", "train.passes"} & overrides.keys():
        # The reference counts from the file's own length, even when it resumes a shorter run.
        values["train"]["planned_steps"] = values["train"]["planned_steps"] or values["train"]["steps"]
    if "stages" in values:
        return _split(values, dict(overrides))
    stage = _build("", values, overrides)
    for key, link in stage.links().items():
        raise UsageError(f"{key} names the stage {link.stage}, but {name} has no stages. Give a path.")
    return [stage]


def _build(name: str, values: dict[str, Any], overrides: Mapping[str, str]) -> Stage:
    task = task_class(overrides.get("task", values.get("task")))
    # An override holds for every student of a multi-distillation, as it does for every stage.
    students = (values.get("multidistillation") or {}).get("students") or {}
    for student, own in students.items():
        if isinstance(own, dict):
            students[student] = trees.unflatten({k: v for k, v in trees.flatten(own).items() if k not in overrides})
    if "train.steps" in overrides:
        overrides = {"train.passes": "None", **overrides}  # Or a config sized in passes would ignore it.
    loading.apply_overrides(task.Config, values, overrides)
    return Stage(name, task, schema.build(task.Config, values))


def _split(values: dict[str, Any], overrides: dict[str, str]) -> list[Stage]:
    given = schema.convert(dict[str, dict[str, Any]], values.pop("stages"), "stages")
    order = schema.convert(tuple[str, ...], values.pop("stage_order", ()), "stage_order")
    require(
        order and sorted(order) == sorted(given) and all(_is_valid(name) for name in order),
        f"stage_order must name each of the stages ({', '.join(given)}) once. Names are made of letters, digits and _, "
        f"and cannot be {', '.join(_RESERVED)}.",
    )
    chosen = re.findall(r"\w+", overrides.pop("stage_order")) if "stage_order" in overrides else list(order)
    require(
        chosen and chosen == [name for name in order if name in chosen],
        f"stage_order is {','.join(chosen)}, but must be some of {','.join(order)}, in that order.",
    )
    for key in overrides:
        require(
            not key.startswith("stages") or any(key.startswith(f"stages.{name}.") for name in order),
            f"Unknown config key {key}. The stages are {', '.join(order)}: write stages.{order[-1]}.KEY.",
        )
    stages: dict[str, Stage] = {}
    for name in order:
        # What is given for all stages does not cut the links between them, and only the first can have a forerunner.
        kept = [key for key, value in trees.flatten(given[name]).items() if links.parse(value)]
        kept += ["checkpointing.resume_from"] * (name != order[0])
        shared = trees.unflatten({key: value for key, value in trees.flatten(values).items() if key not in kept})
        own = {key: text for key, text in overrides.items() if not key.startswith("stages.") and key not in kept}
        prefix = f"stages.{name}."
        own |= {key.removeprefix(prefix): text for key, text in overrides.items() if key.startswith(prefix)}
        try:
            stage = _build(name, merged(given[name], shared), own)
        except UsageError as error:
            raise UsageError(f"Stage {name}: {error}") from error
        for key, link in stage.links().items():
            require(link.stage in stages, f"{key} of stage {name} names {link.stage}, which is not an earlier stage.")
            if link.at is not None:
                stages[link.stage] = _keeping(stages[link.stage], link)
        stages[name] = stage
    return [stages[name] for name in chosen]


def _is_valid(name: str) -> bool:
    return bool(re.fullmatch(r"\w+", name, re.ASCII)) and name not in _RESERVED


def _keeping(stage: Stage, link: links.Link) -> Stage:
    """Saves the checkpoint that a later stage will ask for, and protects it from pruning."""
    steps = tuple(dict.fromkeys((*stage.config.checkpointing.keep_steps, link.at)))
    return stage._replace(config=schema.replace(stage.config, {"checkpointing.keep_steps": steps}))
