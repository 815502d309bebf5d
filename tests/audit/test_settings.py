"""Flags, parsers, variables and what plugins register. argparse itself says what is a flag."""

import argparse
from dataclasses import replace
from fnmatch import fnmatchcase

import pytest

from smokehouse.matrix.schema import Model

from fixtures.facts import found, package, vllm

ENGINE = """
def add_cli_args(parser, derived):
    parser.add_argument("--max-model-len", "-len")
    parser.add_argument("--max-num-seqs")
    parser.add_argument("--disable-log-stats", action="store_true")
    parser.add_argument("--enable-prefix-caching", **derived)
    parser.add_argument("--reasoning-parser", help="in place of --enable-reasoning")
    for name, _ in [("--old-flag", str)]:
        parser.add_argument(name)
"""
SERVER = """
class FrontendArgs:
    port: int = 8000
    tool_call_parser: str | None = None
    tool_parser_plugin: str = ""
    enable_auto_tool_choice: bool = False
"""
SETTINGS = """
removed_environment_variables: dict[str, str] = {
    "VLLM_GONE": ("Use " "--quantization."),
}
environment_variables = {"VLLM_LOGGING_LEVEL": None}  # It took the place of VLLM_USE_V1.
"""
MODULES = {
    "vllm.engine.arg_utils": ENGINE,
    "vllm.entrypoints.openai.cli_args": SERVER,
    "vllm.envs": SETTINGS,
    "vllm.other": 'import os\nos.environ.get("VLLM_APART")',
    "vllm.tool_parsers": '_TOOL_PARSERS_TO_REGISTER = {\n    "hermes": (\n"a", "B")}',
    "vllm.tool_parsers.llama": '@Manager.register_module(["llama3_json", "llama4"])\nclass A: ...',
}
WHEEL = vllm(modules=MODULES)


def said_of(arguments, *more):
    return found(WHEEL, *more, models={"chat": Model(path="chat", args=arguments.split())})


def plugin(**modules):
    plain = package(
        "plugin", "1", modules={name.replace("_", "."): text for name, text in modules.items()}
    )
    return replace(plain, facts=plain.facts.model_copy(update={"plugins": ("plugin:register",)}))


@pytest.mark.parametrize(
    "arguments",
    [
        *("--max-model-len 8", "--max-model-len=8", "-len 8", "--max-mod 8", "--max- 8"),
        *(
            "--no-enable-prefix-caching",
            "--no-disable-log-stats",
            "--old-flag 1",
            "--enable-reasoning",
        ),
    ],
)
def test_a_flag_is_an_error_just_where_argparse_refuses_it(arguments, capsys):
    scope, parser = {}, argparse.ArgumentParser()
    exec(ENGINE, scope)
    scope["add_cli_args"](parser, {"action": argparse.BooleanOptionalAction})
    try:
        is_refused = not parser.parse_args(arguments.split())
    except SystemExit:
        is_refused = True
    assert [each.split(":")[0] for each in said_of(arguments)] == ["error flag"] * is_refused


def test_a_finding_names_the_model_and_the_nearest_flag_or_parser():
    assert (
        said_of("--port 1 --max_model_len 8 --enable-auto-tool-choice --tool-call-parser llama4")
        == []
    )
    (of_flag,) = said_of("--max-model-length 8")
    assert (
        "no flag --max-model-length, which the model chat is given. did you mean `--max-model-len`"
        in of_flag
    )
    (of_parser,) = said_of("--enable-auto-tool-choice --tool-call-parser hermez")
    assert (of_parser.startswith("error flag"), "did you mean `hermes`" in of_parser) == (
        True,
        True,
    )


def test_disable_is_the_opposite_of_enable_only_where_the_wheel_pairs_them():
    assert said_of("--disable-prefix-caching")
    pairing = vllm(modules=MODULES | {"vllm.utils.argparse_utils": '{"--enable-": "--disable-"}'})
    assert not found(
        pairing, models={"chat": Model(path="chat", args=["--disable-prefix-caching"])}
    )


def test_a_plugin_may_bring_a_flag_or_a_parser():
    assert said_of("--tool-call-parser own --tool-parser-plugin own.py") == []
    own = plugin(plugin='def register():\n    return "--omni", "own"')
    assert said_of("--omni --tool-call-parser own", own) == []


def test_flags_that_cannot_be_found_are_said_to_be_unjudged():
    (said,) = found(models={"chat": Model(path="chat", args=["--anything"])})
    assert said.startswith("warning flag: The flags of vllm")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("VLLM_LOGGING_LEVEL", None),
        ("VLLM_APART", None),
        ("VLLM_LOGING_LEVEL", "warning variable: * did you mean `VLLM_LOGGING_LEVEL`?"),
        ("VLLM_USE_V1", "warning variable: * remove it."),
        ("VLLM_GONE", "error variable: * Use --quantization."),
    ],
)
def test_a_variable_that_nothing_reads_warns(name, expected):
    said = found(WHEEL, env={name: "1"})
    assert [fnmatchcase(each, expected) for each in said] == [True] * bool(expected)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("class Own: ...", None),
        ("class Other: ...", "registers plugin.model:Own, which is not in its wheel"),
        ("from vllm.envs import gone\nclass Own: ...", "lacks vllm.envs.gone"),
    ],
)
def test_a_lazily_registered_class_is_followed(model, words):
    register = 'def register():\n    Registry.register_model("Own", "plugin.model:Own")'
    said = found(WHEEL, plugin(plugin=register, plugin_model=model))
    assert [each.startswith("error") and words in each for each in said] == [True] * bool(words)
