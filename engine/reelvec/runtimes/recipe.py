"""Under which name a run's vectors are stored."""

import json
from pathlib import Path

from reelvec.errors import InputError, first_line
from reelvec.models.card import ModelCard


def recipe_of(
    card: ModelCard, image_onnx: str | None = None, decoder: str = "auto", preset: str = "exact"
) -> str:
    """Options that may not be exact get recipes of their own, which never serve an exact run."""
    parts = json.loads(card.recipe_for(preset))
    if decoder == "dali":
        parts["decoder"] = decoder
    if image_onnx is not None:
        from reelvec_export.onnx_files import onnx_digest

        try:
            parts["image"] = onnx_digest(Path(image_onnx))
        except (OSError, ValueError) as error:
            cause = first_line(error)
            raise InputError(f"cannot read the image tower {image_onnx}: {cause}") from error
    return json.dumps(parts, sort_keys=True)
