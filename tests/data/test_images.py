import struct
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageOps

from bcdl.data import arrays, image_folder
from bcdl.data.images import measure, read_image
from bcdl.data.inputs import read_inputs
from bcdl.errors import BcdlError
from bcdl.graph.program import Signature

GREY = np.random.default_rng(0).integers(0, 256, (6, 9), dtype=np.uint8)


def save(path, size=(9, 6), mode="L", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    seed = list(path.name.encode() + path.parent.name.encode())
    noise = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)
    Image.fromarray(noise).convert(mode).save(path, **options)


def fill(root, *folders, count=4):
    for folder in folders:
        for index in range(count):
            save(root / folder / f"{index}.png")
    return root


def read_all(path, signature):
    names, batches = zip(*read_inputs(path, signature), strict=True)
    return [name for batch in names for name in batch], np.concatenate(batches)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16"])
@pytest.mark.parametrize("channels", [1, 3])
def test_every_colour_mode_gives_the_same_pixels(tmp_path, mode, channels):
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    path = tmp_path / ("a.tif" if mode == "CMYK" else "a.png")
    (deep if mode == "I;16" else Image.fromarray(GREY).convert(mode)).save(path)
    np.testing.assert_array_equal(read_image(path, 6, 9, channels), np.dstack([GREY] * channels))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    path = tmp_path / f"a{suffix}"
    Image.fromarray(np.rot90(GREY)).save(
        path, exif=exif, **{"quality": 100} if "j" in suffix else {}
    )
    assert measure(path) == (6, 9, 1)
    np.testing.assert_allclose(read_image(path, 6, 9, 1)[..., 0].astype(int), GREY, atol=3)


def test_transparent_pixels_are_white_whatever_colour_hides_there(tmp_path):
    Image.new("RGBA", (2, 2), (9, 80, 7, 0)).save(tmp_path / "alpha.png")
    Image.new("P", (2, 2), 0).save(tmp_path / "palette.png", transparency=0)
    for path in tmp_path.iterdir():
        assert (read_image(path, 2, 2, 3) == 255).all()


def test_a_folder_as_people_keep_it(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    for name in ("猫", decomposed, "train"):
        save(tmp_path / name / "a.PNG", (20, 10), "RGBA")
        save(tmp_path / name / "b.JPG", (20, 10), "RGB")
        save(tmp_path / name / "c.bmp", (7, 31))
        for stray in (".DS_Store", "._a.PNG", "Thumbs.db", "notes.txt"):
            (tmp_path / name / stray).write_text("stray")
    save(tmp_path / "猫" / "2021" / "d.gif", (300, 200), "P")
    fill(tmp_path, ".ipynb_checkpoints", "__MACOSX/猫")
    save(tmp_path / "preview.png")
    (tmp_path / "empty").mkdir()
    data = image_folder.load(tmp_path)
    assert data.signature == Signature((10, 20, 3), "channels_last", True)
    assert data.task.names == ("café", "train", "猫")
    assert (len(data.train), len(data.val), len(data.test)) == (8, 1, 1)
    assert np.bincount(data.train.targets).tolist() == [3, 3, 4]


def test_size_and_channels(tmp_path):
    for index in range(4):
        save(tmp_path / str(index % 2) / f"{index}.jpg", (400, 300))
    data = image_folder.load(tmp_path)
    assert data.signature == Signature((48, 64), "grey", True)
    assert sorted(data.train.labels.tolist()) == [0, 1]
    assert image_folder.load(tmp_path, size=5).signature.shape == (5, 5)
    assert image_folder.load(tmp_path, size=(5, 8), channels=3).signature.shape == (5, 8, 3)


def test_ready_made_splits_share_their_class_numbers(tmp_path):
    fill(tmp_path, "Train/a", "Train/b", "valid/a", "valid/b", "test/b", "unsorted")
    data = image_folder.load(tmp_path)
    assert (len(data.train), len(data.val)) == (8, 8)
    assert data.test.labels.tolist() == [1] * 4


def test_a_large_folder_is_decoded_to_disk_with_the_same_result(tmp_path, monkeypatch):
    in_memory = image_folder.load(fill(tmp_path, "a", "b"))
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)
    assert isinstance(arrays.allocate((1,), np.uint8), np.memmap)
    assert image_folder.load(tmp_path).fingerprint == in_memory.fingerprint


@pytest.mark.parametrize(
    ("folders", "keys", "message"),
    [
        (["."], {}, "no folders of images"),
        (["pets/a", "pets/b"], {}, "use data.path=.*pets"),
        (["train", "test"], {}, "no train folder with a folder for each class"),
        (["train/a", "train/b", "test"], {}, "have no labels"),
        (["train/a", "train/b", "car"], {}, "could be a class"),
        (["train/a", "train/b", "test/B"], {}, "training data lacks: 'B'"),
        (["train_set/a", "train_set/b", "holdout/a"], {}, "train_set could be a class"),
    ],
)
def test_bad_layouts_are_explained(tmp_path, folders, keys, message):
    with pytest.raises(BcdlError, match=message):
        image_folder.load(fill(tmp_path, *folders), **keys)


@pytest.mark.parametrize("damage", ["empty", "cut", "float", "heic"])
def test_an_unreadable_image_is_named(tmp_path, damage):
    whole = (fill(tmp_path, "a", "b") / "a/0.png").read_bytes()
    path = tmp_path / "b" / f"bad.{ {'float': 'tif', 'heic': 'HEIC'}.get(damage, 'png') }"
    if damage == "float":
        Image.new("F", (9, 6), 0.5).save(path)
    else:
        path.write_bytes(whole[:70] if damage == "cut" else b"")
    with pytest.raises(BcdlError, match=f"Cannot read the image .*{path.name}"):
        image_folder.load(tmp_path)


@pytest.mark.parametrize("channels", [1, 3])
def test_prediction_prepares_images_as_training_did(tmp_path, channels):
    for index, mode in enumerate(["L", "RGB", "RGBA", "P"] * 2):
        save(tmp_path / "ab"[index // 4] / f"{index}.png", (9 + index, 20 - index), mode)
    save(tmp_path / "b" / "photo.jpg", (200, 150), "RGB")
    data = image_folder.load(tmp_path, channels=channels)
    names, examples = read_all(tmp_path, data.signature)
    np.testing.assert_array_equal(examples, data.train.inputs)
    np.testing.assert_array_equal(read_all(names[2], data.signature)[1], examples[2:3])


def test_images_for_a_model_with_channels_first(tmp_path):
    save(tmp_path / "a.png", mode="RGB")
    examples = read_all(tmp_path / "a.png", Signature((3, 6, 9), pixels=True))[1]
    with Image.open(tmp_path / "a.png") as image:
        np.testing.assert_array_equal(examples[0], np.moveaxis(np.array(image), -1, 0))


@pytest.mark.parametrize("shape", [(6, 9), (54,), (1, 6, 9), (300, 54), (300, 6, 9, 1)])
def test_an_npy_holds_one_example_or_many(tmp_path, shape):
    array = np.random.default_rng(0).integers(0, 256, shape)
    np.save(tmp_path / "x.npy", array)
    names, examples = read_all(tmp_path / "x.npy", Signature((6, 9), "grey", True))
    np.testing.assert_array_equal(examples, array.reshape(-1, 6, 9))
    assert names[-1].endswith("x.npy[299]" if len(examples) > 1 else "x.npy")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (GREY.T, r"takes one example of the shape \(6, 9\)"),
        (GREY / 255, "unscaled"),
        (np.stack([GREY, GREY * np.nan]), r"x.npy\[1\] holds NaN"),
        (GREY.astype(object), "Cannot read"),
    ],
)
def test_a_bad_npy_is_explained(tmp_path, array, message):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(BcdlError, match=message):
        read_all(tmp_path / "x.npy", Signature((6, 9), "grey", True))


def test_inputs_that_cannot_be_prepared_are_explained(tmp_path):
    floats = Signature((6, 9), "grey")
    with pytest.raises(BcdlError, match="no images"):
        read_all(tmp_path, floats)
    with pytest.raises(BcdlError, match="no file or folder"):
        read_all(tmp_path / "a.png", floats)
    with pytest.raises(BcdlError, match="not trained on images of bytes"):
        read_all(fill(tmp_path, "a"), floats)


def test_reading_inputs_needs_no_torch():
    code = "import sys, bcdl.data.inputs; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_malformed_exif_field_does_not_stop_the_turn(tmp_path, orientation):
    fields = struct.pack("<HHIHHHHI4s", 0x0112, 3, 1, orientation, 0, 0x011A, 2, 3, b"72\0\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + fields + bytes(4)
    Image.fromarray(GREY).save(tmp_path / "a.png", exif=exif)
    sound = Image.fromarray(GREY)
    sound.getexif()[0x0112] = orientation
    expected = np.array(ImageOps.exif_transpose(sound))
    image = read_image(tmp_path / "a.png", *measure(tmp_path / "a.png"))
    np.testing.assert_array_equal(image[..., 0], expected)


def test_16_bit_images_of_a_narrow_range_are_refused_or_noted(tmp_path):
    def load(gain):
        for path in fill(tmp_path, "a", "b").glob("*/*.png"):
            Image.fromarray(GREY.astype(np.uint16) * gain).save(path)
        return image_folder.load(tmp_path)

    with pytest.raises(BcdlError, match=f"range from {GREY.min()} to {GREY.max()} of"):
        load(1)
    assert "grey levels" in load(16).notes[0]
    assert not load(257).notes


@pytest.mark.parametrize(
    "splits", [("training_set", "test_set"), ("seg_train", "seg_test"), ("TrainData", "val2017")]
)
def test_splits_go_by_many_names(tmp_path, splits):
    fill(tmp_path, *(f"{split}/{name}" for split in splits for name in "ab"))
    assert image_folder.load(tmp_path).task.names == ("a", "b")


@pytest.mark.parametrize("names", [("pier", "test_tube", "train_stop"), ("a_train", "b_train")])
def test_classes_may_sound_like_splits(tmp_path, names):
    assert image_folder.load(fill(tmp_path, *names)).task.names == names


def test_a_pattern_on_file_names_gives_the_groups(tmp_path):
    data = image_folder.load(fill(tmp_path, "a", "b", count=6), group=r"(\d)\.png")
    held = [set((split.rows % 6).tolist()) for split in (data.train, data.val, data.test)]
    assert sum(map(len, held)) == 6
    with pytest.raises(BcdlError, match="finds no group"):
        image_folder.load(tmp_path, group="_")
