"""Finding the cause in a server's output. The tracebacks are Python's own."""

import subprocess
import sys

import pytest
from smokehouse.engines.vllm.probes.forward.server_log import ServerLog

from smokehouse.probes.outcome import Raised, diagnose

PRINTED = "\x1b[1;36m(APIServer pid=7)\x1b[0;0m "
LOGGED = "(EngineCore_DP0 pid=9) ERROR 12-27 10:00:01 [core.py:708] "


@pytest.fixture
def traceback_of(tmp_path):
    def run(source, prefix=PRINTED):
        script = tmp_path / "site-packages/kit/start.py"
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_text(source)
        output = subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
        return [prefix + line for line in output.splitlines()]

    return run


def errors_in(*lines):
    log = ServerLog()
    for line in lines:
        log.read(line + "\n")
    return list(map(str, log.errors()))


@pytest.mark.parametrize("prefix", ["", PRINTED, LOGGED, "[rank0]: "])
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ValueError('1 error\\n  Value error, no flashinfer')", "ValueError: 1 error Value error, no flashinfer (kit/start.py:1)"),
        ("x = (1\n  + int(\n'one'))", "ValueError: invalid literal for int() with base 10: 'one' (kit/start.py:2)"),
        ("ready = False\nassert ready", "AssertionError: `assert ready` failed (kit/start.py:2)"),
        ("class Odd(Exception): pass\nraise Odd('no')", "Odd: no (kit/start.py:2)"),
        ("try: 1 / 0\nexcept Exception as e: raise RuntimeError('wrapped') from e", "ZeroDivisionError: division by zero (kit/start.py:1)"),
        ("try: {}['cached']\nexcept KeyError: raise RuntimeError('no kernel')", "RuntimeError: no kernel (kit/start.py:2)"),
        ("try: import absent\nexcept ImportError: raise RuntimeError('no backend')", "ModuleNotFoundError: No module named 'absent' (kit/start.py:1)"),
        ("import subprocess\ntry: subprocess.check_call('false')\nexcept Exception as e: raise RuntimeError('Ninja build failed:\\nnvcc -c a.cu\\na.cu: fatal error: curand.h') from e", "RuntimeError: a.cu: fatal error: curand.h (kit/start.py:3)"),
        ("import json\njson.loads(None)", "TypeError: the JSON object must be str, bytes or bytearray, not NoneType (kit/start.py:2)"),
    ],
)  # fmt: skip
def test_the_root_cause_is_found_whole(traceback_of, prefix, source, cause):
    after = "(APIServer pid=7) INFO 12-27 10:00:02 [launcher.py:1] Shutting down"
    assert errors_in(*traceback_of(source, prefix), after) == [cause]


def test_the_engines_error_comes_before_the_servers_and_an_echo_is_dropped(traceback_of):
    lines = traceback_of("raise OSError('pipe')") + traceback_of("raise KeyError(1)", LOGGED)
    lines += traceback_of("raise RuntimeError('Engine core initialization failed.')")
    assert errors_in(*lines) == ["KeyError: 1 (kit/start.py:1)", "OSError: pipe (kit/start.py:1)"]


def test_a_warning_is_no_error(traceback_of):
    assert errors_in(*traceback_of("1 / 0", LOGGED.replace("ERROR", "WARNING"))) == []


def test_a_compilers_verdict_after_its_source_is_kept(traceback_of):
    (cause,) = errors_in(*traceback_of("raise Exception('def k(\\n' * 190 + 'no fp8e4nv here')"))
    assert (len(cause) < 1100, "no fp8e4nv here" in cause) == (True, True)


@pytest.mark.parametrize(
    ("text", "logged", "fix"),
    [
        ("No operator found for `memory_efficient_attention_forward`", [], "neither promise nor force"),
        ("FlashAttention only supports Ampere GPUs or newer.", [], "neither promise nor force"),
        ("it is set to FLASHINFER, but flashinfer module was not found", [], "add the backend's package"),
        ("'_OpNamespace' '_vllm_fa2_C' object has no attribute 'varlen_fwd'", [], "install a wheel whose libraries"),
        ("Unsupported FA version: None", ["FA2 is unavaible due to: cannot import name"], "install a wheel whose libraries"),
        ("'_IncludedRouter' object has no attribute 'path'", [], "pin the packages"),
    ],
)  # fmt: skip
def test_the_fix_fits_the_error(text, logged, fix):
    assert diagnose(Raised("Error", text), "it", "vllm", logged).fix.startswith(fix)
