"""Opens the columns that guides and the user's terms read, and settles what the config leaves to the data."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jssl.config import schema
from jssl.data import Dataset, fields
from jssl.data.fields import Cells, Field, Kind
from jssl.data.sources.base import find_column
from jssl.errors import UsageError, require
from jssl.tasks.dino.config import DinoConfig
from jssl.tasks.dino.guide_config import GuideConfig
from jssl.tasks.dino.guides import Guide

logger = logging.getLogger(__name__)

FIXED_KEYS = "guides.*.column", "guides.*.method", "guides.*.use_bce"
_ASSUMED_CLASSES = 1000


class Metadata(NamedTuple):
    guides: dict[str, Guide]
    of_terms: dict[str, list[Field]]  # By the name of the user's term.

    @classmethod
    def open(cls, config: DinoConfig, dataset: Dataset | None) -> "Metadata":
        """Without training data, sizes are assumed for a plan, and an evaluation does without the guides."""
        dataset, guides, of_terms = dataset if config.data.path else None, {}, {}
        cells = functools.cache(functools.partial(Cells, dataset)) if dataset else None
        for name, own in sorted(config.guides.items()):
            if own.loss_weight and (dataset or config.mode == "train"):
                columns = _columns(own.column or name, dataset.columns if dataset else ())
                with _blamed(f"guides.{name}"):
                    guides[name] = _open_guide(own, columns, cells) if cells else _assume_guide(own, columns)
                logger.info("guides.%s: %s.", name, _describe(guides[name], len(dataset) if dataset else None))
        for name, term in config.losses.items():
            wanted: list[tuple[str, Kind]] = [(column, "classes") for column in term.classes or ()]
            wanted += [(column, "numbers") for column in term.numbers or ()]
            with _blamed(f"losses.{name}"):
                of_terms[name] = [cells(x).read(kind) if cells else _assume(x, kind, None) for x, kind in wanted]
        opened = cls(guides, of_terms)
        if dataset:
            dataset.carry(field.column for field in opened.fields)
        return opened

    @property
    def fields(self) -> list[Field]:
        lists = *(guide.fields for guide in self.guides.values()), *self.of_terms.values()
        return list({field.key: field for own in lists for field in own}.values())

    def fingerprint(self, of_images: str | None) -> str | None:
        if not (of_images and self.fields):
            return of_images
        read = sorted((field.key, field.names, field.digest) for field in self.fields)
        return hashlib.sha256(ascii((of_images, read)).encode()).hexdigest()[:32]


@contextlib.contextmanager
def _blamed(key: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from error


def _columns(given: str | tuple[str, ...], known: Sequence[str]) -> tuple[str, ...]:
    """The command line gives lat,lon as one text."""
    if isinstance(given, tuple):
        return given
    return (given,) if find_column(known, given) else tuple(part.strip() for part in given.split(","))


def _with_method(config: GuideConfig, columns: Sequence[str], are_measurements: Callable[[], bool]) -> GuideConfig:
    is_vector = len(columns) > 1
    if config.method is None:
        has_bounds = config.output_min or config.output_max or config.output_activation != "none"
        is_regression = not config.use_bce and (is_vector or has_bounds or are_measurements())
        config = dataclasses.replace(config, method="regression" if is_regression else "classification")
    config = dataclasses.replace(config, use_bce=config.use_bce and config.method == "classification")
    require(
        not is_vector or config.use_bce or config.method == "regression",
        f"An image's class is in one column, but {len(columns)} are named. Give each a guide of its own, or set "
        "use_bce=True for columns of 0 and 1, or method=regression for numbers.",
    )
    return config


def _open_guide(config: GuideConfig, columns: Sequence[str], cells: Callable[[str], Cells]) -> Guide:
    first = cells(columns[0])
    config = _with_method(config, columns, first.are_measurements)
    kind: Kind = "numbers" if config.method == "regression" else "classes"
    if config.use_bce:
        kind = "numbers" if len(columns) > 1 or first.are_flags() else "tags"
        for column in columns if kind == "numbers" else ():
            require(cells(column).are_flags(), f"With use_bce, the column {column!r} must hold only 0 and 1.")
    return _with_bounds(Guide(config, tuple(cells(column).read(kind) for column in columns)))


def _assume_guide(config: GuideConfig, columns: Sequence[str]) -> Guide:
    config = _with_method(config, columns, bool)
    if len(columns) > 1:
        return _with_bounds(Guide(config, tuple(_assume(column, "numbers", 1) for column in columns)))
    kind: Kind = "numbers" if config.method == "regression" else "tags" if config.use_bce else "classes"
    size = config.n_outputs or len(config.output_min or config.output_max or ())
    return _with_bounds(Guide(config, (_assume(columns[0], kind, size),)))


def _assume(column: str, kind: Kind, size: int | None) -> Field:
    return fields.assumed(column, kind, size or (1 if kind == "numbers" else _ASSUMED_CLASSES))


def _with_bounds(guide: Guide) -> Guide:
    if guide.config.method != "regression":
        return guide
    count, bounds = guide.n_outputs, {}
    for key, extreme in ("output_min", "low"), ("output_max", "high"):
        given = getattr(guide.config, key) or tuple(x for field in guide.fields for x in getattr(field, extreme))
        require(len(given) in (1, count), f"{key} has {len(given)} values. Give one, or one for each of {count}.")
        bounds[key] = given * (count // len(given))
    spans = [high - low for low, high in zip(*bounds.values(), strict=True)]
    # A bound that is given must suit the other, unless that one is only assumed.
    is_checked = (any if guide.fields[0].n_known else all)((guide.config.output_min, guide.config.output_max))
    require(
        not is_checked or min(spans) > 0,
        f"Its numbers would be scaled from {bounds['output_min']} to {bounds['output_max']}. Put output_min below "
        "output_max.",
    )
    return Guide(schema.replace(guide.config, bounds), guide.fields)


def _describe(guide: Guide, n_images: int | None) -> str:
    config, count = guide.config, guide.n_outputs
    noun = "number" + "s" * (count > 1) if config.method == "regression" else "tags" if config.use_bce else "classes"
    columns = ", ".join(field.column for field in guide.fields)
    text = f"{'hides' if config.grl else 'learns'} {columns} ({config.method}, {count:,} {noun})"
    if n_images is None:
        return f"{text}. Without the data, that count is assumed, and n_outputs sets it"
    known = min(field.n_known for field in guide.fields)
    text += f", which {'at most ' * (len(guide.fields) > 1)}{known:,} of {n_images:,} images have"
    return text if config.n_outputs in (None, count) else f"{text}. The data overrules n_outputs={config.n_outputs}"
