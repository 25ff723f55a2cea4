"""Model names, and the files that they stand for.

A user names a model by a hub id, an open_clip ARCH/TAG, a folder, an alias such as `clip`, or an
authors' checkpoint such as `slip:FILE`. `canonical_name` gives each one spelling, with no network.
`find_source` then finds out which library can load it, before any time is spent on importing one.
"""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from reelvec.errors import ModelError, first_line

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
DEFAULT_CAPTIONER = "blip2"
EMBEDDING_FAMILIES = ("clip", "siglip")  # as transformers' `model_type`

# The nine models of the paper that the video suite reproduces. It names no checkpoints, so these
# are the likeliest, by the training sets that it prints.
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

_NAME_HINT = f"give a hub id such as {DEFAULT_MODEL}, an open_clip ARCH/TAG, or a model's folder"
_CHECKPOINT_NAME = re.compile(r"(alip|slip|laclip|clip|openclip):(.+)", re.IGNORECASE | re.DOTALL)
_HUB_ID = re.compile(r"(hf-hub:)?\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?")


class CheckpointFile(NamedTuple):
    """The two parts of a name such as `slip:FILE`."""

    family: str
    path: Path


class TransformersConfig(NamedTuple):
    """What a model's config.json tells. Only `location` is known of a model that has none."""

    location: str  # the hub id without its revision, or the folder
    commit: str | None = None  # of a hub model
    family: str | None = None  # its `model_type`
    folder: Path | None = None  # where the file is


@dataclass(frozen=True)
class ModelSource:
    """Where an embedding model's files are, and which library's layout they have."""

    layout: Literal["transformers", "open_clip", "open_clip tag", "authors"]
    location: str  # a hub id, a folder, ARCH/TAG, or the family of the authors' file
    folder: Path = Path()  # where the configuration is, or the authors' file itself
    revision: str | None = None


def canonical_name(name: str | os.PathLike[str]) -> str:
    """Return the one spelling under which a model is cached and stored.

    An alias is replaced by its model. A path is made absolute, so that a store can find its model
    from any working folder.
    """
    text = os.fspath(name)
    folder = os.path.expanduser(text)
    if os.path.isdir(folder):
        return os.path.abspath(folder)
    if checkpoint := checkpoint_file(text):
        if not checkpoint.path.is_file():
            raise ModelError(f"cannot load {checkpoint.family}: there is no file {checkpoint.path}")
        return f"{checkpoint.family}:{checkpoint.path}"
    if _HUB_ID.fullmatch(text):
        return text

    alias = paper_name(text)
    if alias in ALIASES:
        return ALIASES[alias]
    if alias in CHECKPOINTS:
        file, website = CHECKPOINTS[alias]
        raise ModelError(f"{alias} is on no hub: get {file} from {website}, and name {alias}:FILE")
    if alias == "ofa":
        raise ModelError("OFA is missing: transformers lacks it, and reelvec has no code for it")
    raise ModelError(f"unknown model {text!r}: there is no such folder; {_NAME_HINT}")


def checkpoint_file(name: str) -> CheckpointFile | None:
    """Split a name such as `slip:FILE`. Return None for a name of any other form."""
    match = _CHECKPOINT_NAME.fullmatch(name)
    if not match:
        return None
    family, path = match.groups()
    return CheckpointFile(family.lower(), Path(os.path.abspath(os.path.expanduser(path))))


def paper_name(name: str) -> str | None:
    """Return the short name of the paper's model that a name stands for, if it stands for one."""
    if checkpoint := checkpoint_file(name):
        return checkpoint.family
    plain = name.lower().replace("-", "").replace("_", "")
    if plain in (*ALIASES, *CHECKPOINTS, "ofa") and not os.path.isdir(name):
        return plain
    return next((alias for alias, full_name in ALIASES.items() if full_name == name), None)


def is_open_clip_tag(name: str) -> bool:
    """Say whether `name` starts with an open_clip architecture, without importing open_clip."""
    package = find_spec("open_clip")
    if not package or not package.origin:
        return False
    architecture, _, _ = name.partition("/")
    return (Path(package.origin).parent / f"model_configs/{architecture}.json").is_file()


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `ID@REVISION` into the hub id and the revision. A folder has no revision."""
    if os.path.isabs(name):
        return name, None
    location, _, revision = name.removeprefix("hf-hub:").partition("@")
    return location, revision or None


def fingerprint(name: str) -> str:
    """Return a cache key for a canonical name, which changes when its local files do.

    A hub id or an open_clip tag is keyed by its name alone, whatever the hub now holds.
    """
    if checkpoint := checkpoint_file(name):
        return digest_of([name, *_size_and_time(checkpoint.path)])
    if not os.path.isabs(name):
        return digest_of(name)
    files = [file for file in sorted(Path(name).iterdir()) if file.is_file()]
    stamps = [(file.name, *_size_and_time(file)) for file in files]
    return digest_of([name, *stamps])


def digest_of(value: object) -> str:
    """Return a short, stable hash of a value that JSON can hold, for use as a cache key."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def find_source(name: str) -> ModelSource:
    """Find the files of an embedding model's canonical name. Only configurations are downloaded."""
    if checkpoint := checkpoint_file(name):
        return ModelSource("authors", checkpoint.family, checkpoint.path)
    if is_open_clip_tag(name):
        return ModelSource("open_clip tag", name)
    config = find_configuration(name)
    if config.folder and config.family in EMBEDDING_FAMILIES:
        return ModelSource("transformers", config.location, config.folder, config.commit)

    try:
        open_clip_config = _find_file(name, "open_clip_config.json")
    except ModelError:
        if not config.commit:
            raise
        open_clip_config = None  # config.json was read, so it is neither unknown nor unreachable
    if open_clip_config:
        _, revision = split_revision(name)
        if revision:
            raise ModelError(f"cannot load {name!r}: open_clip models take no @revision")
        return ModelSource("open_clip", config.location, open_clip_config.parent)

    if config.folder:
        kind = f"a model of type {config.family}" if config.family else "another kind of model"
        families = " and ".join(EMBEDDING_FAMILIES)
        raise ModelError(f"{name!r} is {kind}, and reelvec embeds with {families} models only")
    raise ModelError(f"{name!r} has no config.json and no open_clip_config.json; {_NAME_HINT}")


def find_configuration(name: str) -> TransformersConfig:
    """Read the config.json of a canonical name, after downloading it if need be."""
    location, _ = split_revision(name)
    if name.startswith("hf-hub:") or checkpoint_file(name) or is_open_clip_tag(name):
        return TransformersConfig(location)
    file = _find_file(name, "config.json")
    if file is None:
        return TransformersConfig(location)
    try:
        family = json.loads(file.read_bytes()).get("model_type")
    except (ValueError, AttributeError) as error:
        raise ModelError(f"{file} is not a model's configuration: {error}") from error
    commit = None if os.path.isabs(name) else file.parent.name  # as the hub's cache names folders
    return TransformersConfig(location, commit, family, file.parent)


def _size_and_time(file: Path) -> tuple[int, int]:
    stat = file.stat()
    return stat.st_size, stat.st_mtime_ns


def _find_file(name: str, file_name: str) -> Path | None:
    """Return one file of a model's folder or repository, or None if it has no such file."""
    if not os.path.isabs(name):
        return _download(name, file_name)
    file = Path(name, file_name)
    return file if file.is_file() else None


def _download(name: str, file_name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository, revision = split_revision(name)
    try:
        return Path(hf_hub_download(repository, file_name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        advice = "accept its terms on its page, and run `hf auth login`"
        raise ModelError(f"the model {name!r} is gated: {advice}") from error
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        # Offline, a repository's missing config.json looks like any other failed download.
        if isinstance(try_to_load_from_cache(repository, "open_clip_config.json"), str):
            return None
        cause = first_line(error.__cause__ or error)
        message = f"unknown or unreachable model {name!r} ({cause}); {_NAME_HINT}"
        raise ModelError(message) from error
