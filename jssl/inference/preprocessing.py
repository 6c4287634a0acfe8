"""How an encoder's weights say that images are cut and resized. Nothing here depends on the other images of a call."""

import dataclasses

from jssl.data import DataConfig
from jssl.data.feeds.evaluation import StoredResize
from jssl.data.windows import Shrinking
from jssl.weights.model import ModelSpec


def stored_transform(spec: ModelSpec, size: int | None) -> StoredResize:
    """Returns the weights' test transform. `size` replaces its crop, and the resize keeps its proportion to that."""
    size = size or spec.crop_size
    resize_size = round(size * spec.resize_size / spec.crop_size)
    return StoredResize(resize_size, size, spec.resize_mode, spec.interpolation, spec.aspect)


def window_options(
    config: DataConfig, window_size: int | None, pixel_size: float | None, transform: StoredResize, spec: ModelSpec
) -> tuple[DataConfig, Shrinking]:
    """Returns what `open_dataset` needs to show images to this encoder.

    Without a `window_size`, slides and large GeoTIFFs get the windows of training, or else windows that need no
    resizing. 0 takes them whole.
    """
    own_window = transform.resize_size
    if spec.window_size:
        own_window = round(spec.window_size * transform.side / spec.crop_size)
    if window_size is None and pixel_size:
        window_size = own_window
    pixel_size_given = pixel_size or None
    pixel_size = stored_pixel_size(spec, pixel_size)
    config = dataclasses.replace(
        config, window_size=window_size, pixel_size=pixel_size if window_size else pixel_size_given
    )
    return config, Shrinking(transform.side, own_window, pixel_size, knows_windows=spec.window_size is not None)


def stored_pixel_size(spec: ModelSpec, given: float | None) -> float | None:
    """Returns the size of a window's pixels: the given one, or else that of training. 0 gives None, each file's own."""
    return spec.pixel_size if given is None else given or None
