"""Several labels an image, and balanced accuracy, against scikit-learn."""

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score, balanced_accuracy_score

import jssl
from jssl import data
from jssl.errors import UsageError
from jssl.evals import metrics, sets, splits
from tests.support import rows, saved_arrays, train
from tests.support.images import photo_folder
from tests.tasks.probes.conftest import LINEAR, LOGREG, save_set, table
from tests.tasks.probes.test_knn import plain_votes
from tests.tasks.probes.test_linear import plain_features
from tests.tasks.probes.test_logreg import theirs

CLASSES = ["even", "low", "only_train", "shoe"]


def their_map(truth, scores):
    present = truth.any(0)
    return 100 * average_precision_score(truth[:, present], scores[:, present])


def marks_of(world, name):
    """Class 3 shows nothing, and no validation image shows the third class."""
    kind = world.labels[name]
    marks = np.stack([kind % 2 == 0, kind < 3, (kind == 1) & (name == "train"), np.isin(kind, (5, 7, 9))], 1)
    marks[kind == 7, 0] = True
    return marks


@pytest.fixture(scope="module")
def lists(world, tmp_path_factory):
    """The training set has `a|b` cells, and the validation set a 0/1 column for each class."""
    folder = tmp_path_factory.mktemp("several")
    for name in "train", "val":
        lines = ["path,labels" if name == "train" else f"path,{','.join(CLASSES)}"]
        for i, (image, marks) in enumerate(zip(world.images[name], marks_of(world, name), strict=True)):
            Image.fromarray(image).save(folder / f"{name}{i}.png")
            cells = "|".join(np.array(CLASSES)[marks]) if name == "train" else ",".join(map(str, marks * 1))
            lines.append(f"{name}{i}.png,{cells}")
        (folder / f"{name}.csv").write_text("\n".join(lines))
    return {"evaluation.train_path": folder / "train.csv", "evaluation.val_path": folder / "val.csv"}


def plain_shares(bank, marks, queries, k):
    bank, queries = (np.float64(x / np.linalg.norm(x, axis=1, keepdims=True)) for x in (bank, queries))
    nearest = np.argsort(-queries @ bank.T, axis=1)[:, :k]
    weights = np.exp(np.take_along_axis(queries @ bank.T, nearest, 1) / 0.07)
    return np.float32(np.einsum("qk,qkc->qc", weights, marks[nearest]) / weights.sum(1, keepdims=True))


@pytest.mark.parametrize("seed", range(20))
def test_mean_average_precision_is_scikit_learn_s_with_ties_and_empty_rows_and_classes(seed):
    rng = np.random.default_rng(seed)
    scores, truth = rng.integers(0, 1 + seed, (40, 6)) / 4, rng.random((40, 6)) < [0, 0.05, 0.2, 0.5, 0.9, 1]
    truth[: seed % 3] = False
    assert metrics.mean_average_precision(scores, truth)["map"] == pytest.approx(their_map(truth, scores))


@pytest.mark.filterwarnings("ignore:y_pred contains")
def test_balanced_accuracy_is_scikit_learn_s_also_with_classes_that_training_lacks(world, tmp_path):
    labels = np.select([world.labels["val"] == 0, world.labels["val"] == 1], [77, 78], world.labels["val"])
    changes = {"evaluation.val_path": save_set(tmp_path / "new.npy", world.images["val"], labels)}
    predicted = plain_votes(world.cls["train"], world.labels["train"], world.cls["val"], 20).argmax(1)
    found = world.run("knn", tmp_path / "knn", changes)["knn_balanced_accuracy"]
    assert found == pytest.approx(100 * balanced_accuracy_score(labels, predicted))
    predicted = theirs(world.cls["train"], world.labels["train"], 1).predict(world.cls["val"])
    found = world.run("logreg", tmp_path / "logreg", changes | {"logreg.c_values": 1})["balanced_accuracy"]
    assert found == pytest.approx(100 * balanced_accuracy_score(labels, predicted))


def test_knn_on_one_device_and_on_four(world, lists, tmp_path):
    scores = world.run("knn", tmp_path / "1", lists)
    assert world.run("knn", tmp_path / "4", lists, devices=4) == pytest.approx(scores)
    assert scores["knn_val_images"] == 75 and scores["knn_map"] == scores["knn_k20_map"] and "knn_top1" not in scores
    for k, row in zip((10, 20, 100, 200), table(tmp_path / "1", "knn"), strict=True):
        shares = plain_shares(world.cls["train"], marks_of(world, "train"), world.cls["val"], k)
        assert scores[f"knn_k{k}_map"] == pytest.approx(their_map(marks_of(world, "val"), shares))
        assert float(row["map"]) == pytest.approx(scores[f"knn_k{k}_map"], abs=1e-3)
    assert "no image shows 1 of the classes, such as 'only_train'" in (tmp_path / "1" / "train.log").read_text()


def test_a_score_of_one_label_leaves_out_images_with_several_only_if_asked(tmp_path):
    files = sorted(photo_folder(tmp_path).rglob("*.png"))
    lines = map("{},{}\n".format, files, ["cloud", "water", "cloud|water"] * 2)
    (tmp_path / "val.csv").write_text("path,label\n" + "".join(lines))

    def with_one_label(**options):
        return sets.Labelled.of(data.open_dataset(data.DataConfig(**options), tmp_path / "val.csv"), "val")

    with pytest.raises(UsageError, match=r"val has images with several labels.*data\.multi_label=False"):
        with_one_label()
    for options in {"multi_label": False}, {"split_version": 2}:
        assert with_one_label(**options).indices.tolist() == [0, 1, 3, 4]


def test_few_shot_draws_each_class_and_the_images_without_any(world, lists, tmp_path):
    dataset, marks = data.open_dataset(data.DataConfig(), lists["evaluation.train_path"]), marks_of(world, "train")
    tries = sets.Labelled.as_found(dataset, "train", None).tries(3, 2, seed=0)
    for kept in tries:
        assert marks[kept].sum(0).min() >= 3 and (~marks[kept].any(1)).sum() == 3 and len(kept) <= 15
    shares = [plain_shares(world.cls["train"][kept], marks[kept], world.cls["val"], 20) for kept in tries]
    found = [their_map(marks_of(world, "val"), own) for own in shares]
    scores = world.run("knn", tmp_path, lists | {"few_shot.k_or_percent": 3, "few_shot.n_tries": 2})
    assert [scores["knn_map"], scores["knn_map_std"]] == pytest.approx([np.mean(found), np.std(found, ddof=1)])


def test_a_small_set_is_split_like_the_other_and_false_keeps_one_label(world, lists, tmp_path):
    (path := lists["evaluation.val_path"].with_name("few.csv")).write_text("val0.png,even|low\nval1.png,even|new\n")
    many, few = (splits.SetPath("set", str(x)) for x in (lists["evaluation.train_path"], path))

    def pair(train, val, multi_label):
        return splits.labelled_reader(data.DataConfig(multi_label=multi_label), data.PixelInfo())(train, val)

    assert pair(many, few, None)[1].truth(np.arange(2)).tolist() == [[1, 1, 0, 0], [1, 0, 0, 0]]
    assert pair(few, many, None)[0].classes == ("even", "low", "new")
    one = pair(many, many, False)[0]
    assert one.several is None and len(one.indices) == (marks_of(world, "train").sum(1) == 1).sum()


def test_logreg_is_a_binary_model_for_each_class_with_c_chosen_by_map(world, lists, tmp_path):
    def logits(c, kept, x):
        return np.stack([theirs(bank[kept], own, c).decision_function(x) for own in marks[kept].T], 1)

    scores, bank, marks = world.run("logreg", tmp_path, lists | LOGREG, 4), world.cls["train"], marks_of(world, "train")
    dataset = data.open_dataset(data.DataConfig(), lists["evaluation.train_path"])
    rest, held = (part.indices for part in splits.tuning_split(sets.Labelled.as_found(dataset, "train", None), 0.1, 0))
    swept = {c: their_map(marks[held], logits(c, rest, bank[held])) for c in LOGREG["logreg.c_values"]}
    assert [float(row["map"]) for row in table(tmp_path, "logreg")[:-1]] == pytest.approx([*swept.values()], abs=1e-3)
    assert scores["best_c"] == max(swept, key=swept.get)
    final = logits(scores["best_c"], slice(None), world.cls["val"])
    assert scores["map"] == pytest.approx(their_map(marks_of(world, "val"), final))


@pytest.mark.slow
def test_the_linear_probe_learns_them_alike_on_four_devices_and_keeps_its_best(world, lists, tmp_path):
    changes = lists | LINEAR | {"linear.n_last_blocks_list": 1, "train.steps": 30, "evaluation.period": 15}
    changes |= {"checkpointing.best": ("map:max",), "linear.crop_scale": (1, 1), "linear.learning_rates": (1e-5, 1.0)}
    scores = world.run("linear", tmp_path / "1", changes)
    assert world.run("linear", tmp_path / "4", changes | {"train.group_size": 4}, 4) == pytest.approx(scores)
    x, saved = plain_features(jssl.load(world.folder / "encoder"), world.images["val"], 1), saved_arrays(tmp_path / "1")
    weights, biases = (np.asarray(saved[f"params.probe.last_1.{name}"][0]) for name in ("weight", "bias"))
    found = [their_map(marks_of(world, "val"), x @ w + b) for w, b in zip(weights, biases, strict=True)]
    assert [float(row["map"]) for row in table(tmp_path / "1", "linear")] == pytest.approx(found, abs=1e-3)
    assert scores["best_lr"] == 1.0 and scores["map"] == pytest.approx(found[1])
    assert scores["map"] > rows(tmp_path / "1", "map")[0]["map"] + 10
    assert '"map"' in (tmp_path / "1" / "checkpoints" / "best.json").read_text()


@pytest.mark.slow
def test_adapting_on_one_labelled_list_gives_a_verdict_by_map(world, lists, tmp_path):
    changes = {"data.path": lists["evaluation.train_path"], "student.init": world.folder / "encoder"}
    changes |= {"student.arch": None, "train.steps": 2, "evaluation.period": 2, "evaluation.max_images": None}
    changes |= {"evaluation.crop_size": 12, "evaluation.resize_size": 12, "checkpointing.best": ("knn_top1:max",)}
    train(tmp_path, changes)
    dataset, marks = data.open_dataset(data.DataConfig(), lists["evaluation.train_path"]), marks_of(world, "train")
    rest, held = (part.indices for part in splits.split_of(sets.Labelled.as_found(dataset, "train", None), 0))
    x, first = world.cls["train"], rows(tmp_path, "knn_map")[0]
    assert first["knn_map"] == pytest.approx(their_map(marks[held], plain_shares(x[rest], marks[rest], x[held], 20)))
    assert first["knn_val_images"] == len(held) and first["knn_map_pixels"] > 0 and "knn_top1" not in first
    log = (tmp_path / "train.log").read_text()
    assert "are held out" in log and "Verdict" in log and "knn_map" in (tmp_path / "report.html").read_text()
    assert "knn_map" in (tmp_path / "checkpoints" / "best.json").read_text()
