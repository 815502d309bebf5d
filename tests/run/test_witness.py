"""The cause of a failure, as the witness sees it in a real Python."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest

from smokehouse.probes import witness
from smokehouse.probes.supervise import with_events
from smokehouse.run.protocol import Observation

IN_A_CHILD = """
import logging, multiprocessing, os
def engine():
    {}
child = multiprocessing.get_context("fork").Process(target=engine)
child.start()
child.join()
raise RuntimeError("the engine is gone")
"""


@pytest.fixture
def observe(tmp_path):
    def run(source):
        script = tmp_path / "site-packages/kit/start.py"
        script.parent.mkdir(parents=True)
        script.write_text(source)
        shutil.copy(witness.__file__, tmp_path / "sitecustomize.py")
        own = {witness.EVENTS: tmp_path / "events", witness.PLUGINS: "vllm. import_plugin"}
        variables = {**os.environ, "PYTHONPATH": tmp_path, **own}
        subprocess.run([sys.executable, script], env=variables, capture_output=True)
        return with_events(Observation("serving", "mismatch"), tmp_path / "events")

    return run


@pytest.mark.parametrize(
    ("source", "kind", "line"),
    [
        ("ready = False\nassert ready", "AssertionError", 2),
        ("try: 1 / 0\nexcept Exception as e: raise RuntimeError('wrapped') from e", "ZeroDivisionError", 1),
        ("try: {}['cached']\nexcept KeyError: raise RuntimeError('no kernel')", "RuntimeError", 2),
        ("try: import absent\nexcept ImportError: raise RuntimeError('no backend')", "ModuleNotFoundError", 1),
        ("import subprocess\ntry: subprocess.check_call('false')\nexcept Exception as e: raise RuntimeError('no build') from e", "RuntimeError", 3),
        (IN_A_CHILD.format("raise KeyError(1)"), "KeyError", 4),
    ],
    ids=range(6),
)  # fmt: skip
def test_the_root_cause_comes_first_with_its_place(observe, source, kind, line):
    cause = observe(source).errors[0]
    assert (cause.kind, cause.frames[-1][:2]) == (kind, ("kit/start.py", line))


def test_an_error_has_the_whole_statement_that_raised_it(observe):
    (error,) = observe(
        "blocks = 3\nraise ValueError(\n    f'{blocks} (too few)'\n)\nlater = 1"
    ).errors
    assert error.code == "raise ValueError( f'{blocks} (too few)' )"


def test_a_printed_traceback_or_a_warning_is_no_error(observe):
    source = "import logging, traceback\ntry: 1 / 0\nexcept Exception:\n"
    source += "  traceback.print_exc()\n  logging.warning('no matter', exc_info=True)"
    assert observe(source).errors == ()


def test_an_errno_survives_its_wrapper(observe):
    source = (
        "try: open('/dev/full', 'wb', 0).write(b'x')\nexcept OSError: raise ValueError from None"
    )
    assert errno.ENOSPC in observe(source).errors[0].errnos


def test_a_death_counts_unless_the_server_itself_dealt_it(observe):
    source = "import subprocess\nown = subprocess.Popen(['sleep', '9'])\nown.kill()\nown.wait()\n"
    assert observe(source + IN_A_CHILD.format("os.abort()")).signals == (signal.SIGABRT,)


def test_what_a_loader_of_plugins_logs_is_a_plugins_error(observe):
    source = "import logging\ndef import_plugin():\n  try: 1 / 0\n"
    source += "  except Exception: logging.getLogger('vllm').exception('Failed')\nimport_plugin()"
    seen = observe(source)
    assert ([error.kind for error in seen.plugin_errors], seen.errors) == (
        ["ZeroDivisionError"],
        (),
    )
