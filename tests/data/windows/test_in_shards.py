"""A large scene in a tar or a table is shrunk only if the user asks for that, or a stored run began so."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jssl.data import DataConfig, open_dataset
from jssl.data.dense import MasksConfig, open_masked
from jssl.data.windows import Shrinking
from jssl.errors import UsageError
from tests.data.windows.makers import section, write_geotiff
from tests.support.images import encoded, opened, write, write_tar

REFUSAL = r"is a scene of 1024 x 1024 pixels.*save their files in a folder"


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_geotiff(tmp_path_factory.mktemp("scene") / "a.tif", section(1024, 1024)).read_bytes()


def in_a_tar(root, scene):
    return write_tar(root / "a.tar", {"a.tif": scene})


def in_a_tar_of_splits(root, scene):
    return write_tar(root / "a.tar", {"train/forest/a.tif": scene, "val/forest/b.tif": scene})


def in_parquet(root, scene):
    pq.write_table(pa.table({"image": [scene]}), root / "a.parquet")
    return root / "a.parquet"


def in_a_list(root, scene):
    return write(root / "a.txt", opened(in_a_tar(root, scene)).sources[0].listed_name(0).encode())


def open_for(path, crop, default_window=None, **options):
    return open_dataset(DataConfig(path=str(path), **options), shrinking=Shrinking(crop, default_window))


@pytest.mark.parametrize("store", [in_a_tar, in_a_tar_of_splits, in_parquet, in_a_list])
def test_it_is_refused_unless_it_is_small_beside_the_crops_or_wanted_whole(store, scene, tmp_path):
    path = store(tmp_path, scene)
    with pytest.raises(UsageError, match=REFUSAL):
        open_for(path, 96)
    assert open_for(path, 224).read(0).shape == open_for(path, 96, window_size=0).read(0).shape == (1024, 1024, 3)


def test_the_remedy_names_no_window_if_there_is_one_already(scene, tmp_path):
    path = in_a_tar(tmp_path, scene)
    with pytest.raises(UsageError, match=REFUSAL + r" and set data\.window_size=256, or .*window_size=0\.$"):
        open_for(path, 96)
    with pytest.raises(UsageError, match=REFUSAL + r", or .*window_size=0\.$"):
        open_for(path, 96, default_window=96)
    with pytest.raises(UsageError, match=REFUSAL + r"\.$"):
        open_for(path, 96, window_size=128)


@pytest.mark.parametrize("folder", ["", "train/forest/"])
@pytest.mark.parametrize("is_listed", [False, True])
def test_one_among_many_tiles_is_found_when_they_are_embedded(folder, is_listed, scene, tmp_path):
    tile = encoded(np.zeros((8, 8, 3), np.uint8))
    members = {f"{folder}{number:02}.png": tile for number in range(40)} | {f"{folder}01a.tif": scene}
    path = write_tar(tmp_path / "a.tar", members)
    if is_listed:
        source = opened(path).sources[0]
        path = write(tmp_path / "a.txt", "\n".join(map(source.listed_name, range(1, 41))).encode())
    with pytest.raises(UsageError, match=r"01a\.tif " + REFUSAL):
        open_for(path, 96, default_window=96)


def test_a_few_windows_a_side_make_a_scene_for_an_encoder_that_knows_them(scene, tmp_path):
    config = DataConfig(path=str(in_a_tar(tmp_path, scene)))
    assert len(open_dataset(config, shrinking=Shrinking(224, 512, knows_windows=True))) == 1
    with pytest.raises(UsageError, match=REFUSAL):
        open_dataset(config, shrinking=Shrinking(224, 256, knows_windows=True))


def test_a_stored_run_keeps_it(scene, tmp_path):
    assert len(open_for(in_a_tar(tmp_path, scene), 96, split_version=2)) == 1


def test_it_is_refused_with_its_mask_too(tmp_path):
    scene = write_geotiff(tmp_path / "a.tif", np.ones((1792, 1792, 3), np.uint8)).read_bytes()
    path = write_tar(tmp_path / "a.tar", {"1.tif": scene, "1_mask.png": encoded(np.zeros((1792, 1792), np.uint8))})
    with pytest.raises(UsageError, match="is a scene of 1792 x 1792 pixels"):
        open_masked(DataConfig(), MasksConfig(), path)
