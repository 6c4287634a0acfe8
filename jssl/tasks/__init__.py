"""What can be trained, by the name in a config's `task` key."""

import pkgutil
from collections.abc import Mapping

from jssl.config.run import RunConfig
from jssl.errors import UsageError, require
from jssl.task import Task

TASKS = {
    "dino": "jssl.tasks.dino.task:DinoTask",
    "knn": "jssl.tasks.scoring.knn:KnnTask",
    "logreg": "jssl.tasks.scoring.logreg:LogregTask",
    "linear": "jssl.tasks.scoring.linear:LinearTask",
    "probe": "jssl.tasks.probe.task:ProbeTask",
    "flow": "jssl.tasks.flow.task:FlowTask",
}


def task_class(name: object) -> type[Task]:
    """A task by its name, or by its import path, `module:Class`."""
    try:
        found = pkgutil.resolve_name(TASKS.get(str(name), str(name))) if name in TASKS or ":" in str(name) else None
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import the task {name}: {error}. Correct the `task` key.") from error
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UsageError(
            f"The config's `task` is {name!r}, but must be one of {', '.join(TASKS)}. "
            "Build your config on a shipped one: jssl.base_config('vitl')."
        )
    return found


def load_config(name: str, overrides: Mapping[str, str], *, quiet: bool = False) -> tuple[type[Task], RunConfig]:
    """Reads a config of one stage, applies the overrides, and checks the result."""
    from jssl.run import stages  # Which needs `task_class`.

    first, *others = stages.load(name, overrides, quiet=quiet)
    require(
        not others,
        f"{name} has the stages {', '.join(stage.name for stage in (first, *others))}. Choose one, as in "
        f"--config.stage_order={first.name}.",
    )
    return first.task, first.config
