import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jssl import trees
from jssl.compute import Compute
from jssl.errors import UsageError
from jssl.models.backbone import make_backbone
from jssl.models.config import BackboneConfig
from jssl.models.views import Draws, View
from tests.parity.reference import assert_close, channels_last, section, to_params

ATOL = 2e-5


@pytest.fixture(scope="module")
def case(golden):
    options, tensors = golden("convnext.json")["model"], golden("convnext.safetensors")
    config = BackboneConfig(
        arch="convnext_tiny",
        convnext_depths=tuple(options["depths"]),
        convnext_dims=tuple(options["dims"]),
        patch_size=options["patch_size"],
    )
    weights = {name: x for name, x in section(tensors, "weights.").items() if not name.startswith("norms.")}
    return config, to_params(weights), tensors


def test_forward(case):
    config, params, tensors = case
    model, images = make_backbone(config, Compute()), channels_last(tensors["image"])
    fresh = jax.eval_shape(model.initial_params, jax.random.key(0))
    assert jax.tree.map(np.shape, fresh) == jax.tree.map(np.shape, params)

    @jax.jit
    def run(params):
        variables = {"params": params}
        return model.apply(variables, images), model.apply(variables, images, range(4), method="intermediate")

    last, stages = run(params)
    assert last.storage.shape == (len(images), 0, config.width)
    assert_close(last.cls, tensors["out.eval.cls"], atol=ATOL)
    assert_close(last.patches, tensors["out.eval.patch"], atol=ATOL)
    for stage, features in enumerate(stages):
        patches = channels_last(tensors[f"out.stage{stage}.patch"])
        assert_close(features.patches.reshape(patches.shape), patches, atol=ATOL, name=f"stage {stage}")
        assert_close(features.cls, tensors[f"out.stage{stage}.cls"], atol=ATOL, name=f"stage {stage}")

    flat = trees.flatten(params)  # Small activations expose a wrong norm epsilon.
    small = {path: x / 256 if path.startswith("downsample_layers.0.0") else x for path, x in flat.items()}
    assert_close(run(trees.unflatten(small))[0].cls, tensors["out.small.cls"], atol=ATOL)


@pytest.mark.parametrize("compute", [Compute(remat="full"), Compute(scan=False, remat="matmuls")])
def test_drop_path_scales_one_block_of_one_image(case, compute):
    config, params, tensors = case
    model, images = make_backbone(config, compute), np.repeat(channels_last(tensors["image"]), 2, 0)[:, None]
    run = jax.jit(lambda p, w: model.apply({"params": p}, [View(images, draws=Draws(weight_LGB=w))], method="views"))
    ones = np.ones((config.n_blocks, 2, 1), np.float32)
    weights, flat = ones.copy(), trees.flatten(params)
    gains = [f"stages.{i}.{j}.gamma" for i, depth in enumerate(config.stage_depths) for j in range(depth)]
    weights[2:4, 1, 0] = 0, 1.25
    edited = flat | {gains[2]: 0 * flat[gains[2]], gains[3]: 1.25 * flat[gains[3]]}
    (dropped,), (expected,) = run(params, weights), run(trees.unflatten(edited), ones)
    assert_close(dropped.patches[0], tensors["out.eval.patch"], atol=ATOL)
    assert_close(dropped.patches[1], expected.patches[1], atol=ATOL)


def test_drop_rates_rise_with_depth(case):
    model = make_backbone(dataclasses.replace(case[0], drop_path_rate=0.4), Compute())
    weights = np.asarray(jax.jit(model.draw, static_argnums=1)(jax.random.split(jax.random.key(0), 2), 4000).weight_LGB)
    rates = np.linspace(0, 0.4, sum(case[0].stage_depths))
    assert_close((weights == 0).mean((1, 2)), rates, atol=0.02)  # Four standard errors.
    assert_close(weights.max((1, 2)), 1 / (1 - rates), atol=1e-6)
    assert (weights[:, 0] != weights[:, 1]).any()


def test_computes_in_the_chosen_dtype_and_refuses_tiny_images(case):
    config, params, _ = case
    model = make_backbone(config, Compute(dtype=jnp.bfloat16))
    assert jax.eval_shape(model.apply, {"params": params}, np.zeros((1, 32, 32, 3))).cls.dtype == jnp.bfloat16
    with pytest.raises(UsageError, match="at least 32 pixels"):
        jax.eval_shape(model.apply, {"params": params}, np.zeros((1, 16, 32, 3)))
