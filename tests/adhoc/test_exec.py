"""`exec`, with programs that ask the driver themselves. torch's are in tests/real."""

import venv

import pytest

ASK = "from ctypes import *; import os, sys; cuda = CDLL('libcuda.so.1'); n = c_int()\n"
pytestmark = pytest.mark.usefixtures("compiler")


@pytest.fixture
def execute(project, tmp_path):
    """In an environment with no packages, whose card is quick to build."""
    venv.create(tmp_path / "env", symlinks=True)
    return lambda *words: project.run("exec", f"--env={tmp_path / 'env'}", *words)


def test_a_program_has_its_cards_its_variables_its_flags_and_its_status(execute, monkeypatch):
    monkeypatch.setenv("OWN", "kept")
    code = (
        ASK
        + "cuda.cuDeviceGetCount(byref(n)); print(n.value, os.environ['OWN'], sys.argv[1:4]); sys.exit(5)"
    )
    run = execute("--target", "T4", "--gpus=2", "--", "python", "-c", code, "--json", "--", "-h")
    assert (run.code, run.out) == (5, "2 kept ['--json', '--', '-h']\n")

    run = execute(
        "--target=t4",
        "--gpus=2",
        "--json",
        "--",
        "python",
        "-c",
        ASK + "print(cuda.cuMemPrefetchAsync())",
    )
    assert (run.code, run.json["status"], run.json["lacked"]) == (3, 0, ["cuMemPrefetchAsync"])
    assert "does not implement cuMemPrefetchAsync" in run.err
    assert execute("--target=t4", "--gpus=2", "--", "sh", "-c", "kill -9 $$").code == 137


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--target=t4", "must follow `--`"),
        ("--target=t4 python", "must follow `--`"),
        ("--target=cpu-avx2 -- true", "no virtual cpu-avx2"),
        ("--target=t4 --gpus=0 -- true", "give 1 to 16"),
        ("--target=t4 --driver=new -- true", "not a usable driver"),
        ("--target=t4 --env=nowhere -- true", "nowhere/bin/python"),
        ("--target=t4 -- no-such-program", "no program no-such-program"),
    ],
)
def test_bad_input_is_named(execute, words, named):
    run = execute(*words.split())
    assert (run.code, named in run.err) == (2, True)
