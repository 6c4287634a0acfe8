"""Writes the features of a set of images to an .npz file, as the arrays `paths` and `cls`.

  jssl embed facebook/dinov2-small photos --out=features.npz

Each image is resized and centre-cropped as the weights specify. Unreadable files are named and left out.
"""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from jssl import data
from jssl.compute import DTYPES
from jssl.errors import require
from jssl.trainer import checkpoint
from jssl.weights import open_weights
from jssl.weights.embedding import Embeddings, write_npz
from jssl.weights.encoder import Encoder, check_options, embed_batches, transform_sizes
from jssl.weights.sources import SOURCE_HELP

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("images", metavar="FOLDER", help="the images: a folder, or anything else that data.path takes")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE.npz", help="replaced if it exists")
    parser.add_argument("--patches", action="store_true", help="also write `patches`: [images, patches, width]")
    parser.add_argument("--size", type=int, metavar="PIXELS", help="the side of the crop (default: the weights' own)")
    parser.add_argument("--batch-size", type=int, default=32, metavar="N", help="images at a time (default: 32)")
    parser.add_argument("--workers", type=int, metavar="N", help="decoding processes (default: from the cores)")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32", help="what the network computes in (default: fp32)")


@checkpoint.falling_back
def run(args: argparse.Namespace) -> None:
    require(args.out.suffix == ".npz" and not args.out.is_dir(), f"--out is {args.out}, but must name an .npz file.")
    require(args.out.resolve() != Path(args.images).resolve(), "--out would replace the images. Choose another file.")
    weights = open_weights(args.source)
    check_options(weights.spec.backbone.stride, args.size, args.batch_size, args.workers, _as_flag)
    dataset = data.open_dataset(data.DataConfig(), args.images, key="FOLDER", like=weights.spec.pixels)

    def batches() -> Iterator[Embeddings]:
        encoder = Encoder(weights, args.dtype)
        feed = data.EvalImages(dataset, *transform_sizes(encoder, args.size))
        with tqdm(total=len(dataset), unit="image") as bar:
            for done, batch in embed_batches(encoder, feed, args.patches, args.batch_size, args.workers):
                bar.update(done - bar.n)
                yield batch

    written = write_npz(args.out, batches(), len(dataset))
    skipped = f", leaving out {len(dataset) - written:,} unreadable" if written < len(dataset) else ""
    log.info("Wrote the features of %s images to %s%s.", f"{written:,}", args.out, skipped)


def _as_flag(option: str) -> str:
    return "--" + option.replace("_", "-")
