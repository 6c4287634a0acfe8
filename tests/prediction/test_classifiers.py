"""`jssl predict` on a run's validation images gives the score that the run reported."""

import csv
import dataclasses
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score

import jssl
from jssl import cli
from jssl.config import trust
from jssl.prediction.classifiers import Classifier
from jssl.prediction.opening import open_head
from jssl.prediction.options import Options
from jssl.weights import heads, open_weights
from tests.data.windows.makers import section, write_svs
from tests.support import rows
from tests.support.images import encoded, picture, write
from tests.support.weights import fails, random_weights, saved, vit
from tests.tasks.probes.attentive.support import OWN_ENCODERS, motion_set, probe, tiny_encoder
from tests.tasks.probes.conftest import LINEAR, table, world
from tests.tasks.probes.dense.test_predictions import blocks, write_scene

__all__ = ["world"]

ONE_C = {"logreg.c_values": (1.0,)}
FORMULAS = ("=1+1", "@SUM(A1)", "-1", "<b>x", "label")


def predicted(run, images, out, *options):
    cli.execute(["predict", str(run), str(images), f"--out={out}", "--workers=0", *options])
    return read(out)


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def top1(labels, truth):
    return 100 * np.mean(np.array(labels) == np.array(truth).astype(str))


@pytest.fixture(scope="module")
def photos(world, tmp_path_factory):
    """Files that are larger than the crop and not square, in classes with awkward names, and a logreg run on them."""
    folder = tmp_path_factory.mktemp("photos")
    for name in "train", "val":
        for number, (image, label) in enumerate(zip(world.images[name], world.labels[name], strict=True)):
            larger = Image.fromarray(image).resize((23, 17))
            write(folder / name / FORMULAS[label % 5] / f"{name}{number}.png", encoded(larger))
    encoder = shutil.copytree(world.folder / "encoder", folder / "encoder")
    paths = {"evaluation.train_path": folder / "train", "evaluation.val_path": folder / "val", "encoder": encoder}
    world.run("logreg", folder / "run", ONE_C | paths | {"evaluation.resize_size": 14})
    shutil.rmtree(encoder)
    return folder


def test_logreg_predicts_its_score_without_its_source_and_names_stay_text(photos, tmp_path):
    found = predicted(photos / "run", photos / "val", tmp_path / "new" / "out.csv")
    assert list(found[0]) == ["path", "label", "probability", *(f"p_{name}" for name in sorted(FORMULAS))]
    assert {row["label"] for row in found} == {"'=1+1", "'@SUM(A1)", "-1", "<b>x", "label"}
    labels = [row["label"].removeprefix("'") for row in found]
    assert top1(labels, [row["path"].split("/")[-2] for row in found]) == pytest.approx(
        rows(photos / "run", "top1")[-1]["top1"]
    )
    assert all(row["probability"] == row[f"p_{label}"] for row, label in zip(found, labels, strict=True))
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["out.csv", "out.preview.png"]

    in_memory = jssl.predict(jssl.Run(photos / "run"), [np.array(Image.open(row["path"])) for row in found])
    assert in_memory.labels.tolist() == labels
    np.testing.assert_allclose(in_memory.probability, [float(row["probability"]) for row in found], atol=1e-5)
    np.testing.assert_allclose(in_memory.probabilities.sum(1), 1)


def test_unreadable_files_are_named_and_only_jssl_s_own_files_are_replaced(photos, tmp_path, capsys, warnings):
    for number in range(30):
        write(tmp_path / f"{number}.png", encoded(picture(number)) if number != 7 else b"\x89PNG\r\n\x1a\n")
    for _ in range(2):  # The second run finds the first one's preview among the images.
        assert len(predicted(photos / "run", tmp_path, tmp_path / "out.csv")) == 29
    assert "7.png, which is left out" in warnings()
    for name, out in ("mine.csv", "mine.csv"), ("other.preview.png", "other.csv"):
        mine = write(tmp_path / name, b"path,label,probability\na.png,cat,1\n")
        assert "did not write" in fails(capsys, "predict", photos / "run", tmp_path, f"--out={tmp_path / out}")
        assert mine.read_bytes().endswith(b"cat,1\n")
    assert ".csv" in fails(capsys, "predict", photos / "run", tmp_path, f"--out={tmp_path / 'out.tif'}")
    with pytest.raises(jssl.UsageError, match=r"Cannot classify x\[1\]"):
        jssl.predict(photos / "run", [picture(), np.zeros((8, 8, 7), np.uint8)])


def test_a_source_without_a_head_says_how_to_fit_one(world):
    with pytest.raises(jssl.UsageError, match=r"holds no fitted head.*--config=logreg"):
        jssl.predict(world.folder / "encoder", world.images["val"])


def test_each_set_and_try_keeps_its_own_head(world, tmp_path):
    more = {"evaluation.sets": {"other": {"train_path": str(world.path("other")), "val_path": str(world.path("val"))}}}
    more |= {"few_shot.k_or_percent": 3, "few_shot.n_tries": 2, "checkpointing.copy_weights": False}
    world.run("logreg", tmp_path, ONE_C | more)
    for names, name in (("", ":try2"), "logreg"), ((":other", ":other-try2"), "logreg-other"):
        scores = [top1(jssl.predict(f"{tmp_path}{x}", world.path("val")).labels, world.labels["val"]) for x in names]
        assert scores == pytest.approx([float(row["top1"]) for row in table(tmp_path, name)], abs=1e-3)
    row = rows(tmp_path, "other/top1")[-1]
    assert (row["other/top1"], row["other/top1_kept"]) == pytest.approx((np.mean(scores), scores[0]))
    assert not list(tmp_path.rglob("encoder.safetensors"))
    with pytest.raises(jssl.UsageError, match=r"no head called nothing.*other-try2"):
        open_head(f"{tmp_path}:best:nothing")


def test_several_labels_give_the_reported_average_precision(world, tmp_path):
    def marks(name):
        return np.stack([world.labels[name] % 2 == 0, world.labels[name] < 3, world.labels[name] >= 0], 1)

    for name in "train", "val":
        lines = ["path,labels"]
        for number, (image, row) in enumerate(zip(world.images[name], marks(name), strict=True)):
            Image.fromarray(image).save(tmp_path / f"{name}{number}.png")
            lines.append(f"{name}{number}.png,{'|'.join(np.array(['even', 'low', 'thing'])[row])}")
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
    paths = {"evaluation.train_path": tmp_path / "train.csv", "evaluation.val_path": tmp_path / "val.csv"}
    row = world.run("logreg", tmp_path / "run", ONE_C | paths)
    found = predicted(tmp_path / "run", tmp_path / "val.csv", tmp_path / "out.csv")
    probabilities = np.array([[float(x[f"p_{name}"]) for name in ("even", "low", "thing")] for x in found])
    assert 100 * average_precision_score(marks("val"), probabilities) == pytest.approx(row["map"])
    expected = ["|".join(np.array(["even", "low", "thing"])[x >= 0.5]) for x in probabilities]
    assert [x["label"] for x in found] == expected and all(label.endswith("thing") for label in expected)


def test_slides_give_the_reported_scores_of_windows_and_of_files(world, tmp_path):
    for seed in range(12):
        pixels = section(seed=seed)
        pixels[32:96, 64:160, 1] += np.uint8(seed % 2 + seed % 3)
        write_svs(tmp_path / ("train", "val")[seed >= 6] / "ab"[seed % 2] / f"s{seed}.svs", pixels)
    paths = {"evaluation.train_path": tmp_path / "train", "evaluation.val_path": tmp_path / "val"}
    row = world.run("logreg", tmp_path / "run", ONE_C | paths | {"data.window_size": 16, "data.pixel_size": 1.0})
    found = predicted(tmp_path / "run", tmp_path / "val", tmp_path / "out.csv")
    assert {x["side"] for x in found} == {"32"} and len(found) == row["val_images"]
    for part, prefix in (found, ""), (read(tmp_path / "out.files.csv"), "group_"):
        truth = np.array([x["path"].split("/")[-2] for x in part])
        assert top1([x["label"] for x in part], truth) == pytest.approx(row[f"{prefix}top1"])
        assert 100 * roc_auc_score(truth == "b", [float(x["p_b"]) for x in part]) == pytest.approx(
            row[f"{prefix}auroc"]
        )
    assert [x["windows"] for x in part] == ["6"] * 6
    cli.execute(["export", str(tmp_path / "run"), "--format=timm"])
    exported = open_weights(tmp_path / "run" / "timm").spec
    assert (exported.window_size, exported.pixel_size) == (16, 1.0)


def test_a_head_of_whole_slides_takes_slides_whole(world, tmp_path):
    for seed in range(8):
        write_svs(tmp_path / ("train", "val")[seed >= 4] / "ab"[seed % 2] / f"s{seed}.svs", section(seed=seed))
    paths = {"evaluation.train_path": tmp_path / "train", "evaluation.val_path": tmp_path / "val"}
    row = world.run("logreg", tmp_path / "run", ONE_C | paths | {"data.window_size": 0})
    found = predicted(tmp_path / "run", tmp_path / "val", tmp_path / "out.csv")
    assert len(found) == row["val_images"] == 4 and "side" not in found[0]


def test_a_head_of_tiles_cuts_a_slide_into_windows_of_their_size(photos, tmp_path):
    found = jssl.predict(photos / "run", write_svs(tmp_path / "slide.svs", section()), workers=0)
    assert set(found.side) == {17}
    np.testing.assert_allclose(found.by_file().probabilities, found.probabilities.mean(0, keepdims=True))


@pytest.mark.parametrize(("shape", "n_rows"), [((34, 68), 8), ((34, 34), 1)])
def test_a_scene_of_a_few_tiles_is_cut_into_them(photos, tmp_path, shape, n_rows):
    scene = write_scene(tmp_path / "scene.tif", blocks(shape)[0])
    assert len(jssl.predict(photos / "run", scene, workers=0)) == n_rows


def test_images_as_large_as_the_head_s_own_are_not_cut(photos, tmp_path):
    head = open_head(photos / "run")
    reading = dataclasses.replace(head.spec.reading, image_side=1100)
    head = dataclasses.replace(head, spec=dataclasses.replace(head.spec, reading=reading))
    scene = write_scene(tmp_path / "scene.tif", blocks((1100, 1500))[0])
    assert not Classifier(head, scene, Options()).dataset.has_windows


def test_the_linear_probe_keeps_the_best_head_of_each_checkpoint(world, tmp_path):
    settings = LINEAR | {"checkpointing.best": "top1:max"}
    world.run("linear", tmp_path, settings | {"linear.test_paths.other": world.path("other")}, devices=2)
    by_step = {row["step"]: row for row in rows(tmp_path, "top1")}

    def score(source, name="val"):
        return top1(jssl.predict(source, world.path(name), workers=0).labels, world.labels[name])

    assert score(tmp_path) == pytest.approx(by_step[6].get("top1_kept", by_step[6]["top1"]))
    assert score(tmp_path, "other") == pytest.approx(by_step[6]["other/top1"])
    assert score(tmp_path / "heads" / "3") == pytest.approx(by_step[3].get("top1_kept", by_step[3]["top1"]))
    assert open_head(f"{tmp_path}:best").spec.step == max((3, 6), key=lambda step: by_step[step]["top1"])
    copies = [*tmp_path.rglob("encoder.safetensors")]
    assert len(copies) == 3 and len({path.stat().st_ino for path in copies}) == 1
    np.testing.assert_allclose(jssl.load(tmp_path)(world.images["val"]).cls, world.cls["val"], atol=1e-5)

    kept = open_head(tmp_path)
    shutil.rmtree(tmp_path / "heads")
    from_checkpoint = open_head(tmp_path)
    assert (from_checkpoint.spec.classes, from_checkpoint.spec.layers) == (kept.spec.classes, kept.spec.layers)
    np.testing.assert_array_equal(from_checkpoint.tensors["weight"], kept.tensors["weight"])


def test_the_video_probe_predicts_its_score_from_several_views(tmp_path):
    settings = {"encoder": tiny_encoder(tmp_path / "encoder"), "probe.depth": 1, "probe.num_heads": 4}
    settings |= {"evaluation.train_path": motion_set(tmp_path / "train", 4, 0), "train.batch_size": 4}
    settings |= {"evaluation.val_path": motion_set(tmp_path / "val", 9, 1), "train.passes": 1}
    settings |= {"clips.frames_per_clip": 2, "clips.frame_step": 1, "clips.num_segments": 2}
    settings |= {"clips.num_views_per_segment": 2, "probe.heads": [{"lr": 1e-2}, {"lr": 1e-3}]}
    row = probe(tmp_path / "run", settings | {"evaluation.published_protocol": True})[-1]
    found = predicted(tmp_path / "run", tmp_path / "val", tmp_path / "out.csv")
    truth = np.array([x["path"].split("/")[-2] for x in found])
    assert top1([x["label"] for x in found], truth) == pytest.approx(row["top1"])
    assert 100 * roc_auc_score(truth == "right", [float(x["p_right"]) for x in found]) == pytest.approx(row["auroc"])


def test_the_image_probe_runs_a_custom_encoder_only_once_it_is_named(world, tmp_path, monkeypatch):
    settings = world.settings({"encoder": None, "custom_encoder.function": f"{OWN_ENCODERS}:tubelets"})
    settings |= {"custom_encoder.takes": "clips", "clips.frames_per_clip": 2, "clips.resolution": 16}
    settings |= {"probe.depth": 1, "probe.num_heads": 2, "probe.heads": [{"lr": 3e-2}], "clips.rgb_std": (0.5,) * 3}
    row = probe(tmp_path / "run", settings | {"train.passes": 1, "train.batch_size": 16}, "probe_image")[-1]
    monkeypatch.setenv("JSSL_CACHE", str(tmp_path / "another"))
    monkeypatch.setattr(trust, "_named_in_this_process", set())
    with pytest.raises(jssl.UsageError, match="does not run unasked"):
        jssl.predict(tmp_path / "run", world.images["val"])
    found = jssl.predict(f"{tmp_path / 'run'}:arch={OWN_ENCODERS}:tubelets", world.images["val"])
    assert top1(found.labels, world.labels["val"]) == pytest.approx(row["top1"])


def test_a_head_refuses_another_encoder(photos, tmp_path):
    folder = shutil.copytree(photos / "run" / "heads" / "0", tmp_path / "shipped")
    assert open_head(folder / heads.FILE).spec.resize_size == 14
    saved(random_weights(vit(depth=1)), folder)
    with pytest.raises(jssl.UsageError, match="fitted on other weights"):
        open_head(folder)
