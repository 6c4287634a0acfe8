import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jssl import cli, data, stopping
from jssl.curation import result
from jssl.curation.pool import SketchedImages
from tests import support
from tests.data.windows.makers import write_geotiff
from tests.support.copies import jpeg, resized, scene, sea
from tests.support.images import encoded, write, write_tar
from tests.support.weights import fails, random_weights, saved, vit

ODD = "=<b>&'x"
CROWD = 30
LEFT_OUT = {
    "exact.png": ("exact copy", "0.png"),
    "a-shrunk.jpg": ("near copy", "1.png"),
    "a-enlarged.jpg": ("near copy", "2.png"),
    "a-recompressed.jpg": ("near copy", "3.png"),
    f"{ODD}.png": ("blank", ""),
    "damaged.png": ("unreadable", ""),
    "leak.png": ("excluded", "val0.png"),
    "larger-leak.jpg": ("excluded", "val1.png"),
} | {f"crowd{n}.jpg": ("near copy", "4.png") for n in range(CROWD)}
KEPT = {f"{n}.png" for n in range(16)}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The arguments that name an encoder, a crawl and a validation set."""
    root = tmp_path_factory.mktemp("inputs")
    contents = {f"land/{n}.png": encoded(scene(n)) for n in range(10)}
    contents |= {f"sea/{n}.png": encoded(sea(n)) for n in range(10, 16)}
    contents |= {f"land/crowd{n}.jpg": jpeg(scene(4), 40 + n) for n in range(CROWD)}
    contents |= {
        "land/exact.png": encoded(scene(0)),
        "land/a-shrunk.jpg": jpeg(resized(scene(1), 40)),
        "land/a-enlarged.jpg": jpeg(resized(resized(scene(2), 48), 100), 95),
        "land/a-recompressed.jpg": jpeg(scene(3), 50),
        f"land/{ODD}.png": encoded(np.zeros((64, 64, 3), np.uint8)),
        "land/damaged.png": b"damaged",
        "land/leak.png": encoded(scene(100)),
        "land/larger-leak.jpg": jpeg(resized(scene(101), 200)),
    }
    for name, content in contents.items():
        write(root / "crawl" / name, content)
    for n in range(3):
        write(root / "val" / f"val{n}.png", encoded(scene(100 + n)))
    encoder = saved(random_weights(vit(), resize_size=16, crop_size=16), root / "encoder")
    return ["curate", str(encoder), str(root / "crawl"), f"--exclude={root / 'val'}", "--workers=0"]


@pytest.fixture(scope="module")
def sampled(inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("sampled") / "list.csv"
    cli.execute([*inputs, f"--out={out}", "--size=9"])
    return out


def reasons(out):
    with out.with_name("list-left-out.csv").open(newline="") as file:
        return {Path(row["path"]).name: (row["reason"], Path(row["copy_of"]).name) for row in csv.DictReader(file)}


def written(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_every_image_is_listed_or_has_its_reason(sampled):
    listed = data.open_dataset(data.DataConfig(), sampled)
    paths = [Path(listed.name(index)) for index in range(len(listed))]
    assert len(paths) == 9
    assert [listed.classes[label] for label in listed.labels] == [path.parent.name for path in paths]
    assert reasons(sampled) == LEFT_OUT | dict.fromkeys(KEPT - {path.name for path in paths}, ("not sampled", ""))
    assert written(sampled.parent).keys() == {"list.csv", "list-left-out.csv", "list.html"}


def test_the_page_shows_names_as_text(sampled):
    page = sampled.with_suffix(".html").read_text()
    assert all(f"<h2>{title}</h2>" in page for title in ("Largest clusters", "Copies", "Excluded", "Blanks"))
    assert "=&lt;b&gt;&amp;&#39;x.png" in page
    assert "<b>" not in page


def test_a_stop_loses_no_features_and_changes_nothing(inputs, sampled, tmp_path, monkeypatch):
    read = SketchedImages.read
    counted = []

    def stopping_once(feed, index):
        counted.append(index)
        if len(counted) == 20:
            stopping.requested.set()
        return read(feed, index)

    monkeypatch.setattr(SketchedImages, "read", stopping_once)
    command = [*inputs, f"--out={tmp_path / 'list.csv'}", "--size=9", "--batch-size=2"]
    assert cli.main(command) == 75
    stopping.requested.clear()
    counted.append(None)
    assert cli.main(command) == 0
    assert 0 < len(counted) - counted.index(None) - 1 <= len(KEPT) + len(LEFT_OUT) + 3 - 16
    assert written(tmp_path) == written(sampled.parent)


def test_kept_features_serve_another_size(inputs, tmp_path, monkeypatch):
    out = tmp_path / "list.csv"
    cli.execute([*inputs, f"--out={out}", "--size=3", "--keep-features"])

    def only_damaged(feed, index):
        assert feed.dataset.name(index).endswith("damaged.png")
        raise data.Unreadable("damaged")

    monkeypatch.setattr(SketchedImages, "read", only_damaged)
    cli.execute([*inputs, f"--out={out}"])
    assert reasons(out) == LEFT_OUT


def test_exclude_takes_the_shards_of_every_split(inputs, tmp_path):
    for split, number in ("train", 5), ("validation", 6), ("test", 7):
        write_tar(tmp_path / "benchmark" / f"{split}-0.tar", {"a.png": encoded(scene(number))})
    cli.execute([*inputs, f"--exclude={tmp_path / 'benchmark'}", f"--out={tmp_path / 'list.csv'}"])
    found = reasons(tmp_path / "list.csv")
    assert [found[f"{n}.png"][0] for n in (5, 6, 7)] == ["excluded"] * 3


def test_a_set_to_exclude_that_is_mostly_unreadable_gives_no_list(inputs, tmp_path, capsys):
    members = {f"{number}.png": encoded(scene(number))[: 60 if number else None] for number in range(30)}
    shard = write_tar(tmp_path / "val.tar", members)
    assert cli.main([*inputs, f"--exclude={shard}", f"--out={tmp_path / 'list.csv'}"]) == 2
    assert "29 of the 30 images of --exclude" in capsys.readouterr().err and not (tmp_path / "list.csv").exists()


def test_dark_and_bright_scenes_give_a_list_of_windows_and_its_settings(inputs, tmp_path, capsys):
    for number, factor in enumerate((3, 16)):
        pixels = np.hstack([scene(number, 32), np.full((32, 32, 3), 50, np.uint8)]) * np.uint16(factor)
        write_geotiff(tmp_path / "scenes" / f"{number}.tif", pixels)
    windows = "--window-size=16", "--pixel-size=20", "--workers=0"
    assert cli.main([*inputs[:2], str(tmp_path / "scenes"), f"--out={tmp_path / 'list.csv'}", *windows]) == 0
    assert "data.window_size=16 and data.pixel_size=20" in capsys.readouterr().err
    assert reasons(tmp_path / "list.csv") == {f"{n}.tif:x=32,y=0,side=32": ("blank", "") for n in range(2)}


@pytest.mark.parametrize("name", ["list.csv", "list-left-out.csv", "list.html"])
def test_an_edited_or_foreign_file_is_not_replaced(inputs, sampled, tmp_path, capsys, name):
    shutil.copytree(sampled.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text("path\nmine.png\n")
    before = written(tmp_path)
    assert "did not write" in fails(capsys, *inputs, f"--out={tmp_path / 'list.csv'}")
    assert written(tmp_path) == before


@pytest.mark.parametrize(
    ("option", "message"),
    [("--size=0", "positive"), ("--size=224", "--input-size"), ("--input-size=1", "--input-size"), ("--out=x", ".csv")],
)
def test_bad_options(inputs, tmp_path, capsys, option, message):
    assert message in fails(capsys, *inputs, f"--out={tmp_path / 'list.csv'}", option)
    assert not written(tmp_path)


def test_the_limit_and_a_list_as_its_own_output(inputs, sampled, tmp_path, capsys, monkeypatch):
    assert "that this command reads" in fails(capsys, *inputs[:2], sampled, f"--out={sampled}")
    monkeypatch.setattr(result, "MOST_IMAGES", 50)
    assert "50 at most" in fails(capsys, *inputs, f"--out={tmp_path / 'list.csv'}")


@pytest.mark.slow
def test_two_processes_write_the_files_of_one(inputs, sampled, tmp_path):
    command = [sys.executable, "-m", "jssl.cli", *inputs, f"--out={tmp_path / 'list.csv'}", "--size=9"]
    command += [f"--coordinator=127.0.0.1:{support.free_port()}", "--num-processes=2"]
    environment = os.environ | {"PYTHONPATH": str(support.ROOT), "JAX_PLATFORMS": "cpu"}
    peers = [subprocess.Popen([*command, f"--process-id={rank}"], env=environment) for rank in range(2)]
    try:
        assert [peer.wait(300) for peer in peers] == [0, 0]
    finally:
        for peer in peers:
            peer.kill()
    assert written(tmp_path) == written(sampled.parent)
