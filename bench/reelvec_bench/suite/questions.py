"""Open QA's texts on CLIP ViT-B/32's text tower, with random weights and the real tokenizer."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import open_clip
import torch
from numpy.typing import NDArray

from reelvec.evals.video.tasks import TASKS
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import Request
from reelvec_kernels import unit_length

_PLAIN_BATCH, _VIDEOS = 50, 100


def measure(folder: str, questions: Sequence[str], answers: Sequence[str]) -> dict[str, Any]:
    """The rivals take turns, question by question. Tokenising is part of each one's time."""
    model = Model(folder, Progress())
    ours = Encoder(model, Request("cpu"), Progress()).text_encoder(packed=True)
    network = open_clip.create_model(f"local-dir:{folder}").eval()
    tokenize = open_clip.get_tokenizer(f"local-dir:{folder}")

    @torch.inference_mode()
    def script(trim: bool, lead: str, answers: Sequence[str]) -> NDArray[np.float32]:
        vectors = []
        for ids in tokenize([f"{lead} {answer}" for answer in answers]).split(_PLAIN_BATCH):
            vectors.append(_trimmed(network, ids) if trim else network.encode_text(ids))
        return unit_length(torch.cat(vectors).numpy())

    rivals: dict[str, Callable[[str, Sequence[str]], NDArray[np.float32]]] = {
        "reelvec": lambda lead, answers: next(ours.embed_answers([lead], answers)),
        "script": partial(script, False),
        "script without padding": partial(script, True),
    }
    for run in rivals.values():
        run("to warm up", answers[:_PLAIN_BATCH])
    videos = np.random.default_rng(0).standard_normal((_VIDEOS, model.card.dimension), np.float32)
    seconds, same, cosine = dict.fromkeys(rivals, 0.0), True, 1.0
    for question in questions:
        vectors = {}
        for name, run in rivals.items():
            start = time.perf_counter()
            vectors[name] = run(TASKS["msvd-qa"].fill(question, ""), answers)
            seconds[name] += time.perf_counter() - start
        same &= len({(videos @ each.T).argmax(axis=1).tobytes() for each in vectors.values()}) == 1
        cosine = min(cosine, float((vectors["reelvec"] * vectors["script"]).sum(axis=1).min()))
    return {
        "questions": len(questions),
        "answers": len(answers),
        "seconds": {name: round(value, 3) for name, value in seconds.items()},
        "speedup_over_script": round(seconds["script"] / seconds["reelvec"], 2),
        "speedup_without_padding": round(seconds["script without padding"] / seconds["reelvec"], 2),
        "same_answers": same,
        "lowest_cosine_to_script": round(cosine, 6),
    }


def _trimmed(network: Any, ids: torch.Tensor) -> torch.Tensor:
    """What a user who has noticed the padding writes: cut the batch at its longest text."""
    ends = ids.argmax(dim=1)
    length = int(ends.max()) + 1
    states = network.token_embedding(ids[:, :length]) + network.positional_embedding[:length]
    states = network.transformer(states, attn_mask=network.attn_mask[:length, :length])
    vectors: torch.Tensor = (
        network.ln_final(states[range(len(ids)), ends]) @ network.text_projection
    )
    return vectors
