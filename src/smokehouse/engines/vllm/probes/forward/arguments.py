"""The command and the variables that start a user's model."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from smokehouse.engines.vllm.probes.installed_vllm import layout, sources_of, spelling_of
from smokehouse.portable.flags import Flags
from smokehouse.probes.outcome import CannotTell
from smokehouse.run.protocol import SHIPPED_FILES, Known, Serving


def command_of(serving: Serving) -> list[str]:
    if serving.entrypoint:
        return list(serving.entrypoint)
    folders = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    if not (program := shutil.which("vllm", path=folders)):
        raise CannotTell("the stack has no `vllm` command, which came with vLLM 0.5.3.")
    return [program, "serve"]


def _force_backend(backend: str | None) -> list[str]:
    """Later releases dropped the variable for a flag."""
    if not backend:
        return []
    if any(b'"--attention-backend"' in p.read_bytes() for p in sources_of("arguments").values()):
        return [f"--attention-backend={spelling_of(backend)}"]
    os.environ[layout()["variables"]["backend"]] = spelling_of(backend)
    return []


def skips_rehearsals(known: Known, serving: Serving) -> bool:
    """Not if the server is told to fail on a kernel that it has not compiled beforehand."""
    is_strict = Flags(serving.arguments).get("--jit-monitor-mode") == "error"
    return known.on_virtual_card and not (known.compiles_whole or is_strict)


def prepare(known: Known, serving: Serving) -> Flags:
    """Sets the server's variables, and gives its arguments."""
    # A server may be told to refuse any variable that it does not know.
    settings = "".join(path.read_text("utf-8") for path in sources_of("settings").values())
    patient = layout()["variables"]["patient"]
    os.environ.update({name: value for name, value in patient.items() if name in settings})
    if skips_rehearsals(known, serving):
        os.environ.update(layout()["variables"]["without-rehearsals"] | os.environ)
    if known.on_virtual_card and known.card and known.card.count > 1:
        os.environ.update(layout()["variables"]["without-multicast"])
    given = [word.replace(SHIPPED_FILES, str(Path.cwd())) for word in serving.arguments]
    return Flags((*given, *_force_backend(serving.backend)))
