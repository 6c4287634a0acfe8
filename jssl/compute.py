"""How the maths is executed. Nothing here changes a result beyond rounding."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypedDict

import jax
import jax.numpy as jnp

DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}
PRODUCT = "product"  # The checkpoint name of a matrix product that a kernel of our own has computed.

Remat = Literal["none", "matmuls", "full"]


class Record(TypedDict):
    """The choice of kernels, as a run stores it."""

    family: str
    dtype: str
    kernels: dict[str, int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compute:
    dtype: Any = jnp.float32
    attention: Literal["cudnn", "xla"] = "xla"  # Wherever none of `kernels` does the job.
    kernels: tuple[tuple[str, int], ...] = ()  # Those of our own that may run, each with the number of its tiling.
    family: str = "cpu"  # Or a family of GPUs, such as "hopper".
    remat: Remat = "none"
    scan: bool = True  # Loop over the blocks in the compiled program instead of repeating them.
    chunk_logits: int = 2**23  # Logits over the prototypes that the losses hold at a time.

    @property
    def remat_policy(self) -> Callable[..., bool] | None:
        """What `jax.checkpoint` may keep, where `remat` is not none."""
        policies = jax.checkpoint_policies
        products = policies.dots_with_no_batch_dims_saveable, policies.save_only_these_names(PRODUCT)
        return policies.save_from_both_policies(*products) if self.remat == "matmuls" else None

    @property
    def interpret(self) -> bool:
        """Whether `kernels` run in Pallas's interpreter."""
        return self.family == "cpu"

    @property
    def choice(self) -> dict[str, int]:
        """All optional kernels that may run, with their tilings."""
        return ({"cudnn": 0} if self.attention == "cudnn" else {}) | dict(self.kernels)

    def with_kernels(self, choice: dict[str, int]) -> "Compute":
        own = tuple(sorted((name, tiling) for name, tiling in choice.items() if name != "cudnn"))
        return dataclasses.replace(self, attention="cudnn" if "cudnn" in choice else "xla", kernels=own)

    def record(self) -> Record:
        return {"family": self.family, "dtype": jnp.dtype(self.dtype).name, "kernels": self.choice}
