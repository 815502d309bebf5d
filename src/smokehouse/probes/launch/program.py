"""What this card, real or virtual, answers to the virtual card's own test program."""

from __future__ import annotations

import subprocess
import sysconfig
import tempfile
from pathlib import Path

from smokehouse.probes.outcome import Account, CannotTell, Learned, doing
from smokehouse.run.protocol import Known
from smokehouse.virtual_gpu.program import build_program, run_program


def run(known: Known) -> Account:
    toolkit = Path(sysconfig.get_path("platlib"), "nvidia/cu13")
    if not (toolkit / "bin/nvcc").exists():
        raise CannotTell("the program needs a stack that has CUDA 13's nvcc.")
    try:
        doing("compiling the program")
        program = build_program(toolkit, Path(tempfile.mkdtemp()))
        doing("running the program")
        answers = run_program(program)
    except subprocess.CalledProcessError as error:
        raise CannotTell(f"the program did not run: {error}") from error
    return Account(f"it gave {len(answers)} answers.", Learned(answers=answers))
