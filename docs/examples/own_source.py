"""Trains on images in an SQLite database, and scores the encoder on other rows of it.

jssl train --config=own_source.py
"""

import io
import random
import sqlite3

from ml_collections import ConfigDict
from PIL import Image, ImageDraw

import jssl


def connect() -> sqlite3.Connection:
    """A stand-in for `sqlite3.connect("photos.db")`: 1,200 drawings of polygons, as PNG files."""
    database, rng = sqlite3.connect(":memory:"), random.Random(0)
    database.execute("CREATE TABLE images (id INTEGER PRIMARY KEY, split, label, png)")
    for number in range(1200):
        image, file, sides = Image.new("RGB", (32, 32)), io.BytesIO(), rng.choice([3, 4, 8])
        circle, colour = (rng.randint(13, 19), rng.randint(13, 19), 12), tuple(rng.choices(range(80, 256), k=3))
        ImageDraw.Draw(image).regular_polygon(circle, sides, rng.randrange(360), colour)
        image.save(file, "PNG")
        row = number, "train" if number < 1000 else "val", f"{sides} sides", file.getvalue()
        database.execute("INSERT INTO images VALUES (?, ?, ?, ?)", row)
    return database


class Rows:
    """Each data worker makes its own, so no connection is ever shared."""

    def __init__(self, split: str = "train") -> None:
        self.database = connect()
        rows = self.database.execute("SELECT id, label FROM images WHERE split = ? ORDER BY id", [split])
        self.ids, self.labels = zip(*rows, strict=True)  # `labels` is optional.

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> jssl.Sample:
        (png,) = self.database.execute("SELECT png FROM images WHERE id = ?", [self.ids[index]]).fetchone()
        return jssl.Sample(png, origin=f"row {self.ids[index]}")


def held_out() -> Rows:
    return Rows("val")


def get_config() -> ConfigDict:
    config = jssl.base_config("quickstart")
    config.data.path = f"{__file__}:Rows"
    config.evaluation.val_path = f"{__file__}:held_out"
    return config
