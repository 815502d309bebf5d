"""The user's model, served with the user's arguments and with no weights."""

from __future__ import annotations

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from smokehouse.engines.vllm.probes.forward.conversation import converse_with_any_model
from smokehouse.engines.vllm.probes.forward.server import Server
from smokehouse.engines.vllm.probes.forward.startup import GIB, Startup
from smokehouse.engines.vllm.probes.installed_vllm import layout, our_name, sources_of, spelling_of
from smokehouse.probes.forward.model_folder import ModelFolder, write_model_folder
from smokehouse.probes.outcome import Failed, NotRun, Seen

# What the server lacks here and would have in production, by what it then says.
_LACKS = {
    r"outgoing traffic has been disabled|[Oo]ffline ?[Mm]ode|couldn't connect to|Invalid repository"
    r"|error downloading or loading vocab|name resolution|Network is unreachable": (
        "it wants to download something, and a run has no network"
    ),
    r"Cannot find any model weights|No such file.*\.(safetensors|bin|gguf)": (
        "it cannot start without its weights"
    ),
}
_OF_ITS_TOKENIZER = r"(?i)processor|tokeniz|placeholder|special token|vocab"
_OF_THE_SYSTEM = {
    r"[Cc]ould not find nvcc|nvcc: (command )?not found|No such file.*nvcc": "nvcc",
    r"\.h: No such file|cannot find -l": "a header or a library",
    r"Failed to find C compiler|InvalidCxxCompiler|[gc]\+\+: (command )?not found": "g++",
    r"needs lib(?!cu(?!rl)|nv|nccl|torch|c10)\S+\.so|Could not load libtorchcodec": "a library",
}


def _command(expect: dict[str, Any]) -> list[str]:
    if expect["entrypoint"]:
        return list(expect["entrypoint"])
    folders = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    if not (program := shutil.which("vllm", path=folders)):
        raise NotRun("the stack has no `vllm` command, which came with vLLM 0.5.3.")
    return [program, "serve"]


def _force_backend(backend: str | None) -> list[str]:
    """Later releases dropped the variable for a flag."""
    if not backend:
        return []
    if any(b'"--attention-backend"' in p.read_bytes() for p in sources_of("arguments").values()):
        return [f"--attention-backend={spelling_of(backend)}"]
    os.environ[layout()["variables"]["backend"]] = spelling_of(backend)
    return []


def _excuse(failure: Failed, model: ModelFolder, expect: dict[str, Any]) -> str | None:
    """Why the failure says nothing of production."""
    text = str(failure)
    for pattern, reason in _LACKS.items():
        if re.search(pattern, text):
            return reason
    is_multimodal = any(key in model.config for key in ("vision_config", "audio_config"))
    if is_multimodal and not model.has_processor and re.search(_OF_ITS_TOKENIZER, text):
        return "it needs the model's own tokenizer and processor, which are not among its files"
    for pattern, lacking in _OF_THE_SYSTEM.items():
        if (expect["on_host"] or expect.get("is_on_host")) and re.search(pattern, text):
            return f"this machine lacks {lacking} that the stack needs"
    return None


def _narrow_fit(startup: Startup, cards: int) -> str | None:
    lost, surely = startup.margin(cards), startup.sure_tokens(cards)
    if surely is None or surely >= (startup.context or 0):
        return None
    return (
        f"a context of {startup.context:,} fits only if a real card spends less than "
        f"{lost / GIB:g} GiB on what the virtual one cannot see. {surely:,} fits with that allowed."
    )


def run(expect: dict[str, Any]) -> Seen:
    own = expect.get("model")
    model = write_model_folder(own and Path(own["folder"]))
    os.environ.update(layout()["variables"]["patient"])
    if expect.get("on_virtual_card") and expect["gpus"] > 1:
        os.environ.update(layout()["variables"]["without-multicast"])
    given = [word.replace("@PROBES@", str(Path.cwd())) for word in expect["args"]]
    arguments = [*given, *_force_backend(expect.get("forced")), "--load-format=dummy"]
    server = Server([*_command(expect), str(model.folder), *arguments], bool(expect["capability"]))
    try:
        server.wait_until_ready()
        answered = converse_with_any_model(server, model)
        server.stop()
    except Failed as failure:
        if excuse := _excuse(failure, model, expect):
            raise NotRun(f"{excuse}: {failure}") from failure
        raise
    startup = server.startup
    limit = _narrow_fit(startup, expect["gpus"]) if expect.get("on_virtual_card") else None
    detail = " ".join([answered, "Its weights were not read.", *model.remarks])
    backend = startup.backend and our_name(startup.backend)
    return Seen(detail, limit=limit, backend=backend)
