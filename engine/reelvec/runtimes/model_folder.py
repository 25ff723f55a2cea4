"""Writing the folder that runs as a model without torch. `models.exported` has its layout."""

import shutil
from pathlib import Path

from reelvec.models.card import CARD_FILE, QUICK_TOKENIZER_FILE, TOKENIZER_FILE
from reelvec.models.checksums import seal
from reelvec.models.exported import INT8_FOLDER
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes.exports import export_towers
from reelvec.runtimes.quantised import TOWERS, int8_entry


def write_model_folder(
    model: EmbeddingModel, folder: Path, progress: Progress, with_int8: bool
) -> None:
    """Copy a model's card, tokenizer and exported towers into a new or empty folder.

    `with_int8` adds the towers in eight bits for this kind of CPU, which a small installation
    cannot make. They still have to pass their trials where they run.
    """
    towers = export_towers(model, progress)
    card_folder = model.card_folder()
    folder.mkdir(parents=True, exist_ok=True)
    for file in (*towers.glob("image.*"), *towers.glob("text.*")):
        shutil.copyfile(file, folder / file.name)
    for name in (CARD_FILE, TOKENIZER_FILE, QUICK_TOKENIZER_FILE):
        if (card_folder / name).exists():
            shutil.copyfile(card_folder / name, folder / name)
    if with_int8:
        for tower in TOWERS:
            entry = int8_entry(model, tower, progress)
            shutil.copytree(entry, folder / INT8_FOLDER / entry.name)
    seal(folder)
