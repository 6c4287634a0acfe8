"""Finds the weights that a run has left in its work folder: the EMA teacher of a checkpoint, or an export."""

import functools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jssl import trees
from jssl.config import schema
from jssl.errors import UsageError, require
from jssl.trainer import checkpoint
from jssl.weights import native
from jssl.weights.model import ModelSpec, Weights, check_tensors, shapes
from jssl.weights.tensors import Box, Lazy, Shape, Tensor

log = logging.getLogger(__name__)

BEST = "best"


def resolve(path: Path, selectors: Sequence[str]) -> Weights | Path:
    """A checkpoint's weights, or else the folder of a run's newest export, or else `path` itself."""
    names = [selector for selector in selectors if selector != BEST]
    if directory := checkpoint.locate(path):
        return _read_checkpoint(_best(path, directory, names) if BEST in selectors else directory, names)
    require(BEST not in selectors, f"{path} is not a work folder with checkpoints, so it has no best. Leave out :best.")
    exports = path if path.name == "export" else path / "export"
    steps = [step for step in exports.glob("*") if step.name.isdecimal() and any(step.glob("[!.]*"))]
    path = max(steps, key=lambda step: int(step.name), default=path)
    students = sorted(file.parent.name for file in path.glob(f"[!.]*/{native.FILE}"))
    if students and path.name.isdecimal():
        return path / _choose(students, names, path)
    require(not names, f"{path} has no students to choose from. Leave out :{':'.join(names)}.")
    return path


def _choose(students: Sequence[str], names: Sequence[str], path: Path) -> str:
    chosen = names or students
    require(
        len(chosen) == 1 and chosen[0] in students,
        f"{path} holds {', '.join(students)}. After a colon, a source takes `best` or one of those names, as in "
        f"SOURCE:{students[0]}.",
    )
    return chosen[0]


def _encoder(directory: Path, metadata: dict[str, Any], names: Sequence[str]) -> str:
    require(metadata.get("encoders"), f"The checkpoint {directory} holds no encoder. Name a DINO run instead.")
    return _choose(sorted(metadata["encoders"]), names, directory)


def _best(path: Path, newest: Path, names: Sequence[str]) -> Path:
    """By the first metric of `checkpointing.best`; with several students, by the first that names the student."""
    require(path != newest, f"{path} is one checkpoint. Put :best after the work folder.")
    metadata = checkpoint.read_metadata(newest)
    student, listing = _encoder(newest, metadata, names), newest.with_name("best.json")
    try:
        best = json.loads(listing.read_bytes()) if listing.exists() else {}
    except ValueError as error:
        raise UsageError(f"{listing} is damaged. Name a checkpoint in {listing.parent} instead.") from error
    metrics = [metric for metric in best if len(metadata["encoders"]) == 1 or student in metric.split("/")]
    require(
        metrics,
        f"{path} has no best checkpoint. A run keeps one if it is evaluated and checkpointing.best names a metric, "
        "such as knn_top1:max. Leave out :best for the newest.",
    )
    directory = checkpoint.locate(newest.with_name(str(best[metrics[0]]["step"])))
    if directory is None:
        raise UsageError(f"The best checkpoint of {path}, step {best[metrics[0]]['step']}, has been deleted.")
    return directory


def _read_checkpoint(directory: Path, names: Sequence[str]) -> Weights:
    metadata = checkpoint.read_metadata(directory)
    encoder = metadata["encoders"][_encoder(directory, metadata, names)]
    spec, prefix = schema.build(ModelSpec, encoder["spec"]), encoder["prefix"] + "."
    log.info("Using the teacher of %s", directory)
    read_whole = functools.lru_cache(maxsize=1)(lambda path: checkpoint.read_part(directory, path, ()))

    def describe(path: str, shape: Shape) -> Tensor:
        def read(box: Box) -> np.ndarray:
            # A stored chunk spans all blocks, so a reader that goes block by block would unpack it once for each.
            if trees.is_stacked(path) and box[0] != slice(0, shape[0]):
                return read_whole(path)[box]
            return checkpoint.read_part(directory, path, box)

        return Lazy(shape, read)

    tensors = {
        path.removeprefix(prefix): describe(path, tuple(shape))
        for path, (shape, _) in metadata["arrays"].items()
        if path.startswith(prefix)
    }
    check_tensors(tensors, shapes(spec), directory)
    return Weights(spec, tensors)
