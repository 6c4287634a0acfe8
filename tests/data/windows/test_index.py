"""Which windows are kept, and how that is remembered."""

import concurrent.futures
import fcntl
import pickle

import numpy as np
import pytest
import tifffile
from PIL import Image

from jssl import files
from jssl.data import DataConfig, open_dataset
from jssl.data.windows import Shrinking, cells, index, rasters, save_picture
from jssl.data.windows import scene as scene_module
from jssl.errors import UsageError
from tests.data.windows.makers import (
    assert_cut_from,
    corners,
    geo_tags,
    noise,
    section,
    windows,
    write_geotiff,
    write_svs,
)

TISSUE = [(top, left) for top in (32, 64) for left in (64, 96, 128)]


@pytest.mark.parametrize("marked", ["tag", "nan", "key", "mask", "alpha", "unwritten"])
@pytest.mark.parametrize("pixel_size", [None, 12.5])
def test_windows_without_data_are_left_out_however_the_file_marks_them(tmp_path, marked, pixel_size):
    path, pixels, options = tmp_path / "scene.tif", noise(80, 160, 3, np.uint16, low=1000, high=2000), {}
    present = np.tile(np.arange(160) >= 48, (80, 1))
    pixels[~present] = 9
    if marked == "unwritten":
        parts = (
            pixels[y : y + 16, x : x + 16].tobytes() if x >= 48 else b""
            for y in range(0, 80, 16)
            for x in range(0, 160, 16)
        )
        layout = {
            "tile": (16, 16),
            "photometric": "minisblack",
            "planarconfig": "contig",
            "extratags": geo_tags(nodata=9),
        }
        tifffile.imwrite(path, parts, shape=pixels.shape, dtype=pixels.dtype, **layout)
    elif marked == "alpha":
        write_geotiff(path, np.dstack([pixels, present * np.uint16(65535)]), photometric="rgb", extrasamples=[2])
    elif marked == "nan":
        write_geotiff(path, np.where(present[..., None], np.float32(pixels), np.nan))
    else:
        tags = geo_tags(nodata=9 if marked == "tag" else None)
        write_geotiff(path, pixels, tags, present if marked == "mask" else None)
        options = {"nodata": 9.0} if marked == "key" else {}
    dataset = windows(path, pixel_size=pixel_size, **options)
    side = dataset.place(0)[3]
    assert corners(dataset) == [(top, left) for top in (0, side) for left in range(side, 160 - side + 1, side)]
    window, border = dataset.read(0), round((48 - side) * 32 / side)
    assert np.abs(dataset.pixels.normalize(window)[:, :border]).max() < 0.01
    assert window[:, border + 1 :].min() > 850  # The border has not bled into its neighbours.
    assert len(windows(path, pixel_size=pixel_size, window_min_usable=0.9, **options)) == len(dataset) - 2


def test_a_band_that_is_flagged_as_alpha_but_holds_measurements_stays_a_band(tmp_path):
    pixels = noise(64, 64, 4)
    pixels[:32, :32, 3] = 255
    assert_cut_from(windows(write_geotiff(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=[2])), pixels)


def test_glass_is_left_out_of_bright_slides_only(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "PIECE_SIDE", 40)
    pixels = section()
    pixels[:32, :32] = 5  # Where the scanner did not look.
    slide = write_svs(tmp_path / "a.svs", pixels)
    assert corners(windows(slide)) == TISSUE
    assert len(windows(slide, window_tissue="off")) == 24
    assert len(windows(write_svs(tmp_path / "fluorescent.svs", 255 - section()))) == 24
    snow = write_geotiff(tmp_path / "snow.tif", pixels)
    assert (len(windows(snow)), corners(windows(snow, window_tissue="on"))) == (24, TISSUE)


def test_class_folders_label_their_windows_and_useless_files_are_named(tmp_path, caplog):
    write_svs(tmp_path / "benign" / "a.svs", section())
    write_svs(tmp_path / "benign" / "blank.svs", section(tissue=np.s_[:0]))
    write_svs(tmp_path / "tumour" / "b.svs", section(tissue=np.s_[:32, :64]))
    (tmp_path / "tumour" / "cut.svs").write_bytes(b"II*\0\xff\xff\0\0")
    caplog.set_level("INFO")
    dataset = windows(tmp_path)
    assert (dataset.classes, dataset.labels.tolist()) == (("benign", "tumour"), [0] * 6 + [1] * 2)
    assert dataset.sample(7).origin == f"{tmp_path}/tumour/b.svs:x=32,y=0"
    warnings = " ".join(record.message for record in caplog.records if record.levelname == "WARNING")
    assert "blank.svs" in warnings and "cut.svs" in warnings
    assert "72, of which 8 are kept (11%); the files' pixels are 0.5 µm" in caplog.text
    with pytest.raises(UsageError, match=r"no windows.*data\.window_tissue.*blank\.svs"):
        windows(tmp_path / "benign" / "blank.svs")
    with pytest.raises(UsageError, match=r"1 of 4 files cannot be read.*data\.max_unreadable"):
        windows(tmp_path, max_unreadable=0.0)


def test_the_index_is_cached_file_by_file_and_follows_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("JSSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(index, "LARGE_PIXELS", 1)
    find, scans, folder = index.find_cells, [], tmp_path / "slides"
    monkeypatch.setattr(index, "find_cells", lambda *args: scans.append(1) or find(*args))
    write_svs(folder / "a.svs", section())
    assert (windows(folder).fingerprint, len(scans)) == (windows(folder).fingerprint, 1)
    write_svs(folder / "b.svs", section())
    assert (len(windows(folder)), len(scans)) == (12, 2)
    write_svs(folder / "b.svs", section(tissue=np.s_[:32, :32]))
    assert (len(windows(folder)), len(scans)) == (7, 3)
    for stored in [*files.cache_dir().rglob("*.npy"), *files.cache_dir().rglob("*.npz")]:
        stored.write_bytes(stored.read_bytes()[:40])
    assert len(windows(folder)) == 7


def test_many_may_index_at_once_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *args: None)
    monkeypatch.setattr(index, "LARGE_PIXELS", 1)
    for name in "abc":
        write_svs(tmp_path / f"{name}.svs", section())
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        opened = list(pool.map(windows, [tmp_path] * 6))
    assert len({dataset.fingerprint for dataset in opened}) == 1
    assert all(corners(dataset) == 3 * TISSUE for dataset in opened)


def test_the_fingerprint_follows_the_windows_and_not_the_folder(tmp_path):
    first, second = (write_svs(tmp_path / name / "a.svs", section()).parent for name in "xy")
    assert windows(first).fingerprint == windows(second).fingerprint
    changes = {}, {"size": 31}, {"pixel_size": 0.501}, {"window_balance": "files"}, {"window_tissue": "off"}
    assert len({windows(first, **change).fingerprint for change in changes}) == len(changes)


def test_few_files_stay_open_and_none_travels_to_a_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(scene_module, "MOST_OPEN_FILES", 2)
    for name in "abcd":
        write_svs(tmp_path / f"{name}.svs", section())
    assert_cut_from(dataset := windows(tmp_path), section())
    assert list(dataset.sources[0]._open) == [2, 3]
    sent = pickle.dumps(dataset)
    assert len(sent) < 3000
    assert_cut_from(pickle.loads(sent), section())


def test_start_up_decodes_a_file_without_tiles_a_few_times_only(tmp_path, monkeypatch):
    monkeypatch.setattr(scene_module, "MOST_HELD_BYTES", 1)
    decode, decoded = rasters.decode, []
    monkeypatch.setattr(rasters, "decode", lambda *args, **options: decoded.append(1) or decode(*args, **options))
    for name in "xyz":
        Image.fromarray(noise(128, 128)).save(tmp_path / f"{name}.png")
    assert windows(tmp_path).fingerprint and len(decoded) == 3 * 3  # For the index, the statistics and the digest.


def test_the_picture_shows_what_was_kept(tmp_path):
    save_picture(windows(write_svs(tmp_path / "a.svs", section())).sources, tmp_path / "windows.png")
    picture = np.asarray(Image.open(tmp_path / "windows.png"))[30:, :420]  # A cell is 70 pixels wide.
    rows, columns = np.nonzero((picture == (0, 200, 0)).all(axis=2))
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (70, 209, 140, 349)
    assert picture[20, 20].max() < 170 and picture[140, 240, 0] > 180


def test_without_the_key_a_large_image_gets_a_warning_that_names_it(tmp_path, caplog):
    Image.new("RGB", (1024, 1024), "teal").save(tmp_path / "a.png")
    config = DataConfig(path=str(tmp_path))
    open_dataset(config, shrinking=Shrinking(224))
    open_dataset(DataConfig(path=str(tmp_path), window_size=0), shrinking=Shrinking(96))
    assert not caplog.text
    open_dataset(config, shrinking=Shrinking(96))
    assert "a.png has 1024 x 1024 pixels" in caplog.text and "data.window_size" in caplog.text


@pytest.mark.parametrize("kind", ["slide", "scene"])
def test_a_large_slide_or_scene_is_shrunk_only_if_asked_or_for_a_stored_run(kind, tmp_path):
    if kind == "slide":
        path = str(write_svs(tmp_path / "a.svs", section(1024, 1024), tile=256))
    else:
        path = str(write_geotiff(tmp_path / "a.tif", section(1024, 1024)))
    with pytest.raises(UsageError, match=rf"is a {kind} of 1024 x 1024 pixels.*window_size=256.*window_size=0"):
        open_dataset(DataConfig(path=path), shrinking=Shrinking(96))
    with pytest.raises(UsageError, match=r"window_size=256\.$"):  # It is too large to be decoded whole.
        open_dataset(DataConfig(path=path, max_pixels=10**6), shrinking=Shrinking(96))
    assert open_dataset(DataConfig(path=path, window_size=0), shrinking=Shrinking(96)).read(0).shape == (1024, 1024, 3)
    assert len(open_dataset(DataConfig(path=path, split_version=2), shrinking=Shrinking(96))) == 1


def test_labelled_tiles_are_scored_whole_and_slides_in_windows(tmp_path):
    config = DataConfig(path="scenes", window_size=32, pixel_size=0.5)
    Image.fromarray(noise(70, 70)).save(tile := tmp_path / "tile.png")
    assert open_dataset(config, tile, key="evaluation.val_path").read(0).shape == (70, 70, 3)
    assert len(open_dataset(DataConfig(window_size=32), tile, key="evaluation.val_path")) == 4  # Scoring alone.
    assert len(open_dataset(config, write_svs(tmp_path / "a.svs", section()), key="evaluation.val_path")) == 6


@pytest.mark.parametrize(
    "settings",
    [{"window_size": 4}, {"pixel_size": 0.5}, {"window_size": 32, "pixel_size": -1.0}, {"window_min_usable": 50.0}],
)
def test_bad_settings_name_their_key(settings):
    with pytest.raises(UsageError, match=f"data.{list(settings)[-1]}"):
        DataConfig(**settings)
