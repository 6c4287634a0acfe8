"""The `data` and `masks` sections."""

import math
from typing import Literal

from jssl.config.policy import Fixed
from jssl.config.schema import settings
from jssl.data.pixels.values import Planes
from jssl.errors import require

Preset = Literal["ade20k", "voc", "cityscapes", "nyu"]
ListSeparator = Literal["comma", "semicolon", "tab", "bar", "colons", "space", "words", "line"]

# The values of `data.split_by` that name no column.
NO_COLUMN = "none"
BY_IMAGE = "image"
# The value of `data.label_column` that names none.
FOLDER_LABELS = "folder"


@settings
class DataConfig:
    path: str | tuple[str, ...] = ""  # One source, or a list of them. FILE.py:NAME names a source of your own.
    weights: tuple[float, ...] | None = None  # Each source's fraction of the samples. None: by size.
    # Processes that read data, for each training process. None: from the cores that it may use. 0: it reads for itself.
    workers: int | None = None
    max_unreadable: float = 0.1  # The run stops once more than this fraction of the samples cannot be read.
    max_pixels: int = 200_000_000  # Larger images count as unreadable, and are not decoded.
    # The column, feature or array that holds the labels, or 0/1 columns with commas between them. "folder": the
    # subfolders are the classes, whatever a metadata.csv says. None: found by name.
    label_column: str | None = None
    # Whether an image may have several labels, as in `cloud|water`. If not, such images are not scored, and
    # `apple pie` is one class even beside `apple` and `pie`. None: as found.
    multi_label: bool | None = None
    # The column of a list, or of Parquet or Arrow, that holds the images, by name or by number from 1. None: found.
    image_column: str | None = None
    # What separates a list's columns. "colons" is `::`, "space" splits after the path only, "words" at every space,
    # and "line" nowhere. None: the one by which most rows name a file.
    list_separator: ListSeparator | None = None
    # The folder at which a list's relative paths start, itself from the list's folder. None: the list's own or, if the
    # files are not there, a folder above, below or beside it that has them.
    list_root: str | None = None
    # Whether the top folders are splits, with the classes below them. None: if they are named like train and test.
    split_folders: Fixed[bool | None] = None
    # The column whose images stay on one side of a split, or several with commas between them. None: those that name
    # a patient, subject, case, slide, scene or video. "none": no column. "image": not even a file's windows, a video's
    # clips or copies by name stay together, which flatters a score.
    split_by: Fixed[str | None] = None
    split_seed: Fixed[int] = 0  # Draws the images that are held out of a set that has no validation part.
    # The rules by which files are read and split. A stored run keeps its own, and so its images, values and classes.
    # Those of version 1 let patients and copies lie on both sides.
    split_version: Fixed[int] = 3
    # Whether files that are named as masks are left out of the images. None: if they also look like masks.
    drop_masks: bool | None = None
    channels: int | None = None  # The number of channels that every image is brought to. None: from a sample.
    # The type that every image's pixels are brought to. None: from a sample.
    dtype: Literal["uint8", "uint16", "int16", "float32"] | None = None
    # Marks missing pixels, as NaN always does. None: the file's tag, or a usual mark such as -9999.
    nodata: float | None = None
    # The bands to read, in this order: numbers from 1, or names such as B04. None: all.
    bands: tuple[int | str, ...] | None = None
    # What to take from a z-stack: its middle plane, the maximum over its planes, or every plane and time as a band.
    planes: Planes = "middle"
    # The values of black and white in images of more than 8 bits, for an encoder of pictures. None: from a sample.
    value_range: tuple[float, float] | None = None
    # The side of the windows that scenes and slides are cut into. None: whole images, and a slide or a large GeoTIFF
    # is refused. 0: those too are taken whole.
    window_size: int | None = None
    # The size of a window's pixels: in micrometres for slides, in the CRS's units for GeoTIFFs. 0: each file's own.
    # None: the same, but a classifying probe takes that of its encoder's training.
    pixel_size: float | None = None
    window_min_usable: float = 0.5  # The least fraction of a window that must be data, or in a slide tissue.
    # Whether pale and black pixels of 8-bit RGB files count as empty glass. "auto": in bright slides.
    window_tissue: Literal["auto", "on", "off"] = "auto"
    # With "area" training draws all windows equally often, and with "files" all files.
    window_balance: Literal["area", "files"] = "area"

    @property
    def has_old_splits(self) -> bool:
        """Whether the run began under the first rules for splits, and so keeps its images and its scores."""
        return self.split_version == 1

    @property
    def has_old_reading(self) -> bool:
        """Whether the run began before the third rules, and so keeps its images, values and classes."""
        return self.split_version < 3

    def __post_init__(self) -> None:
        require(self.split_version in (1, 2, 3), f"data.split_version is {self.split_version}, but must be 1, 2 or 3.")
        require(self.split_seed >= 0, f"data.split_seed is {self.split_seed}, but must be 0 or more.")
        require(self.split_by != "", f"data.split_by is empty. Name a column, or set it to {NO_COLUMN}.")
        require(
            not self.has_old_splits or (self.split_by is None and not self.split_seed),
            "This run keeps the split that it began with, by data.split_version=1. To set data.split_by or "
            "data.split_seed, start afresh in another --workdir.",
        )
        size = self.window_size
        pixel = self.pixel_size
        require(not size or size >= 8, f"data.window_size is {size}, but must be 8 or more, 0 or None.")
        require(not pixel or 0 < pixel < math.inf, f"data.pixel_size is {pixel}, but must be positive, 0 or None.")
        require(not pixel or size, "data.pixel_size is the scale of windows. Set data.window_size too, or neither.")
        for key, fraction in (("window_min_usable", self.window_min_usable), ("max_unreadable", self.max_unreadable)):
            require(0 <= fraction <= 1, f"data.{key} is {fraction}; use a fraction in [0, 1].")
        require(self.workers is None or self.workers >= 0, f"data.workers is {self.workers}, but must be 0 or more.")
        require(self.max_pixels > 0, f"data.max_pixels is {self.max_pixels}, but must be positive.")
        require(self.channels is None or self.channels > 0, f"data.channels is {self.channels}, but must be positive.")
        if self.bands is not None:
            # The command line gives B04,B03,B02 as one text.
            bands = [part.strip() for band in self.bands for part in str(band).split(",")]
            object.__setattr__(self, "bands", tuple(int(band) if band.isdecimal() else band for band in bands))
            require(
                self.bands and all(band if isinstance(band, str) else band > 0 for band in self.bands),
                f"data.bands is {self.bands}, but must list bands by name, or by number counting from 1.",
            )
        require(
            self.value_range is None or self.value_range[0] < self.value_range[1],
            f"data.value_range is {self.value_range}, but must be the value of black, then a higher one for white.",
        )
        if self.weights is not None:
            sources = 1 if isinstance(self.path, str) else len(self.path)
            require(
                len(self.weights) == sources and all(weight > 0 for weight in self.weights),
                f"data.weights is {self.weights}, but needs one positive number per source in data.path ({sources}).",
            )


@settings
class MasksConfig:
    # A CSV of name,colour or name,value. None: the classes are the labels that the masks of both sets hold.
    classes: str | None = None
    # The values, colours (#RRGGBB) or class names that are not scored. None: 255 and 65535, unless they are white
    # among greys such as 0 and 128.
    ignore: tuple[int | str, ...] | None = None
    # Makes two classes, the second from this value up: 128 for binary JPEGs, 1 for one id an object. None: off.
    threshold: float | None = None
    # The classes and rules of a public set. "auto": as its files show.
    preset: Literal["auto", "none", "ade20k", "voc", "cityscapes", "nyu"] = "auto"
    train_path: str | None = None  # The masks of the training images, if they lie elsewhere. None: found by name.
    val_path: str | None = None  # The masks of the validation images, if they lie elsewhere. None: found by name.
    column: str | None = None  # The column of a list, Parquet or Arrow with the masks. None: found by its header.
    # The stored units in a metre of depth, such as 256 for KITTI. None: 1000 for whole numbers, and 1 for floats.
    depth_scale: float | None = None

    def __post_init__(self) -> None:
        for key, value in (("threshold", self.threshold), ("depth_scale", self.depth_scale)):
            require(value is None or value > 0, f"masks.{key} is {value}, but must be positive, or None.")
