"""Small files in the real formats. A stand-in takes the place of the network."""

import gzip
import hashlib
import io
import pickle
import socket
import struct
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from torchvision import datasets

from bcdl.data import downloads
from bcdl.errors import BcdlError

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 28, 28), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 10


def md5(content):
    return hashlib.md5(content).hexdigest()


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture(autouse=True)
def server(monkeypatch):
    server = SimpleNamespace(files={}, requests=[])

    def retrieve(url, path, *_, **__):
        server.requests.append((Path(url).name, socket.getdefaulttimeout()))
        if Path(url).name not in server.files:
            raise TimeoutError("timed out")
        Path(path).write_bytes(server.files[Path(url).name])

    monkeypatch.setattr(datasets.utils, "_get_redirect_url", lambda url, **_: url)
    monkeypatch.setattr(datasets.utils, "_urlretrieve", retrieve)
    monkeypatch.setattr("urllib.request.urlopen", lambda *_, **__: pytest.fail("a real download"))
    return server


@pytest.fixture
def archives(monkeypatch):
    files = {
        f"{split}-{kind}-ubyte.gz": gzip.compress(idx(array[:count]))
        for split, count in (("train", 20), ("t10k", 6))
        for kind, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS))
    }
    for reader in (datasets.FashionMNIST, datasets.KMNIST):
        monkeypatch.setattr(reader, "resources", [(n, md5(c)) for n, c in files.items()])
    return files


@pytest.mark.parametrize(
    ("load", "folder", "name"),
    [(downloads.fashion_mnist, "FashionMNIST", "Trouser"), (downloads.kmnist, "KMNIST", "ki")],
)
def test_archives_put_in_place_by_hand_need_no_network(
    tmp_path, archives, server, load, folder, name
):
    raw = tmp_path / folder / "raw"
    raw.mkdir(parents=True)
    for file, content in archives.items():
        (raw / file).write_bytes(content)
    data = load(tmp_path, val_size=5)
    assert (len(data.train), data.outputs, data.task.names[1]) == (15, 10, name)
    np.testing.assert_array_equal(data.test.inputs, IMAGES[:6])
    np.testing.assert_array_equal(data.test.labels, LABELS[:6])
    assert not server.requests


def test_jobs_that_start_together_fetch_once(tmp_path, archives, server):
    server.files = archives
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(downloads.kmnist, tmp_path, 5) for _ in range(4)]
    assert len({job.result().fingerprint for job in jobs}) == 1
    assert sorted(server.requests) == sorted((name, 30) for name in archives)
    assert socket.getdefaulttimeout() is None


@pytest.mark.parametrize("length", [0, 3, 10, 100])
def test_truncated_files_are_repaired(tmp_path, archives, server, length):
    server.files = archives
    whole = downloads.kmnist(tmp_path, 5).fingerprint
    for path in (tmp_path / "KMNIST/raw").glob("train-images*"):
        path.write_bytes(path.read_bytes()[:length])
    assert downloads.kmnist(tmp_path, 5).fingerprint == whole


def test_a_failed_download_says_which_files_belong_where(tmp_path, archives):
    with pytest.raises(BcdlError, match="timed out") as raised:
        downloads.fashion_mnist(tmp_path)
    for expected in (str(tmp_path / "FashionMNIST" / "raw"), *archives):
        assert expected in str(raised.value)


def test_cifar10(tmp_path, monkeypatch):
    planes = np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), dtype=np.uint8)
    batch = pickle.dumps({"data": planes.reshape(4, -1), "labels": [3, 1, 4, 1]})
    meta = pickle.dumps({"label_names": list("abcdefghij")})
    train = [f"data_batch_{n}" for n in range(1, 6)]
    archive = tmp_path / "cifar-10-python.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        for name in [*train, "test_batch", "batches.meta"]:
            content = meta if name == "batches.meta" else batch
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", md5(archive.read_bytes()))
    monkeypatch.setattr(datasets.CIFAR10, "train_list", [[name, md5(batch)] for name in train])
    monkeypatch.setattr(datasets.CIFAR10, "test_list", [["test_batch", md5(batch)]])
    monkeypatch.setitem(datasets.CIFAR10.meta, "md5", md5(meta))
    data = downloads.cifar10(tmp_path, val_size=2)
    x, y = data.test.batch(slice(None))
    np.testing.assert_allclose(x, planes / 127.5 - 1, atol=1e-6)
    assert (y.tolist(), len(data.train), data.task.names[2]) == ([3, 1, 4, 1], 18, "c")
