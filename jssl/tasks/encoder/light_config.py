"""The settings that train only a part of a backbone: adapters, its last blocks, or both."""

from jssl.config.run import require_positive
from jssl.config.schema import settings
from jssl.errors import require
from jssl.models.config import BackboneConfig

_ATTENTION = {"qkv": ("attn.qkv",), "proj": ("attn.proj",)}
_MLP = {"fc1": ("mlp.fc1",), "fc2": ("mlp.fc2",)}
_SWIGLU = {"fc1": ("mlp.w1", "mlp.w2"), "fc2": ("mlp.w3",), **{name: (f"mlp.{name}",) for name in ("w1", "w2", "w3")}}


@settings
class LightConfig(BackboneConfig):
    lora_rank: int = 0  # Freezes the initial weights, and trains LoRA adapters of this rank beside them. 0: off.
    lora_alpha: float = 16.0  # An adapter's output is multiplied by this, over the rank.
    # The layers of a block that get an adapter, from qkv, proj, fc1 and fc2. With SwiGLU, fc1 is w1 and w2, and fc2 w3.
    lora_targets: tuple[str, ...] = ("qkv", "proj")
    lora_blocks: int | None = None  # Only this many of the last blocks get adapters. None: all.
    lora_dropout: float = 0.0  # The share of an adapter's inputs that the student drops.
    # Trains this many of the last blocks whole, and freezes the rest of the backbone but for any adapters. None: all of
    # it trains, unless there are adapters.
    train_last_blocks: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.lora_rank >= 0, f"student.lora_rank is {self.lora_rank}, but must be positive, or 0 for no LoRA.")
        require(
            self.train_last_blocks is None or self.train_last_blocks > 0,
            f"student.train_last_blocks is {self.train_last_blocks}, but must be positive, or None for no such limit.",
        )
        require_positive(self, "student", "lora_alpha", "lora_blocks")
        require(0 <= self.lora_dropout < 1, f"student.lora_dropout is {self.lora_dropout}; it must be in [0, 1).")
        if self.is_light and self.arch is not None:
            self._check_architecture()

    def _check_architecture(self) -> None:
        require(
            not self.is_convnext,
            "student.lora_rank and student.train_last_blocks need a ViT, and this is a ConvNeXt. Set them to 0 and "
            "None. optim.rules can freeze its first stages.",
        )
        for key in ("train_last_blocks", *["lora_blocks"] * bool(self.lora_rank)):
            require(
                (getattr(self, key) or 0) <= self.n_blocks,
                f"student.{key} is {getattr(self, key)}, but the model has only {self.n_blocks} blocks. Lower it.",
            )
        if not self.lora_rank:
            return
        require(
            self._targets and self._targets <= self._layers.keys(),
            f"student.lora_targets is [{', '.join(self.lora_targets)}], but each must match a layer of a block. Choose "
            f"from {', '.join(self._layers)}.",
        )
        require(
            self.lora_rank <= self.width,
            f"student.lora_rank is {self.lora_rank}, which is above the model's width of {self.width}. Lower it.",
        )
        require(
            self.adapted_blocks,
            f"student.train_last_blocks is {self.train_last_blocks}, which leaves no block for an adapter. Lower it, "
            "raise any student.lora_blocks, or set student.lora_rank=0.",
        )

    @property
    def is_light(self) -> bool:
        return bool(self.lora_rank or self.train_last_blocks)

    @property
    def adapted_blocks(self) -> range:
        """Those before them are frozen, and those after them are trained whole."""
        stop = self.n_blocks - (self.train_last_blocks or 0)
        return range(self.n_blocks - (self.lora_blocks or self.n_blocks) if self.lora_rank else stop, stop)

    @property
    def adapted_layers(self) -> list[str]:
        """Their paths in a block."""
        return sorted({path for name in self._targets for path in self._layers[name]}) if self.lora_rank else []

    @property
    def _targets(self) -> set[str]:
        """On the command line, names without brackets around them arrive as one."""
        return set(" ".join(self.lora_targets).replace(",", " ").split())

    @property
    def _layers(self) -> dict[str, tuple[str, ...]]:
        return {**_ATTENTION, **(_MLP if self.ffn_layer == "mlp" else _SWIGLU)}
