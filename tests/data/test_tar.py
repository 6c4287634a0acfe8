"""Tar shards that are damaged, joined or oddly named lose no image and no label without a word."""

import tarfile

import pytest

from jssl.errors import UsageError
from tests.data.makers import encoded, opened, picture, write, write_tar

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


@pytest.mark.parametrize("zeros", [0, 2**21])
def test_a_cut_between_members_is_warned_of_at_every_start(zeros, shard, caplog):
    path, content, at = shard
    write(path, content[:at] + bytes(zeros))
    assert len(opened(path)) == len(opened(path)) == 3 and caplog.text.count("may have been cut short") == 2


def test_archives_joined_by_cat_are_read_to_the_end(shard, tmp_path, caplog):
    path, content, _ = shard
    dataset = opened(write(path, content + write_tar(tmp_path / "b.tar", {"x.png": FILES[0]}).read_bytes()))
    assert list(map(dataset.record, range(len(dataset)))) == [*FILES, FILES[0]] and "WARNING" not in caplog.text
