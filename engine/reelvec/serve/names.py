"""Paths in JSON, which has no way to hold a byte that is not UTF-8. It is written as \\xNN."""

import os
import re

_ESCAPE = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")


def shown_path(path: str) -> str:
    """A name's own backslash is escaped only where it would be read as the start of an escape."""
    return _ESCAPE.sub(rb"\\x5cx\1", os.fsencode(path)).decode(errors="backslashreplace")


def real_path(shown: str) -> str:
    return os.fsdecode(_ESCAPE.sub(lambda found: bytes([int(found[1], 16)]), shown.encode()))
