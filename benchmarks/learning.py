"""Trains `auto` on each route, and prints the table of docs/recipes.md. All of it takes 2.8 hours of an idle machine.

python -m benchmarks.learning --photos=FOLDER [--rows=fashion,scratch,distil,adapt,adapt_without_koleo] [--seeds=0,1]

FOLDER holds train.parquet and val.parquet: 10,000 and 2,000 images of CIFAR-10. Without it, only `fashion` runs.
Further --config.KEY=VALUE flags go to every run. Each result is exported and loaded by transformers or timm, which the
`peers` extra installs.
"""

import argparse
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jssl
from jssl import data
from jssl.report.history import read_rows
from jssl.weights import open_weights
from jssl.weights.export import export
from tests.weights.peers import load_strictly, their_tokens

TEACHER = "facebook/dinov2-small"


class Row(NamedTuple):
    hours: float
    settings: dict[str, object]


ROWS = {
    "fashion": Row(0.15, {}),
    "distil": Row(0.25, {"distillation.checkpoint_path": TEACHER}),
    "scratch": Row(0.5, {}),
    "adapt": Row(0.5, {"student.init": TEACHER}),
    "adapt_without_koleo": Row(0.5, {"student.init": TEACHER, "dino.koleo_loss_weight": 0}),
}
COLUMNS = "Row", "Seed", "Hours", "Took", "CPU-s", "Steps", "k-NN", "Pixels", "Teacher", "ln K − DINO loss", "Gap"


def measure(name: str, seed: int, photos: Path | None, folder: Path, more: list[str]) -> list[object]:
    paths = "sample:fashion-mnist/train", "sample:fashion-mnist/test"
    if name != "fashion":
        paths = f"{photos}/train.parquet", f"{photos}/val.parquet"
    settings = {"data.path": paths[0], "evaluation.val_path": paths[1], "train.hours": ROWS[name].hours}
    settings |= {"train.seed": seed, "checkpointing.resume": False, **ROWS[name].settings}
    command = [sys.executable, "-m", "jssl.main", "--config=auto", f"--workdir={folder}"]
    began, cpu = time.monotonic(), _cpu_seconds()
    with tempfile.TemporaryDirectory() as cache:  # So that each run compiles for itself.
        flags = [f"--config.{key}={value}" for key, value in settings.items()]
        subprocess.run([*command, *flags, *more], check=True, env=os.environ | {"JSSL_CACHE": cache})
    took, rows = (time.monotonic() - began) / 3600, list(read_rows(folder))
    scores = [row for row in rows if "knn_top1" in row]
    losses = [row["dino_global_crops_loss"] for row in rows if "dino_global_crops_loss" in row][-5:]
    config = json.loads((folder / "config.json").read_bytes())
    return [
        *(name, seed, config["train"]["hours"], f"{took:.3f}", round(_cpu_seconds() - cpu), scores[-1]["step"]),
        " → ".join(f"{row['knn_top1']:.1f}" for row in scores),
        *(f"{scores[-1][key]:.1f}" if key in scores[-1] else "" for key in ("knn_top1_pixels", "knn_top1_teacher")),
        f"{math.log(config['dino']['head_n_prototypes']) - sum(losses) / len(losses):.2f}" if losses else "",
        f"{feature_gap(folder, paths[1], 'hf' if config['student']['init'] else 'timm'):.1e}",
    ]


def feature_gap(run: Path, images: str, format: str) -> float:
    """The largest difference between any token of jssl's and the other library's, on 16 images."""
    weights, encoder = open_weights(str(run)), jssl.load(run)
    dataset = data.open_dataset(data.DataConfig(), images, like=encoder.pixels)
    raw = data.EvalImages(dataset, weights.spec.resize_size, weights.spec.crop_size).batch(range(16))["images"]
    with tempfile.TemporaryDirectory() as scratch:
        export(weights, format, Path(scratch, "out"))
        theirs = their_tokens(load_strictly(format, Path(scratch, "out")), raw, encoder.pixels)
    cls, storage, patches = encoder(raw)
    return float(np.abs(np.concatenate([cls[:, None], storage, patches], 1) - theirs).max())


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--rows", default="fashion,distil,scratch,adapt")
    parser.add_argument("--seeds", default="0,1")
    parser.add_argument("--workdir", type=Path, default=Path("runs/learning"))
    args, flags = parser.parse_known_args()
    if unknown := set(args.rows.split(",")) - ROWS.keys():
        parser.error(f"unknown rows: {', '.join(unknown)}")
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    for name in args.rows.split(","):
        for seed in map(int, args.seeds.split(",")) if args.photos or name == "fashion" else ():
            cells = measure(name, seed, args.photos, args.workdir / f"{name}-{seed}", flags)
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
