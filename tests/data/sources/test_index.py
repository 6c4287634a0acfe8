import errno
import fcntl
import gzip
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jssl import files
from jssl.data import DataConfig
from jssl.data.dense import MasksConfig, open_masked
from jssl.data.sources import arrays, folder
from jssl.errors import UsageError
from tests.support.images import encoded, opened, photo_folder, picture, write


def test_the_index_is_built_once_and_outside_the_data(tmp_path, monkeypatch):
    root = photo_folder(tmp_path)
    before = sorted(root.rglob("*"))
    first = opened(root).fingerprint
    monkeypatch.setattr(os, "scandir", None)
    assert opened(root).fingerprint == first
    monkeypatch.undo()
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda root: write(root / "1/new/x.png", encoded(picture())),
        lambda root: (root / "1/005.png").unlink(),
        lambda root: (root / "1").rename(root / "2"),
        lambda root: write(root / "1/005.png", encoded(picture(99))),
    ],
    ids=["added", "removed", "relabelled", "overwritten"],
)
def test_a_change_changes_the_fingerprint(change, tmp_path):
    before = opened(photo_folder(tmp_path)).fingerprint
    change(tmp_path)
    assert opened(tmp_path).fingerprint != before


def test_a_damaged_index_is_rebuilt(tmp_path):
    before = opened(photo_folder(tmp_path)).fingerprint
    for name in ("ends.npy", "facts.json"):
        (damaged := opened(tmp_path).sources[0].index.folder / name).unlink()
        damaged.write_bytes(b"")
        assert opened(tmp_path).fingerprint == before


@pytest.mark.parametrize("name", ["labels.npy", "names.npy", "facts.json"])
def test_an_index_with_one_wrong_value_is_rebuilt(tmp_path, name):
    def found():
        dataset = opened(tmp_path)
        return dataset.classes, dataset.labels.tolist(), dataset.name(5)

    file = opened(photo_folder(tmp_path)).sources[0].index.folder / name
    before, content = found(), file.read_bytes()
    file.unlink()
    file.write_bytes(content.replace(b'"1"', b'"7"') if name == "facts.json" else content[:-4] + bytes(4))
    assert file.read_bytes() != content and found() == before


def test_a_damaged_inflated_file_is_inflated_again(tmp_path):
    packed = write(tmp_path / "a.gz", gzip.compress(b"\0\0\x08\x01\0\0\0\x06pixels"))
    plain = arrays._inflated(packed)
    plain.write_bytes(plain.read_bytes().replace(b"pixels", b"voxels"))
    assert arrays.load_idx(packed).tobytes() == b"pixels"


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("JSSL_CACHE", str(write(tmp_path / "a file", b"")))
    assert len(opened(photo_folder(tmp_path / "photos"))) == 6
    assert "Set JSSL_CACHE" in caplog.text


def test_names_need_not_be_utf8(tmp_path):
    write(tmp_path / os.fsdecode(b"caf\xe9/\xff.png"), encoded(picture()))
    assert (opened(tmp_path).read(0) == picture()).all()


@pytest.mark.parametrize("kind", ["index", "inflated file"])
def test_twenty_starts_at_once_need_no_lock(kind, tmp_path, monkeypatch):
    """Threads have one process id, as the first processes of twenty containers do."""
    packed = write(tmp_path / "a.gz", gzip.compress(b"\0\0\x08\x01\0\0\0\x06pixels"))
    root, together, atomic = photo_folder(tmp_path), threading.Barrier(20), files.atomic
    waited = threading.local()

    def all_write_at_once(target):
        if not vars(waited):
            waited.turn = together.wait(30)
        return atomic(target)

    def start(_):
        return folder.open_folder(root).record(5) if kind == "index" else arrays.load_idx(packed).tobytes()

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with monkeypatch.context() as patch, ThreadPoolExecutor(20) as pool:
        patch.setattr(files, "atomic", all_write_at_once)
        found = set(pool.map(start, range(20)))
    assert found == {start(0)} == {encoded(picture(5)) if kind == "index" else b"pixels"}
    assert not list(files.cache_dir().rglob("*.partial"))


def test_what_was_out_of_reach_is_found_later(tmp_path, caplog):
    root = photo_folder(tmp_path / "photos")
    (root / "more").symlink_to(tmp_path / "disk/more")
    (root / "0/one.png").symlink_to(tmp_path / "other/one.png")
    listing = write(tmp_path / "list.txt", b"photos/0/000.png\nother/no_suffix\n")
    assert (len(opened(root)), len(opened(listing))) == (6, 1) and "2 broken links" in caplog.text
    photo_folder(tmp_path / "disk/more")
    assert len(opened(root)) == 12
    for name in ("one.png", "no_suffix"):
        write(tmp_path / "other" / name, encoded(picture()))
    assert (len(opened(root)), len(opened(listing))) == (13, 2)


@pytest.mark.parametrize("is_folder", [False, True])
def test_images_out_of_reach_count_as_unreadable(is_folder, tmp_path, monkeypatch):
    root = photo_folder(tmp_path / "photos", count=60, classes=2)
    if is_folder:
        (root / "closed").mkdir()
        scandir = os.scandir
        monkeypatch.setattr(os, "scandir", lambda x: scandir("missing" if x == root / "closed" else x))
    else:
        for number in range(30):
            (root / f"0/gone{number}.png").symlink_to(tmp_path / f"disk/{number}.png")
    with pytest.raises(UsageError, match=r"about 30 of 90 images .* such as .*(closed|gone0).*max_unreadable=0\.1"):
        opened(root)
    with pytest.raises(UsageError, match="about 30 of 90 images"):
        open_masked(DataConfig(), MasksConfig(), root)
    assert len(opened(root, max_unreadable=0.5)) == len(opened(root, split_version=2)) == 60


def with_broken_links(folder, whole=30, broken=30):
    for number in range(whole):
        write(folder / f"{number}.png", encoded(np.full((8, 8), number % 2, np.uint8)))
    for number in range(whole, whole + broken):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").symlink_to(folder / f"disk/{number}.png")


def test_broken_links_count_in_the_reference_s_imagenet(tmp_path):
    with_broken_links(tmp_path / "train/n01")
    with pytest.raises(UsageError, match="about 30 of 60 images"):
        opened(f"ImageNet:split=TRAIN:root={tmp_path}")
    assert len(opened(f"ImageNet:split=TRAIN:root={tmp_path}", max_unreadable=0.5)) == 30


@pytest.mark.parametrize("broken", ["JPEGImages", "SegmentationClass", "SegmentationClassAug"])
def test_in_voc_s_folders_the_broken_links_count_that_a_list_asks_for(broken, tmp_path):
    with_broken_links(tmp_path / broken)
    if broken != "JPEGImages":
        with_broken_links(tmp_path / "JPEGImages", 60, 0)
    if broken != "SegmentationClass":
        with_broken_links(tmp_path / "SegmentationClass", 30, 0)
    few, many = (
        write(tmp_path / f"ImageSets/Segmentation/{count}.txt", "\n".join(map(str, range(count))).encode())
        for count in (30, 60)
    )
    assert len(open_masked(DataConfig(), MasksConfig(), few)[0]) == 30
    with pytest.raises(UsageError, match=rf"about 30 of 60 images .*{broken}/30\.png"):
        open_masked(DataConfig(), MasksConfig(), many)
    with pytest.raises(UsageError, match="about 30 of"):
        open_masked(DataConfig(), MasksConfig(), tmp_path)


def test_the_folders_of_a_pattern_are_judged_as_one_set(tmp_path):
    for number in range(4):
        with_broken_links(tmp_path / f"small/{number}", 5, 10)
    with pytest.raises(UsageError, match="about 40 of 60 images"):
        opened(tmp_path / "small/*")
    with pytest.raises(UsageError, match="about 40 of 60 images"):
        open_masked(DataConfig(), MasksConfig(), tmp_path / "small/*")
    with_broken_links(tmp_path / "large/0", 200, 0)
    with_broken_links(tmp_path / "large/1", 10, 21)
    assert len(opened(tmp_path / "large/*")) == 210


def test_a_closed_folder_beside_no_other_images_is_left_out(tmp_path, monkeypatch):
    root = photo_folder(tmp_path, count=60, classes=1) / "0"
    (root / "logs").mkdir()
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda x: scandir("missing" if x == root / "logs" else x))
    assert len(opened(root)) == 60


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
def test_a_folder_that_could_not_be_listed_is_tried_again(code, tmp_path, monkeypatch, caplog):
    root, scandir = photo_folder(tmp_path), os.scandir

    def failing(path):
        if path == root / "1":
            raise OSError(code, os.strerror(code))
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", failing)
        assert len(opened(root)) == 3 and "1 is left out" in caplog.text
    assert len(opened(root)) == 6
