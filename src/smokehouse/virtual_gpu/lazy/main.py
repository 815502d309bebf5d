"""The programs that `install` writes. Each names its role, and passes on its arguments."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys

from . import commands, kernels, units


def _as_nvcc(arguments: list[str]) -> int:
    """Anything but one object with machine code for one architecture is left to the real one."""
    command = [os.environ["SMOKEHOUSE_NVCC"], *commands.without(arguments, "-wrapper")]
    builds = re.findall(r"\bcode=(\S+)", " ".join(arguments))
    is_relocatable = any(word.startswith(("-rdc", "-dc", "--relocatable")) for word in arguments)
    if not {"-c", "-o"} <= set(arguments):
        return subprocess.call(command)
    shutil.rmtree(commands.folder_of(commands.value_of(command, "-o")), ignore_errors=True)
    is_plain = len(builds) == 1 and builds[0].startswith("sm_") and not is_relocatable
    if is_plain and (units.put_off(command) or kernels.compile_empty(command)):
        return 0
    return subprocess.call(command)


def main() -> None:
    roles = {
        "nvcc": _as_nvcc,
        "gcc": kernels.as_host_compiler,
        "link": units.as_linker,
        "function": units.compile_function,
        "kernel": kernels.compile_kernel,
    }
    sys.exit(roles[sys.argv[1]](sys.argv[2:]))
