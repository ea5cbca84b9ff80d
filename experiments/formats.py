"""Reads MNIST and its look-alikes from the files that people have: IDX or Keras's npz."""

import collections
import contextlib
import gzip
import itertools
import math
import re
import struct
import warnings
import zipfile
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
_SOUGHT = (*IDX_NAMES, "mnist-npz")
_NO_NAMES = ("", ".", "..")  # as parts of a path in a zip
_DEPTH, _MAX_ENTRIES = 4, 10_000  # of the search
_WANTED = "give the four IDX files, gzipped, zipped or not, or mnist.npz"
_ADVICE = {
    (".csv", ".tsv", ".parquet", ".xlsx"): f"tables such as CSV are not read; {_WANTED}",
    (".png", ".jpg", ".jpeg"): f"single images are not read; {_WANTED}",
    (".tar", ".tgz", ".xz", ".bz2", ".7z", ".rar"): "unpack this archive first",
    (".zip", ".npz"): "pass this file itself as --data",
}

File = Any  # a Path, or a zipfile.Path


class DataError(Exception):
    """A problem with the user's files, in one line."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))  # a damaged name may hold a line break


class Split(NamedTuple):
    images: Any  # (n, 28, 28)
    labels: Any

    def take(self, index: Any) -> "Split":
        return Split(self.images[index], self.labels[index])


def read(path: Path) -> tuple[Split, Split, File]:
    """The training and test sets in or below a folder or archive, and where they were found."""
    if not path.exists():
        raise DataError(f"{path}: no such folder or file.")
    if path.is_dir():
        return _read_folder(path)
    if _spelled(path) in IDX_NAMES:
        raise DataError(f"{path}: only one of four IDX files; give their folder.")
    with _blaming(path):
        if path.suffix.lower() not in (".npz", ".zip") and not zipfile.is_zipfile(path):
            raise _refusal(path, [path])
    with _blaming(path), path.open("rb") as raw, _archive(path, raw) as archive:
        if _is_npz(archive.namelist()):
            return *_read_npz(path), path
        return _read_folder(zipfile.Path(archive))


def _is_npz(names: list[str]) -> bool:
    """One that lacks some arrays counts too, unless the data is there in another form."""
    if all(f"{name}.npy" in names for name in _NPZ_NAMES):
        return True
    other_form = any(_spelled(Path(name)) in _SOUGHT for name in names)
    return not other_form and any(name.endswith(".npy") for name in names)


def _read_folder(root: File) -> tuple[Split, Split, File]:
    files = list(itertools.islice(_files(root), _MAX_ENTRIES))
    folders: dict[str, dict[str, File]] = collections.defaultdict(dict)
    for file in files:
        if _spelled(file) in _SOUGHT:
            # Kaggle's archive also wraps each file in a folder of its name.
            home = file.parent.parent if _spelled(file.parent) == _spelled(file) else file.parent
            folders[str(home)].setdefault(_spelled(file), file)
    whole = [name for name, own in folders.items() if "mnist-npz" in own or len(own) >= 4]

    def rank(name: str) -> tuple[int, bool]:  # torchvision puts its data sets side by side
        return len(Path(name).parts), "/mnist/" not in f"{name}/".lower()[len(str(root)) - 1 :]

    whole = [name for name in whole if rank(name) == min(map(rank, whole))]
    if len(whole) > 1:
        raise DataError(f"{root}: holds several data sets, in {' and '.join(whole)}; give one.")
    if not folders:
        raise _refusal(root, files)
    place = whole[0] if whole else max(folders, key=lambda name: len(folders[name]))
    found = folders[place]
    if missing := [name for name in IDX_NAMES if name not in found]:
        if "mnist-npz" in found:
            return *_read_npz(found["mnist-npz"]), found["mnist-npz"]
        raise DataError(f"{Path(place) / missing[0]}: missing; {_WANTED}.")
    return *_splits([(str(found[name]), _read_idx(found[name])) for name in IDX_NAMES]), place


def _files(root: File) -> Iterator[File]:
    """The nearest first."""
    level = [root]
    for _ in range(_DEPTH):
        entries: list[File] = []
        for folder in level:
            with contextlib.suppress(PermissionError):
                entries += itertools.islice(folder.iterdir(), _MAX_ENTRIES - len(entries))
        entries = sorted((entry for entry in entries if entry.name[0] != "."), key=str)
        yield from (entry for entry in entries if entry.is_file())
        level = [entry for entry in entries if entry.is_dir()]


def _spelled(file: File) -> str:
    return re.sub(r"[._]", "-", file.name.lower().removesuffix(".gz"))


def _refusal(place: File, files: list[File]) -> DataError:
    for endings, advice in _ADVICE.items():
        for file in files:
            if file.name.lower().removesuffix(".gz").endswith(endings):
                return DataError(f"{file}: {advice}.")
    return DataError(f"{place}: MNIST's files are missing; {_WANTED}.")


def _archive(file: File, raw: IO[bytes]) -> zipfile.ZipFile:
    if not zipfile.is_zipfile(raw):
        raise DataError(f"{file}: not a whole archive; get a new copy.")
    archive = zipfile.ZipFile(raw)
    # zipfile.Path only follows plain names, and infers the folders from them.
    archive.NameToInfo = {}
    for entry in archive.filelist:
        parts = re.split(r"[/\\]", entry.filename)
        if parts[-1] not in _NO_NAMES:
            entry.filename = "/".join(part for part in parts if part not in _NO_NAMES)
            archive.NameToInfo[entry.filename] = entry
    archive.filelist = list(archive.NameToInfo.values())
    return archive


@contextlib.contextmanager
def _blaming(file: File) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # zipfile and NumPy warn of some damage
            yield
    except DataError:
        raise
    except Exception as error:  # each decompressor has its own, and NumPy passes on the parser's
        reason = (str(error) or type(error).__name__).splitlines()[0][:200]
        raise DataError(f"{file}: truncated or unreadable ({reason}); get a new copy.") from error


def _read_idx(file: File) -> np.ndarray:
    with _blaming(file), file.open("rb") as raw:
        # Browsers unpack downloads without renaming them, so the suffix proves nothing.
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        magic = stream.read(4)
        if magic not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
            raise DataError(f"{file}: not an IDX file of images or labels; get a new copy.")
        shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
        return _read_values(stream, str(file), shape, np.dtype(np.uint8)).reshape(shape)


def _read_npz(file: File) -> tuple[Split, Split]:
    arrays = []
    with _blaming(file), file.open("rb") as raw, _archive(file, raw) as archive:
        for name in _NPZ_NAMES:
            if f"{name}.npy" not in archive.namelist():
                raise DataError(f"{file}: lacks {name}; it must hold {', '.join(_NPZ_NAMES)}.")
            with archive.open(f"{name}.npy") as stream:
                # np.load would allocate whatever the header claims.
                shape, fortran, dtype = _read_npy_header(stream)
                values = _read_values(stream, f"{file} ({name})", shape, dtype)
                arrays.append(
                    (f"{file} ({name})", values.reshape(shape, order="F" if fortran else "C"))
                )
    return _splits(arrays)


def _read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    version = np.lib.format.read_magic(stream)
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    if version in ((2, 0), (3, 0)):  # which differ only in how they encode the names of fields
        return np.lib.format.read_array_header_2_0(stream)
    raise ValueError(f"npy format {version} is unknown")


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
        if labels.dtype.kind not in "biuf" or not np.isin(labels, range(10)).all():
            raise DataError(f"{labels_name}: holds labels other than 0 to 9.")
        return Split(images, labels.astype(np.int32))

    return split(*arrays[0], *arrays[1]), split(*arrays[2], *arrays[3])
