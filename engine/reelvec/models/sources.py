"""Find a model's configuration, and so its library, before paying to import either."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from reelvec.errors import ModelError, first_line
from reelvec.models.names import FORMS, is_open_clip_tag

FAMILIES = ("clip", "siglip")


@dataclass(frozen=True)
class Source:
    layout: Literal["transformers", "open_clip", "open_clip tag"]
    location: str  # a hub id, a folder or ARCH/TAG
    folder: Path = Path()  # where the configuration is
    revision: str | None = None


def find_source(name: str) -> Source:
    """Look up a canonical name. For a hub id this downloads one small file."""
    if is_open_clip_tag(name):
        return Source("open_clip tag", name)
    local = os.path.isabs(name)
    location, _, revision = (name, "", "") if local else name.removeprefix("hf-hub:").partition("@")

    def fetch(file: str) -> Path | None:
        if local:
            return Path(name, file) if Path(name, file).is_file() else None
        return _download(name, location, file, revision or None)

    family = None
    if not name.startswith("hf-hub:") and (config := fetch("config.json")):
        try:
            family = json.loads(config.read_bytes()).get("model_type")
        except (ValueError, AttributeError) as error:
            raise ModelError(f"{config} is not a model's configuration: {error}") from error
        if family in FAMILIES:
            commit = None if local else config.parent.name
            return Source("transformers", location, config.parent, commit)
    if config := fetch("open_clip_config.json"):
        if revision:
            raise ModelError(f"cannot load {name!r}: open_clip models take no @revision")
        return Source("open_clip", location, config.parent)
    if family:
        raise ModelError(f"{name!r} is a {family} model; reelvec runs {' and '.join(FAMILIES)}")
    raise ModelError(f"{name!r} has no config.json and no open_clip_config.json; {FORMS}")


def _download(name: str, repository: str, file: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        # Offline, a repository's missing config.json looks like any other failed download.
        if isinstance(try_to_load_from_cache(repository, "open_clip_config.json"), str):
            return None
        cause = first_line(error.__cause__ or error)
        raise ModelError(f"unknown or unreachable model {name!r} ({cause}); {FORMS}") from error
