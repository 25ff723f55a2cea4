"""A Hugging Face cache in which well-known ids hold tiny models."""

import hashlib
import shutil


def offline_hub(folder, models):
    """Return the environment in which each id is its folder, and nothing can be downloaded."""
    for name, source in models.items():
        root = folder / f"models--{name.replace('/', '--')}"
        commit = hashlib.sha1(name.encode()).hexdigest()
        shutil.copytree(source, root / "snapshots" / commit)
        (root / "refs").mkdir()
        (root / "refs/main").write_text(commit)
    return {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}
