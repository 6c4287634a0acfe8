import pytest

from jssl import tasks
from jssl.config import schema
from tests.data.windows.makers import section, write_svs
from tests.support.images import photo_folder
from tests.support.weights import random_weights, saved, vit


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An encoder that was trained at 1 µm, slides of 0.5 µm, and tiles."""
    root = tmp_path_factory.mktemp("scale")
    saved(random_weights(vit(), resize_size=16, crop_size=16, window_size=16, pixel_size=1.0), root / "encoder")
    for seed in range(10):
        write_svs(root / "slides" / "ab"[seed % 2] / f"{seed}.svs", section(seed=seed))
    photo_folder(root / "tiles", count=20)
    return root


def opened(folder, task, images, data):
    kind = tasks.find_kind(task)
    values = {"task": task, "encoder": str(folder / "encoder"), "evaluation": {"train_path": str(folder / images)}}
    return kind.open(schema.build(kind.Config, values | {"data": data}), True)


@pytest.mark.parametrize(
    ("task", "images", "data", "wanted"),
    [
        *((task, "slides", {}, (16, 1)) for task in ("knn", "logreg", "linear", "finetune")),
        ("knn", "slides", {"window_size": 24}, (24, 1)),
        ("knn", "slides", {"window_size": 0}, (0, None)),
        ("knn", "tiles", {}, (None, None)),
    ],
)
def test_slides_are_read_at_the_scale_of_the_encoder(folder, task, images, data, wanted):
    found = opened(folder, task, images, data).config.data
    assert (found.window_size, found.pixel_size) == wanted


@pytest.mark.parametrize("task", ["linear", "finetune"])
def test_the_log_calls_windows_windows(folder, task):
    assert [opened(folder, task, images, {}).noun for images in ("slides", "tiles")] == ["windows", "images"]


def test_a_pixel_size_of_zero_keeps_each_files_own(folder):
    own, stored = (opened(folder, "linear", "slides", data).n_images for data in ({"pixel_size": 0}, {}))
    assert own == 4 * stored
