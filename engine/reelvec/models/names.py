"""What a model's name refers to, worked out with no torch and no network."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from reelvec.errors import ModelError, first_line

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


# MERGED: Find a model's configuration, and so its library, before paying to import either.

EMBEDDING_FAMILIES = ("clip", "siglip")


@dataclass(frozen=True)
class ModelSource:
    layout: Literal["transformers", "open_clip", "open_clip tag", "authors"]
    location: str  # a hub id, a folder, ARCH/TAG, or the family of the authors' file
    folder: Path = Path()  # where the configuration is, or that file
    revision: str | None = None


def find_source(name: str) -> ModelSource:
    """Look up a dual encoder's canonical name. For a hub id this downloads one small file."""
    if named := checkpoint_file(name):
        return ModelSource("authors", *named)
    if is_open_clip_tag(name):
        return ModelSource("open_clip tag", name)
    location, commit, family, folder = find_configuration(name)
    if family in EMBEDDING_FAMILIES:
        return ModelSource("transformers", location, folder, commit)
    try:
        config = _fetch(name, "open_clip_config.json")
    except ModelError:
        if not commit:
            raise
        config = None  # its config.json was read, so the model is neither unknown nor unreachable
    if config:
        if split_revision(name)[1]:
            raise ModelError(f"cannot load {name!r}: open_clip models take no @revision")
        return ModelSource("open_clip", location, config.parent)
    if folder != Path():
        kind = f"a model of type {family}" if family else "another kind of model"
        families = " and ".join(EMBEDDING_FAMILIES)
        raise ModelError(f"{name!r} is {kind}, and reelvec embeds with {families} models only")
    raise ModelError(f"{name!r} has no config.json and no open_clip_config.json; {FORMS}")


def find_configuration(name: str) -> tuple[str, str | None, str | None, Path]:
    """Return a name's location and, if transformers knows it, its commit, family and folder."""
    location = split_revision(name)[0]
    is_other = name.startswith("hf-hub:") or checkpoint_file(name) or is_open_clip_tag(name)
    if is_other or not (config := _fetch(name, "config.json")):
        return location, None, None, Path()
    try:
        family = json.loads(config.read_bytes()).get("model_type")
    except (ValueError, AttributeError) as error:
        raise ModelError(f"{config} is not a model's configuration: {error}") from error
    return location, None if os.path.isabs(name) else config.parent.name, family, config.parent


def split_revision(name: str) -> tuple[str, str | None]:
    if os.path.isabs(name):
        return name, None
    location, _, revision = name.removeprefix("hf-hub:").partition("@")
    return location, revision or None


def _fetch(name: str, file: str) -> Path | None:
    if os.path.isabs(name):
        return Path(name, file) if Path(name, file).is_file() else None
    repository, revision = split_revision(name)
    return _download(name, repository, file, revision)


def _download(name: str, repository: str, file: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        way = "accept its terms on its page, and run `hf auth login`"
        raise ModelError(f"the model {name!r} is gated: {way}") from error
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        # Offline, a repository's missing config.json looks like any other failed download.
        if isinstance(try_to_load_from_cache(repository, "open_clip_config.json"), str):
            return None
        cause = first_line(error.__cause__ or error)
        raise ModelError(f"unknown or unreachable model {name!r} ({cause}); {FORMS}") from error
