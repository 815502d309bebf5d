"""The process of one probe."""

from __future__ import annotations

import faulthandler
import os
import pickle
import pkgutil
import signal
import sys
import traceback
from pathlib import Path

from smokehouse.probes.outcome import FOLDER, CannotTell, Mismatch
from smokehouse.run.protocol import Account, Ending, Known, Probe

from . import witness


def note_cause(error: BaseException | None) -> None:
    """The stack's own error, if one lies behind ours."""
    while isinstance(error, Mismatch):
        error = error.__cause__
    if error:
        witness.note_error(error, "fatal")


def _run(probe: Probe, known: Known) -> tuple[Ending, Account]:
    expected = () if probe.expect is None else (probe.expect,)
    try:
        said = pkgutil.resolve_name(probe.function)(known, *expected)
        return "finished", Account(said) if isinstance(said, str) else said
    except CannotTell as reason:
        return "cannot-tell", Account(str(reason))
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the stack's code may raise anything
        note_cause(error)
        traceback.print_exc()
        return "mismatch", error.account if isinstance(error, Mismatch) else Account()


def main(folder: Path) -> None:
    os.environ.update({FOLDER: str(folder), witness.EVENTS: str(folder / "events")})
    witness.note("outlived")  # which opens the file while that can be done
    faulthandler.enable()
    with (folder / "stack").open("w") as stack, (folder / "answer").open("wb") as answer:
        faulthandler.register(signal.SIGUSR1, stack)
        pickle.dump(_run(*pickle.loads((folder / "job").read_bytes())), answer)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # Threads that the stack started must not turn an answer into a hang.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
