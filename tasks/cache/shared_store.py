"""The cache that hosts share, at QUANTMILL_STORE: a folder or an S3 URL. The manifest commits an entry."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from quantmill.credentials import refuse_credentials
from quantmill.errors import InputError
from quantmill.storage import file_digest
from quantmill.tasks.cache.leases import Lease
from quantmill.tasks.faults import describe, is_transient

STORE_FORMAT = 2
MANIFEST = "entry.json"
_USED = ".used"

Manifest = dict[str, Any]


def shared_url() -> str | None:
    given = os.environ.get("QUANTMILL_STORE")
    refuse_credentials(given, "QUANTMILL_STORE")
    return (given if "://" in given else str(Path(given).expanduser().absolute())) if given else None


def parse_manifest(content: bytes) -> Manifest | None:
    """Return None for one that is damaged, or that names a file outside its entry."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        manifest = json.loads(content)
        names = [PurePosixPath(name.replace("\\", "/")) for name in manifest["files"].keys()]  # noqa: SIM118
        inside = all(name.parts and not name.is_absolute() and ".." not in name.parts for name in names)
        if inside and manifest["format_version"] == STORE_FORMAT and {"summary", "warnings", "by"} <= set(manifest):
            return dict(manifest)
    return None


def open_url(key: str, url: str) -> tuple[Any, str]:
    """Return the file system and the path in it."""
    import fsspec

    if "://" not in url:
        return fsspec.filesystem("file", auto_mkdir=True), url
    if not url.startswith("s3://"):
        raise InputError(f"{key} is {url}. Give a folder, or a URL that begins with s3://.")
    try:
        return fsspec.filesystem("s3", use_listings_cache=False), url.removeprefix("s3://").rstrip("/")
    except ImportError as error:
        raise InputError(f"{key} is in S3, which needs the s3 extra. Install it with: pip install '.[s3]'") from error


@contextmanager
def reaching(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_transient(error):
            raise
        raise InputError(
            f"{url} cannot be used ({describe(error)}). Check that it exists and that you may use it; for S3, check "
            "AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from error


class SharedStore:
    """An entry's name is STAGE/KEY."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.filesystem, self.root = open_url("QUANTMILL_STORE", url)

    def check(self) -> None:
        with reaching(self.url):
            self.filesystem.pipe_file(f"{self.root}/{_USED}", b"")

    def lease(self, name: str) -> Lease:
        if "://" not in self.url:
            Path(self.root, name).parent.mkdir(parents=True, exist_ok=True)
        return Lease(self.filesystem, f"{self.root}/{name}.lease")

    def manifest(self, name: str) -> Manifest | None:
        """Return the entry's manifest, and note that the entry is in use."""
        try:
            manifest = parse_manifest(self.filesystem.cat_file(f"{self.root}/{name}/{MANIFEST}"))
        except FileNotFoundError:
            return None
        self.filesystem.pipe_file(f"{self.root}/{name}/{_USED}", b"")
        return manifest

    def upload(self, name: str, files: Mapping[str, Path], manifest: Manifest) -> None:
        if files:
            self._copy(self.filesystem.put, [(str(file), f"{self.root}/{name}/{to}") for to, file in files.items()])
        self.filesystem.pipe_file(f"{self.root}/{name}/{MANIFEST}", json.dumps(manifest).encode())

    def download(self, name: str, manifest: Manifest, folder: Path) -> bool:
        """Return whether the entry was whole. One that was not is withdrawn, for whoever has it to put back."""
        with suppress(FileNotFoundError):
            for file in manifest["files"]:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
            self.get(name, manifest["files"], folder)
            if all(file_digest(folder / file) == digest for file, digest in manifest["files"].items()):
                return True
        self.withdraw(name)
        return False

    def withdraw(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.rm_file(f"{self.root}/{name}/{MANIFEST}")

    def read(self, name: str) -> bytes:
        return bytes(self.filesystem.cat_file(f"{self.root}/{name}"))

    def write(self, name: str, content: bytes) -> None:
        self.filesystem.pipe_file(f"{self.root}/{name}", content)

    def replace(self, name: str, content: BinaryIO) -> None:
        """Write a file so that a kill or an error leaves the one before it whole."""
        draft = f"{self.root}/{name}.draft"
        with self.filesystem.open(draft, "wb") as file:
            shutil.copyfileobj(content, file)
        if "://" in self.url:
            self.filesystem.mv(draft, f"{self.root}/{name}")
        else:
            Path(draft).replace(Path(self.root, name))  # fsspec would take a [ in the path for a pattern.

    def files(self, folder: str) -> list[str]:
        """Name the files of a folder that has no subfolders."""
        return [PurePosixPath(path).name for path in self.filesystem.find(f"{self.root}/{folder}/")]

    def get(self, folder: str, files: Iterable[str], to: Path) -> None:
        self._copy(self.filesystem.get, [(f"{self.root}/{folder}/{file}", str(to / file)) for file in files])

    def remove(self, folder: str) -> None:
        if "://" not in self.url:
            shutil.rmtree(Path(self.root, folder), ignore_errors=True)
        elif files := self.filesystem.find(f"{self.root}/{folder}/"):
            self.filesystem.rm(files)

    @staticmethod
    def _copy(method: Any, pairs: list[tuple[str, str]]) -> None:
        """Given two lists, fsspec copies concurrently, and takes no name for a pattern."""
        if pairs:
            method(*map(list, zip(*pairs, strict=True)))
