"""What a model's name refers to, worked out with no torch and no network."""

import hashlib
import json
import os
import re
from importlib.util import find_spec
from pathlib import Path

from reelvec.errors import ModelError

DEFAULT_MODEL = "google/siglip-base-patch16-224"
FORMS = "give a hub id such as " + DEFAULT_MODEL + ", an open_clip ARCH/TAG, or a model's folder"
_HUB_ID = re.compile(r"(hf-hub:)?\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?")


def canonical_name(name: str | os.PathLike[str]) -> str:
    """Return a folder as an absolute path, so that a store can find it from anywhere."""
    text = os.fspath(name)
    if os.path.isdir(folder := os.path.expanduser(text)):
        return os.path.abspath(folder)
    if _HUB_ID.fullmatch(text):
        return text
    raise ModelError(f"unknown model {text!r}: there is no such folder; {FORMS}")


def fingerprint(name: str) -> str:
    """Return a key that changes when a canonical name comes to mean other files."""
    if not os.path.isabs(name):
        return digest_of(name)
    stats = [(file.name, file.stat()) for file in sorted(Path(name).iterdir()) if file.is_file()]
    return digest_of([name, *((file, stat.st_size, stat.st_mtime_ns) for file, stat in stats)])


def is_open_clip_tag(name: str) -> bool:
    """Say whether `name` starts with an open_clip architecture, without importing open_clip."""
    spec = find_spec("open_clip")
    config = f"model_configs/{name.partition('/')[0]}.json"
    return bool(spec and spec.origin and (Path(spec.origin).parent / config).is_file())


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
