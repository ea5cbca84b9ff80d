"""Fetches MNIST, by Yann LeCun, Corinna Cortes and Christopher Burges, into a cache."""

import gzip
import hashlib
import http.client
import os
import tempfile
import urllib.error
import urllib.request
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from experiments.formats import IDX_NAMES, DataError

MIRRORS = (
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
)
# Of the unpacked content, since mirrors may compress it differently.
_SHA256 = (
    "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
)
DIGESTS = dict(zip(IDX_NAMES, _SHA256, strict=True))
_LARGEST_FILE = 48_000_000


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxbn" / "mnist"


def fetch(folder: Path, mirrors: Sequence[str], digests: Mapping[str, str]) -> None:
    """Fills the folder. A file gets its name only once it is whole and verified."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, digest in digests.items():
        file = folder / name
        if file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest() == digest:
            continue
        print(f"Downloading {name}")
        content = _first_good_copy(name, digest, mirrors)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            partial = Path(scratch) / "partial"
            partial.write_bytes(content)
            partial.replace(file)


def _first_good_copy(name: str, digest: str, mirrors: Sequence[str]) -> bytes:
    failures = []
    for mirror in mirrors:
        try:
            with urllib.request.urlopen(f"{mirror}{name}.gz", timeout=30) as response:
                content = gzip.GzipFile(fileobj=response).read(_LARGEST_FILE)
        except urllib.error.HTTPError as response_error:
            with response_error:
                failures.append(f"{mirror}: status {response_error.code}")
            continue
        except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
            failures.append(f"{mirror}: {error}")
            continue
        if hashlib.sha256(content).hexdigest() == digest:
            return content
        failures.append(f"{mirror}: wrong checksum")
    raise DataError(f"{name}.gz: download failed ({'; '.join(failures)}); retry, or pass --data.")
