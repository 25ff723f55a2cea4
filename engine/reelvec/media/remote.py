"""Files at URLs that the user names, through fsspec. Each is copied here while it is read."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from reelvec.errors import MediaError, first_line
from reelvec.media.clutter import is_clutter_folder
from reelvec.media.files import (
    EMPTY,
    HIDDEN_FILES,
    HIDDEN_FOLDERS,
    SUFFIXES,
    Listing,
    Stamp,
    is_hidden_media,
    is_url,
    stamp_file,
    suffix_of,
)
from reelvec.results import Failure

_TIMES = ("LastModified", "last_modified", "updated", "mtime")
_TAGS = ("ETag", "etag", "Last-Modified", "Content-MD5")
_MISSING = "no such file or folder"
_WEB = ("http://", "https://")


def list_url(url: str, listing: Listing) -> None:
    """Add one file, or the media files below a prefix. A web page's links are not followed."""
    try:
        with _reaching(url) as (system, inner):
            about = system.info(inner)
            found = {url: about}
            if about["type"] == "directory" and not url.startswith(_WEB):
                below, root = system.find(inner, detail=True), url.rstrip("/")
                names = {name.removeprefix(inner.rstrip("/")): own for name, own in below.items()}
                found = {root + n: names[n] for n in sorted(names) if _is_taken(root, n, listing)}
                listing.roots.append(root)
                listing.folders |= {root} if below else set()
    except MediaError as error:
        listing.failed.append(Failure(error.path, error.reason))
        return
    for name, own in found.items():
        if own.get("size") == 0:
            listing.failed.append(Failure(name, EMPTY))
            listing.empty.append(name)
        else:
            listing.files[name] = _stamp(own)
            listing.order.append(name)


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
        with _reaching(path) as (system, inner), open(copy, "wb") as target:
            streamed = {"block_size": 0} if path.startswith(_WEB) else {}
            with system.open(inner, "rb", **streamed) as source:
                shutil.copyfileobj(source, target, 8 << 20)
            if _stamp(system.info(inner)) != stamp:
                raise MediaError(path, "the file changed while it was being read", lasting=False)
        yield copy, stamp_file(copy)


@contextmanager
def _reaching(url: str) -> Iterator[tuple[Any, str]]:
    from fsspec.core import url_to_fs

    try:
        parts = urlsplit(url)
        # The URL is the item's name, in the store and in every search result.
        if parts.password or (url.startswith(_WEB) and (parts.query or parts.username)):
            shown = f"{parts.scheme}://{parts.hostname}{parts.path}"
            raise MediaError(shown, "a URL may hold no password and no query", lasting=False)
        if "::" in parts.path:
            raise MediaError(url, "fsspec would read the :: in it as a chain", lasting=False)
        yield url_to_fs(url, use_listings_cache=False)
    except MediaError:
        raise
    except Exception as error:  # each file system has errors of its own
        # Over HTTP, fsspec calls every failure a missing file.
        behind = error.__cause__ if url.startswith(_WEB) else None
        is_missing = isinstance(error, FileNotFoundError) and (
            not url.startswith(_WEB) or getattr(behind, "status", 0) in (404, 410)
        )
        cause = _MISSING if is_missing else f"cannot be read: {first_line(behind or error)}"
        raise MediaError(url, cause, lasting=False) from error


def _is_taken(root: str, name: str, listing: Listing) -> bool:
    """Count what is not, as in a local folder. `name` starts with a slash."""
    *folders, file = name.split("/")
    for depth, pair in enumerate(pairwise(folders), 2):
        if is_clutter_folder(*pair):
            listing.passed_over[root + "/".join(folders[:depth])] = HIDDEN_FOLDERS
            return False
    if is_hidden_media(file):
        listing.passed_over[root + name] = HIDDEN_FILES
    elif file and not file.startswith("."):
        if suffix_of(file) in SUFFIXES:
            return True
        listing.passed_over[root + name] = suffix_of(file)
    return False


def _stamp(about: dict[str, Any]) -> Stamp:
    """A hash of the ETag takes the time's place: the same bytes, uploaded again, get a new time.
    The time serves only where there is no tag."""
    version = next((str(about[key]).strip('"') for key in (*_TAGS, *_TIMES) if about.get(key)), "")
    digest = hashlib.sha256(version.encode()).digest()
    return Stamp(about.get("size") or 1, int.from_bytes(digest[:8], signed=True))
