import gzip
import io
import shutil
import struct
import zipfile

import numpy as np
import pydicom
import pytest
from data.data_kit import Survey, everything, read, ready, save, streamed
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tierfed.core.data_options import DataOptions
from tierfed.core.errors import InputError
from tierfed.data import images
from tierfed.data.describe import describe
from tierfed.data.labels import NO_LABEL

RAMP = np.add.outer(np.arange(12) * 15, np.arange(16) * 6).astype(np.uint8)  # From 0 to 255.


def encoded(image, form="PNG", **options):
    out = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(out, form, **options)
    return out.getvalue()


def folder(root, classes=("cat", "dog"), count=4):
    for number, name in enumerate(classes):
        for index in range(count):
            save(root / name / f"{index}.png", encoded(RAMP // (number + 1) // (index + 1)))
    return root


def dicom(values, interpretation):
    record, out = pydicom.Dataset(), io.BytesIO()
    record.SOPClassUID, record.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "1.2.3"
    record.set_pixel_data(values, interpretation, 12, generate_instance_uid=False)
    record.save_as(out, enforce_file_format=True)
    return out.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(np.rot90(RAMP).copy(), "JPEG", exif=exif, quality=98)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("rgb.BMP", encoded(Image.fromarray(RAMP).convert("RGB"), "BMP")),
        ("palette.gif", encoded(RAMP, "GIF")),
        ("cmyk.tif", encoded(Image.fromarray(RAMP).convert("CMYK"), "TIFF")),
        ("alpha.png", encoded(np.dstack([0 * RAMP, 255 - RAMP]))),
        ("16.png", encoded(RAMP.astype(np.uint16) * 257)),
        ("12.png", encoded(RAMP.astype(np.uint16) * 16)),
        ("float.tiff", encoded((RAMP / 255).astype(np.float32), "TIFF")),
        ("large.png", encoded(RAMP.repeat(9, 0).repeat(5, 1))),
        ("turned.jpg", turned()),
        ("scan.dcm", dicom(RAMP.astype(np.uint16) * 16, "MONOCHROME2")),
        ("inverted.dcm", dicom(4095 - RAMP.astype(np.uint16) * 16, "MONOCHROME1")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_picture_saved_in_many_ways_reads_the_same(name, data, tmp_path):
    save(folder(tmp_path) / "dog" / name, data)
    x = read(tmp_path).fleet.train.x
    assert (x.shape, x.dtype) == ((9, 1, 12, 16), np.uint8)
    assert_allclose(x[-1, 0].astype(int), RAMP, atol=3)


def test_one_colour_picture_keeps_colour_except_under_privacy(tmp_path):
    save(folder(tmp_path) / "dog/red.png", encoded(np.dstack([RAMP, 0 * RAMP, 0 * RAMP])))
    assert read(tmp_path).schema.input_shape == (3, 12, 16)
    assert read(tmp_path, private=True, image_size=8).schema.input_shape == (1, 8, 8)


def test_a_zip_with_a_top_folder_and_stray_files_reads_like_the_folder(tmp_path):
    plain = read(folder(tmp_path / "plain"))
    root = folder(tmp_path / "packed/pets")
    for stray in ("cat/notes.txt", "cat/._0.png", "../__MACOSX/cat/0.png", ".DS_Store", "../README"):
        save(root / stray, "x")
    packed = read(shutil.make_archive(tmp_path / "pets", "zip", root.parent))
    assert (packed.schema, packed.fingerprints) == (plain.schema, plain.fingerprints)
    assert_array_equal(packed.fleet.train.x, plain.fleet.train.x)
    assert "Skipped 2 files" in packed.notices[0]


@pytest.mark.parametrize(("splits", "trained"), [(["test"], 8), (["val"], 8), (["Test", "valid"], 12)])
def test_train_and_test_folders(splits, trained, tmp_path):
    folder(tmp_path / "train")
    for split in splits:
        folder(tmp_path / split, count=2)
    schema, fleet = ready(tmp_path)
    assert (schema.classes, len(fleet.train.rows), fleet.holdout) == (("cat", "dog"), trained, None)
    assert_array_equal(streamed(tmp_path, schema, labelled=True)[0], everything(fleet.test))
    assert len(streamed(tmp_path, schema)[0]) == trained + 4


def test_ignored_classes_are_neither_read_nor_scored(tmp_path):
    schema, _ = ready(folder(tmp_path, ["ant", "bee", "cow"], 2), ignore="BEE")
    assert streamed(tmp_path, schema, labelled=True)[1].tolist() == [0, 0, NO_LABEL, NO_LABEL, 1, 1]
    with pytest.raises(InputError, match="Did you mean 'bee'"):
        read(tmp_path, ignore="bees")


def test_sites_with_one_class_each(tmp_path):
    loaded = read(
        folder(tmp_path / "a", ["Dog"]), folder(tmp_path / "b", ["cat"]), folder(tmp_path / "c", ["dog"])
    )
    assert loaded.fleet.train.y.tolist() == [1] * 4 + [0] * 4 + [1] * 4


def test_unlabelled_images_are_predicted_by_name(tmp_path):
    schema, fleet = ready(folder(tmp_path / "pets"))
    for name in ("new/10.png", "new/9.png"):
        path = save(tmp_path / name, encoded(RAMP))
    x, _, keys = streamed(tmp_path / "new", schema)
    assert keys == {"file": ["9.png", "10.png"]}
    assert_array_equal(x, fleet.train.x[np.array([0, 0])])
    assert streamed(path, schema)[2] == {"file": ["9.png"]}
    assert describe([tmp_path / "new"], DataOptions())["label"] is None
    with pytest.raises(InputError, match="folder for each class"):
        read(tmp_path / "new")


def test_pixels_are_scaled_by_the_survey_or_under_privacy_by_constants(tmp_path):
    x = everything(ready(folder(tmp_path, count=20), holdout=0)[1].train)
    assert x.dtype == np.float32
    assert_allclose([x.mean(), x.std()], [0, 1], atol=0.1)
    loaded = read(tmp_path, private=True)
    survey = Survey.of(loaded, 1)
    loaded.scaled(survey)
    assert (loaded.questions, survey.asked) == (0, [])


@pytest.mark.parametrize(
    "data", [b"", b"not a picture", encoded(RAMP)[:-40], dicom(RAMP.astype("u2"), "MONOCHROME2")[:-99]]
)
def test_a_corrupt_image_is_named(data, tmp_path):
    save(folder(tmp_path) / "dog/bad.png", data)
    with pytest.raises(InputError, match=r"dog/bad\.png"):
        read(tmp_path)


def test_limits_on_what_a_file_unpacks_to(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a/0.png", bytes(3_000_000))
    with pytest.raises(InputError, match="would unpack"):
        read(tmp_path / "bomb.zip")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match="exceeds limit"):
        read(folder(tmp_path / "pets"))
    monkeypatch.setattr(images, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="Shrink"):
        read(tmp_path / "pets")


def test_a_link_in_a_circle_is_followed_once(tmp_path):
    (folder(tmp_path) / "dog/again").symlink_to(tmp_path)
    assert len(read(tmp_path).fleet.train.y) == 8


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def test_idx_files(tmp_path):
    x, y = np.stack([RAMP // k for k in range(1, 7)]), np.array([3, 7] * 3, np.uint8)
    path = save(tmp_path / "train-images-idx3-ubyte", idx(x))
    save(tmp_path / "train-labels-idx1-ubyte.gz", gzip.compress(idx(y)))
    save(tmp_path / "t10k-images.idx3-ubyte", idx(x[1:3]))
    save(tmp_path / "t10k-labels.idx1-ubyte", idx(y[1:3]))
    loaded = read(tmp_path)
    assert_array_equal(loaded.fleet.train.x[:, 0], x)
    assert (loaded.schema.classes, loaded.fleet.test.y.tolist(), loaded.fleet.holdout) == (
        ("3", "7"),
        [1, 0],
        None,
    )
    save(path, idx(x)[:-1])
    with pytest.raises(InputError, match="ends after"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("shape", "dtype", "wanted"),
    [
        ((5,), "f8", (5,)),
        ((), "i4", (1,)),
        ((2, 30), "f4", (2, 30)),
        ((9, 9), "f2", (1, 9, 9)),
        ((9, 9, 3), "u1", (3, 9, 9)),
    ],
)
def test_npz_rows_are_scaled_and_labels_coded(shape, dtype, wanted, tmp_path):
    x = np.random.default_rng(0).normal(100, 10, (400, *shape)).astype(dtype)
    np.savez(tmp_path / "d.npz", x=x, y=np.array(["b", "a"] * 200))
    schema, fleet = ready(tmp_path / "d.npz")
    inputs = everything(fleet.train)
    assert (inputs.shape[1:], inputs.dtype, fleet.train.y[:2].tolist()) == (wanted, np.float32, [1, 0])
    assert_allclose([inputs.mean(), inputs.std()], [0, 1], atol=0.15)
    assert_array_equal(streamed(tmp_path / "d.npz", schema)[0], inputs)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "Python objects"),
        ({"features": [1, 2]}, "np.savez"),
        ({"x": [1, 2], "y": [0, 1, 1]}, "2 rows"),
        ({"x": [1, 2]}, "no labels"),
        ({"x": ["a", "b"], "y": [0, 1]}, "real numbers"),
    ],
)
def test_bad_npz(arrays, message, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "d.npz")
