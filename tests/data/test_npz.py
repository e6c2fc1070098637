import tracemalloc

import numpy as np
import pytest
import torch

from bcdl.data import arrays, mnist, npz
from bcdl.errors import BcdlError

X = np.random.default_rng(0).integers(0, 256, (50, 6, 7, 3), dtype=np.uint8)
Y = np.arange(50) % 3


@pytest.fixture
def load(tmp_path):
    def load(x=X, y=Y, changes=None, **keys):
        content = {"x_train": x[:40], "y_train": y[:40], "x_test": x[40:], "y_test": y[40:]}
        content = {k: v for k, v in (content | (changes or {})).items() if v is not None}
        np.savez_compressed(tmp_path / "data.npz", **content)
        return npz.load(tmp_path / "data.npz", **keys)

    return load


def everything(examples):
    return examples.batch(slice(None))


def test_mnist_is_complete_and_its_validation_split_is_fixed():
    data = mnist.load()
    assert (len(data.train), len(data.val), len(data.test)) == (55_000, 5_000, 10_000)
    assert not np.intersect1d(data.train.rows, data.val.rows).size
    x, y = data.test.batch(slice(10))
    assert y.tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]
    assert (x.shape, x.min(), x.max()) == ((10, 1, 28, 28), -1, pytest.approx(1))
    small = mnist.load(limit=100)
    assert len(small.train) == len(small.val) == len(small.test) == 100
    assert np.isin(small.val.rows, data.val.rows).all()


@pytest.mark.parametrize(
    "x",
    [X, X.transpose(0, 3, 1, 2), X.astype(np.int64), X.astype(">u2"), np.asfortranarray(X)],
    ids=["last", "first", "int64", "big-endian", "fortran"],
)
def test_images_reach_the_net_alike_however_they_are_stored(load, x):
    stored = {"x_test": np.asfortranarray(x[40:])} if x.flags.f_contiguous else {}
    expected = X[40:].transpose(0, 3, 1, 2) / 127.5 - 1
    np.testing.assert_allclose(everything(load(x, Y, stored).test)[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "layout", "net_shape"),
    [
        ((), None, (1,)),
        ((9,), None, (9,)),
        ((6, 7), None, (1, 6, 7)),
        ((6, 7, 1), None, (1, 6, 7)),
        ((3, 20), None, (3, 20)),
        ((20, 3), None, (3, 20)),
        ((8, 8, 13), None, (13, 8, 8)),
        ((13, 8, 8), None, (13, 8, 8)),
        ((6, 20), "channels_first", (6, 20)),
        ((5, 6, 7), "channels_last", (7, 5, 6)),
    ],
)
def test_floats_of_any_shape_are_taken_as_they_are(load, shape, layout, net_shape):
    x = np.random.default_rng(0).normal(size=(50, *shape))
    data = load(x, layout=layout)
    batch = everything(data.test)[0]
    assert batch.shape[1:] == data.signature.net_shape == net_shape
    np.testing.assert_allclose(np.sort(batch, None), np.sort(x[40:], None), rtol=1e-6)


def test_flat_bytes_are_pixels_unless_they_are_flags(load):
    flat = X.reshape(50, -1)
    assert load(flat).signature.pixels
    assert not load(flat % 2).signature.pixels
    assert not load(flat.astype(int)).signature.pixels
    assert not load(flat, pixels=False).signature.pixels
    assert load(flat.astype(float), pixels=True).signature.pixels


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (Y[:, None], ()),
        (np.eye(3)[Y], ()),
        (np.eye(3, dtype=bool)[Y], ()),
        (Y.astype(np.float32), ()),
        (Y + 1, ("1", "2", "3")),
        (np.array([-1, 2, 10])[Y], ("-1", "2", "10")),
        (np.array(["cat", "кот", "猫"])[Y], ("cat", "кот", "猫")),
        (np.array([b"a", b"b", "é".encode()])[Y], ("a", "b", "é")),
    ],
)
def test_labels_become_numbers_from_zero_and_keep_their_names(load, y, names):
    data = load(y=y)
    assert data.test.labels.tolist() == Y[40:].tolist()
    assert data.test.labels.dtype == torch.int64
    assert (data.outputs, data.task.names) == (3, names)


def test_a_validation_split_in_the_file_is_used(load):
    data = load(changes={"X_val": X[:7], "Y_val": Y[:7]})
    assert (len(data.train), len(data.val), len(data.test)) == (40, 7, 10)


def test_missing_splits_are_held_out_by_class_without_overlap(tmp_path):
    y = np.repeat([0, 1, 2], [80, 20, 1])
    np.savez(tmp_path / "a.npz", x=np.arange(101.0), y=y)
    data = npz.load(tmp_path / "a.npz")
    assert sorted(torch.cat([data.train.rows, data.val.rows, data.test.rows])) == [*range(101)]
    assert np.bincount(data.test.labels).tolist() == [8, 2]
    assert set(data.train.labels.tolist()) == {0, 1, 2}


def test_the_fingerprint_follows_the_values(load):
    changed = X.copy()
    changed[45, 0, 0, 0] ^= 1
    assert load().fingerprint == load(y=np.eye(3)[Y]).fingerprint
    variants = (load(), load(changed), load(y=Y[::-1]), load(y=Y + 1))
    assert len({data.fingerprint for data in variants}) == 4


def with_value(array, row, value):
    array = array.astype(np.float64)
    array[row] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": with_value(X, 43, np.nan)}, r"x_test\[3\] holds NaN"),
        ({"x": with_value(X, 2, 1e300)}, r"x_train\[2\] holds NaN, infinity or a value too large"),
        ({"y": with_value(Y, 5, np.nan)}, r"y_train\[5\] is nan"),
        ({"y": Y / 2, "task": "classification"}, "task=regression"),
        ({"y": np.ones((50, 3)), "task": "classification"}, "not one-hot"),
        ({"y": with_value(Y, 49, 7)}, "test data has classes that the training data lacks: '7'"),
        ({"y": Y * 0}, "two or more"),
        ({"y": Y.astype(object)}, "pickled"),
        ({"x": X.astype(str)}, "real numbers"),
        ({"changes": {"y_test": None}}, "lacks y_test. It holds: x_train"),
        ({"changes": {"y_test": Y[:3]}}, "10 examples, but y_test has the shape .3,"),
        ({"changes": {"x_test": X[:0], "y_test": Y[:0]}}, "no examples"),
        ({"changes": {"x_test": X[40:, :5]}}, "same shape"),
        ({"changes": {"x_test": X[40:] / 255}}, "Store all alike"),
        ({"x": np.zeros((50, 5, 6, 7))}, "data.layout=channels_first or"),
        ({"layout": "grey"}, "does not fit"),
        ({"val_size": 40}, "data.val_size: Cannot hold out"),
        ({"val_size": 38}, "nothing to train on"),
        ({"limit": 0}, "data.limit"),
    ],
)
def test_bad_arrays_are_explained(load, arguments, message):
    with pytest.raises(BcdlError, match=message):
        load(**arguments)


def test_missing_and_damaged_files_are_explained(load, tmp_path):
    load()
    path = tmp_path / "data.npz"
    whole = path.read_bytes()
    for content in (b"", b"a,b\n1,2\n", whole[:-30], whole[:200] + bytes(50) + whole[250:]):
        path.write_bytes(content)
        with pytest.raises(BcdlError, match="Cannot read"):
            npz.load(path)
    with pytest.raises(BcdlError, match="no file"):
        npz.load(tmp_path / "absent.npz")
    with pytest.raises(BcdlError, match=r"data\.path"):
        npz.load(None)


def test_large_arrays_never_sit_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 1 << 16)
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 1 << 16)
    x = np.random.default_rng(0).normal(size=(500, 4000))
    np.savez(tmp_path / "big.npz", x=x, y=np.arange(500) % 2)
    tracemalloc.start()
    data = npz.load(tmp_path / "big.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10
    np.testing.assert_array_equal(everything(data.test)[0], x[data.test.rows].astype(np.float32))


def test_data_too_large_for_the_disk_is_refused():
    with pytest.raises(BcdlError, match="TMPDIR"):
        arrays.allocate((1 << 30, 1 << 30), np.uint8)


RANDOM = np.random.default_rng(0)


def targets_of(tmp_path, y, **keys):
    np.savez(tmp_path / "a.npz", x=np.zeros((len(y), 2)), y=y)
    return npz.load(tmp_path / "a.npz", **keys)


@pytest.mark.parametrize(
    ("y", "task", "kind", "outputs"),
    [
        (np.arange(3000.0) % 1000, None, "classification", 1000),
        (np.arange(500) % 50 * 7, None, "classification", 50),
        (Y % 2 * 1.0, None, "classification", 2),
        (Y % 2 * 1.0, "binary", "binary", 1),
        (Y, "regression", "regression", 1),
        (Y / 2, None, "regression", 1),
        (RANDOM.normal(size=(50, 3)), None, "regression", 3),
        (RANDOM.integers(25, 347, 442) * 1.0, None, "regression", 1),
        (np.arange(400) % 200 * 3, "classification", "classification", 200),
        (RANDOM.integers(0, 2, (50, 4)), None, "multilabel", 4),
    ],
)
def test_the_task_is_inferred_or_given(tmp_path, y, task, kind, outputs):
    data = targets_of(tmp_path, y, task=task)
    assert (data.task.kind, data.outputs) == (kind, outputs)
    if not data.task.has_classes:
        np.testing.assert_array_equal(data.train.targets, np.float32(y).reshape(len(y), -1))


@pytest.mark.parametrize(
    ("y", "task", "message"),
    [
        (np.arange(400) % 200 * 3, None, "task=regression.*task=classification"),
        (np.c_[Y, Y], None, "task=regression"),
        (np.eye(3)[Y] * 0.7 + 0.1, None, "soft labels"),
        (Y, "binary", "two classes"),
        (Y, "multilabel", r"y_train\[2\] is 2"),
        (Y * 0 + 0.5, None, "nothing to learn"),
        (Y.astype(str), "regression", "holds text"),
    ],
)
def test_targets_that_fit_no_one_task_are_explained(tmp_path, y, task, message):
    with pytest.raises(BcdlError, match=message):
        targets_of(tmp_path, y, task=task)


def test_small_bytes_are_no_pixels(load):
    for x in (X.reshape(50, -1) % 4, X.reshape(50, -1)[:, :10], X % 4):
        assert not load(x).signature.pixels


def test_an_array_names_the_groups(load):
    who = np.arange(50) // 5
    data = load(changes={"who_train": who[:40], "who_test": who[40:]}, group="who")
    assert not set(who[data.train.rows]) & set(who[data.val.rows])
