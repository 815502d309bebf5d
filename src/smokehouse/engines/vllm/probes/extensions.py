"""Every native library in the vLLM wheel loads."""

from __future__ import annotations

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from smokehouse.engines.vllm.probes.installed_vllm import libraries
from smokehouse.portable import machine
from smokehouse.portable.paths import module_name
from smokehouse.portable.wording import death
from smokehouse.probes.child import note_cause
from smokehouse.probes.installed import REBUILD, libraries_of, load_library, require
from smokehouse.probes.outcome import Account, CannotTell, Mismatch, per_target
from smokehouse.run.protocol import Known

_TOOLKIT_LIBRARY = re.compile(
    r"/\S*/lib(?:cudart|cublas|cudnn|nccl|nvrtc|cusparse|cufft)\S*\.so\S*"
)


def _toolkit_outside_prefix() -> list[str]:
    mapped = _TOOLKIT_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace"))
    return sorted({path for path in mapped if not path.startswith(os.path.realpath(sys.prefix))})


def _load_alone(file: str, path: Path) -> list[str]:
    """Load in a fork: one library cannot mask another's missing need, or end the rest's turn."""
    with tempfile.TemporaryFile() as report:
        if (child := os.fork()) == 0:
            try:
                load_library("vllm", file, path)
                pickle.dump(_toolkit_outside_prefix(), report)
            except Mismatch as failure:
                note_cause(failure)
                pickle.dump(failure.account, report)
            finally:
                report.flush()
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        report.seek(0)
        answer = None if status else pickle.loads(report.read() or pickle.dumps(None))
    if answer is None:
        fix = "pin a vLLM that was built for this torch and this CPU."
        raise Mismatch(f"{death(status)} while loading {file}.", fix, Account(exit_status=status))
    if isinstance(answer, Account):
        raise Mismatch(answer.text, answer.fix)
    return list(answer)


def _too_new_for_this_cpu() -> list[str]:
    """A CPU build has a library for each ISA, and loading one for a better CPU is SIGILL."""
    if not libraries("cpu-avx2"):
        return []
    if machine.cpu_target() != "cpu-avx512":
        return [*libraries("cpu"), *libraries("cpu-avx512")]
    if "avx512_bf16" not in machine.cpu_features():
        return list(libraries("cpu"))
    return []


def _link_alone(file: str, path: Path) -> None:
    """The loader binds every symbol, as for `ldd -r`, and runs none of the library's code."""
    if not path.is_file():
        raise Mismatch(f"{file} is in the vllm wheel, but not in the image.", REBUILD)
    torch = Path(str(require("torch").__file__)).with_name("lib")
    environment = dict.fromkeys(("LD_TRACE_LOADED_OBJECTS", "LD_BIND_NOW", "LD_WARN"), "1")
    environment["LD_LIBRARY_PATH"] = f"{torch}:{os.environ.get('LD_LIBRARY_PATH', torch)}"
    done = subprocess.run(
        ["/lib64/ld-linux-x86-64.so.2", path],
        env=environment,
        capture_output=True,
        errors="replace",
    )
    unmet = re.findall(
        r"(\S+) => not found|undefined symbol: (?!_?Py)(\S+)", done.stdout + done.stderr
    )
    if unmet or done.returncode:
        lacking = ", ".join("".join(each) for each in unmet[:3]) or done.stderr.strip()
        fix = "pin a vLLM that was built for this torch, or add the library's package to `apt`."
        raise Mismatch(f"{file} does not link: {lacking}.", fix)


def run(known: Known) -> str:
    installed = libraries_of("vllm")
    if not installed:
        raise Mismatch("the vLLM wheel has no compiled extension.", "pin a wheel of a full build.")
    require("torch")
    if not known.capability:
        per_target()  # Whether SIGILL is the library's fault depends on the target.
    failures, outside = [], set()
    too_new = _too_new_for_this_cpu()
    for file, path in installed.items():
        try:
            if file in too_new:
                _link_alone(file, path)
            else:
                outside.update(_load_alone(file, path))
        except Mismatch as failure:
            failures.append(failure)
    if failures:
        causes = " ".join(map(str, failures[:3]))
        first = failures[0].account
        count = f"{len(failures)} of {len(installed)} extensions do not load"
        raise Mismatch(f"{count}: {causes}", first.fix, first)
    if outside and known.on_host:
        raise CannotTell(
            f"they load only with this machine's {', '.join(sorted(outside))}, which the image "
            "may lack. Smoke it in a container."
        )

    def listed(files: Iterable[str]) -> str:
        return ", ".join(module_name(file).removeprefix("vllm.") for file in files)

    if not too_new:
        return f"all {len(installed)} load: {listed(installed)}."
    loaded = listed(file for file in installed if file not in too_new)
    return f"these load: {loaded}. These link, and need a better CPU to load: {listed(too_new)}."
