import argparse
import gzip
import hashlib
import http.server
import io
import shutil
import struct
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

from experiments import data, download, formats
from experiments.formats import IDX_NAMES
from tests.helpers import assert_same

RNG = np.random.default_rng(0)
ARRAYS = [
    RNG.integers(0, top, shape, np.uint8)
    for n in (12, 5)
    for top, shape in ((255, (n, 28, 28)), (10, n))
]


def idx(array, shape=None):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *(shape or array.shape))
        + array.tobytes()
    )


FILES = dict(zip(IDX_NAMES, map(idx, ARRAYS), strict=True))


def write(folder, rename=lambda name: name, encode=lambda content: content):
    for name, content in FILES.items():
        (folder / rename(name)).parent.mkdir(parents=True, exist_ok=True)
        (folder / rename(name)).write_bytes(encode(content))


def write_npz(folder, **changes):
    np.savez(
        folder / "mnist.npz",
        **dict(zip(("x_train", "y_train", "x_test", "y_test"), ARRAYS, strict=True)) | changes,
    )


def npy_files(version=(1, 0)):
    files = {f"{name}.npy": io.BytesIO() for name in ("x_train", "y_train", "x_test", "y_test")}
    for file, array in zip(files.values(), ARRAYS, strict=True):
        np.lib.format.write_array(file, array, version)
    return {name: file.getvalue() for name, file in files.items()}


def write_zip(file, entries, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return file


def load(folder=None, download=False):
    return data.load(argparse.Namespace(data=folder, download=download))


def assert_whole(dataset):
    assert_same([np.uint8(array) for array in (*dataset.train, *dataset.test)], ARRAYS)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("MNIST_DIR", raising=False)


@pytest.mark.parametrize(
    ("rename", "encode"),
    [
        (str, bytes),
        ("{}.gz".format, gzip.compress),
        ("{}.gz".format, bytes),
        (str, gzip.compress),
        (lambda name: name.replace("-idx", ".idx"), bytes),
        ("{0}/{0}".format, bytes),
        ("MNIST/raw/{}".format, bytes),
        ("archive/{}".format, bytes),
        (lambda name: f"Downloads/MNIST/{name.upper()}.GZ", gzip.compress),
        ("FashionMNIST/raw/{}.gz".format, gzip.compress),
    ],
)
def test_the_folders_that_people_have(rename, encode, tmp_path):
    write(tmp_path, rename, encode)
    assert_whole(load(tmp_path))


@pytest.mark.parametrize("fill", [write, write_npz])
def test_a_zip(fill, tmp_path):
    (tmp_path / "in" / "archive").mkdir(parents=True)
    fill(tmp_path / "in" / "archive")
    assert_whole(load(Path(shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "in"))))


@pytest.mark.parametrize("folder", ["./", "/", "./a//b/", "../a/", "a\\b\\", ".\\"])
def test_a_zip_however_it_spells_its_paths(folder, tmp_path):
    entries = {folder: b""} | {folder + name: content for name, content in FILES.items()}
    assert_whole(load(write_zip(tmp_path / "a.zip", entries)))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_npy(version, tmp_path):
    assert_whole(load(write_zip(tmp_path / "a.npz", npy_files(version))))


@pytest.mark.parametrize("other", ["mean.npy", "x_train.npy"])
def test_a_zip_with_another_array_beside_the_data(other, tmp_path):
    write_npz(tmp_path)
    for files in (FILES, {"mnist.npz": (tmp_path / "mnist.npz").read_bytes()}):
        assert_whole(load(write_zip(tmp_path / "a.zip", files | {other: b""})))
    with pytest.raises(SystemExit, match=r"a\.zip: lacks x_train"):
        load(write_zip(tmp_path / "a.zip", {"mean.npy": b""}))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.xz", "unpack"),
        ("a.tar.bz2", "unpack"),
        ("mnist_train.CSV", "CSV"),
        ("a.csv.gz", "CSV"),
        ("a.tar.gz", "unpack"),
        ("1.png", "images"),
    ],
)
def test_another_format_is_named(name, cause, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_text("1,2")
    zipped = Path(shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "in"))
    for place in (tmp_path / "in", tmp_path / "in" / name, zipped):
        with pytest.raises(SystemExit, match=f"^error: .*{name}: .*{cause}.*$"):
            load(place)


def test_of_several_data_sets_mnist_is_taken_or_none(tmp_path):
    for name in ("FashionMNIST", "KMNIST"):
        write(tmp_path, f"{name}/raw/{{}}".format, lambda content: b"")
    with pytest.raises(SystemExit, match="several data sets"):
        load(tmp_path)
    write(tmp_path, "MNIST/raw/{}".format)
    assert_whole(load(tmp_path))


def test_keras_s_file_and_the_environment(tmp_path, monkeypatch):
    write_npz(tmp_path)
    assert_whole(load(tmp_path / "mnist.npz"))
    monkeypatch.setenv("MNIST_DIR", str(tmp_path))
    assert_whole(load())


@pytest.mark.parametrize(
    ("index", "content", "cause"),
    [
        (1, None, "missing"),
        (0, b"", "not an IDX"),
        (0, b"<html>", "not an IDX"),
        (0, idx(ARRAYS[0])[:9], "truncated"),
        (2, idx(ARRAYS[2])[:-1], "holds only"),
        (2, gzip.compress(idx(ARRAYS[2]))[:-20], "truncated"),
        (2, idx(ARRAYS[2]) + b"x", "holds more"),
        (0, idx(ARRAYS[0], (2**32 - 1, 28, 28)), "header claims"),
        (1, idx(ARRAYS[3]), "for 12 images"),
        (1, idx(ARRAYS[1] + 10), "other than 0 to 9"),
        (0, idx(ARRAYS[1]), "28x28"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line(index, content, cause, tmp_path):
    write(tmp_path)
    file = tmp_path / IDX_NAMES[index]
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: .*{file.name}: .*{cause}.*$"):
        load(tmp_path)


def test_a_bad_archive_gets_one_line(tmp_path):
    write_npz(tmp_path, x_test=ARRAYS[2] / 255)
    with pytest.raises(SystemExit, match=r"mnist.npz \(x_test\): expected 28x28 uint8"):
        load(tmp_path)
    (tmp_path / "mnist.npz").write_bytes((tmp_path / "mnist.npz").read_bytes()[:999])
    with pytest.raises(SystemExit, match=r"mnist\.npz: not a whole"):
        load(tmp_path)


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("files", [FILES, npy_files()], ids=["idx", "npy"])
def test_damaged_compression_gets_one_line(files, compression, tmp_path):
    file = write_zip(tmp_path / "a.zip", files, compression)
    content = file.read_bytes()
    file.write_bytes(content[:60] + b"\xff" * 40 + content[100:])
    with pytest.raises(SystemExit, match=r"^error: .*a\.zip.*get a new copy\.$"):
        load(file)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (b"}", b"("),
        (b"|u1", b",u1"),
        (b" 'shape", b"b'shape"),
        (b"descr", b"\\escr"),
        (b"(12,)", b"(12L)"),
        (b"|u1", b"|V1"),
        (b"NUMPY\x01", b"NUMPY\x09"),
        (b"v\0{", b"v\x30{" + b" " * 20000),
    ],
    ids=lambda value: repr(value[:8]),
)
def test_a_damaged_npy_header_gets_one_line(good, bad, tmp_path, recwarn):
    files = npy_files()
    files["y_train.npy"] = files["y_train.npy"].replace(good, bad, 1)
    with pytest.raises(SystemExit, match=r"^error: .*a\.npz.*$"):
        load(write_zip(tmp_path / "a.npz", files))
    assert not recwarn


def test_a_line_break_in_a_name_stays_out_of_the_message(tmp_path):
    with pytest.raises(SystemExit, match=r"^error: .*a\.zip.*CSV.*$"):
        load(write_zip(tmp_path / "a.zip", {"a\nb.csv": b""}))


def test_the_default_is_a_balanced_sample(capsys):
    dataset = load()
    assert np.bincount(dataset.test.labels).tolist() == [100] * 10
    assert set(dataset.train.labels[:100]) == set(range(10))
    assert "--download" in capsys.readouterr().out


@pytest.fixture
def mirror(monkeypatch):
    """Makes the mirrors folders of a loopback server: "good", "cut", "wrong" or "absent"."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            _, kind, name = self.path.removesuffix(".gz").split("/")
            body = gzip.compress(b"other" if kind == "wrong" else FILES[name])
            self.send_response(404 if kind == "absent" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:-12] if kind == "cut" and name == IDX_NAMES[3] else body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            download, "DIGESTS", {n: hashlib.sha256(c).hexdigest() for n, c in FILES.items()}
        )
        yield lambda *kinds: monkeypatch.setattr(
            download,
            "MIRRORS",
            [f"http://127.0.0.1:{server.server_port}/{kind}/" for kind in kinds],
        )
        server.shutdown()


def test_download_passes_over_bad_mirrors_and_is_found_again(mirror):
    mirror("absent", "wrong", "good")
    assert_whole(load(download=True))
    mirror()
    assert_whole(load())
    assert_whole(load(download=True))


def test_an_interrupted_download_leaves_nothing_that_looks_complete(mirror):
    mirror("cut")
    with pytest.raises(SystemExit, match=f"{IDX_NAMES[3]}.gz: download failed"):
        load(download=True)
    assert {file.name for file in download.cache().iterdir()} == set(IDX_NAMES[:3])
    with pytest.raises(formats.DataError, match="missing"):
        formats.read(download.cache())
