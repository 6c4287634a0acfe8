"""The linear probe's optimiser: SGD with momentum and no decay, at one rate for each classifier."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import optax

from jssl import schedules
from jssl.optim import Flat, OptimConfig, Rates
from jssl.tasks.legacy import Optimizer
from jssl.trees import Tree

MOMENTUM = 0.9
RATES_BATCH = 256  # The batch size for which the rates are given.


class _Momentum(NamedTuple):
    mu: Flat


class SweepSgd(Optimizer):
    """The second axis of every parameter runs over `peaks`. The logged rate is that of the largest."""

    def __init__(self, params: Tree, peaks: Sequence[float], batch_size: int, steps: int) -> None:
        largest, scale = max(peaks), batch_size / RATES_BATCH
        cosine = schedules.v1(0.0, largest * scale, 0.0, 0, steps)
        rates = Rates(cosine, schedules.constant(0.0), largest, scale, steps)
        super().__init__(params, OptimConfig(clip_grad=None), rates, lambda path: (1.0, 0.0), {})
        shares = np.array(peaks, np.float32) / np.float32(largest)

        def accumulate(grads: Any, state: Any, params: Any = None) -> tuple[Flat, _Momentum]:
            mu = {path: MOMENTUM * state.mu[path] + grad for path, grad in grads.items()}
            return mu, _Momentum(mu)

        def descend(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Flat, Any]:
            lr = cosine(extra["step"]) * shares
            return {path: -lr.reshape(-1, *[1] * (x.ndim - 2)) * x for path, x in updates.items()}, state

        self.tx = optax.named_chain(
            ("sgd", optax.GradientTransformation(lambda params: _Momentum(optax.tree.zeros_like(params)), accumulate)),
            ("rates", optax.GradientTransformationExtraArgs(optax.init_empty_state, descend)),
        )
