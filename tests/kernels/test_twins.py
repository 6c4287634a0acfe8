"""Each kernel, interpreted, against its plain twin: outputs and all gradients, with an odd batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jssl.compute import Compute
from jssl.kernels import activations, check
from jssl.kernels.choice import OWN

FLOAT32 = 3e-6  # Only the order of sums differs.


def compare(name, dtype, tiling=0, **sizes):
    kernel = OWN[name]
    compute, sizes = Compute(dtype=dtype, kernels=((name, tiling),)), kernel.sizes | sizes
    example = kernel.example(np.random.default_rng(0), dtype, **sizes)
    assert "pallas_call" in str(jax.make_jaxpr(lambda: example.function(compute, **example.inputs))())
    found, plain = check.errors(kernel, compute, sizes)
    assert len(found) == 2 + len(example.inputs)
    for what, errors in found.items():
        limits = [FLOAT32] * 2 if dtype == jnp.float32 else 2 * np.array(plain[what])
        assert np.all(np.array(errors) <= limits), what


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


QUICK = (37, 64, jnp.bfloat16), (197, 64, jnp.float32)
LENGTHS = [(n, e, dtype) for n in (37, 41, 197, 201) for e in (64, 128) for dtype in (jnp.float32, jnp.bfloat16)]


@pytest.mark.parametrize(("tokens", "head_dim", "dtype"), [x if x in QUICK else slow(*x) for x in LENGTHS])
def test_attention(tokens, head_dim, dtype):
    compare("short_attention" if tokens < 64 else "attention", dtype, tokens=tokens, width=2 * head_dim)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "tiling", "sizes"),
    [
        ("short_attention", jnp.float32, 0, {"tokens": 2, "batch": 5}),
        ("short_attention", jnp.float16, 1, {"tokens": 64, "rope": False, "bias": False}),
        ("attention", jnp.float32, 2, {"tokens": 65, "rope": False}),
        ("attention", jnp.float32, 1, {"tokens": 128, "bias": False, "batch": 1}),
        ("attention", jnp.float16, 0, {"tokens": 261}),
    ],
)
def test_attention_at_the_ends_of_its_range(name, dtype, tiling, sizes):
    compare(name, dtype, tiling, **sizes)


@pytest.mark.parametrize(
    ("tokens", "batch", "gated", "dtype", "tiling"),
    [
        (197, 7, False, jnp.bfloat16, 0),  # More tiles than a band holds.
        (41, 3, True, jnp.float32, 0),  # Fewer rows than a tile.
        slow(37, 5, False, jnp.float32, 1),
        slow(201, 3, True, jnp.bfloat16, 1),
        slow(201, 7, True, jnp.float16, 0),
    ],
)
def test_feed_forward(tokens, batch, gated, dtype, tiling):
    compare("feed_forward", dtype, tiling, tokens=tokens, batch=batch, gated=gated, hidden=384)


@pytest.mark.parametrize(("tokens", "gated"), [(37, True), slow(197, False)])
def test_feed_forward_in_fp8(tokens, gated):
    compare("feed_forward", jnp.bfloat16, tokens=tokens, gated=gated, hidden=192, fp8=True)


@pytest.mark.parametrize(
    ("tokens", "width", "centre", "dtype"),
    [
        (37, 384, True, jnp.float32),
        slow(41, 4096, False, jnp.float32),
        slow(197, 1024, True, jnp.bfloat16),
        slow(201, 1280, False, jnp.bfloat16),
    ],
)
def test_norm(tokens, width, centre, dtype):
    compare("norm", dtype, tokens=tokens, width=width, centre=centre, batch=5)


def test_the_polynomial_gelu_is_exact_to_far_below_bf16s_rounding():
    x = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    x = x[np.isfinite(x)]
    wide = x.astype(np.float64)
    slope = special.ndtr(wide) + wide * np.exp(-(wide**2) / 2) / np.sqrt(2 * np.pi)
    assert np.abs(activations.gelu_value(x) - wide * special.ndtr(wide)).max() < 2.5e-5
    assert np.abs(activations.gelu_slope(x) - slope).max() < 1.1e-4
    assert np.isnan(activations.gelu_value(jnp.float32(np.nan)))


@pytest.mark.parametrize(("dtype", "uses_erf"), [(jnp.float32, True), (jnp.float16, True), (jnp.bfloat16, False)])
def test_only_bf16_takes_the_polynomial(dtype, uses_erf):
    program = jax.make_jaxpr(jax.value_and_grad(activations.gelu))(dtype(1))
    assert ("= erf" in str(program)) == uses_erf
