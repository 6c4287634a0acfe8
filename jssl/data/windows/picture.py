"""A picture of the windows that were kept."""

import base64
import io
import os
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from jssl import files
from jssl.data.sources.base import Source
from jssl.data.windows.source import WindowSource

_SIDE, _CAPTION, _GAP = 420, 30, 6
_COLUMNS, _MOST = 3, 6
_OUTLINE, _LEFT_OUT = (0, 200, 0), (90, 90, 90)


def save_picture(sources: Iterable[Source], path: Path) -> None:
    """Some of the files, with what is kept outlined and the rest dimmed. Writes nothing if there are no windows."""
    found = [
        (turn, source, int(file), text)
        for source in sources
        if isinstance(source, WindowSource)
        for turn, (file, text) in enumerate(source.index.facts["extra"]["pictures"].items())
    ]
    if not (panels := [_panel(*x[1:]) for x in sorted(found, key=lambda x: x[0])[:_MOST]]):
        return
    width, height = _SIDE + _GAP, max(panel.height for panel in panels) + _GAP
    sheet = Image.new("RGB", (width * min(len(panels), _COLUMNS), height * -(-len(panels) // _COLUMNS)), "white")
    for i, panel in enumerate(panels):
        sheet.paste(panel, (i % _COLUMNS * width, i // _COLUMNS * height))
    with files.atomic(path) as partial:
        sheet.save(partial, "PNG")


def _panel(source: WindowSource, file: int, text: str) -> Image.Image:
    shape = source.grid(file).shape
    kept = np.zeros(shape, np.uint8)
    kept.flat[source.cells(file)] = 1
    size = max(_SIDE * shape[1] // max(shape), 1), max(_SIDE * shape[0] // max(shape), 1)
    with Image.open(io.BytesIO(base64.b64decode(text))) as overview:
        pixels = np.array(overview.resize(size, Image.Resampling.BILINEAR))
    inside = np.asarray(Image.fromarray(kept).resize(size, Image.Resampling.NEAREST))
    pixels[inside == 0] = pixels[inside == 0] // 2 + np.array(_LEFT_OUT, np.uint8) // 2
    pixels[inside > cv2.erode(inside, np.ones((3, 3), np.uint8), borderValue=0)] = _OUTLINE
    panel = Image.new("RGB", (_SIDE, size[1] + _CAPTION), "white")
    panel.paste(Image.fromarray(pixels), (0, _CAPTION))
    name = ascii(os.path.basename(source.path(file)))[1:-1][-64:]  # noqa: PTH119
    ImageDraw.Draw(panel).text((0, 2), f"{name}\n{kept.sum():,} of {kept.size:,} windows kept", "black")
    return panel
