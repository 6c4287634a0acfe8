"""The checkpoint format, and reading it.

`checkpoints/<step>/` appears by a rename when it is complete. It holds `state/` (orbax: the state's arrays by dotted
path), `meta/` (JSON: format version, config, the arrays' shapes) and `sizes.json`, which exposes a truncated file.
"""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jssl.errors import UsageError, require

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SIZES = "sizes.json"
_METADATA = Path("meta", "metadata")


class DamagedCheckpoint(UsageError):
    pass


def steps(folder: Path) -> list[int]:
    """The committed steps in a `checkpoints/` folder, oldest first."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal() and path.is_dir())


def file_sizes(directory: Path) -> dict[str, int]:
    files = (path for name in ("state", "meta") for path in (directory / name).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.stat().st_size for path in files}


def damage(directory: Path) -> str | None:
    """What is visibly wrong with a checkpoint, if anything."""
    try:
        json.loads((directory / _METADATA).read_bytes())
        expected = json.loads((directory / SIZES).read_bytes())
    except (FileNotFoundError, ValueError):
        return f"{_METADATA} or {SIZES} is missing or is not JSON"
    found = file_sizes(directory)
    for name, size in expected.items():
        if found.get(name) != size:
            return f"{name} has {found.get(name, 0)} of its {size} bytes"
    return None


def locate(path: Path) -> Path | None:
    """A checkpoint itself, or the newest intact one of a work folder. None if `path` is neither."""
    if (path / "state").is_dir() and (path / "meta").is_dir():
        if problem := damage(path):
            raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {problem}. Use an earlier one.")
        return path
    folder = path if path.name == "checkpoints" and not (path / "checkpoints").is_dir() else path / "checkpoints"
    for step in reversed(steps(folder)):
        if not (problem := damage(folder / str(step))):
            return folder / str(step)
        logger.warning("Passing over the damaged checkpoint %s: %s.", folder / str(step), problem)
    return None


def read_metadata(directory: Path) -> dict[str, Any]:
    metadata: dict[str, Any] = json.loads((directory / _METADATA).read_bytes())
    require(
        metadata.get("format_version") == FORMAT_VERSION,
        f"{directory} has checkpoint format {metadata.get('format_version')}, and this jssl reads format "
        f"{FORMAT_VERSION}. Upgrade jssl.",
    )
    return metadata


def read_arrays(directory: Path, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the named arrays into the shardings that `shapes` carry, or as numpy arrays where they carry none."""

    def how(shape: Any) -> ocp.RestoreArgs:
        if getattr(shape, "sharding", None) is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=shape.sharding, global_shape=shape.shape)

    arguments = ocp.args.PyTreeRestore(
        dict(shapes), restore_args={path: how(shape) for path, shape in shapes.items()}, partial_restore=True
    )
    try:
        return dict(ocp.PyTreeCheckpointHandler().restore(epath.Path(directory.absolute() / "state"), args=arguments))
    except Exception as error:  # Orbax and tensorstore report bad bytes through many types, plain Exception too.
        cause = root_cause(error)
        if cause.startswith(("DATA_LOSS", "OUT_OF_RANGE")) or "decod" in cause.lower():
            raise DamagedCheckpoint(f"The checkpoint {directory} is damaged ({cause}). Use an earlier one.") from error
        raise


def root_cause(error: BaseException) -> str:
    """The first line of the innermost error, without tensorstore's trail of source files."""
    while error.__cause__:
        error = error.__cause__
    if reason := re.search(r"\[OS error \d+: (.*?)\]", str(error)):
        return reason[1]
    return str(error).partition("\n")[0].partition(" [source locations")[0][:400] or type(error).__name__
