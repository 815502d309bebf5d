import re
import shlex
import subprocess
import sys

import pytest

from smokehouse.cli.main import COMMANDS, main
from smokehouse.credentials import redact


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["smoek"], "did you mean `smoke`?"),
        (["list"], "`smokehouse init`"),
        (["smoke", "--deadline", "nan"], "--deadline"),
        (["build", "--base", "a b"], "not an image's name"),
    ],
)
def test_bad_input_is_exit_2_and_still_one_json_object(project, arguments, words):
    run = project.run(*arguments, "--json")
    assert run.code == 2
    assert words in run.err
    assert run.json["format"] == 1
    assert run.json["errors"][0]["fix"]


def test_init_writes_a_matrix_that_lists_and_overwrites_nothing(project):
    project.ok("init")
    assert "sm75" in project.ok("list").out
    (project.folder / "matrix.yaml").write_text("mine")
    assert project.run("init").code == 2
    assert (project.folder / "matrix.yaml").read_text() == "mine"


def test_an_ascii_terminal_gets_text_not_a_traceback(project, publish, monkeypatch):
    publish("vllm", "1.0")
    project.locked()
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "smokehouse", "lock", "--upgrade-system"]
    assert b"apt snapshot 2025-08-10 ?" in subprocess.check_output(command, cwd=project.folder)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_verbose_and_an_example_that_parses(command, capsys, monkeypatch):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    example = shlex.split(text.partition("example:")[2].partition(">")[0])
    monkeypatch.setattr(f"smokehouse.cli.{command}.run", lambda *_: 0)
    assert ("--verbose" in text, example[:2], main(example[1:])) == (
        True,
        ["smokehouse", command],
        0,
    )


def test_verbose_shows_commands_requests_and_cache_hits_and_no_password(small, index, monkeypatch):
    index.login = "me:hunter2"
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url.replace("://", "://me:hunter2@"))
    small.write()
    runs = [small.ok(command, "--verbose", "--json") for command in ("lock", "audit", "audit")]
    assert re.search(r"(?m)^run: \S*uv pip compile", runs[0].err)
    assert re.search(r"(?m)^request: .*GET /files/vllm-1\.0", runs[1].err)
    assert "cached: the facts of vllm-1.0" in runs[2].err
    assert not any("hunter2" in run.err or not run.json for run in runs)
    assert small.ok("audit").err == ""


def test_redaction():
    text = "GET https://me:p@ss@host/simple/a.whl?X-Amz-Signature=s3cret&b=c failed. Why?"
    assert redact(text) == "GET https://host/simple/a.whl failed. Why?"


@pytest.mark.parametrize("command", ["list", "audit", "check"])
def test_a_quick_command_does_not_wait_for_the_docker_sdk(command):
    script = f"import sys, smokehouse.cli.{command}; sys.exit('docker' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
