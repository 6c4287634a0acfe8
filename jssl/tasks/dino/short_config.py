"""The sections of the DINO task that the reference lacks: terms for short runs, and the choice of a recipe."""

from jssl.config.run import require_positive
from jssl.config.schema import settings
from jssl.errors import require


def require_weights(config: object, section_name: str, *keys: str) -> None:
    for key in keys:
        require(getattr(config, key) >= 0, f"{section_name}.{key} is {getattr(config, key)}, but must be 0 or more.")


@settings
class HogConfig:
    """The student predicts the gradient histograms and mean colours of its crops."""

    loss_weight: float = 0.0  # Multiplies the term. 0 leaves it out.

    def __post_init__(self) -> None:
        require_weights(self, "hog", "loss_weight")


@settings
class ContrastiveConfig:
    """Each global crop must pick the other crop of its image from those of its group."""

    loss_weight: float = 0.0  # Multiplies the term. 0 leaves it out.
    temperature: float = 0.2  # Divides the cosines between crops.

    def __post_init__(self) -> None:
        require_weights(self, "contrastive", "loss_weight")
        require_positive(self, "contrastive", "temperature")


@settings
class AutoConfig:
    """Chooses the recipe from the data, the devices and the hours. It does so at the first start only, and a resumed
    run takes the stored values."""

    enabled: bool = False  # Whether to choose.
    keep: tuple[str, ...] = ()  # Keys that are not to be chosen. Those that you set are added.
    chosen: tuple[str, ...] = ()  # The keys that have been chosen, which jssl fills in. If there are any, no rule runs.
    hours: float | None = None  # The budget to choose for. None: `train.hours`, or 1 if that is not set.
    images: int | None = None  # The number of images to choose for. None: the data's, or without data ImageNet's.
    image_size: int | None = None  # Their short side, in pixels. None: the median of a sample.
    devices: int | None = None  # The number of devices to choose for. None: the run's.
    tflops: float | None = None  # What one of them sustains, in TFLOP/s. None: estimated from its kind.

    def __post_init__(self) -> None:
        require_positive(self, "auto", "hours", "images", "image_size", "devices", "tflops")
