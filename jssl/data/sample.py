"""One image with what is known about it, from a source to a feed."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

Pixels_co = TypeVar("Pixels_co", covariant=True)


@dataclasses.dataclass(frozen=True)
class Sample(Generic[Pixels_co]):
    """An item of a data source.

    pixels: An array, an image file's bytes, a PIL image or a path. A feed gets them decoded, as `[H, W, C]`.
    label: A class's name or number, or a list of them. A feed gets one position among the set's classes, or -1.
    origin: What messages, tables and `embed` call the image, such as its key in a database.
    mask: A class or a depth for each pixel, in any form that `pixels` may have.
    fields: Other values by name, as the columns of a list are. A feed gets those that its set carries, as text.
    """

    pixels: Pixels_co
    label: int | str | Sequence[int | str] | None = None
    origin: str | None = None
    mask: Pixels_co | None = None
    fields: Mapping[str, object] = dataclasses.field(default_factory=dict)
