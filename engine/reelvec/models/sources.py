"""Find a model's configuration, and so its library, before paying to import either."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from reelvec.errors import ModelError, first_line
from reelvec.models.names import FORMS, checkpoint_file, is_open_clip_tag

FAMILIES = ("clip", "siglip")


@dataclass(frozen=True)
class Source:
    layout: Literal["transformers", "open_clip", "open_clip tag", "authors"]
    location: str  # a hub id, a folder, ARCH/TAG, or the family of the authors' file
    folder: Path = Path()  # where the configuration is, or that file
    revision: str | None = None


def find_source(name: str) -> Source:
    """Look up a dual encoder's canonical name. For a hub id this downloads one small file."""
    if named := checkpoint_file(name):
        return Source("authors", *named)
    if is_open_clip_tag(name):
        return Source("open_clip tag", name)
    location, commit, family, folder = find_configuration(name)
    if family in FAMILIES:
        return Source("transformers", location, folder, commit)
    try:
        config = _fetch(name, "open_clip_config.json")
    except ModelError:
        if not commit:
            raise
        config = None  # its config.json was read, so the model is neither unknown nor unreachable
    if config:
        if split_revision(name)[1]:
            raise ModelError(f"cannot load {name!r}: open_clip models take no @revision")
        return Source("open_clip", location, config.parent)
    if folder != Path():
        kind = f"a model of type {family}" if family else "another kind of model"
        families = " and ".join(FAMILIES)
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
