"""Packed texts and shared questions, against the padded text tower in fp32."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reelvec import Engine
from reelvec.evals.video import Suite, evaluate
from reelvec.models import probes
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import Request
from reelvec.runtimes.text import PackedTextEncoder, pack
from support.reference import EXACT, SAME, cosines

QUESTIONS = ["Question: who? Answer:", "", "a " * 70, "Question: what's <b>it</b> cafÃ©? Answer:"]
ANSWERS = ["man", "a man", "a manatee swims", "MAN", "'s", "&amp;", "Ã©", "猫", "<|endoftext|>x"]
token_sequences = st.lists(st.integers(1, 3), min_size=1, max_size=6).map(tuple)


@given(sequences=st.lists(token_sequences, min_size=1), block_size=st.integers(1, 9))
def test_each_end_sees_exactly_its_own_sequence(sequences, block_size):
    packing = pack(sequences, block_size)
    for sequence, end in zip(sequences, packing.ends, strict=True):
        block, slot = divmod(end, packing.tokens.shape[1])
        seen = packing.sees[block, slot]
        assert tuple(packing.tokens[block, seen]) == sequence
        assert packing.positions[block, seen].tolist() == list(range(len(sequence)))


def test_a_shared_prefix_is_packed_once():
    packing = pack([(7, 8, last) for last in range(1, 7)], 8)
    assert (packing.tokens > 0).sum() == 2 + 6


def assert_packed_equals_padded(name, request, lowest_cosine):
    model = EmbeddingModel(name, Progress())
    packed = Encoder(model, request, Progress()).text_encoder(packed=True)
    padded = Encoder(model, Request("cpu", "torch"), Progress()).text_encoder()
    assert isinstance(packed, PackedTextEncoder)
    assert cosines(packed.embed(probes.TEXTS), padded.embed(probes.TEXTS)).min() > lowest_cosine
    for answers in (ANSWERS, ANSWERS[:4] * 9):
        by_question = packed.embed_answers(QUESTIONS, answers)
        for question, got in zip(QUESTIONS, by_question, strict=True):
            want = padded.embed([f"{question} {answer}".strip() for answer in answers])
            assert cosines(torch.as_tensor(got).cpu(), want).min() > lowest_cosine


def save_open_clip_tower(folder, **settings):
    from reelvec_bench.fixtures.models import TEXT_TOWER, save_text_tower

    return save_text_tower(folder / "model", TEXT_TOWER | {"width": 32, "heads": 2} | settings)


def test_transformers_clip_on_a_gpu(gpu, tiny):
    assert_packed_equals_padded(tiny, Request("cuda:0", "torch", "pyav"), EXACT)


def test_transformers_clip_on_the_cpu(tiny):
    assert_packed_equals_padded(tiny, Request("cpu"), SAME)


def test_open_clip_on_the_cpu(tmp_path):
    assert_packed_equals_padded(save_open_clip_tower(tmp_path, layers=2), Request("cpu"), SAME)


def test_a_tower_that_is_built_otherwise_keeps_its_padding(tmp_path):
    with_layer_scale = save_open_clip_tower(tmp_path, layers=1, ls_init_value=0.1)
    encoder = Encoder(EmbeddingModel(with_layer_scale, Progress()), Request("cpu"), Progress())
    assert not isinstance(encoder.text_encoder(packed=True), PackedTextEncoder)


def test_the_suite_answers_questions_on_a_gpu(gpu, tiny, videos, tmp_path):
    lines = ["video,question,answer"]
    for name in "abc":  # each question has two answers, so just one of its lines can be right
        lines += [f"{videos / name}.mp4,who is {name}?,{answer}" for answer in ("x", "a dog")]
    (tmp_path / "qa.csv").write_text("\n".join(lines))
    suite = Suite(
        datasets=[tmp_path / "qa.csv"],
        models=[tiny],
        store=tmp_path / "store",
        runtime="torch",
        options=["centred", "frame-norm", "query-pool"],
    )
    report = evaluate(suite)
    assert [row["metrics"]["accuracy"] for row in report["rows"]] == [0.5] * 4
    assert report["models"][tiny]["backends"] == ["torch/cuda/fp16"]


def test_ask_agrees_with_the_cpu(gpu, tiny, videos):
    choices = [f"answer {number}" for number in range(100)]
    with Engine(model=tiny, device="cpu", runtime="torch") as on_cpu:
        [video] = on_cpu.embed(videos / "a.mp4").vectors
        texts = on_cpu.embed_texts([f"Question: who? Answer: {choice}" for choice in choices])
    with Engine(model=tiny, runtime="torch", decoder="pyav") as on_gpu:
        ranked = on_gpu.ask(videos / "a.mp4", "who?", choices, k=100)
    scores = {answer.label: answer.score for answer in ranked}
    assert [scores[choice] for choice in choices] == pytest.approx(texts @ video, abs=0.01)
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
