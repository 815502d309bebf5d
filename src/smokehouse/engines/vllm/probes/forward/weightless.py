"""The user's model, served with the user's arguments and with no weights."""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from smokehouse.engines.vllm.probes.forward.conversation import converse_with_any_model
from smokehouse.engines.vllm.probes.forward.server import Server
from smokehouse.engines.vllm.probes.installed_vllm import layout, our_name, sources_of, spelling_of
from smokehouse.probes.forward.model_folder import write_model_folder
from smokehouse.probes.installed import require
from smokehouse.probes.outcome import Account, CannotTell, Mismatch
from smokehouse.run.protocol import SHIPPED_FILES, Known, Serving


def _command(serving: Serving) -> list[str]:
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


def _import_loader(load_format: str) -> None:
    """No weights are loaded here, but production would need the package that loads them."""
    module = layout()["load-formats"].get(load_format.lower())
    if module is None:
        raise CannotTell(f"it is not known what --load-format {load_format} needs.")
    try:
        if module:
            require(module)
    except Mismatch as failure:
        raise Mismatch(f"--load-format {load_format} needs {module}.") from failure


def run(known: Known, serving: Serving) -> Account:
    model = write_model_folder(Path(serving.model.folder) if serving.model else None)
    _import_loader(serving.load_format or "auto")
    os.environ.update(layout()["variables"]["patient"])
    if known.on_virtual_card and known.card and known.card.count > 1:
        os.environ.update(layout()["variables"]["without-multicast"])
    given = [word.replace(SHIPPED_FILES, str(Path.cwd())) for word in serving.arguments]
    arguments = [*given, *_force_backend(serving.backend), "--load-format=dummy"]
    server = Server([*_command(serving), str(model.folder), *arguments], known, serving.api_key)
    try:
        server.wait_until_ready()
        answered = converse_with_any_model(server, model, arguments)
        server.stop()
    except Mismatch as failure:
        failure.account = replace(failure.account, lacks_processor=model.lacks_processor)
        raise
    startup = server.startup
    text = " ".join([answered, "Its weights were not read.", *model.remarks])
    return Account(text, backend=startup.backend and our_name(startup.backend), startup=startup)
