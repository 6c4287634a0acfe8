"""Every kind of source gives the same pixels and labels."""

import gzip
import json
import logging
import pickle
import shutil
import struct
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

from jssl.data import DataConfig, open_dataset
from jssl.data.packing import pack
from jssl.errors import UsageError
from tests.support.images import contents, encoded, opened, photo_folder, picture, write, write_tar

PIXELS = np.stack([picture(i) for i in range(6)])
FILES = [encoded(pixels) for pixels in PIXELS]
LABELS = [0, 0, 0, 1, 1, 1]
HALVES = (range(3), range(3, 6))


def write_records(path, records):
    writer = ArrayRecordWriter(str(path), "group_size:1")
    for record in records:
        writer.write(record)
    writer.close()


def from_pattern(root):
    return photo_folder(root) / "*" / "*.png"


def from_list(root):
    photo_folder(root)
    return write(root / "list.csv", "".join(f"{LABELS[i]}/{i:03d}.png,{LABELS[i]}\n" for i in range(6)).encode())


def from_webdataset(root):
    for shard, half in enumerate(HALVES):
        sidecar = [("cls", b"0\n"), ("json", b'{"label": 1}')][shard]
        members = {f"{i}.{end}": x for i in half for end, x in (sidecar, ("png", FILES[i]), ("mask.png", FILES[0]))}
        write_tar(root / f"shard-{shard:02d}.tar", members)
    return root / "shard-{00..01}.tar"


def from_tar_of_folders(root):
    members = {f"./photos/{LABELS[i]}/{i}.png": FILES[i] for i in reversed(range(6))}
    return write_tar(root / "photos.tar", members | {"./photos/0/._0.png": b"resource fork"})


def from_tf_examples(root):
    def field(number, content):
        size = len(content)
        return bytes([number << 3 | 2, *([size] if size < 128 else [size % 128 + 128, size // 128])]) + content

    def example(i):
        features = {b"image": field(1, field(1, FILES[i])), b"label": field(3, field(1, bytes([LABELS[i]])))}
        return field(1, b"".join(field(1, field(1, key) + field(2, value)) for key, value in features.items()))

    for shard, half in enumerate(HALVES):
        write_records(root / f"set-train.array_record-0000{shard}-of-00002", map(example, half))
    return root


def from_pack(root):
    pack(opened(from_npy(root)), DataConfig(workers=0), root / "packed", 4, None)
    return root / "packed"


def from_hub_download(root):
    (root / "data").mkdir()
    names = {"info": {"features": {"label": {"names": ["1", "0"], "_type": "ClassLabel"}}}}
    for name, rows in (("train-0", HALVES[0]), ("train-1", HALVES[1]), ("test-0", [0])):
        images = [{"bytes": FILES[i], "path": None} for i in rows]
        table = pa.table({"image": images, "label": [1 - LABELS[i] for i in rows]})
        table = table.replace_schema_metadata({"huggingface": json.dumps(names)})
        pq.write_table(table, root / "data" / f"{name}.parquet", row_group_size=2)
    return root


def from_npy(root):
    np.save(root / "images.npy", PIXELS)
    np.save(root / "labels.npy", LABELS)
    return root / "images.npy"


def from_folder_of_planar_npy(root):
    np.save(root / "x_train.npy", PIXELS.transpose(0, 3, 1, 2))
    np.save(root / "y_train.npy", np.eye(2)[LABELS])
    return root


def from_hdf5(root):
    with h5py.File(root / "set.h5", "w") as file:
        file.create_dataset("train/images", data=PIXELS, chunks=(1, 32, 32, 3), compression="gzip")
        file["train/labels"], file["test/images"] = LABELS, PIXELS[:1]
    return f"{root}/set.h5:train"


def from_hdf5_of_files(root):
    with h5py.File(root / "set.hdf5", "w") as file:
        files = file.create_dataset("files", (6,), h5py.vlen_dtype(np.uint8))
        for i, content in enumerate(FILES):
            files[i] = np.frombuffer(content, np.uint8)
        file["class"] = [str(label) for label in LABELS]
    return root / "set.hdf5"


def from_cifar10(root):
    for name, rows in (("data_batch_1", HALVES[0]), ("data_batch_2", HALVES[1]), ("test_batch", [0])):
        write(root / f"{name}.bin", b"".join(bytes([LABELS[i]]) + PIXELS[i].transpose(2, 0, 1).tobytes() for i in rows))
    return root


def from_cifar100(root):
    rows = (bytes([7, 1 - LABELS[i]]) + PIXELS[i].transpose(2, 0, 1).tobytes() for i in range(6))
    write(root / "fine_label_names.txt", b"1\n0\n")
    return write(root / "train.bin", b"".join(rows))


def from_idx(root):
    write(root / "train-labels-idx1-ubyte", struct.pack(">II", 0x801, 6) + bytes(LABELS))
    content = struct.pack(">5I", 0x804, *PIXELS.shape) + PIXELS.tobytes()
    return write(root / "train-images-idx4-ubyte.gz", gzip.compress(content))


def from_imagenet(root):
    for i in range(6):
        write(root / "val" / str(LABELS[i]) / f"ILSVRC2012_val_{i:08d}.JPEG", FILES[i])
    return f"ImageNet:split=VAL:root={root}"


def from_imagenet_with_its_index(root):
    for i in range(7):  # The last is not in the index.
        write(root / "train" / str(LABELS[i % 6]) / f"{LABELS[i % 6]}_{5 * i}.JPEG", FILES[i % 6])
    fields = [("actual_index", "<u4"), ("class_index", "<u4"), ("class_id", "U9"), ("class_name", "U9")]
    np.save(root / "entries-TRAIN.npy", np.array([(5 * i, x, str(x), "") for i, x in enumerate(LABELS)], fields))
    return f"ImageNet:split=TRAIN:root={root}:extra={root}"


def from_imagenet22k(root):
    for label, half in enumerate(HALVES):
        write_tar(root / f"{label}.tar", {f"{i}.JPEG": gzip.compress(FILES[i]) if i == 4 else FILES[i] for i in half})
    return f"ImageNet22k:root={root}"


def from_imagenet22k_with_its_index(root):
    text, rows = from_imagenet22k(root), []
    for label in range(2):
        with tarfile.open(root / f"{label}.tar") as archive:
            rows += [(label, str(label), x.offset, x.offset_data - -x.size // 512 * 512, x.name) for x in archive]
    fields = [("class_index", "<u4"), ("class_id", "U9"), ("start_offset", "<u4"), ("end_offset", "<u4")]
    (root / "extra").mkdir()
    np.save(root / "extra/entries.npy", np.array(rows, [*fields, ("filename", "U20")]))
    return f"{text}:extra={root}/extra"


def test_an_unfinished_tar_is_refused_with_the_index_of_imagenet22k_too(tmp_path):
    text = from_imagenet22k_with_its_index(tmp_path)
    content = (tmp_path / "1.tar").read_bytes()
    (tmp_path / "1.tar").write_bytes(content[:512].ljust(len(content), b"\0"))
    with pytest.raises(UsageError, match=r"1\.tar has a long run of zeros"):
        opened(text)


MAKERS = [photo_folder, *(value for key, value in list(globals().items()) if key.startswith("from_"))]


@pytest.mark.parametrize("make", MAKERS, ids=lambda make: make.__name__)
def test_same_pixels_and_labels_wherever_the_source_lies(make, tmp_path):
    (here := tmp_path / "here").mkdir()
    path = str(make(here))
    dataset = opened(path)
    pixels, names = contents(dataset)
    np.testing.assert_array_equal(pixels, PIXELS)
    assert (dataset.classes, dataset.labels.tolist()) == (("0", "1"), LABELS)
    assert len({dataset.name(i) for i in range(6)}) == 6

    copy = pickle.dumps(dataset)
    assert len(copy) < 2000
    assert contents(pickle.loads(copy))[1] == names

    shutil.copytree(here, tmp_path / "there")
    assert opened(path.replace(str(here), str(tmp_path / "there"))).fingerprint == dataset.fingerprint


def test_records_may_be_plain_image_files(tmp_path):
    write_records(tmp_path / "a.arrayrecord", FILES)
    pixels, names = contents(opened(tmp_path / "a.arrayrecord"))
    assert (pixels == PIXELS).all() and names == [None] * 6


def test_the_bundled_sample_is_labelled_and_rgb():
    train, test = opened("sample:fashion-mnist/train"), opened("sample:fashion-mnist/test")
    assert (len(train), len(test), train.read(0).shape) == (5000, 1000, (28, 28, 3))
    assert train.classes == test.classes and test.labels[:5].tolist() == [9, 2, 1, 1, 6]


def test_several_sources_share_classes_by_name(tmp_path):
    write(tmp_path / "a/dog/1.png", FILES[0])
    write(tmp_path / "b/cat/1.png", FILES[1])
    write(tmp_path / "b/dog/1.png", FILES[2])
    write(tmp_path / "c/1.png", FILES[3])
    pixels, names = contents(opened([tmp_path / name for name in "abc"]))
    assert (pixels == PIXELS[:4]).all() and names == ["dog", "cat", "dog", None]


def test_a_messy_folder(tmp_path, caplog):
    root = tmp_path / "my photos [old]"
    good = ["a/UPPER.PNG", "a/is a png.jpg", "a/no extension", "b é/deep/er/猫.png", "top.png"]
    for name in (*good, ".hidden.png", "a/._fork.png", ".git/x.png", "__MACOSX/x.png"):
        write(root / name, FILES[0])
    write(root / "a/notes.txt", b"text")
    write(root / "a/model.ckpt", b"binary")
    write(tmp_path / "outside/1.png", FILES[0])
    for link, target in {"0alias": "a", "a/loop": "..", "up": "..", "self": "self", "gone.png": "nothing"}.items():
        (root / link).symlink_to(target)
    (root / "linked").symlink_to(tmp_path / "outside")
    (tmp_path / "outside/again").symlink_to(root / "linked")
    with caplog.at_level(logging.INFO):
        dataset = opened(root)
    names = [dataset.name(i).removeprefix(f"{root}/") for i in range(len(dataset))]
    assert sorted(names) == sorted([*good, "linked/1.png"])
    assert contents(dataset)[1] == [None, "a", "a", "a", "b é", "linked"]
    assert all(text in caplog.text for text in ("6 images", "4 hidden", "1 .txt files", "2 broken links"))


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("missing", None, "does not exist"),
        ("*.tar", None, "matches nothing"),
        ("a{0..99999999999999999999}.tar", None, "must name 1 to"),
        ("empty/notes.md", b"", "holds no images"),
        ("broken/a.jpg", b"text", "no usable image"),
        ("a.tar", gzip.compress(b"x" * 2000), "uncompressed tar"),
        ("a.tar.gz", b"x", "Unpack it"),
        ("a.parquet", b"x" * 20, "not a whole Parquet"),
        ("a.array_record", b"x" * 20, "not a whole ArrayRecord"),
        ("a.npy", pickle.dumps([1]), "no plain NumPy"),
        ("a.h5", b"x" * 20, "cannot read"),
        ("data_batch_1", pickle.dumps([1]), "no known kind"),
        ("data_batch_1.bin", b"x" * 3000, "CIFAR"),
        ("a-images-idx3-ubyte", struct.pack(">4I", 0x803, 9, 9, 9), "not a whole IDX"),
        ("a.csv", b"path,label\n", "lists no image files"),
        ("a.csv", b"path\nnowhere.jpg\n", "nowhere.jpg"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_source_names_the_setting_and_the_cause(name, content, advice, tmp_path):
    if content is not None:
        write(tmp_path / name, content)
    with pytest.raises(UsageError, match=f"^evaluation.val_path: .*{advice}"):
        open_dataset(DataConfig(), tmp_path / name.partition("/")[0], key="evaluation.val_path")


@pytest.mark.parametrize(
    ("path", "advice"),
    [("", "is not set"), ("s3://bucket/x", "not a local path"), ("sample:x", "not bundled"), ("ImageNet", "form")],
)
def test_paths_that_name_nothing_local(path, advice):
    with pytest.raises(UsageError, match=advice):
        opened(path)
