"""Applies the two kinds of classifier: how each reads its inputs, and what it computes. N inputs, C classes."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from jssl import data
from jssl.data import windows
from jssl.data.dataset import open_videos
from jssl.data.feeds.evaluation import CentreCrop
from jssl.data.pixels import video
from jssl.errors import UsageError, require
from jssl.evals.sets import Labelled
from jssl.inference.embedding import Images, as_sequence, holds_paths, open_images, places
from jssl.prediction.network import Apply, Network
from jssl.prediction.options import Options, window_side
from jssl.prediction.predictions import Predictions
from jssl.tasks.probes import linear_head
from jssl.tasks.probes.attentive.head import KeptClassifier, config_of
from jssl.tasks.probes.attentive.reading import Clips
from jssl.weights.heads import Head, HeadSpec

KINDS = "linear", "attentive"
KEY = "predict"  # Messages about the inputs begin with it.

_GPU_BATCH = 32
_CPU_BATCH = 8  # So few images' activations stay in a CPU's caches.


class Batch(NamedTuple):
    indices_N: np.ndarray
    found: Predictions
    done: int  # The inputs that have been tried so far.


def logits_of(spec: HeadSpec) -> Apply:
    """The function takes the encoder, its parameters, the head's, and then raw images `[B, H, W, C]`. An attentive head
    takes raw clips `[B, views, segments, frames, H, W, C]` and their frames' numbers `[B, segments, frames]`."""
    return functools.partial(linear_head.logits, spec) if spec.kind == "linear" else KeptClassifier(spec)


class Classifier:
    """A head with the inputs that it is to classify."""

    def __init__(self, head: Head, images: Images, options: Options) -> None:
        self.spec = spec = head.spec
        self._head = head
        self._logits = logits_of(spec)
        self._is_video = spec.options.get("media") == "video"
        self._is_in_memory = False
        if self._is_video:
            self.dataset = _open_videos(head, images, options)
        else:
            self.dataset, self._is_in_memory = _open_images(head, images, options)
        self.noun = "videos" if self._is_video else self.dataset.noun
        self._options = options
        if self._is_in_memory and options.workers is None:
            self._options = dataclasses.replace(options, workers=0)
        exact = options.exact or spec.reading.decodes_whole
        self._feed: data.EvalFeed
        if spec.kind == "linear":
            self._feed = data.EvalImages(self.dataset, CentreCrop(spec.resize_size, spec.crop_size), exact=exact)
        else:
            count = len(self.dataset)
            unlabelled = Labelled(KEY, self.dataset, np.arange(count), spec.classes, np.full(count, -1, np.int8))
            self._feed = Clips(config_of(spec), spec.reading.pixels, unlabelled, exact=exact)

    def batches(self) -> Iterator[Batch]:
        """Goes through the inputs in order. A file that cannot be read is named in the log and left out."""
        network = Network(self._head, self._options, self._logits)
        usual = _GPU_BATCH if network.is_gpu else _CPU_BATCH
        batch_size = self._options.batch_size or (1 if self._is_video else usual)
        n_read = 0
        for batch in network.over(self._feed, batch_size):
            n_read += len(batch.indices)
            if self._is_in_memory and n_read < batch.done:  # The rows must match the caller's list.
                self._refuse_unreadable(batch.done)
            found = places(self.dataset, batch.indices, batch.origins)
            probabilities = self._probabilities(batch.outputs, found["paths"])
            predictions = Predictions(self.spec.classes, self.spec.multi_label, probabilities, **found)
            yield Batch(batch.indices, predictions, batch.done)
        require(
            n_read,
            f"None of the {len(self.dataset):,} {self.noun} could be read, such as {self.dataset.name(0)}. The log has "
            "the reasons.",
        )

    def seen(self, index: int) -> np.ndarray:
        """Gives the raw pixels that the encoder is given of an input: of a video, its middle frame."""
        pixels = next(iter(self._feed.read(index).values()))
        while pixels.ndim > 3:
            pixels = pixels[len(pixels) // 2]
        return pixels

    def _probabilities(self, logits_NC: np.ndarray, paths_N: np.ndarray) -> np.ndarray:
        """They are float64, in which confident answers still differ, so that rankings by them hold."""
        is_broken_N = ~np.isfinite(logits_NC).all(1)
        if is_broken_N.any():
            raise UsageError(
                f"The head's outputs are not finite for {paths_N[is_broken_N][0]}. Compute in fp32 with --dtype=fp32, "
                "and check that its run did not diverge."
            )
        logits_NC = logits_NC.astype(np.float64)
        return special.expit(logits_NC) if self.spec.multi_label else special.softmax(logits_NC, 1)

    def _refuse_unreadable(self, end: int) -> None:
        pixels = self.dataset.pixels
        for index in reversed(range(end)):
            try:
                self._feed.read(index)
            except data.Unreadable as error:
                raise UsageError(
                    f"Cannot classify {self.dataset.name(index)}: {str(error).partition(';')[0]}. This head takes raw "
                    f"pixels, in {pixels.channels} channels of {pixels.dtype}."
                ) from None


def predict(head: Head, images: Images, options: Options) -> Predictions:
    return Predictions.joined([batch.found for batch in Classifier(head, images, options).batches()])


def _open_images(head: Head, images: Images, options: Options) -> tuple[data.Dataset, bool]:
    """A slide, or a scene that is large beside the head's own images, is cut into windows of their size."""
    items = as_sequence(images, KEY)
    if not (holds_paths(items) or options.data.get("window_size")):  # Images in memory are windows already.
        options = dataclasses.replace(options, data={**options.data, "window_size": 0})
    side = window_side(head)
    shrinking = windows.Shrinking(side, side, knows_windows=head.spec.reading.are_tiles)
    is_one_path = isinstance(images, str | os.PathLike)
    pixels = head.spec.reading.pixels
    return open_images(images if is_one_path else items, pixels, options.data_config(head), shrinking, KEY)


def _open_videos(head: Head, videos: Images, options: Options) -> data.Dataset:
    items = as_sequence(videos, KEY)
    require(len(items) and holds_paths(items), "This head classifies videos. Give their folder, a list file, or paths.")
    given = ", ".join(f"data.{key}" for key in options.data)
    require(not given, f"This head classifies videos, which are read as RGB. Leave out {given}.")
    video.import_av()
    return open_videos(options.data_config(head), list(map(os.fspath, items)), KEY)
