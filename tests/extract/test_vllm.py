"""The vLLM backend against a stand-in, and the stand-in's calls against vLLM's own source."""

import ast
import os
import sys
import zipfile
from importlib.machinery import ModuleSpec
from types import ModuleType
from types import SimpleNamespace as Record

import pytest

from reelvec import ModelError
from reelvec.extract import Model
from support.products import run, says, values_of, write_products

NO_SERVER = Record(url=None)
MODELS = [Model("maker/model@v1", reader="vllm")]


class ClientError(Exception):
    pass


class StandIn:
    """Request 1 is refused. The rest take three steps each, and end out of order."""

    def __init__(self):
        self.calls, self.running, self.most, self.count = {}, {}, 0, 0
        self.llm_engine, self.dies = self, False

    def recorded(self, name, result):
        def call(*given, **named):
            self.calls.setdefault(name, []).append((given, named))
            return result or Record(**named)

        return call

    def enqueue_chat(self, *given, **named):
        self.recorded("enqueue_chat", None)(*given, **named)
        self.count += 1
        if self.count == 2:
            raise ClientError("the image's aspect ratio is above 200")
        self.running[str(self.count)] = 3 + self.count % 3
        return [f"{self.count}-a1b2c3d4"]

    def step(self):
        if self.dies:
            raise RuntimeError("the engine core died")
        self.most = max(self.most, len(self.running))
        self.running = {name: left - 1 for name, left in self.running.items()}
        ended = [name for name, left in self.running.items() if not left]
        self.running = {name: left for name, left in self.running.items() if left}
        answer = Record(text=says(Power="5W").text, finish_reason="stop", token_ids=[1, 2])
        return [
            Record(request_id=name, finished=True, outputs=[answer], prompt_token_ids=[1, 2, 3])
            for name in ended
        ]


@pytest.fixture
def vllm(monkeypatch):
    engine = StandIn()
    contents = {
        "vllm": {"LLM": engine.recorded("LLM", engine)},
        "vllm.exceptions": {"VLLMClientError": ClientError},
        "vllm.sampling_params": {
            name: engine.recorded(name, None)
            for name in ("SamplingParams", "StructuredOutputsParams")
        },
    }
    for name, members in contents.items():
        vars(module := ModuleType(name)).update(members, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return engine


def test_products_share_a_batch_and_a_bad_image_fails_alone(tmp_path, vllm):
    folder = write_products(tmp_path / "products", 20)
    report, rows = run(folder, NO_SERVER, models=MODELS, vllm_args={"tensor_parallel_size": 2})
    assert report.outcomes == {"done": 19, "partial": 1, "failed": 0}
    assert all(values_of(row) == [("Power", "5W")] for row in rows.values())
    assert (report.usage.input_tokens, report.usage.output_tokens) == (3 * 39, 2 * 39)
    [(given, named)] = vllm.calls["LLM"]
    assert (given, named["revision"], named["tensor_parallel_size"]) == (("maker/model",), "v1", 2)
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
    run(folder, NO_SERVER, models=MODELS)
    assert len(vllm.calls["LLM"]) == 1  # all is cached, so nothing loads


@pytest.mark.parametrize(
    ("parser", "constrained"), [({}, False), ({"reasoning_parser": "qwen3"}, True)]
)
def test_thinking_is_constrained_only_with_a_parser(products, vllm, parser, constrained):
    run(products, NO_SERVER, models=MODELS, thinking=True, vllm_args=parser)
    (_, sampling), named = vllm.calls["enqueue_chat"][0]
    assert named["chat_template_kwargs"] == {"enable_thinking": True}
    assert (sampling.structured_outputs is not None) == constrained


def test_a_dead_engine_stops_the_run(products, vllm):
    vllm.dies = True
    report, _ = run(products, NO_SERVER, models=MODELS)
    assert (report.outcomes["failed"], "core died" in report.stopped) == (3, True)


def test_named_and_missing_it_raises(products, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ModelError, match="vLLM is not installed"):
        run(products, NO_SERVER, models=MODELS)


@pytest.mark.skipif("REELVEC_VLLM_WHEEL" not in os.environ, reason="`make vllm-check` runs it")
def test_the_calls_fit_vllms_source(products, vllm):
    run(products, NO_SERVER, models=MODELS, vllm_args={"reasoning_parser": "qwen3"})
    wheel = zipfile.ZipFile(os.environ["REELVEC_VLLM_WHEEL"])

    def source(file):
        return wheel.read(f"vllm/{file}.py").decode()

    def find(file, *names):
        node = ast.parse(source(file))
        for name in names:
            node = [own for own in node.body if getattr(own, "name", None) == name][-1]
        return node

    def fields(node):
        if isinstance(node, ast.FunctionDef):
            return [item.arg for item in (*node.args.args[1:], *node.args.kwonlyargs)]
        return [item.target.id for item in node.body if isinstance(item, ast.AnnAssign)]

    start, enqueue = (find("entrypoints/llm", "LLM", name) for name in ("__init__", "enqueue_chat"))
    accepted = {
        "LLM": fields(start) + fields(find("engine/arg_utils", "EngineArgs")),
        "enqueue_chat": fields(enqueue),
        "SamplingParams": fields(find("sampling_params", "SamplingParams")),
        "StructuredOutputsParams": fields(find("sampling_params", "StructuredOutputsParams")),
    }
    for name, names in accepted.items():
        assert set(vllm.calls[name][0][1]) <= set(names), name
    assert (fields(start)[0], fields(enqueue)[:2]) == ("model", ["messages", "sampling_params"])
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
        "entrypoints/openai/chat_completion/protocol": "chat_template_kwargs:",
    }
    for file, text in facts.items():
        assert text in source(file), file
    assert all(f'"{name}":' in source("envs") for name in os.environ if name.startswith("VLLM_"))
