"""Tar shards that are damaged, joined or oddly named lose no image and no label without a word."""

import tarfile

import pytest

from jssl.data import DataConfig
from jssl.data.dense import MasksConfig, open_masked
from jssl.errors import UsageError
from tests.support.images import contents, encoded, names_in, opened, picture, write, write_tar

FILES = [encoded(picture(i)) for i in range(6)]


@pytest.fixture
def shard(tmp_path):
    """Its path, its bytes, and where its fourth header is."""
    path = write_tar(tmp_path / "a.tar", {f"{i}.png": content for i, content in enumerate(FILES)})
    with tarfile.open(path) as archive:
        return path, path.read_bytes(), archive.getmembers()[3].offset


@pytest.mark.parametrize(
    "damage",
    [
        lambda x, at: x[:at] + bytes([x[at] ^ 1]) + x[at + 1 :],
        lambda x, at: x[:at] + bytes(512) + x[at + 512 :],
        lambda x, at: x[:at] + bytes(1024) + x[at + 1024 :],
        lambda x, at: x[: at + 100],
        lambda x, at: x[: at + 600],
    ],
    ids=["flipped bit", "blank header", "blank page", "cut in a header", "cut in a member"],
)
def test_damage_is_refused(damage, shard):
    path, content, at = shard
    with pytest.raises(UsageError, match=r"a\.tar is not a whole"):
        opened(write(path, damage(content, at)))


def test_a_cut_between_members_is_warned_of_at_every_start(shard, caplog):
    path, content, at = shard
    write(path, content[:at])
    assert len(opened(path)) == len(opened(path)) == 3 and caplog.text.count("may have been cut short") == 2


def test_an_unfinished_download_is_refused_but_for_a_stored_run(shard):
    path, content, at = shard
    write(path, content[:at] + bytes(2**21))
    assert len(opened(path, split_version=2)) == 3
    with pytest.raises(UsageError, match=r"a\.tar has a long run of zeros.*Copy it again"):
        opened(path)
    with pytest.raises(UsageError, match=r"a\.tar has a long run of zeros"):
        opened(f"ImageNet22k:root={path.parent}")
    with pytest.raises(UsageError, match=r"a\.tar has a long run of zeros"):
        open_masked(DataConfig(), MasksConfig(), path)


def test_archives_joined_by_cat_are_read_to_the_end(shard, tmp_path, caplog):
    path, content, _ = shard
    dataset = opened(write(path, content + write_tar(tmp_path / "b.tar", {"x.png": FILES[0]}).read_bytes()))
    assert list(map(dataset.record, range(len(dataset)))) == [*FILES, FILES[0]] and "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("scan.0{}.png", "scan.0{}.cls"),
        ("v1.5/a.b.{}.png", "v1.5/a.b.{}.cls"),
        ("scan.{}.png", "scan.{}.png.cls"),
        ("{}.left.png", "{}.cls"),
        ("{}.input.png", "{}.output.cls"),
    ],
)
def test_each_image_has_its_own_label_whatever_its_dots(image, label, tmp_path):
    members = {image.format(i): FILES[i] for i in range(4)} | {label.format(i): b"%d" % i for i in range(3)}
    assert contents(opened(write_tar(tmp_path / "a.tar", members)))[1] == ["0", "1", "2", None]


def test_names_that_repeat_lose_no_image_and_no_label(tmp_path, caplog):
    members = [x for i in range(6) for x in ((f"{i % 3}.cls", b"%d" % i), (f"{i % 3}.png", FILES[i]))]
    dataset = opened(write_tar(tmp_path / "a.tar", members))
    assert list(map(dataset.record, range(6))) == FILES and dataset.labels.tolist() == list(range(6))
    assert len(set(names_in(dataset, tmp_path))) == 6 and "3 names more than once" in caplog.text
