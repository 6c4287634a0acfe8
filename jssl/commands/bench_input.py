"""Time the input pipeline: reading, decoding, crops and masks.

Without a path it makes 500 x 375 JPEGs of about 100 kB, the usual size in ImageNet.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from jssl.data import CropsConfig, DataConfig, MaskConfig, MultiCropFeed, open_dataset, stream
from jssl.data.workers import usable_cores
from jssl.errors import require
from jssl.planning import text, timing

_PATCH = 16
_WAITING_PER_WORKER = 4  # Groups that a worker may have finished before the clock starts.


@dataclasses.dataclass(frozen=True)
class Rate:
    per_second: float  # Images that arrived, by the wall clock.
    per_core: float  # Images for each CPU second spent on them, which other load on the machine hardly changes.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", metavar="PATH", help="anything that data.path takes")
    parser.add_argument(
        "--workers",
        type=_counts,
        metavar="N,N",
        help="worker counts to time; 0 is this process (default: 0 to all cores)",
    )
    parser.add_argument("--seconds", type=float, default=5.0, help="for each count (default: 5)")
    parser.add_argument("--group-size", type=int, default=64, metavar="N", help="images in a group (default: 64)")
    parser.add_argument(
        "--global-size", type=int, default=224, metavar="N", help="of the 2 global crops (default: 224)"
    )
    parser.add_argument("--local-size", type=int, default=96, metavar="N", help="of the 8 local crops (default: 96)")
    parser.add_argument("--device", action="store_true", help="also time the colour steps, which run on the device")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    require(0 < args.seconds < 1e6 and args.group_size > 0, "--seconds and --group-size must be positive.")
    cores = usable_cores()
    counts = args.workers or sorted({0, cores, *(4**i for i in range(4) if 4**i < cores)})
    crops = CropsConfig(global_crops_size=(args.global_size,), local_crops_size=(args.local_size,))
    with tempfile.TemporaryDirectory(prefix="jssl-bench-") as scratch:
        dataset = open_dataset(DataConfig(window_size=0), args.path or write_jpegs(Path(scratch)), key="bench input")
        size = args.group_size
        feed = MultiCropFeed(
            dataset, dataset.pixels, crops, MaskConfig(), patch_size=_PATCH, group_size=size, batch_size=size, seed=0
        )
        show = (lambda line: None) if args.json else functools.partial(print, flush=True)
        report = timing.environment(devices=int(args.device))
        show(text.table(text.environment(report), "<<"))
        show(f"2 crops of {args.global_size} and 8 of {args.local_size} pixels, in groups of {size}")
        show("workers  images/s  images/CPU-second")
        report["rates"] = []
        for workers in counts:
            rate = measure(feed, workers, args.seconds)
            report["rates"].append(
                {"workers": workers, "images_per_second": rate.per_second, "images_per_core_second": rate.per_core}
            )
            show(f"{workers:7d}  {rate.per_second:8.0f}  {rate.per_core:17.0f}")
        if args.device:
            report["color_seconds"] = _time_device(feed)
            show(f"Colour steps: {1000 * report['color_seconds']:.1f} ms a group")
    if args.json:
        print(json.dumps(report, indent=2))


def measure(feed: MultiCropFeed, workers: int = 0, seconds: float = 2.0) -> Rate:
    """How fast the host makes a feed's groups. With no workers it runs in this process, on one core."""
    with stream(functools.partial(_timed_group, feed), sys.maxsize, workers) as groups:
        for _ in itertools.islice(groups, max(_WAITING_PER_WORKER * workers, 1)):
            pass
        cpu_seconds: list[float] = []
        start = time.perf_counter()
        while not cpu_seconds or time.perf_counter() < start + seconds:
            cpu_seconds += [group["cpu_seconds"] for group in itertools.islice(groups, max(workers, 1))]
        images = len(cpu_seconds) * feed.group_size
        return Rate(images / (time.perf_counter() - start), images / max(sum(cpu_seconds), 1e-9))


def write_jpegs(folder: Path, count: int = 64) -> Path:
    """Noise with the falling spectrum of photographs, which costs as much to decode as they do."""
    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(375)[:, None], np.fft.rfftfreq(500)) + 0.004
    for i in range(count):
        planes = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((3, 375, 500))) / frequency)
        planes /= planes.std()
        pixels = (128 + 42 * planes[:1] + 16 * planes).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels.transpose(1, 2, 0)).save(folder / f"{i:03d}.jpg", quality=85)
    return folder


def _counts(flag: str) -> list[int]:
    if not all(part.strip().isdecimal() for part in flag.split(",")):
        raise argparse.ArgumentTypeError(f"{flag!r} is not a list of counts such as 0,4,16")
    return [int(part) for part in flag.split(",")]


def _timed_group(feed: MultiCropFeed, step: int) -> dict[str, Any]:
    start = time.thread_time()
    return feed.group(step, 0) | {"cpu_seconds": time.thread_time() - start}


def _time_device(feed: MultiCropFeed, repeats: int = 10) -> float:
    group = feed.group(0, 0)
    arrays = jax.device_put({key: group[key] for key in feed.spec(feed.variant(0))})
    on_device = jax.jit(feed.on_device)
    jax.block_until_ready(on_device(arrays))
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(on_device(arrays))
    return (time.perf_counter() - start) / repeats
