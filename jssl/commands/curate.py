"""Writes a list of a set's images without its blanks and copies, which is a data.path. It deletes nothing.

  jssl curate facebook/dinov2-small crawl --out=clean.csv --exclude=val
  jssl curate runs/first crawl --out=balanced.csv --size=100000

Of images that differ only by size, compression, brightness, a mirror, a quarter turn or a slight crop, the best stays.
With --size, hierarchical k-means on the encoder's features then draws a sample in which no kind of scene dominates.
Beside LIST.csv, LIST-left-out.csv has the reason for each other image, and LIST.html shows clusters, copies and blanks.
It uses every device and process. After a stop, the same command goes on from the features that it has.
"""

import argparse
import dataclasses
import logging
from pathlib import Path
from typing import Any

from jssl import data, logs
from jssl.cluster import processes
from jssl.commands import image_options
from jssl.curation import result
from jssl.curation.outputs import COMMAND, Outputs
from jssl.curation.pool import SketchedImages
from jssl.curation.removal import Fate
from jssl.data import listing
from jssl.data.feeds.evaluation import StoredResize
from jssl.data.unreadable import is_tolerable
from jssl.embed import jobs, rows
from jssl.errors import require
from jssl.inference.encoder import check_options
from jssl.inference.preprocessing import stored_transform
from jssl.weights import open_weights
from jssl.weights.model import ModelSpec
from jssl.weights.sources import SOURCE_HELP
from jssl.workdir import checkpoint

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("images", metavar="DATA", help="the images: a folder, or anything else that data.path takes")
    parser.add_argument("--out", required=True, type=Path, metavar="LIST.csv", help="the list to write")
    parser.add_argument("--size", type=int, metavar="N", help="draw a balanced sample of this many (default: keep all)")
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="DATA",
        help="leave out these images and their copies, such as a validation set's; may be repeated",
    )
    parser.add_argument(
        "--input-size", type=int, metavar="PIXELS", help="the side of the encoder's input (default: the weights' own)"
    )
    parser.add_argument(
        "--keep-features", action="store_true", help="keep them beside the list, to try another --size or --exclude"
    )
    image_options.add_arguments(parser)
    image_options.add_cluster_arguments(parser)


@checkpoint.falling_back
def run(args: argparse.Namespace) -> None:
    preprocessing = _curate(args)
    settings = [f"data.{key}={preprocessing[key]:g}" for key in ("window_size", "pixel_size") if preprocessing[key]]
    if settings:
        log.info("The list names each window's ground. To train on it, set %s.", " and ".join(settings))


@logs.respelling(image_options.FLAGS)
def _curate(args: argparse.Namespace) -> dict[str, Any]:
    """Writes the outputs, and returns how the images were read."""
    outputs = Outputs.at(_checked_out(args))
    require(args.size is None or args.size > 0, f"--size is {args.size}, but must be a positive number of images.")
    with jobs.start(args.out, image_options.cluster(args), keep=args.keep_features) as job:
        processes.on_first_process(outputs.require_own)
        weights = open_weights(args.source)
        check_options(weights.spec.backbone.stride, args.input_size, 1, None, lambda _: "--input-size")
        transform = stored_transform(weights.spec, args.input_size)
        datasets = _open_sets(args, weights.spec, transform)
        _check_sizes(list(map(len, datasets)), args.size)
        listing.require_listable(datasets[0])

        embedder = image_options.embedder(args, weights)
        feeds = (SketchedImages(dataset, transform, exact=args.exact) for dataset in datasets)
        sets = [rows.embed_set(job, embedder, feed) for feed in feeds]
        for path, stored in zip(args.exclude, sets[1:], strict=True):
            _check_excluded(path, len(stored.unreadable), stored.dataset)
        curation = result.curate(job, sets, args.size)
        with job.at_own_pace():
            if job.is_first:
                outputs.write(job, curation, args.source)
    reasons = [f"{count:,} {fate.text}" for fate, count in curation.counts.items() if count and fate != Fate.KEPT]
    log.info(
        "Wrote %s of %s %s to %s. Left out: %s. See %s and %s.",
        *(f"{curation.counts[Fate.KEPT]:,}", f"{len(datasets[0]):,}", datasets[0].noun, outputs.kept),
        *(", ".join(reasons) or "none", outputs.page, outputs.left_out),
    )
    return embedder.preprocessing(datasets[0], transform)


def _check_excluded(path: str, n_unread: int, dataset: data.Dataset) -> None:
    finding = f"{n_unread:,} of the {len(dataset):,} {dataset.noun} of --exclude={path} cannot be read"
    require(
        is_tolerable(n_unread, len(dataset), dataset.config.max_unreadable),
        f"{finding}, so their copies would stay. The log names them. Repair or remove them.",
    )
    if n_unread:
        log.warning("%s, so their copies may stay.", finding)


def _open_sets(args: argparse.Namespace, spec: ModelSpec, transform: StoredResize) -> list[data.Dataset]:
    """The set to curate, and then those of --exclude. Their features meet no others, so they share one range of values,
    as in training."""
    own = image_options.open_dataset(args, spec, args.images, transform, COMMAND, pools_range=True)
    like_own = dataclasses.replace(spec, pixels=own.pixels)
    excluded = (
        image_options.open_dataset(args, like_own, path, transform, "--exclude", pools_range=True, shards="all")
        for path in args.exclude
    )
    return [own, *excluded]


def _checked_out(args: argparse.Namespace) -> Path:
    out: Path = args.out
    require(out.suffix.lower() == ".csv", f"--out is {out}, but must name a .csv file.")
    inputs = {Path(path).resolve() for path in (args.images, *args.exclude)}
    require(
        inputs.isdisjoint(path.resolve() for path in Outputs.at(out)),
        f"--out is {out}, which would replace a list that this command reads. Choose another file.",
    )
    return out


def _check_sizes(counts: list[int], size: int | None) -> None:
    require(
        sum(counts) <= result.MOST_IMAGES,
        f"That is {sum(counts):,} images, but `jssl curate` takes {result.MOST_IMAGES:,} at most, with those of "
        "--exclude. Curate the set in parts.",
    )
    require(
        size is None or size <= counts[0],
        f"--size is {size}, but there are only {counts[0]:,} images. It counts the images to keep, and --input-size "
        "sets their pixels.",
    )
