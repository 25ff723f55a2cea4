"""The vLLM backend against a stand-in, and the stand-in's calls against vLLM's own source."""

import ast
import os
import sys
import zipfile
from collections import defaultdict
from importlib.machinery import ModuleSpec
from types import ModuleType
from types import SimpleNamespace as Record
from typing import NamedTuple

import pytest

from reelvec import ModelError
from reelvec.extract import Model
from support.products import run, says, values_of, write_products

MODELS = [Model("maker/model@v1", reader="vllm")]


class ClientError(Exception):
    pass


class Call(NamedTuple):
    args: tuple
    kwargs: dict


class StandInEngine:
    """vLLM's `LLM` and its engine. It refuses request 2, and ends the rest out of order."""

    def __init__(self):
        self.llm_engine = self
        self.model_config = Record(get_diff_sampling_param=lambda: {"temperature": 0.6})
        self.calls = defaultdict(list)  # by the name of the function
        self.is_dead = False
        self._steps_left = {}  # by request id

    def recording(self, name, result=None):
        """Return a function that records its calls, and returns `result` or else its arguments."""

        def function(*args, **kwargs):
            self.calls[name].append(Call(args, kwargs))
            return result or Record(**kwargs)

        return function

    def enqueue_chat(self, *args, **kwargs):
        self.calls["enqueue_chat"].append(Call(args, kwargs))
        number = len(self.calls["enqueue_chat"])
        if number == 2:
            raise ClientError("the image's aspect ratio is above 200")
        self._steps_left[str(number)] = 3 + number % 3
        return [f"{number}-a1b2c3d4"]

    def step(self):
        if self.is_dead:
            raise RuntimeError("the engine core died")
        ended = [name for name, left in self._steps_left.items() if left == 1]
        self._steps_left = {name: left - 1 for name, left in self._steps_left.items() if left > 1}
        answer = Record(text=says(Power="5W").text, finish_reason="stop", token_ids=[1, 2])
        return [
            Record(request_id=name, finished=True, outputs=[answer], prompt_token_ids=[1, 2, 3])
            for name in ended
        ]


@pytest.fixture
def vllm(monkeypatch):
    """Put a stand-in in the place of the vllm package, and return its engine."""
    engine = StandInEngine()
    modules = {
        "vllm": {"LLM": engine.recording("LLM", engine)},
        "vllm.exceptions": {"VLLMClientError": ClientError},
        "vllm.sampling_params": {
            "RepetitionDetectionParams": engine.recording("RepetitionDetectionParams"),
            "SamplingParams": engine.recording("SamplingParams"),
            "StructuredOutputsParams": engine.recording("StructuredOutputsParams"),
        },
    }
    for name, members in modules.items():
        module = ModuleType(name)
        vars(module).update(members, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return engine


def test_products_share_a_batch_and_a_bad_image_fails_alone(tmp_path, vllm):
    folder = write_products(tmp_path / "products", 20)
    report, rows = run(folder, models=MODELS, vllm_args={"tensor_parallel_size": 2})
    assert report.outcomes == {"done": 19, "partial": 1, "failed": 0}
    assert all(values_of(row) == [("Power", "5W")] for row in rows.values())
    assert report.usage.input_tokens == 3 * 39
    assert report.usage.output_tokens == 2 * 39

    [load] = vllm.calls["LLM"]
    assert load.args == ("maker/model",)
    assert load.kwargs["revision"] == "v1"
    assert load.kwargs["tensor_parallel_size"] == 2
    assert load.kwargs["max_num_seqs"] == 64
    assert load.kwargs["structured_outputs_config"]["disable_any_whitespace"]
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
    assert os.environ["VLLM_HOST_IP"] == "127.0.0.1"
    assert vllm.calls["SamplingParams"][0].kwargs["temperature"] == 0

    run(folder, models=MODELS)
    assert len(vllm.calls["LLM"]) == 1  # all is cached, so nothing loads


@pytest.mark.parametrize(
    ("parser", "is_constrained"), [({}, False), ({"reasoning_parser": "qwen3"}, True)]
)
def test_thinking_is_constrained_only_with_a_parser(products, vllm, parser, is_constrained):
    run(products, models=MODELS, thinking=True, vllm_args=parser)
    call = vllm.calls["enqueue_chat"][0]
    _messages, sampling = call.args
    assert call.kwargs["chat_template_kwargs"] == {"enable_thinking": True}
    assert (sampling.structured_outputs is not None) == is_constrained
    assert sampling.temperature == 0.6


def test_a_dead_engine_stops_the_run(products, vllm):
    vllm.is_dead = True
    report = run(products, models=MODELS).report
    assert report.outcomes["failed"] == 3
    assert "core died" in report.stopped


def test_naming_vllm_when_it_is_missing_raises(products, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ModelError, match="vLLM is not installed"):
        run(products, models=MODELS)


@pytest.mark.skipif("REELVEC_VLLM_WHEEL" not in os.environ, reason="`make vllm-check` runs it")
def test_the_calls_fit_vllms_source(products, vllm):
    run(products, models=MODELS, vllm_args={"reasoning_parser": "qwen3"})
    wheel = zipfile.ZipFile(os.environ["REELVEC_VLLM_WHEEL"])

    def source(file):
        return wheel.read(f"vllm/{file}.py").decode()

    def find(file, *names):
        """Return the last definition at a path of names, such as a class and its method."""
        node = ast.parse(source(file))
        for name in names:
            node = [child for child in node.body if getattr(child, "name", None) == name][-1]
        return node

    def fields(node):
        """Return a method's parameters, or a class's fields."""
        if isinstance(node, ast.FunctionDef):
            return [item.arg for item in (*node.args.args[1:], *node.args.kwonlyargs)]
        return [item.target.id for item in node.body if isinstance(item, ast.AnnAssign)]

    start = find("entrypoints/llm", "LLM", "__init__")
    enqueue = find("entrypoints/llm", "LLM", "enqueue_chat")
    accepted = {
        "LLM": fields(start) + fields(find("engine/arg_utils", "EngineArgs")),
        "enqueue_chat": fields(enqueue),
        "RepetitionDetectionParams": fields(find("sampling_params", "RepetitionDetectionParams")),
        "SamplingParams": fields(find("sampling_params", "SamplingParams")),
        "StructuredOutputsParams": fields(find("sampling_params", "StructuredOutputsParams")),
    }
    for name, names in accepted.items():
        assert set(vllm.calls[name][0].kwargs) <= set(names), name
    grammar_options = fields(find("config/structured_outputs", "StructuredOutputsConfig"))
    assert set(vllm.calls["LLM"][0].kwargs["structured_outputs_config"]) <= set(grammar_options)
    assert find("config/model", "ModelConfig", "get_diff_sampling_param")
    assert "self.model_config = " in ast.unparse(start)
    assert fields(start)[0] == "model"
    assert fields(enqueue)[:2] == ["messages", "sampling_params"]
    assert ast.unparse(enqueue.returns) == "list[str]"
    assert "self.llm_engine = " in ast.unparse(start)
    assert "RequestOutput" in ast.unparse(find("v1/engine/llm_engine", "LLMEngine", "step").returns)
    outputs = fields(find("outputs", "RequestOutput", "__init__"))
    assert {"request_id", "finished", "outputs", "prompt_token_ids"} <= set(outputs)
    assert {"text", "token_ids", "finish_reason"} <= set(
        fields(find("outputs", "CompletionOutput"))
    )
    assert find("exceptions", "VLLMClientError")
    facts = {
        "entrypoints/common/offline": "request_id = str(next(self.request_counter))",
        "v1/engine/input_processor": 'f"{request.external_req_id}-{random_uuid()',
        "v1/engine/output_processor": "request_id=external_req_id",
        "v1/engine/__init__": '("stop", "length", "abort", "error", "repetition")',
        "config/model": "-1 or 'auto' -> Automatically choose the maximum model length",
        "entrypoints/openai/chat_completion/protocol": "repetition_detection:",
        "entrypoints/serve/engine/protocol": 'owned_by: str = "vllm"',
    }
    assert "chat_template_kwargs:" in source("entrypoints/openai/chat_completion/protocol")
    for file, text in facts.items():
        assert text in source(file), file
    assert all(f'"{name}":' in source("envs") for name in os.environ if name.startswith("VLLM_"))
