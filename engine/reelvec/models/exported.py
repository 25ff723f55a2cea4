"""Reading a folder from `reelvec export`, which is a model that needs no torch and no network.

The folder holds what the model cache would: the card, the tokenizer's copy, both towers in fp32,
and under int8/ the cache's entries of the towers in eight bits. Its card keeps the recipe of the
model that it came from, so the two share stores. `runtimes.model_folder` writes it, and nothing
writes to it afterwards.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from reelvec.errors import ModelError
from reelvec.models.card import CARD_FILE, TOKENIZER_FILE, ModelCard, read_card
from reelvec.models.checksums import is_whole
from reelvec.models.names import fingerprint

INT8_FOLDER = "int8"
_TOWER_FILES = ("image", "text")  # how their names start


@dataclass(frozen=True)
class ExportedModel:
    """The files of an exported model. They cannot be made again, so damage is an error."""

    folder: Path

    @classmethod
    def find(cls, name: str) -> "ExportedModel | None":
        """Return the export that a canonical name stands for, if it stands for one."""
        folder = Path(name)
        is_export = os.path.isabs(name) and (folder / CARD_FILE).is_file()
        is_checkpoint = any(
            (folder / file).is_file() for file in ("config.json", "open_clip_config.json")
        )
        return cls(folder) if is_export and not is_checkpoint else None

    def card(self) -> ModelCard:
        """Return the card under the folder's name, by which a store finds the folder again."""
        name = str(self.folder)
        card = read_card(self.card_folder())
        return replace(card, name=name, pinned_name=name, fingerprint=fingerprint(name))

    def card_folder(self) -> Path:
        """Return the folder, after checking its card and its tokenizer."""
        if not (self.folder / TOKENIZER_FILE).is_file():
            raise ModelError(
                f"{self.folder} is an export for other programs, or of an earlier reelvec: "
                "for --model, export again with neither --precision int8 nor --to tensorrt"
            )
        return self.checked_folder(unchecked=_TOWER_FILES)

    def checked_folder(self, unchecked: tuple[str, ...]) -> Path:
        """Return the folder, after checking all files but those whose names start so."""
        return self._checked(self.folder, unchecked)

    def has_int8_entry(self, key: str) -> bool:
        return (self.folder / INT8_FOLDER / key).is_dir()

    def int8_entry(self, key: str) -> Path:
        """Return the folder of a tower in eight bits, by its key in the model cache."""
        return self._checked(self.folder / INT8_FOLDER / key)

    def _checked(self, folder: Path, unchecked: tuple[str, ...] = ()) -> Path:
        if not is_whole(folder, unchecked):
            raise ModelError(
                f"the exported model {self.folder} is incomplete, damaged or unreadable: "
                "copy the whole folder again, or export it again"
            )
        return folder
