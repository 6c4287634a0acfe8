"""The settings of guidance by metadata, and of SIGReg. Names are those of the reference's FINO branch."""

from collections.abc import Iterator
from typing import Literal

from jssl.config.durations import Duration
from jssl.config.intent import Overruled
from jssl.config.run import require_positive
from jssl.config.schema import settings
from jssl.errors import require
from jssl.tasks.dino.short_config import require_weights

_KEYS_OF = {
    "hidden_dim": ("classification", "regression"),
    "dropout": ("classification", "regression"),
    "use_bce": ("classification",),
    "output_*": ("regression",),
    "proto_*": ("prototypical",),
}


@settings
class GuideConfig:
    # The column of the list or Parquet file, or several for a vector of numbers or of tags. None: the guide's name.
    column: str | tuple[str, ...] | None = None
    # What the values are: classes, numbers, or classes that each have a centroid in place of a trained head. None:
    # regression for fractions and vectors, and otherwise classification.
    method: Literal["classification", "regression", "prototypical"] | None = None
    grl: bool = False  # Reverses the gradient, so that the backbone learns to hide the field.
    loss_weight: float = 0.1  # Multiplies the term. A reversed guide gets a tenth of it. 0 leaves the guide out.
    n_outputs: int | None = None  # The number of classes or values, for a plan without the data. The data overrules it.
    hidden_dim: tuple[int, ...] = (512, 512, 256)  # The widths of the head's hidden layers.
    dropout: float = 0.5  # The share of each hidden layer's values that is dropped.
    use_bce: bool = False  # An image has any number of tags: in columns of 0 and 1, or by name in one column.
    output_activation: Literal["none", "sigmoid", "tanh"] = "none"  # Follows a regression's last layer.
    # The numbers that a regression scales to 0: one for all outputs, or one for each. None: the data's smallest.
    output_min: tuple[float, ...] | None = None
    output_max: tuple[float, ...] | None = None  # Those that it scales to 1. None: the data's largest.
    proto_temperature: float = 0.07  # Each class's first temperature, which then follows the spread of its images.
    proto_centroid_momentum: float = 0.999  # The share of itself that a centroid, or its temperature, keeps at a move.
    proto_phi_min: float = 0.01  # The lowest temperature that the loss uses.

    def check(self, key: str) -> None:
        require(self.column not in ("", ()), f"{key}.column is empty. Name a column.")
        require_weights(self, key, "loss_weight")
        require_positive(self, key, "n_outputs", "proto_temperature", "proto_phi_min")
        require(all(x > 0 for x in self.hidden_dim), f"{key}.hidden_dim is {self.hidden_dim}. Use positive widths.")
        require(0 <= self.dropout < 1, f"{key}.dropout is {self.dropout}, but must be in [0, 1).")
        momentum = self.proto_centroid_momentum
        require(0 <= momentum <= 1, f"{key}.proto_centroid_momentum is {momentum}, but must be in [0, 1].")

    def overruled(self, key: str) -> Iterator[Overruled]:
        for pattern, methods in _KEYS_OF.items():
            if self.method not in methods and (self.method or methods == ("prototypical",)):
                yield Overruled((f"{key}.{pattern}",), f"{key}.method", f"{key}.method is not {' or '.join(methods)}.")


@settings
class GuidanceConfig:
    """What all guides share: the strength λ, which multiplies the gradient that a guide sends into the backbone."""

    # How λ follows the share p of the run that is done: as tanh(5p), as p, or at 1 throughout.
    lambda_schedule: Literal["sigmoid", "linear", "constant"] = "sigmoid"
    warmup_steps: Duration = 0  # λ is 0 for this long, while the guides' heads learn. p counts from there.


@settings
class SigregConfig:
    """Pulls the DINO head's output, before it is normalised, towards a standard normal distribution."""

    use_loss: bool = False  # Adds the SIGReg term, in place of KoLeo.
    loss_weight: float = 0.0016  # Multiplies the term of each global view.
    # Divides the weight by the number of groups in a batch, as the reference's gradient is divided by its GPUs.
    divide_by_groups: bool = False
    koleo_too: bool = False  # Keeps the KoLeo term.
    num_slices: int = 1024  # The random directions along which each step compares the two distributions.
    range_max: float = 5.0  # Their characteristic functions are compared from minus to plus this.
    n_knots: int = 17  # The number of evenly spaced points in that range, with both ends.

    def __post_init__(self) -> None:
        require_weights(self, "sigreg", "loss_weight")
        require_positive(self, "sigreg", "num_slices", "range_max")
        require(self.n_knots >= 2, f"sigreg.n_knots is {self.n_knots}, but must be 2 or more.")

    @property
    def replaces_koleo(self) -> bool:
        return self.use_loss and not self.koleo_too
