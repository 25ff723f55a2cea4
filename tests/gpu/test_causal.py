"""Packed texts and shared questions, against the padded tower in fp32."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reelvec import Engine
from reelvec.evals.video import Suite, evaluate
from reelvec.models import probes
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import Request
from reelvec.runtimes.text import PackedTextEncoder, pack
from support.reference import EXACT, SAME, cosines

LEADS = ["Question: who? Answer:", "", "a " * 70, "Question: what's <b>it</b> cafÃ©? Answer:"]
ANSWERS = ["man", "a man", "a manatee swims", "MAN", "'s", "&amp;", "Ã©", "猫", "<|endoftext|>x"]


@given(
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=6).map(tuple), min_size=1),
    st.integers(1, 9),
)
def test_each_end_sees_exactly_its_own_sequence(sequences, size):
    packing = pack(sequences, size)
    for sequence, end in zip(sequences, packing.ends, strict=True):
        block, slot = divmod(end, packing.tokens.shape[1])
        seen = packing.sees[block, slot]
        assert tuple(packing.tokens[block, seen]) == sequence
        assert packing.positions[block, seen].tolist() == list(range(len(sequence)))


def test_a_shared_prefix_is_packed_once():
    assert (pack([(7, 8, n) for n in range(1, 7)], 8).tokens > 0).sum() == 8


def check(name, request, tolerance):
    model = Model(name, Progress())
    fast = Encoder(model, request, Progress()).text_encoder(packed=True)
    plain = Encoder(model, Request("cpu", "torch"), Progress()).text_encoder()
    assert isinstance(fast, PackedTextEncoder)
    assert cosines(fast.embed(probes.TEXTS), plain.embed(probes.TEXTS)).min() > tolerance
    for answers in (ANSWERS, ANSWERS[:4] * 9):
        for lead, got in zip(LEADS, fast.embed_answers(LEADS, answers), strict=True):
            want = plain.embed([f"{lead} {answer}".strip() for answer in answers])
            assert cosines(torch.as_tensor(got).cpu(), want).min() > tolerance


def test_transformers_clip_on_a_gpu(gpu, tiny):
    check(tiny, Request("cuda:0", "torch", "pyav"), EXACT)


def test_both_libraries_on_the_cpu(tiny, tmp_path):
    from reelvec_bench.fixtures.models import TEXT_TOWER, save_text_tower

    tower = TEXT_TOWER | {"width": 32, "heads": 2, "layers": 2}
    for name in (tiny, save_text_tower(tmp_path / "model", tower)):
        check(name, Request("cpu"), SAME)


def test_a_tower_that_is_built_otherwise_keeps_its_padding(tmp_path):
    from reelvec_bench.fixtures.models import TEXT_TOWER, save_text_tower

    tower = TEXT_TOWER | {"width": 32, "heads": 2, "layers": 1, "ls_init_value": 0.1}
    model = Model(save_text_tower(tmp_path / "model", tower), Progress())
    texts = Encoder(model, Request("cpu"), Progress()).text_encoder(packed=True)
    assert not isinstance(texts, PackedTextEncoder)


def test_the_suite_and_ask_agree_with_the_cpu(gpu, tiny, videos, tmp_path):
    rows = [
        f"{videos / name}.mp4,who is {name}?,{answer}"
        for name in "abc"
        for answer in ("x", "a dog")
    ]
    (tmp_path / "qa.csv").write_text("\n".join(["video,question,answer", *rows]))
    asked = {"datasets": [tmp_path / "qa.csv"], "models": [tiny], "store": tmp_path / "store"}
    report = evaluate(Suite(**asked, runtime="torch", options=["frame-norm", "query-pool"]))
    assert [line["metrics"]["accuracy"] for line in report["rows"]] == [0.5] * 3
    assert report["models"][tiny]["backends"] == ["torch/cuda/fp16"]

    choices = [f"answer {number}" for number in range(100)]
    with Engine(model=tiny, device="cpu", runtime="torch") as plain:
        video = plain.embed(videos / "a.mp4").vectors[0]
        want = plain.embed_texts([f"Question: who? Answer: {text}" for text in choices]) @ video
    with Engine(model=tiny, runtime="torch", decoder="pyav") as engine:
        ranked = engine.ask(videos / "a.mp4", "who?", choices, k=100)
    scores = {best.label: best.score for best in ranked}
    assert [scores[text] for text in choices] == pytest.approx(want, abs=0.01)
    assert np.all(np.diff(list(scores.values())) <= 0)
