"""Reads MNIST and its look-alikes from the files that people have: IDX or Keras's npz."""

import contextlib
import gzip
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

IDX_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
MAX_BYTES = 1 << 30  # of one array; MNIST's largest has 47 MB
_NPZ_NAMES = ("x_train", "y_train", "x_test", "y_test")
_SUBFOLDERS = (".", "raw", "MNIST/raw", "FashionMNIST/raw")


class DataError(Exception):
    """A problem with the user's files, in one line."""


class Split(NamedTuple):
    images: Any  # (n, 28, 28)
    labels: Any

    def take(self, index: Any) -> "Split":
        return Split(self.images[index], self.labels[index])


def read(path: Path) -> tuple[Split, Split, Path]:
    """The training and test sets at a folder or an npz file, and where they were found."""
    if not path.exists():
        raise DataError(f"{path}: no such folder or file.")
    if path.is_file():
        return *_read_npz(path), path
    folders = {path / name: [_find(path / name, idx) for idx in IDX_NAMES] for name in _SUBFOLDERS}
    folder = max(folders, key=lambda folder: sum(map(bool, folders[folder])))
    files = [file for file in folders[folder] if file]
    if len(files) == len(IDX_NAMES):
        return *_splits([(str(file), _read_idx(file)) for file in files]), folder
    if (path / "mnist.npz").is_file():
        return read(path / "mnist.npz")
    missing = folder / IDX_NAMES[folders[folder].index(None)]
    raise DataError(f"{missing}: missing; give the four IDX files, gzipped or not, or mnist.npz.")


def _find(folder: Path, name: str) -> Path | None:
    for spelling in (name, name.replace("-idx", ".idx")):
        # Kaggle's archive also wraps each file in a folder of its name.
        for place in (folder, folder / name):
            for file in (place / spelling, place / f"{spelling}.gz"):
                if file.is_file():
                    return file
    return None


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise DataError(f"{file}: truncated or unreadable ({error}); get a new copy.") from error


def _read_idx(file: Path) -> np.ndarray:
    with _blaming(file), file.open("rb") as raw:
        # Browsers unpack downloads without renaming them, so the suffix proves nothing.
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        magic = stream.read(4)
        if magic not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
            raise DataError(f"{file}: not an IDX file of images or labels; get a new copy.")
        shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
        return _read_values(stream, str(file), shape, np.dtype(np.uint8)).reshape(shape)


def _read_npz(file: Path) -> tuple[Split, Split]:
    if not zipfile.is_zipfile(file):
        raise DataError(
            f"{file}: not a whole npz archive; give mnist.npz or a folder of IDX files."
        )
    arrays = []
    with _blaming(file), zipfile.ZipFile(file) as archive:
        for name in _NPZ_NAMES:
            if f"{name}.npy" not in archive.namelist():
                raise DataError(f"{file}: lacks {name}; it must hold {', '.join(_NPZ_NAMES)}.")
            with archive.open(f"{name}.npy") as stream:
                # np.load would allocate whatever the header claims.
                np.lib.format.read_magic(stream)
                shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
                values = _read_values(stream, f"{file} ({name})", shape, dtype)
                arrays.append(
                    (f"{file} ({name})", values.reshape(shape, order="F" if fortran else "C"))
                )
    return _splits(arrays)


def _read_values(
    stream: IO[bytes], name: str, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_BYTES:
        raise DataError(f"{name}: its header claims {size:,} bytes; the limit is {MAX_BYTES:,}.")
    content = stream.read(size + 1)
    if len(content) != size:
        held = f"only {len(content):,}" if len(content) < size else "more"
        raise DataError(
            f"{name}: its header claims {size:,} bytes but it holds {held}; get a new copy."
        )
    return np.frombuffer(content, dtype)


def _splits(arrays: list[tuple[str, np.ndarray]]) -> tuple[Split, Split]:
    def split(images_name: str, images: np.ndarray, labels_name: str, labels: np.ndarray) -> Split:
        if images.shape[1:] != (28, 28) or images.dtype != np.uint8 or not len(images):
            raise DataError(
                f"{images_name}: expected 28x28 uint8 images, found {images.dtype} {images.shape}."
            )
        if labels.shape != images.shape[:1]:
            raise DataError(f"{labels_name}: has shape {labels.shape} for {len(images)} images.")
        if not np.isin(labels, range(10)).all():
            raise DataError(f"{labels_name}: holds labels other than 0 to 9.")
        return Split(images, labels.astype(np.int32))

    return split(*arrays[0], *arrays[1]), split(*arrays[2], *arrays[3])
