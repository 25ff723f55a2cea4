"""No value on a command line is dropped."""

import shlex

import pytest

from reelvec import InputError
from reelvec.extract import Model, Settings
from reelvec_bench.fixtures.footage import short_clips
from support.clips import write_clip
from support.commands import every_command

COMMANDS = every_command()


def single_value_options(command):
    options = [param for param in command.params if param.param_type_name == "option"]
    return [option.opts[0] for option in options if not option.multiple and not option.is_flag]


def parsed_values(name, line):
    """Return what a command would be called with, by parameter."""
    return COMMANDS[f"reelvec {name}"].make_context(name, shlex.split(line)).params


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("bench speed", "--batch 1 4 16", {"batch": [1, 4, 16], "paths": []}),
        ("bench speed", "--batch=1 4 clips --batch 16", {"batch": [1, 4, 16], "paths": ["clips"]}),
        ("bench speed", "--only files texts .", {"only": ["files", "texts"], "paths": ["."]}),
        ("bench speed", "--batch 1 -- 4", {"batch": [1], "paths": ["4"]}),
        ("bench search", "clips --captions c --rows 2000 3000", {"rows": [2000, 3000]}),
        ("eval video", "--model=a b --frames 4 8", {"model": ["a", "b"], "frames": [4, 8]}),
        ("eval attributes", "r --gold g --by error property", {"by": ["error", "property"]}),
        ("extract", "p --model a b --url http://a http://b", {"url": ["http://a", "http://b"]}),
        ("classify", "--labels l --template 'a {}' '{}!' x", {"template": ["a {}", "{}!"]}),
        ("search", "--store s --where a=b 'e=mc2'", {"where": ["a=b"]}),
        ("demo", "--query dog cat", {"query": ["dog", "cat"]}),
    ],
)
def test_several_values_may_follow_one_option(name, line, expected):
    parsed = parsed_values(name, line)
    for parameter, values in expected.items():
        assert list(parsed[parameter] or ()) == values


@pytest.mark.parametrize(
    ("name", "line", "argument", "expected"),
    [
        ("extract", "--model=org/a shop", "products", "shop"),
        ("extract", "--model org/a local shop", "products", "shop"),
        ("demo", "--query dog mistyped/", "folder", "mistyped"),
    ],
)
def test_a_path_after_a_list_stays_a_path(name, line, argument, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop").mkdir()
    (tmp_path / "local").mkdir()
    (tmp_path / "local" / "config.json").touch()
    assert str(parsed_values(name, line)[argument]).rstrip("/") == expected


def test_a_second_value_is_refused_by_every_option_that_takes_one():
    assert "--model" in single_value_options(COMMANDS["reelvec index"])
    for name, command in COMMANDS.items():
        for option in single_value_options(command):
            with pytest.raises(Exception, match=f"{option} takes one value, and got '1' and '2'"):
                command.make_context(name, [option, "1", option, "2"])


def test_one_value_may_be_given_twice():
    assert parsed_values("search", "--store s -k 3 -k3 --json --json")["k"] == 3


def test_a_flag_and_its_opposite_are_refused():
    with pytest.raises(Exception, match="--thinking or --no-thinking, not both"):
        parsed_values("extract", "p --thinking --no-thinking")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"vllm_args": {"seed": 1}}, "--vllm-args is for a model that runs in this process"),
        ({"models": [Model("ocr", "http://127.0.0.1:1")]}, "OCR takes no --url"),
    ],
)
def test_extraction_refuses_a_setting_that_no_model_would_use(settings, cause):
    with pytest.raises(InputError, match=cause):
        Settings(**settings)


def test_a_benchmark_refuses_a_path_that_is_not_there(tmp_path):
    paths = [str(write_clip(tmp_path / "a.mp4")), "second/model"]
    with pytest.raises(InputError, match="second/model"):
        short_clips(paths, 1, tmp_path)
