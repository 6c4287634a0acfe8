"""Multinomial logistic regression by L-BFGS in float64, on rows that are spread over all devices.

It minimises C·ΣCE + ½‖W‖² with a free intercept, divided by C·n as scikit-learn does. With several labels an image, CE
is the sum of a binary one for each class. The search runs in coordinates in which the features are centred and the
objective is about equally curved in all directions. That leaves the minimum where it is, and reaches it in fewer
iterations. D width, K classes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jssl import sharding
from jssl.evals import accuracy
from jssl.evals.accuracy import Rows

_ITERATIONS_A_CALL = 50  # Between looks at whether the run should stop.
_LEAST_GAIN = 64 * np.finfo(np.float64).eps  # scikit-learn also stops when an iteration gains less than this share.


class Model(NamedTuple):
    weight_DK: jax.Array
    bias_K: jax.Array  # -inf for a class without rows, or with several labels one that all rows have.


class Fit(NamedTuple):
    model: Model
    iterations: int
    converged: bool


class _Moments(NamedTuple):
    n_rows: jax.Array
    present_K: jax.Array
    mean_D: jax.Array
    variances_D: jax.Array
    axes_DD: jax.Array  # The covariance's eigenvectors, as columns.


class _Search(NamedTuple):
    point: jax.Array  # [D + 1, K], with the intercept last.
    scale: jax.Array  # [D + 1, 1], from the point to the weights along the features' axes.
    state: Any
    iterations: jax.Array
    converged: jax.Array


class Problem:
    """The used rows, fitted at any C. All processes call it together, and get the same results."""

    def __init__(self, mesh: Mesh, rows: Rows, n_classes: int) -> None:
        self.mesh, self.rows = mesh, rows
        with jax.enable_x64():
            self._moments = _moments(mesh, n_classes, rows)
            zeros = Model(np.zeros((rows.x_BRD.shape[2], n_classes)), np.zeros(n_classes))  # type: ignore[arg-type]
            self._zeros = jax.device_put(zeros, sharding.replicated(mesh))

    def fit(
        self, c: float, start: Model | None, tol: float, max_iterations: int, keep_going: Callable[[], None]
    ) -> Fit:
        with jax.enable_x64():
            search = _begin(self.mesh, self.rows, self._moments, c, start or self._zeros)
            while not search.converged and (done := int(search.iterations)) < max_iterations:
                keep_going()
                until = min(done + _ITERATIONS_A_CALL, max_iterations)
                search = _advance(self.mesh, self.rows, self._moments, c, search, tol, until)
            model = _model(self._moments, search.scale, search.point)
            return Fit(model, int(search.iterations), bool(search.converged))


def score(mesh: Mesh, rows: Rows, model: Model) -> accuracy.Scores:
    with jax.enable_x64():
        return accuracy.linear_scores(mesh, rows, *model)[0]


def _total(mesh: Mesh, function: Callable[..., Any], rows: Rows, *shared: Any) -> Any:
    """The sum over all blocks of `function(x, labels, used, *shared)`, in float64."""

    def on_device(rows: Rows, *shared: Any) -> Any:
        def of(block: Rows) -> Any:
            return function(block[0].astype(jnp.float64), block[1], block[2].astype(jnp.float64), *shared)

        zeros = optax.tree.zeros_like(jax.eval_shape(of, jax.tree.map(lambda x: x[0], rows)))
        total, _ = jax.lax.scan(lambda total, block: (optax.tree.add(total, of(block)), None), zeros, rows)
        return jax.lax.psum(total, sharding.AXES)

    specs = accuracy.ROWS, *[P()] * len(shared)
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)(rows, *shared)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _moments(mesh: Mesh, n_classes: int, rows: Rows) -> _Moments:
    def sums(x: jax.Array, labels: jax.Array, used: jax.Array) -> Any:
        counts = used @ labels if labels.ndim > 1 else jnp.zeros(n_classes).at[labels].add(used)
        return used.sum(), counts, used @ x, (x.T * used) @ x

    n_rows, counts, total, products = _total(mesh, sums, rows)
    mean, present = total / n_rows, (counts > 0) & ((counts < n_rows) | (rows.labels_BR.ndim == 2))
    variances, axes = jnp.linalg.eigh(products / n_rows - jnp.outer(mean, mean))
    return _Moments(n_rows, present, mean, jnp.maximum(variances, 0), axes)


def _cross_entropy(x: jax.Array, labels: jax.Array, used: jax.Array, model: Model) -> tuple[jax.Array, Model]:
    """A block's sum, and its gradient."""
    logits = x @ model.weight_DK + model.bias_K
    if labels.ndim > 1:
        is_label = labels & jnp.isfinite(model.bias_K)
        losses, chances = jax.nn.softplus(jnp.where(is_label, -logits, logits)).sum(1), jax.nn.sigmoid(logits)
    else:
        is_label, logits = labels[:, None] == jnp.arange(len(model.bias_K)), logits - logits.max(1, keepdims=True)
        odds = jnp.exp(logits)
        losses = jnp.log(odds.sum(1)) - jnp.where(is_label, logits, 0).sum(1)
        chances = odds / odds.sum(1, keepdims=True)
    errors = (chances - is_label) * used[:, None]
    return jnp.where(used > 0, losses, 0).sum(), Model((errors.T @ x).T, errors.sum(0))


@jax.jit
def _model(moments: _Moments, scale: jax.Array, point: jax.Array) -> Model:
    scaled = scale * point
    weight = moments.axes_DD @ scaled[:-1]
    return Model(weight, jnp.where(moments.present_K, scaled[-1] - moments.mean_D @ weight, -jnp.inf))


@functools.partial(jax.jit, static_argnums=0)
def _begin(mesh: Mesh, rows: Rows, moments: _Moments, c: float, start: Model) -> _Search:
    weight, bias = start.weight_DK, jnp.nan_to_num(start.bias_K, neginf=0)
    loss = _total(mesh, _cross_entropy, rows, Model(weight, jnp.where(moments.present_K, bias, -jnp.inf)))[0]
    # The softmax's curvature, p(1 - p) averaged over the classes, shrinks as the loss does.
    n_present = jnp.maximum(moments.present_K.sum(), 1)
    most = 1 if rows.labels_BR.ndim == 2 else n_present / 4  # A sigmoid's is a quarter at most.
    curvature = jnp.clip(loss / moments.n_rows, 1e-8, most) / n_present
    scale = jnp.append(curvature * moments.variances_D + 1 / (c * moments.n_rows), curvature)[:, None] ** -0.5
    point = jnp.vstack([moments.axes_DD.T @ weight, bias + moments.mean_D @ weight]) / scale
    state = jax.tree.map(lambda x: x.astype(x.dtype), optax.lbfgs().init(point))  # No weak types, so one compilation.
    search = _Search(point, scale, state, jnp.int32(0), jnp.bool_(False))
    return jax.lax.with_sharding_constraint(search, sharding.replicated(mesh))


@functools.partial(jax.jit, static_argnums=0)
def _advance(mesh: Mesh, rows: Rows, moments: _Moments, c: float, search: _Search, tol: float, until: int) -> _Search:
    scale, solver = search.scale, optax.lbfgs()

    def value_and_gradient(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        model, pull_back = jax.vjp(functools.partial(_model, moments, scale), point)
        loss, gradient = _total(mesh, _cross_entropy, rows, model)
        loss += jnp.square(model.weight_DK).sum() / (2 * c)
        (pulled,) = pull_back(Model(gradient.weight_DK + model.weight_DK / c, gradient.bias_K))
        return loss / moments.n_rows, pulled / moments.n_rows

    # Differentiating the sum over blocks would keep every block's probabilities.
    objective = jax.custom_vjp(lambda point: value_and_gradient(point)[0])
    objective.defvjp(value_and_gradient, lambda gradient, cotangent: (cotangent * gradient,))

    def iterate(search: _Search) -> _Search:
        value, gradient = optax.value_and_grad_from_state(objective)(search.point, state=search.state)
        step, state = solver.update(
            gradient, search.state, search.point, value=value, grad=gradient, value_fn=objective
        )
        new_value, new_gradient = (optax.tree.get(state, name) for name in ("value", "grad"))
        converged = (jnp.abs(new_gradient).max() <= tol) | (value - new_value <= _LEAST_GAIN * value)
        return _Search(search.point + step, scale, state, search.iterations + 1, converged)

    search = jax.lax.while_loop(lambda search: ~search.converged & (search.iterations < until), iterate, search)
    return jax.lax.with_sharding_constraint(search, sharding.replicated(mesh))
