"""Lists and downloads the files at URLs that the user names, through fsspec.

Decoders read only local files, so a remote one is copied to a temporary folder while it is read.
A file has two names here: its URL, and its `location`, which is what its file system calls it.
"""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from reelvec.errors import MediaError, first_line
from reelvec.media.files import CHANGED, MISSING, Stamp, is_url, stamp_file
from reelvec.results import Failure

STALL_SECONDS = 60.0  # a download may take any time, as long as bytes keep coming
_WEB_SCHEMES = ("http://", "https://")
_SFTP_SCHEMES = ("sftp://", "ssh://")
# The keys under which file systems give a file's version, the best first.
_TAG_KEYS = ("ETag", "etag", "Last-Modified", "Content-MD5")
_TIME_KEYS = ("LastModified", "last_modified", "updated", "mtime")
_COPY_BLOCK_BYTES = 8 << 20

_FileSystem = Any  # one of fsspec's
_Details = dict[str, Any]  # what a file system's `info` says of a file


class RemoteFiles(NamedTuple):
    """The files at a URL: the one that it names, or all those below it."""

    root: str | None  # a folder's URL, with no last slash. None if the URL names a file.
    stamps: dict[str, Stamp | None]  # by URL, in order. An empty file has None.


def list_url(url: str, failed: list[Failure]) -> RemoteFiles:
    """List a file, or the files of any kind below a prefix. A web page's links are not followed.

    A folder below it that cannot be read is added to `failed`. Other faults raise `MediaError`.
    """
    root = None
    with _connect(url) as (system, location):
        details = system.info(location)
        files = {url: details}
        if details["type"] == "directory" and not url.startswith(_WEB_SCHEMES):
            root = url.rstrip("/")
            files = _files_below(system, location, root, failed)
    stamps = {
        file_url: None if details.get("size") == 0 else _stamp(details)
        for file_url, details in sorted(files.items())
    }
    return RemoteFiles(root, stamps)


def is_gone(url: str) -> bool:
    """Say whether a file is known to be missing. One that cannot be reached is not."""
    try:
        with _connect(url) as (system, location):
            system.info(location)
    except MediaError as error:
        return error.reason == MISSING
    return False


@contextmanager
def local_copy(path: str, stamp: Stamp) -> Iterator[tuple[str, Stamp] | None]:
    """Yield the path and stamp of a URL's temporary copy, or None for a file that is local."""
    if not is_url(path):
        yield None
        return
    with TemporaryDirectory(prefix="reelvec-") as folder:
        copy = os.path.join(folder, "copy")
        with _connect(path) as (system, location):
            _download(system, location, copy)
            if _stamp(system.info(location)) != stamp:
                raise MediaError(path, CHANGED, lasting=False)
        yield copy, stamp_file(copy)


def _stamp(details: _Details) -> Stamp:
    """Return a remote file's stamp, in which a hash of its ETag takes the place of the time.

    The time is hashed only where there is no tag, since the same bytes get a new time when they are
    uploaded again.
    """
    versions = (details[key] for key in (*_TAG_KEYS, *_TIME_KEYS) if details.get(key))
    version = str(next(versions, "")).strip('"')
    digest = hashlib.sha256(version.encode()).digest()
    return Stamp(details.get("size") or 1, int.from_bytes(digest[:8], signed=True))


def _files_below(
    system: _FileSystem, root_location: str, root_url: str, failed: list[Failure]
) -> dict[str, _Details]:
    """Return the files below a folder, by their URLs."""

    def url_of(location: str) -> str:
        return root_url + location.removeprefix(root_location.rstrip("/"))

    if system.async_impl:  # an object store has no folders, and lists a whole prefix at once
        found = system.find(root_location, detail=True)
        return {url_of(location): details for location, details in found.items()}

    # Elsewhere `find` would leave out a locked folder in silence.
    files = {}
    waiting = [root_location]
    while waiting:
        folder = waiting.pop()
        try:
            entries = system.ls(folder, detail=True)
        except (PermissionError, FileNotFoundError) as error:
            reason = f"the folder cannot be read: {first_line(error)}"
            failed.append(Failure(url_of(folder), reason))
            continue
        for entry in entries:
            if entry["type"] != "directory":
                files[url_of(entry["name"])] = entry
            elif entry["name"].rstrip("/") != folder.rstrip("/"):  # some list a folder in itself
                waiting.append(entry["name"])
    return files


def _download(system: _FileSystem, location: str, copy: str) -> None:
    if not system.async_impl:
        system.get_file(location, copy)  # SFTP's asks for many blocks at a time
        system.invalidate_cache()
        return
    options = {"block_size": 0} if location.startswith(_WEB_SCHEMES) else {}  # 0 is one stream
    with system.open(location, "rb", **options) as source, open(copy, "wb") as target:
        shutil.copyfileobj(source, target, _COPY_BLOCK_BYTES)


@contextmanager
def _connect(url: str) -> Iterator[tuple[_FileSystem, str]]:
    """Yield a URL's file system and its location. Any failure in the block is a `MediaError`."""
    try:
        _check_url(url)
        with _file_system(url) as system_and_location:
            yield system_and_location
    except MediaError:
        raise
    except Exception as error:  # each file system has errors of its own
        raise MediaError(url, _reason(url, error), lasting=False) from error


def _check_url(url: str) -> None:
    """Refuse a URL that may hold a secret: it is the file's name in the store and in results."""
    parts = urlsplit(url)
    if parts.password or (url.startswith(_WEB_SCHEMES) and (parts.query or parts.username)):
        without_secrets = f"{parts.scheme}://{parts.hostname}{parts.path}"
        raise MediaError(without_secrets, "a URL may hold no password and no query", lasting=False)
    if "::" in parts.path:
        raise MediaError(url, "fsspec would read the :: in it as a chain", lasting=False)


def _file_system(url: str) -> AbstractContextManager[tuple[_FileSystem, str]]:
    """Open a URL's file system, set so that it cannot answer from an earlier run's listing."""
    from fsspec import get_filesystem_class, url_to_fs

    scheme, _, _ = url.partition("://")
    system_class = get_filesystem_class(scheme)  # first, since it names any package that is missing
    if url.startswith(_SFTP_SCHEMES):
        from reelvec.media._sftp import CONNECTIONS

        return CONNECTIONS.borrow(url, STALL_SECONDS)

    options: dict[str, Any]
    if url.startswith(_WEB_SCHEMES):
        from aiohttp import ClientTimeout

        # aiohttp's default gives the whole download five minutes.
        options = {"timeout": ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)}
    elif system_class.async_impl:  # an object store
        options = {"use_listings_cache": False}
    else:  # it may pass any other option on to its client, and keep a connection that has broken
        options = {"skip_instance_cache": True}
    return nullcontext(url_to_fs(url, **options))


def _reason(url: str, error: BaseException) -> str:
    """Put a file system's error into the words that the user reads."""
    if isinstance(error, FileNotFoundError):
        if not url.startswith(_WEB_SCHEMES):
            return MISSING
        error = error.__cause__ or error  # over HTTP, fsspec calls every failure a missing file
        if getattr(error, "status", 0) in (404, 410):
            return MISSING
    if isinstance(error, TimeoutError):
        return "cannot be read: its server has stopped answering"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"there is no room for a copy of it in {gettempdir()}: free some, or set TMPDIR"
    return f"cannot be read: {first_line(error)}"
