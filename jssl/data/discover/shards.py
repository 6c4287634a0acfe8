"""Where tar, ArrayRecord, Parquet and Arrow shards keep their images and labels."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from jssl.data.config import DataConfig
from jssl.data.discover.columns import (
    MASK_HEADER,
    choose_label,
    confirm_flags,
    find_flags,
    group_kind,
    is_metadata,
    named_flags,
    require_one_image_column,
    stated_image_column,
)
from jssl.data.discover.layout import either, record_findings
from jssl.data.discover.words import role_of
from jssl.data.pixels.decode import SUFFIXES
from jssl.data.pixels.decode.base import optional
from jssl.data.sources.folder import suffix
from jssl.data.sources.index import IndexBuilder, cached_index
from jssl.data.sources.records import RecordSource, index_records
from jssl.data.sources.references import parse_reference
from jssl.data.sources.table_files import TableFile, open_table
from jssl.data.sources.tables import TableColumns, TableSource, index_tables
from jssl.data.sources.tar import LabelMembers, TarSource, finished_tars, index_tars
from jssl.errors import UsageError, require

_HEAD_ROWS = 200  # They settle which columns of a table stand for a class each.
_IMAGE_COLUMNS = ("image", "img", "jpg", "png")
_TFDS_LABEL = "image/class/label"


def open_tars(paths: Sequence[Path], config: DataConfig) -> TarSource:
    def choose_key(keys: Iterable[str]) -> str | None:
        return config.label_column or choose_label(keys, None, "")

    def build(builder: IndexBuilder) -> None:
        contents = index_tars(builder, paths, LabelMembers(config.label_column, choose_key))
        if not contents.has_labels and contents.top_folders - {""}:
            # An archive of class folders, perhaps inside one folder that holds them all.
            depth = 1 if len(contents.top_folders) == 1 else 0
            builder.relabel(lambda name: next(iter(name.split("/")[depth:-1]), None))
        record_findings(builder, has_masks=contents.has_masks)

    return finished_tars(cached_index(("tar", config.label_column, *paths), build), config.has_old_reading)


def open_records(paths: Sequence[Path], config: DataConfig) -> RecordSource:
    def build(builder: IndexBuilder) -> None:
        def choose_feature(features: Collection[str], shard: Path) -> str | None:
            name = choose_label(features, config.label_column, shard)
            name = name or (_TFDS_LABEL if _TFDS_LABEL in features else None)
            record_findings(builder, label_columns=[name] if name else [])
            return name

        index_records(builder, paths, choose_feature)

    return RecordSource(cached_index(("records", config.label_column, *paths), build))


def open_tables(paths: Sequence[Path], config: DataConfig) -> TableSource:
    def build(builder: IndexBuilder) -> None:
        columns = _table_columns(paths, config, builder)
        index_tables(builder, paths, columns)
        image, label, flags, _ = columns[0]
        record_findings(builder, image_column=image, label_columns=[label] if label else flags)

    key = "tables", config.label_column, config.image_column, config.has_old_reading, *paths
    return TableSource(cached_index(key, build))


def table_lists_files(path: Path) -> bool:
    """Whether a table has the paths of images in the place of their bytes, and so is a list."""
    file = open_table(path)
    if file.file_columns:
        return False
    first_row = next(file.rows([name for name in file.schema.names if name not in file.feature_columns]), ())
    return any(suffix(cell) in SUFFIXES or parse_reference(cell) for cell in first_row)


def _table_columns(paths: Sequence[Path], config: DataConfig, builder: IndexBuilder) -> list[TableColumns]:
    """What each file's columns hold. The first file proposes the 0/1 columns, and any file can refute them."""
    found: list[TableColumns] = []
    proposed: list[str] = []
    for path in paths:
        builder.watch(path)
        file = open_table(path)
        pictures = file.file_columns + [name for name in file.grid_columns if role_of(name) in ("mask", "depth")]
        others = [name for name in file.schema.names if name not in pictures]
        image = _image_column(file, path, config)
        if found and image != found[0].image:
            raise UsageError(f"{path} has other columns than {paths[0]}. Give them as separate sources.")
        named = named_flags(others, config.label_column, path)
        label = None if named else _label_column(file, others, path, config, [] if found else builder.notes)
        if not found:
            record_findings(builder, has_masks=len(pictures) > 1)
            proposed = [] if label else named or _flag_columns(file, others)
        flags = [] if label else [name for name in proposed if name in others]
        if flags and not confirm_flags(flags, file.rows(flags), config.label_column, path, builder.notes):
            proposed = flags = []
            found = [columns._replace(flags=[]) for columns in found]
            del builder.notes[:-1]  # Earlier files said otherwise.
        found.append(TableColumns(image, label, flags, others))
    return found


def _label_column(file: TableFile, others: list[str], path: Path, config: DataConfig, notes: list[str]) -> str | None:
    """The column that is stated or headed as labels, or else the only one for which the hub names classes."""
    if config.has_old_reading:
        return choose_label(file.schema.names, config.label_column, path)
    if label := choose_label(others, config.label_column, path):
        return label
    declared = [name for name in others if file.class_names(name) and not (is_metadata(name) or group_kind(name))]
    if len(declared) > 1:
        notes.append(f"several columns hold classes; choose with {either('data.label_column', declared)}")
    return declared[0] if len(declared) == 1 else None


def _flag_columns(file: TableFile, others: list[str]) -> list[str]:
    types = optional("pyarrow.types", "Reading Parquet or Arrow")
    names = [field.name for field in file.schema if field.name in others and not types.is_nested(field.type)]
    rows = itertools.islice(file.rows(names), _HEAD_ROWS)
    return find_flags(dict(zip(names, zip(*rows, strict=True), strict=False)))


def _image_column(file: TableFile, path: Path, config: DataConfig) -> str:
    found = file.file_columns
    headers = file.schema.names
    require(
        found, f"{path} has no column of image bytes among: {', '.join(headers)}. Save it with the images embedded."
    )
    if config.image_column:
        stated = stated_image_column(headers, config.image_column, path)
        require(
            stated in found, f"{stated!r} in {path} holds no image bytes. Set {either('data.image_column', found)}."
        )
        return stated
    found = [name for name in found if not MASK_HEADER.fullmatch(name)] or found
    if not config.has_old_reading:
        found = [name for name in found if role_of(name) not in ("mask", "depth")] or found
    found = [name for name in found if name.lower() in _IMAGE_COLUMNS] or found
    if not config.has_old_reading:
        require_one_image_column(found, path)
    return found[0]
