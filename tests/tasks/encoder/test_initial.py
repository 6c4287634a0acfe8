"""Whose pixel statistics a student takes."""

import pytest

from jssl.data import PixelInfo
from jssl.errors import UsageError
from jssl.tasks.encoder.initial import Start, model_spec
from jssl.weights.export import export
from tests.support.recipes import load
from tests.support.weights import random_weights, saved, vit


def pixels_from(source, of_data, settings):
    _, config = load({"student.init": source, "student.arch": None, **settings}, "vitl")
    return Start.open(config, of_data, complete=True).pixels


def test_statistics_that_overrule_those_of_the_weights_are_announced(tmp_path, warnings):
    own = PixelInfo(mean=(0.4, 0.4, 0.3), std=(0.2, 0.2, 0.1))
    source = saved(random_weights(vit(), pixels=own), tmp_path / "base")
    for settings in {}, {"crops.rgb_mean": list(own.mean), "crops.rgb_std": list(own.std)}:
        assert pixels_from(source, PixelInfo(), settings).mean == own.mean and not warnings()
    assert pixels_from(source, PixelInfo(), {"crops.rgb_mean": [0.5] * 3}).mean == (0.5,) * 3
    assert "[0.4, 0.4, 0.3] and [0.2, 0.2, 0.1], so step 0 is not that model" in warnings()


def test_the_config_may_state_the_statistics_that_weights_lack(tmp_path):
    pixels = PixelInfo(channels=2, mean=(0.2, 0.3), std=(0.4, 0.5), rgb=False)
    source = export(random_weights(vit(mask_k_bias=True, in_chans=2), pixels=pixels), "hf", tmp_path / "base")[0].parent
    (source / "preprocessor_config.json").unlink()
    with pytest.raises(UsageError, match="no pixel statistics"):
        pixels_from(source, pixels, {})
    assert pixels_from(source, pixels, {"crops.rgb_mean": [0.6, 0.7], "crops.rgb_std": [0.1, 0.1]}).mean == (0.6, 0.7)


def test_an_encoder_of_whole_scenes_records_no_window():
    _, config = load({"data.window_size": 0}, "vitl")
    assert model_spec(config, PixelInfo()).window_size is None
