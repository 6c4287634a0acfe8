"""Lengths of time, as steps or as a share of the run."""

import dataclasses
import re
import typing
from typing import Any, TypeVar

from jssl.config import schema
from jssl.errors import require

T = TypeVar("T")

# A number of steps, or a share of `train.planned_steps` such as "10%". After `resolve` it is always a number.
Duration = int | str


def resolve(config: T, total: int, path: str = "") -> T:
    """Turns every Duration in a config, at any depth, into steps."""
    node: Any = config
    if isinstance(node, dict):
        return typing.cast(T, {key: resolve(value, total, f"{path}{key}.") for key, value in node.items()})
    if not hasattr(node, "__dataclass_fields__"):
        return config
    changes: dict[str, Any] = {}
    for name, hint in typing.get_type_hints(type(node)).items():
        value = getattr(node, name)
        if value is not None and {int, str} <= set(schema.alternatives(hint)):
            changes[name] = steps(value, total, path + name)
        elif hint == tuple[Duration, ...]:
            changes[name] = tuple(steps(item, total, path + name) for item in value)
        else:
            changes[name] = resolve(value, total, f"{path}{name}.")
    return dataclasses.replace(node, **changes)


def steps(value: Duration, total: int, key: str) -> int:
    valid = value >= 0 if isinstance(value, int) else re.fullmatch(r"\d+(\.\d+)?%", value)
    require(valid, f"{key} is {value!r}, but must be a whole number of steps, 0 or more, or a share such as '10%'.")
    if isinstance(value, int):
        return value
    exact = float(value[:-1]) * total / 100
    is_period = key.endswith(("period", "every"))  # For which 0 means never.
    return max(round(exact), int(is_period and exact > 0))
