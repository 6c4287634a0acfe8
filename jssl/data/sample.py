"""One image with what is known about it, from a source to a feed."""

import dataclasses
from typing import Generic, TypeVar

Pixels_co = TypeVar("Pixels_co", covariant=True)


@dataclasses.dataclass(frozen=True)
class Sample(Generic[Pixels_co]):
    """An item of a data source.

    pixels: An array, an image file's bytes, a PIL image or a path. A feed gets them decoded, as `[H, W, C]`.
    label: A class's name or number. A feed gets its position among the set's classes, or -1.
    origin: What messages, tables and `embed` call the image, such as its key in a database.
    """

    pixels: Pixels_co
    label: int | str | None = None
    origin: str | None = None
