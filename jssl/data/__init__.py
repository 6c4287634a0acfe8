"""The input pipeline: from a path to normalised crops and masks on the device."""

from jssl.data.columns import Column
from jssl.data.config import DataConfig
from jssl.data.crops import CropsConfig
from jssl.data.dataset import Dataset, open_dataset
from jssl.data.evaluation import EvalImages
from jssl.data.feed import EvalFeed, SampleFeed, make_spec
from jssl.data.masks import MaskConfig, mask_counts
from jssl.data.multicrop import MultiCropFeed
from jssl.data.pixels import PixelInfo
from jssl.data.preview import save_preview
from jssl.data.sample import Sample
from jssl.data.unreadable import Unreadable, UnreadableLog
from jssl.data.workers import stream

__all__ = [
    "Column",
    "CropsConfig",
    "DataConfig",
    "Dataset",
    "EvalFeed",
    "EvalImages",
    "MaskConfig",
    "MultiCropFeed",
    "PixelInfo",
    "Sample",
    "SampleFeed",
    "Unreadable",
    "UnreadableLog",
    "make_spec",
    "mask_counts",
    "open_dataset",
    "save_preview",
    "stream",
]
