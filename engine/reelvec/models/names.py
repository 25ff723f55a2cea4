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
DEFAULT_CAPTIONER = "blip2"
# The paper names no checkpoints: these are the likeliest, by the training sets that it prints.
ALIASES = {
    "clip": "ViT-B-32-quickgelu/openai",
    "openclip": "ViT-B-32/laion2b_s34b_b79k",
    "blip2": "Salesforce/blip2-opt-2.7b",
    "instructblip": "Salesforce/instructblip-flan-t5-xl",
    "pix2struct": "google/pix2struct-textcaps-base",
}
CHECKPOINTS = {  # on no hub: the authors' file, and where they link to it
    "alip": ("ALIP_YFCC15M_B32.pt", "github.com/deepglint/ALIP"),
    "slip": ("slip_base_*ep.pt", "github.com/facebookresearch/SLIP"),
    "laclip": ("laion400m_laclip.pt", "github.com/LijieFan/LaCLIP"),
}
PAPER_CAPTIONERS = ("blip2", "instructblip", "pix2struct", "ofa")
_FILE = re.compile(r"(alip|slip|laclip|clip|openclip):(.+)", re.IGNORECASE | re.DOTALL)
_HUB_ID = re.compile(r"(hf-hub:)?\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?")


def canonical_name(name: str | os.PathLike[str]) -> str:
    """Return a folder as an absolute path, so that a store can find it from anywhere."""
    text = os.fspath(name)
    if os.path.isdir(folder := os.path.expanduser(text)):
        return os.path.abspath(folder)
    if named := checkpoint_file(text):
        if not named[1].is_file():
            raise ModelError(f"cannot load {named[0]}: there is no file {named[1]}")
        return f"{named[0]}:{named[1]}"
    if _HUB_ID.fullmatch(text):
        return text
    known = paper_name(text)
    if known in ALIASES:
        return ALIASES[known]
    if known in CHECKPOINTS:
        file, source = CHECKPOINTS[known]
        raise ModelError(f"{known} is on no hub: get {file} from {source}, and name {known}:FILE")
    if known == "ofa":
        raise ModelError("OFA is missing: transformers lacks it, and reelvec has no code for it")
    raise ModelError(f"unknown model {text!r}: there is no such folder; {FORMS}")


def checkpoint_file(name: str) -> tuple[str, Path] | None:
    """Split a name such as slip:FILE."""
    match = _FILE.fullmatch(name)
    return (
        (match[1].lower(), Path(os.path.abspath(os.path.expanduser(match[2])))) if match else None
    )


def paper_name(name: str) -> str | None:
    """Return which of the paper's nine models a name stands for, if any."""
    if named := checkpoint_file(name):
        return named[0]
    plain = name.lower().replace("-", "").replace("_", "")
    if plain in (*ALIASES, *CHECKPOINTS, "ofa") and not os.path.isdir(name):
        return plain
    return next((alias for alias, full in ALIASES.items() if full == name), None)


def fingerprint(name: str) -> str:
    """Return a key that changes when a canonical name comes to mean other files."""
    if named := checkpoint_file(name):
        stat = named[1].stat()
        return digest_of([name, stat.st_size, stat.st_mtime_ns])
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
