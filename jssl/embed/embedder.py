"""An encoder as a job runs it, and what identifies the features that it gives."""

import dataclasses
import functools
from typing import Any

from jssl import data, logs
from jssl.config import schema
from jssl.data.feeds.evaluation import Transform
from jssl.data.sources.user_source import UserSource
from jssl.data.windows import WindowSource
from jssl.data.windows.listed import ListedWindows
from jssl.evals import feature_cache
from jssl.inference import outputs
from jssl.inference.encoder import Encoder
from jssl.user_code import UserCode
from jssl.version import __version__
from jssl.weights import owned
from jssl.weights.model import Weights

COMMAND = "embed"
RECORD_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Embedder:
    source: str  # The weights, as the user named them.
    weights: Weights
    encoder: Encoder
    batch_size: int
    workers: int | None

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides the features of given pixels. Devices, batches and kernels change only their rounding."""
        backbone = self.weights.spec.backbone
        tensors = {path: tensor for path, tensor in self.weights.tensors.items() if path.startswith("backbone.")}
        return {
            "weights": owned.values_digest(tensors),
            "architecture": schema.to_plain(backbone),
            "code": UserCode(backbone.arch or "", "student.arch").digest() if backbone.is_custom else None,
            "dtype": self.encoder.dtype,
        }

    def preprocessing(self, dataset: data.Dataset, transform: Transform | None) -> dict[str, Any]:
        """How stored pixels become the network's inputs. The windows of a map have no transform."""
        windowed = (source.config for source in dataset.sources if isinstance(source, WindowSource | ListedWindows))
        config = next(windowed, dataset.config)
        return {
            "pixels": schema.to_plain(dataset.pixels),
            "range_by_file": dataset.has_own_ranges,
            "transform": transform and {"name": type(transform).__name__, **vars(transform)},
            "exact": self.encoder.exact,
            "nodata": config.nodata,
            "window_size": config.window_size or None,
            "pixel_size": config.pixel_size,
            "tissue": config.window_tissue,
        }

    def record(self, dataset: data.Dataset, transform: Transform | None) -> dict[str, Any]:
        """What an output says of how it was made."""
        return {
            "version": RECORD_VERSION,
            "software": outputs.software(COMMAND),
            "jssl_version": __version__,
            "encoder": {"source": logs.without_secrets(self.source), **self.identity},
            "preprocessing": self.preprocessing(dataset, transform),
        }

    def inputs(self, dataset: data.Dataset, transform: Transform | None) -> dict[str, Any]:
        """All that decides the features of a set. All processes call it together."""
        code = [source.code.digest() for source in dataset.sources if isinstance(source, UserSource)]
        fingerprint, stamp, *_ = feature_cache.images_key(dataset)
        return {**self.identity, **self.preprocessing(dataset, transform), "images": [fingerprint, stamp, code]}
