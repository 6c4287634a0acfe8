"""The files that `jssl embed` writes, and those that it must leave alone."""

import shutil
import tracemalloc

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image

import jssl
from jssl import cli
from jssl.embed import rows
from jssl.errors import UsageError
from jssl.evals import feature_cache
from jssl.inference.outputs import read_record
from tests.data.windows.makers import noise, section, write_geotiff, write_svs
from tests.embed.conftest import embed, is_stopped, names_in


def test_parquet_has_the_rows_and_the_record_of_the_npz(source, photos, unbroken_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_MOST_BATCH_ROWS", 16)
    table = pq.read_table(embed(source, photos, tmp_path / "a.parquet", "--patches"))
    assert table.column_names == ["path", "cls", "patches"]
    np.testing.assert_equal([np.array(x.to_pylist()) for x in table.columns], list(unbroken_rows.values()))
    np.testing.assert_equal(dict(np.load(embed(source, photos, tmp_path / "a.npz", "--patches"))), unbroken_rows)
    record = read_record(tmp_path / "a.npz")
    assert read_record(tmp_path / "a.parquet") == record | {"columns": table.column_names}
    assert (record["version"], record["encoder"]["source"], record["encoder"]["dtype"]) == (1, str(source), "fp32")
    assert record["preprocessing"]["transform"]["resize_size"] == 16
    assert record["preprocessing"]["pixels"]["mean"] == [0.485, 0.456, 0.406]


def test_parquet_keeps_labels_serves_as_a_list_and_may_lie_among_the_images(source, photos, tmp_path):
    for number, label in enumerate(["cat", "dog", "dog"]):
        (tmp_path / label).mkdir(exist_ok=True)
        shutil.copy(photos / f"0{number} é.png", tmp_path / label)
    first = pq.read_table(embed(source, tmp_path, tmp_path / "a.parquet")).to_pydict()
    assert first["label"] == ["cat", "dog", "dog"]
    assert pq.read_table(embed(source, tmp_path, tmp_path / "a.parquet")).to_pydict() == first
    assert pq.read_table(embed(source, tmp_path / "a.parquet", tmp_path / "b.parquet")).to_pydict() == first


def test_a_slides_h5_places_its_windows_as_trident_and_clam_read_them(source, tmp_path):
    slide = write_svs(tmp_path / "slides" / "a.1.svs", pixels := section())
    for option, side in ("--pixel-size=0.5", 16), ("--pixel-size=0.75", 24):
        table = pq.read_table(embed(source, slide, tmp_path / "a.parquet", option)).to_pydict()
        with h5py.File(embed(source, slide, tmp_path / "h5", "--format=h5", option) / "a.1.h5") as file:
            np.testing.assert_array_equal(file["features"], table["cls"])
            np.testing.assert_array_equal(file["coords"], np.c_[table["x"], table["y"]])
            found = dict(file["coords"].attrs)
        assert set(table["side"]) == {side} and set(table["path"]) == {str(slide)}
        assert (found["name"], found["patch_size"], found["patch_size_level0"]) == ("a.1", 16, side)
        assert (found["level0_height"], found["level0_width"], found["level0_magnification"]) == (*pixels.shape[:2], 20)
        assert round(16 * found["level0_magnification"] / found["target_magnification"]) == side
        assert read_record(tmp_path / "a.parquet")["preprocessing"]["window_size"] == 16
        assert found.get("patch_level") == (0 if side == 16 else None)  # No level has pixels of 0.75 µm.
    assert read_record(tmp_path / "h5" / "a.1.h5")["preprocessing"]["pixel_size"] == 0.75


def test_only_new_and_changed_slides_are_embedded_again(source, tmp_path, caplog):
    slides, out = tmp_path / "slides", tmp_path / "slides" / "h5"
    for name in "ab":
        write_svs(slides / f"{name}.svs", section())
    assert is_stopped(lambda: embed(source, slides, out, "--format=h5"), after=3)
    embed(source, slides, out, "--format=h5")
    kept = (out / "a.h5").stat().st_ino
    for name in "bc":
        write_svs(slides / f"{name}.svs", section()[:, ::-1])
    embed(source, slides, out, "--format=h5")
    assert "1 of the 3 files" in caplog.text and (out / "a.h5").stat().st_ino == kept
    assert names_in(out) == ["a.h5", "b.h5", "c.h5"]
    for name in "abc":
        with h5py.File(out / f"{name}.h5") as file:
            expected = jssl.load(source).embed(slides / f"{name}.svs", batch_size=2, workers=0)
            np.testing.assert_allclose(file["features"], expected.cls, atol=1e-5)
    write_svs(slides / "more" / "a.svs", section())
    with pytest.raises(UsageError, match=r"would both be written to a\.h5"):
        embed(source, slides, out, "--format=h5")


def test_other_peoples_files_are_never_replaced(source, tmp_path, encoded):
    slide = write_svs(tmp_path / "a.svs", section())
    out = tmp_path / "out"
    labelled = pq.read_table(embed(source, slide, out / "a.parquet"))
    pq.write_table(labelled.append_column("mine", labelled["x"]), out / "a.parquet")
    np.savez(out / "a.npz", paths=["a"], cls=np.ones((1, 2), np.float32), labels=[1])
    write_geotiff(out / "a.tif", noise(32, 32))
    Image.new("RGB", (512, 512)).save(out / "b.preview.png")
    with h5py.File(out / "a.h5", "w") as file:
        file["features"] = np.ones((1, 2))
    before = {path: path.read_bytes() for path in out.iterdir()}
    encoded.clear()
    for name, *options in ["a.parquet"], ["a.npz"], ["a.tif"], ["b.tif"], ["", "--format=h5"]:
        with pytest.raises(UsageError, match="did not write"):
            embed(source, slide, out / name, *options)
    assert {path: path.read_bytes() for path in out.iterdir()} == before and not encoded


def test_a_file_that_appears_during_the_work_is_kept_and_so_is_the_work(source, photos, tmp_path, monkeypatch, caplog):
    out = tmp_path / "a.npz"
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="did not write"):
        patch.setattr("jssl.cluster.slurm.note_progress", lambda saved: saved and out.write_text("mine"))
        embed(source, photos, out)
    assert out.rename(tmp_path / "mine").read_text() == "mine"
    embed(source, photos, out)
    assert "39 of 40 images were computed earlier" in caplog.text


def test_an_npz_without_a_record_is_not_replaced(source, photos, tmp_path):
    np.savez(tmp_path / "a.npz", paths=["a"], cls=np.ones((1, 16), np.float32))
    with pytest.raises(UsageError, match="did not write"):
        embed(source, photos, tmp_path / "a.npz")
    assert np.load(tmp_path / "a.npz")["paths"].tolist() == ["a"]


def test_a_map_of_a_scene_that_may_be_dark_needs_a_range(source, tmp_path):
    scene = write_geotiff(tmp_path / "scene.tif", noise(32, 64, dtype=np.uint16, high=900))
    with pytest.raises(UsageError, match="--value-range=0,1023"):
        embed(source, scene, tmp_path / "map.tif")


def test_a_map_from_before_records_is_replaced(source, tmp_path):
    scene = write_geotiff(tmp_path / "scene.tif", noise(32, 64))
    old = np.zeros((8, 16, 16), np.float32)
    tifffile.imwrite(tmp_path / "map.tif", old, tile=(32, 32), planarconfig="contig", software="jssl", metadata=None)
    Image.new("RGB", (512, 256)).save(tmp_path / "map.preview.png")
    assert tifffile.imread(embed(source, scene, tmp_path / "map.tif")).all()
    assert read_record(tmp_path / "map.tif")["preprocessing"]["window_size"] == 16


@pytest.mark.parametrize(
    ("out", "option", "message"),
    [
        ("a.h5", "--format=h5", "Name a folder"),
        ("a.npz", "--format=parquet", "Leave --format out"),
        ("folder", "--patches", "or with --format=h5 a folder"),
        ("folder", "--format=h5", "not cut into windows"),
        ("a.npz", "--process-id=0", "--coordinator, --num-processes and --process-id together"),
    ],
)
def test_bad_requests_write_nothing(source, photos, tmp_path, out, option, message):
    with pytest.raises(UsageError, match=message):
        embed(source, photos, tmp_path / out, option)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_the_paths_count_towards_the_space_that_is_needed(source, photos, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=2 * 40 * 16 * 4 + 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UsageError, match="GiB free"):
        embed(source, photos, tmp_path / "a.npz")


def test_memory_does_not_grow_with_the_features(source, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "_PART_BYTES", 2**17)
    monkeypatch.setattr(rows, "_BATCH_BYTES", 2**17)
    peaks = []
    for count in 256, 256, 2048:  # The first compiles.
        np.save(tmp_path / "images.npy", np.zeros((count, 16, 16, 3), np.uint8))
        tracemalloc.start()
        embed(source, tmp_path / "images.npy", tmp_path / "a.npz", "--patches", "--batch-size=32")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 0.2 * (tmp_path / "a.npz").stat().st_size


def test_a_message_about_the_images_begins_with_the_command_and_no_placeholder(source, tmp_path):
    missing = str(tmp_path / "missing")
    calls = [
        ("embed", lambda: embed(source, missing, tmp_path / "a.npz")),
        ("embed", lambda: jssl.load(source).embed(missing)),
        ("curate", lambda: cli.execute(["curate", str(source), missing, f"--out={tmp_path / 'a.csv'}"])),
        ("pack", lambda: cli.execute(["pack", missing, str(tmp_path / "packed")])),
    ]
    for command, call in calls:
        with pytest.raises(UsageError, match=f"^{command}: .*missing"):
            call()
