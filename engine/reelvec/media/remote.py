"""Files at URLs that the user names, through fsspec. Each is copied here while it is read."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from tempfile import TemporaryDirectory, gettempdir
from typing import Any
from urllib.parse import urlsplit

from reelvec.errors import MediaError, first_line
from reelvec.media.files import Stamp, is_url, stamp_file

STALL_SECONDS = 60.0  # a download may take any time, as long as bytes keep coming
_TIMES = ("LastModified", "last_modified", "updated", "mtime")
_TAGS = ("ETag", "etag", "Last-Modified", "Content-MD5")
_MISSING = "no such file or folder"
_WEB = ("http://", "https://")
_SFTP = ("sftp://", "ssh://")


def is_gone(url: str) -> bool:
    try:
        with _reaching(url) as (system, inner):
            system.info(inner)
    except MediaError as error:
        return error.reason == _MISSING
    return False


@contextmanager
def local_copy(path: str, stamp: Stamp) -> Iterator[tuple[str, Stamp] | None]:
    """Yield a temporary copy's path and stamp, or None for a file that is local already."""
    if not is_url(path):
        yield None
        return
    with TemporaryDirectory(prefix="reelvec-") as folder:
        copy = os.path.join(folder, "copy")
        with _reaching(path) as (system, inner):
            _download(system, inner, copy)
            if _stamp(system.info(inner)) != stamp:
                raise MediaError(path, "the file changed while it was being read", lasting=False)
        yield copy, stamp_file(copy)


def _download(system: Any, inner: str, copy: str) -> None:
    if not system.async_impl:
        system.get_file(inner, copy)  # SFTP's asks for many blocks at a time
        system.invalidate_cache()
        return
    streamed = {"block_size": 0} if inner.startswith(_WEB) else {}
    with system.open(inner, "rb", **streamed) as source, open(copy, "wb") as target:
        shutil.copyfileobj(source, target, 8 << 20)


@contextmanager
def _reaching(url: str) -> Iterator[tuple[Any, str]]:
    """Yield a URL's file system and its path there. Any failure in the block is a `MediaError`."""
    try:
        parts = urlsplit(url)
        # The URL is the item's name, in the store and in every search result.
        if parts.password or (url.startswith(_WEB) and (parts.query or parts.username)):
            shown = f"{parts.scheme}://{parts.hostname}{parts.path}"
            raise MediaError(shown, "a URL may hold no password and no query", lasting=False)
        if "::" in parts.path:
            raise MediaError(url, "fsspec would read the :: in it as a chain", lasting=False)
        with _file_system(url) as reached:
            yield reached
    except MediaError:
        raise
    except Exception as error:  # each file system has errors of its own
        raise MediaError(url, _cause(url, error), lasting=False) from error


def _file_system(url: str) -> AbstractContextManager[tuple[Any, str]]:
    """Each takes options of its own, and none may answer from a listing of an earlier run."""
    from fsspec import get_filesystem_class, url_to_fs

    # First, since it names any package that is missing.
    is_async = get_filesystem_class(url.partition("://")[0]).async_impl
    options: dict[str, Any]
    if url.startswith(_SFTP):
        from reelvec.media._sftp import borrow_sftp

        return borrow_sftp(url, STALL_SECONDS)
    if url.startswith(_WEB):
        from aiohttp import ClientTimeout

        # aiohttp's default gives the whole download five minutes.
        options = {"timeout": ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)}
    elif is_async:  # an object store
        options = {"use_listings_cache": False}
    else:  # it may pass any other option on to its client, and keep a connection that has broken
        options = {"skip_instance_cache": True}
    return nullcontext(url_to_fs(url, **options))


def _cause(url: str, error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):
        if not url.startswith(_WEB):
            return _MISSING
        error = error.__cause__ or error  # over HTTP, fsspec calls every failure a missing file
        if getattr(error, "status", 0) in (404, 410):
            return _MISSING
    if isinstance(error, TimeoutError):
        return "cannot be read: its server has stopped answering"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"there is no room for a copy of it in {gettempdir()}: free some, or set TMPDIR"
    return f"cannot be read: {first_line(error)}"


def _stamp(about: dict[str, Any]) -> Stamp:
    """A hash of the ETag takes the time's place: the same bytes, uploaded again, get a new time.
    The time serves only where there is no tag."""
    version = next((str(about[key]).strip('"') for key in (*_TAGS, *_TIMES) if about.get(key)), "")
    digest = hashlib.sha256(version.encode()).digest()
    return Stamp(about.get("size") or 1, int.from_bytes(digest[:8], signed=True))
