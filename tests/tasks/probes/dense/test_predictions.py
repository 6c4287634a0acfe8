"""Kept heads of segment and depth, applied to images, scenes and slides."""

import csv
import dataclasses
import shutil

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio.transform import Affine

import jssl
from jssl import cli
from jssl.data import DataConfig
from jssl.data.dense import MasksConfig, open_masked
from jssl.errors import UsageError
from jssl.evals import confusion, metrics
from jssl.prediction import dense
from jssl.prediction.opening import open_head
from jssl.prediction.options import Options
from jssl.tasks.probes.dense.stored import DenseOptions, common_pixel_size
from tests import support
from tests.support.images import write_tar
from tests.support.weights import fails
from tests.tasks.probes.dense.conftest import COLOURS, finished_run, run

PLACE = Affine(0.5, 0, 300_000, 0, -0.5, 2_780_000)


def predict(workdir, images, out, *options):
    cli.execute(["predict", str(workdir), str(images), f"--out={out}", "--workers=0", *options])


def reported(workdir):
    return support.rows(workdir, "evaluator")[-1]


def miou(predictions, folder):
    truths = [np.asarray(Image.open(path)).astype(np.int32) for path in sorted((folder / "masks").iterdir())]
    pairs = zip(predictions, truths, strict=True)
    counts = sum(metrics.overlap_counts(ours, np.where(truth == 255, -1, truth), 3) for ours, truth in pairs)
    return metrics.segmentation_scores(counts)["miou"]


def blocks(shape, side=40):
    """An image of plain squares, and their classes."""
    classes = np.random.default_rng(0).integers(3, size=(shape[0] // side + 1, shape[1] // side + 1))
    classes = classes.repeat(side, 0).repeat(side, 1)[: shape[0], : shape[1]]
    return COLOURS[classes].astype(np.uint8), classes


def write_scene(path, image, transform=PLACE, crs="EPSG:32640"):
    path.parent.mkdir(parents=True, exist_ok=True)
    size = {"height": image.shape[0], "width": image.shape[1], "count": image.shape[2], "dtype": image.dtype}
    with rasterio.open(path, "w", "GTiff", crs=crs, transform=transform, nodata=0, tiled=True, **size) as file:
        file.write(image.transpose(2, 0, 1))
    return path


@pytest.fixture(scope="module")
def segment(world):
    return finished_run(world, "segment")


def test_the_masks_that_are_written_give_the_reported_score_and_are_read_back(world, segment, tmp_path):
    val = world / "segment" / "val"
    predict(segment, val, out := tmp_path / "out")
    masks = [np.asarray(Image.open(out / f"{index:02}.png")) for index in range(7)]
    assert miou(masks, val) == pytest.approx(reported(segment)["miou"], abs=1e-9)
    assert (tmp_path / "out.preview.png").exists()
    config = MasksConfig(classes=str(out / "classes.csv"), train_path=str(out))
    again, _ = open_masked(DataConfig(), config, val / "images")
    assert again.classes == ("0", "1", "2") and again.colours == open_head(segment).spec.colours
    np.testing.assert_array_equal(again.mask(2), masks[2])
    (matrix,) = confusion.read_all(segment)
    label, predicted, count = matrix.cells_K3.T
    assert 100 * count[label == predicted].sum() / count.sum() == pytest.approx(reported(segment)["aacc"])


@pytest.mark.slow
def test_the_depths_that_are_written_give_the_reported_score_and_are_read_back(world, tmp_path):
    workdir, val = finished_run(world, "depth"), world / "depth" / "val"
    predict(workdir, val / "images", out := tmp_path / "out")
    again, _ = open_masked(DataConfig(), MasksConfig(train_path=str(out)), val / "images", depth=True)
    truths = [np.asarray(Image.open(path)) / 1000 for path in sorted((val / "depth").iterdir())]
    errors = [np.sqrt(np.square(again.mask(i) - truth)[truth > 0].mean()) for i, truth in enumerate(truths)]
    assert np.mean(errors) == pytest.approx(reported(workdir)["rmse"], rel=1e-5)
    predict(workdir, write_scene(tmp_path / "scene.tif", blocks((70, 90))[0]), tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as file:
        assert (file.shape, file.transform, file.units) == ((70, 90), PLACE, ("m",)) and np.isnan(file.nodata)


@pytest.mark.parametrize("task", ["segment", pytest.param("depth", marks=pytest.mark.slow)])
def test_a_run_that_kept_no_head_gives_the_same_one_from_its_checkpoint(world, task, tmp_path):
    kept = open_head(workdir := finished_run(world, task))
    shutil.copytree(workdir, tmp_path / "run", ignore=shutil.ignore_patterns("heads"))
    found = open_head(tmp_path / "run")
    for name in "weight", "bias":
        np.testing.assert_array_equal(found.tensors[name], kept.tensors[name])
    assert DenseOptions.of(found.spec) == dataclasses.replace(DenseOptions.of(kept.spec), longest_side=None)
    assert (found.spec.classes, found.spec.colours) == (kept.spec.classes, kept.spec.colours)


def test_a_scene_gives_a_map_that_lies_on_it(segment, tmp_path):
    image, classes = blocks((270, 300))
    image[:30, :50] = 0
    predict(segment, scene := write_scene(tmp_path / "in" / "scene.tif", image), tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as file:
        assert (file.crs, file.transform, file.shape, file.nodata) == ("EPSG:32640", PLACE, (270, 300), 255)
        assert file.block_shapes == [(256, 256)] and file.colormap(1)[1][:3] == open_head(segment).spec.colours[1]
        values = file.read(1)
    np.testing.assert_array_equal(values == 255, image[..., 0] == 0)
    assert (values == classes)[values != 255].mean() > 0.9
    assert (tmp_path / "map.classes.csv").exists() and (tmp_path / "map.preview.png").exists()

    Image.fromarray(image[-16:, -24:]).save(scene.with_name("tile.jpg"))
    found = jssl.predict(segment, scene.parent, workers=0)
    assert found.paths == [str(scene), str(scene.with_name("tile.jpg"))] and found.maps[1].shape == (16, 24)
    np.testing.assert_array_equal(found.maps[0].astype(np.uint8), values)


def test_a_scene_is_mapped_at_the_pixel_size_of_training(segment, tmp_path):
    image, classes = blocks((160, 240), side=80)
    scene = write_scene(tmp_path / "in" / "scene.tif", image)
    size = common_pixel_size([jssl.data.open_dataset(DataConfig(), scene.parent)])
    assert size == (0.5, "m")
    head = open_head(segment)
    options = head.spec.options | {"pixel_size": 1.0, "pixel_unit": size.unit}
    head = dataclasses.replace(head, spec=dataclasses.replace(head.spec, options=options))
    dense.write(head, str(scene), tmp_path / "map.tif", Options(workers=0))
    with rasterio.open(tmp_path / "map.tif") as file, rasterio.open(scene) as given:
        assert (file.res, file.bounds) == ((1, 1), given.bounds) and (file.read(1) == classes[::2, ::2]).mean() > 0.9
    write_scene(scene, image, Affine(1e-5, 0, 55, 0, -1e-5, 25), "EPSG:4326")
    with pytest.raises(UsageError, match="are 1e-05 degrees, but the head was trained on pixels of 1 m"):
        dense.write(head, str(scene), tmp_path / "map.tif", Options(workers=0))


def test_a_head_of_tiles_asks_whether_a_large_picture_is_a_scene(segment):
    image, classes = blocks((120, 160))
    head = open_head(segment)

    def of_one_size(longest_side, window_size=None):
        reading = dataclasses.replace(head.spec.reading, are_tiles=True, window_size=window_size)
        options = head.spec.options | {"longest_side": longest_side}
        return dataclasses.replace(head, spec=dataclasses.replace(head.spec, reading=reading, options=options))

    for of_pictures in head, of_one_size(24), of_one_size(16, window_size=0):
        assert dense.predict(of_pictures, [image], Options()).maps[0].shape == classes.shape
    head = of_one_size(16)
    with pytest.raises(UsageError, match=r"120 x 160 pixels.*data\.window_size=16\..*data\.window_size=0"):
        dense.predict(head, [image], Options())
    swept, shrunk = (dense.predict(head, [image], Options(data={"window_size": side})).maps[0] for side in (16, 0))
    assert (swept == classes).mean() > max((shrunk == classes).mean(), 0.9)


@pytest.mark.parametrize(
    ("task", "settings"),
    [("segment", {}), ("segment", {"window_size": 16}), pytest.param("depth", {}, marks=pytest.mark.slow)],
)
def test_a_large_scene_in_a_tar_gives_the_map_of_its_file(world, task, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("jssl.data.windows.source._is_large", lambda *_: True)
    scene = write_scene(tmp_path / "a.tif", blocks((120, 160))[0])
    shard = write_tar(tmp_path / "a.tar", {"a.tif": scene.read_bytes()})
    head, options = open_head(finished_run(world, task)), Options(data=settings, workers=0)
    np.testing.assert_allclose(*(dense.predict(head, str(x), options).maps[0] for x in (shard, scene)), rtol=1e-5)


def test_a_scene_in_a_tar_must_have_the_pixel_size_of_the_map(segment, tmp_path):
    scene = write_scene(tmp_path / "a.tif", blocks((120, 160))[0])
    shard = write_tar(tmp_path / "a.tar", {"a.tif": scene.read_bytes()})
    head = open_head(segment)

    def shape(path, trained, **settings):
        spec = dataclasses.replace(head.spec, options=head.spec.options | {"pixel_size": trained, "pixel_unit": "m"})
        found = dense.predict(dataclasses.replace(head, spec=spec), str(path), Options(data=settings, workers=0))
        return found.maps[0].shape

    assert shape(shard, 0.5) == shape(shard, 1.0, pixel_size=0) == shape(scene, 1.0, pixel_size=0) == (120, 160)
    for trained, settings in (1.0, {}), (0.5, {"pixel_size": 1.0}):
        with pytest.raises(UsageError, match=r"are 0\.5 m, but those of the map must be 1\. .*save it as one"):
            shape(shard, trained, **settings)


def test_the_glass_of_a_slide_has_no_class(segment, tmp_path):
    image = np.full((128, 192, 3), 245, np.uint8)
    image[32:64, 48:128] = np.random.default_rng(0).integers(-40, 40, (32, 80, 1)) + np.array([190, 110, 170])
    tifffile.imwrite(tmp_path / "slide.tif", image, tile=(64, 64), resolution=(2e4, 2e4), resolutionunit="CENTIMETER")
    (found,) = jssl.predict(segment, tmp_path / "slide.tif", workers=0).maps
    np.testing.assert_array_equal(found >= 0, image[..., 0] < 245)


def test_every_image_gets_a_file_of_its_own_and_no_other_file_is_replaced(segment, tmp_path, capsys):
    image = Image.fromarray(blocks((16, 24), side=8)[0])
    (photos := tmp_path / "photos").joinpath("b").mkdir(parents=True)
    for name in "a.jpg", "a.png", "b/a.png", "c.png":
        image.save(photos / name)
    before = (photos / "c.png").read_bytes()
    assert "c.png, which `jssl predict` did not write" in fails(capsys, "predict", segment, photos, f"--out={photos}")
    assert (photos / "c.png").read_bytes() == before and not (photos / "classes.csv").exists()
    assert "Name a folder" in fails(capsys, "predict", segment, photos, f"--out={tmp_path / 'x.csv'}")
    assert "has 4. Name a folder" in fails(capsys, "predict", segment, photos, f"--out={tmp_path / 'x.tif'}")
    (photos / "broken.jpg").write_bytes(b"no image")
    for _ in range(2):
        predict(segment, photos, out := photos / "guesses")
    written = sorted(str(path.relative_to(out)) for path in out.rglob("*.*"))
    assert written == ["a.jpg.png", "a.png.png", "b/a.png", "c.png", "classes.csv"]
    (out / "classes.csv").write_text("name,value\nmine,0\n")
    assert "is not the table of this head" in fails(capsys, "predict", segment, photos, f"--out={out}")


def test_masks_keep_their_values_and_names_stay_text(segment, tmp_path):
    head = open_head(segment)
    names = "=SUM(A1)", "<b>roof</b>", "a, b"
    spec = dataclasses.replace(head.spec, classes=names, options=head.spec.options | {"values": (10, 40, 80)})
    image, classes = blocks((16, 24), side=8)
    np.save(tmp_path / "stack.npy", np.stack([image, image]))
    dense.write(dataclasses.replace(head, spec=spec), str(tmp_path / "stack.npy"), tmp_path / "out", Options(workers=0))
    first, _ = sorted((tmp_path / "out").glob("*.png"))
    assert (np.asarray(Image.open(first)) == np.array([10, 40, 80])[classes]).mean() > 0.7
    with (tmp_path / "out" / "classes.csv").open() as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["'=SUM(A1)", *names[1:]]


@pytest.mark.parametrize(
    "changes",
    [
        {"finetune.lora_rank": 2, "evaluation.flip": True},
        pytest.param({"finetune.enabled": True, "finetune.drop_path_rate": 0.3}, marks=pytest.mark.slow),
    ],
)
def test_an_encoder_that_trains_is_kept_with_its_head(world, tmp_path, changes):
    changes = changes | {"segment.learning_rates": 0.05, "optim.lr": 3e-3, "train.group_size": 2}
    first, last = run(world, "segment", tmp_path, changes)
    assert last["miou"] > first["miou"] + 30
    assert "Nothing here shows that training the encoder has paid" in (tmp_path / "train.log").read_text()
    val = world / "segment" / "val"
    assert miou(jssl.predict(tmp_path, val / "images", workers=0).maps, val) == pytest.approx(last["miou"], abs=1e-9)
    images = blocks((16, 16))[0][None]
    trained, untouched = (
        jssl.load(source)(images).patches for source in (tmp_path / "heads" / "24", world / "encoder")
    )
    assert np.abs(trained - untouched).max() > 1e-2
    np.testing.assert_allclose(jssl.load(tmp_path)(images).patches, trained, atol=1e-5)


def test_stochastic_depth_without_effect_is_refused(world, tmp_path):
    with pytest.raises(UsageError, match=r"train\.group_size is 1"):
        run(world, "segment", tmp_path, {"finetune.enabled": True, "finetune.drop_path_rate": 0.1})
