"""Slides are read as OpenSlide reads them, and only their tissue is kept."""

import sys

import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jssl.data import DataConfig, PixelInfo, Unreadable, open_dataset
from jssl.data.pixels.decode import decode
from jssl.data.windows import Shrinking
from jssl.data.windows.rasters import open_raster
from jssl.data.windows.sweep import Sweep
from jssl.data.windows.tiles import Box
from jssl.errors import UsageError
from tests.data.windows import vendors
from tests.data.windows.makers import assert_cut_from, break_tile, corners, halved, noise, section, windows, write_svs

TISSUE = section(64, 128, np.s_[:])


def generic(folder, pixels, **options):
    scale = {"resolution": (4e4, 4e4), "resolutionunit": "centimeter", "metadata": None, "tile": (32, 48)}
    with tifffile.TiffWriter(folder / "a.tif") as file:
        file.write(pixels, **scale, **options)
        file.write(halved(pixels), subfiletype=1, **scale, **options)
    return folder / "a.tif"


def aperio(folder, pixels, **options):
    return write_svs(folder / "a.svs", pixels, mpp=0.25, tile=48, **options)


FORMATS = {
    "SVS": lambda *args: aperio(*args, compression="jpeg"),
    "SVS in RGB": lambda *args: aperio(*args, compression="jpeg", compressionargs={"outcolorspace": "rgb"}),
    "SVS in JPEG 2000": lambda *args: aperio(*args, compression=33005, compressionargs={"codecformat": "j2k"}),
    "SVS in JPEG 2000, YCbCr": lambda *args: aperio(*args, compression=33003, compressionargs={"codecformat": "j2k"}),
    "pyramid": lambda *args: generic(*args, compression="jpeg"),
    "pyramid in LZW": lambda *args: generic(*args, compression="lzw"),
    **{write.__name__: write for write in (vendors.philips, vendors.ventana, vendors.mirax, vendors.dicom)},
}


@pytest.mark.parametrize("kind", FORMATS)
@settings(max_examples=4, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_the_pixels_and_their_size_are_openslides(kind, tmp_path_factory, data):
    height, width = (32 * data.draw(st.integers(2, 4)) for _ in range(2))
    path = FORMATS[kind](tmp_path_factory.mktemp("slide"), noise(height, width, seed=data.draw(st.integers(0, 99))))
    raster, slide = open_raster(str(path), DataConfig()), openslide.OpenSlide(path)
    assert raster.is_slide and raster.shapes == [size[::-1] for size in slide.level_dimensions]
    assert raster.pixel_size.value == pytest.approx(float(slide.properties["openslide.mpp-x"])) == 0.25
    for level, shape in enumerate(raster.shapes):
        top, left = (data.draw(st.integers(0, n - 20)) for n in shape)
        expected = np.asarray(slide.read_region((left << level, top << level), level, (20, 20)))
        np.testing.assert_array_equal(raster.read(level, Box(top, left, 20, 20)).pixels, expected[..., :3])


def test_overlapping_tiles_are_stitched_in_windows_and_whole(tmp_path):
    path = vendors.ventana(tmp_path, TISSUE)
    dataset = windows(path, 28)
    assert len(dataset) == 4
    assert_cut_from(dataset, TISSUE)
    np.testing.assert_array_equal(decode(path.read_bytes(), 10**6).pixels, TISSUE[:56, :56])


@pytest.mark.parametrize("write", [vendors.mirax, vendors.dicom])
def test_a_slide_of_several_files_is_one_slide_and_never_its_label(write, tmp_path):
    path = write(tmp_path, TISSUE)
    for dataset in windows(path), open_dataset(DataConfig(), tmp_path, shrinking=Shrinking(32, default_window=32)):
        assert len(dataset) == 8
        assert_cut_from(dataset, TISSUE)
    for config, shrinking in (DataConfig(), Shrinking(32)), (DataConfig(window_size=0), Shrinking(32, 32)):
        with pytest.raises(UsageError, match=r"only be read in windows\. Set data\.window_size"):
            open_dataset(config, tmp_path, shrinking=shrinking)


def test_dicom_slides_in_one_folder_are_told_apart(tmp_path):
    vendors.dicom(tmp_path, TISSUE)
    vendors.dicom(tmp_path, TISSUE[:, :64], series="1.2.4")
    assert windows(tmp_path, pixel_size=0.5).file_numbers().tolist() == [0, 0, 1]


def test_a_broken_tile_does_not_cost_openslide_the_others(tmp_path):
    break_tile(path := vendors.philips(tmp_path, TISSUE), 0)
    dataset = windows(path)
    with pytest.raises(Unreadable, match="OpenSlide cannot read this Philips slide"):
        dataset.read(0)
    assert dataset.read(7).shape == (32, 32, 3)


def test_only_what_is_not_plain_needs_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    assert len(windows(aperio(tmp_path, TISSUE, compression="jpeg"))) == 8
    for write in vendors.philips, vendors.mirax, vendors.dicom:
        with pytest.raises(UsageError, match=r"slide needs openslide: pip install 'jssl\[slides\]'"):
            windows(write(tmp_path, TISSUE))


@pytest.mark.parametrize("ink", [(30, 110, 100), (120, 200, 160), (30, 60, 150), (200, 30, 40), (28, 30, 40)])
def test_ink_is_no_tissue_but_a_stain_of_its_colour_is(ink, tmp_path, caplog):
    caplog.set_level("INFO")
    pixels = section(160, 64, np.s_[:32])
    pixels[64:96] = ink + noise(32, 64, low=0, high=14)
    pixels[128:] = np.uint8(ink) * (noise(32, 64, 1, low=40, high=100) / 100) + noise(32, 64, 1, seed=1, high=50)
    coarse = pixels[::2, ::2].copy()
    coarse[64:] = ink  # A scanner's coarse levels average a stain's texture away.
    path = write_svs(tmp_path / "a.svs", pixels, coarse=coarse)
    dataset = windows(path)
    assert [top for top, left in corners(dataset) if not left] == [0, 128]
    assert "2 windows are left out as marker ink" in caplog.text
    sweep = Sweep(dataset.sources[0], PixelInfo(), 16)
    assert [x.top for i, x in enumerate(sweep.runs) if "images" in sweep.read(sweep.runs, i)] == [0, 1, 7, 8]
    assert len(windows(path, split_version=2)) == 6  # A stored run keeps its windows.
