"""The user's model at its full size, with the user's arguments and with zeros for weights."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

from smokehouse.engines.vllm.probes.forward.arguments import command_of, prepare, skips_rehearsals
from smokehouse.engines.vllm.probes.forward.conversation import converse_with_any_model
from smokehouse.engines.vllm.probes.forward.parsers import flags_for_parsers
from smokehouse.engines.vllm.probes.forward.server import Server
from smokehouse.engines.vllm.probes.installed_vllm import layout, our_name
from smokehouse.portable.model_files import SAFETENSORS, are_small, tensors_of, weights_in
from smokehouse.probes.forward.model_folder import headers_in, write_model_folder
from smokehouse.probes.installed import require
from smokehouse.probes.outcome import Account, CannotTell, Mismatch
from smokehouse.run.protocol import Known, Serving
from smokehouse.virtual_gpu import log as card_log

# They would read the files' bytes themselves, or files of another layout.
_OF_READING = ("--safetensors-load-strategy",)
_READ_ANY_CHECKPOINT = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer")


def _import_loader(load_format: str) -> None:
    """No weights are loaded here, but production would need the package that loads them."""
    module = layout()["load-formats"].get(load_format)
    if module is None:
        raise CannotTell(f"it is not known what --load-format {load_format} needs.")
    try:
        if module:
            require(module)
    except Mismatch as failure:
        raise Mismatch(f"--load-format {load_format} needs {module}.") from failure


def _of_the_checkpoint(headers: dict[str, bytes]) -> str:
    if not headers:
        return "No checkpoint was read."
    count = sum(
        len(tensors_of(each)) for name, each in headers.items() if name.endswith(SAFETENSORS)
    )
    return f"Its loader took the checkpoint's {count:,} tensors, by their names, shapes and types."


def _warming_up(known: Known) -> contextlib.AbstractContextManager[None]:
    if known.on_virtual_card and known.cuts_warm_up:
        return card_log.warming_up(Path(os.environ[card_log.VARIABLE]))
    return contextlib.nullcontext()


def run(known: Known, serving: Serving) -> Account:
    source = Path(serving.model.folder) if serving.model else None
    load_format = (serving.load_format or "auto").lower()
    _import_loader(load_format)
    # Only a virtual card reads a header as a whole file.
    reads_headers = known.on_virtual_card and load_format in _READ_ANY_CHECKPOINT
    headers = headers_in(source) if source and reads_headers else {}
    model = write_model_folder(source, headers)
    arguments = prepare(known, serving).without(*_OF_READING)
    ours = [*flags_for_parsers(arguments), f"--load-format={'auto' if headers else 'dummy'}"]
    os.environ[card_log.WEIGHTLESS] = "1"
    command = [*command_of(serving), str(model.folder), *arguments.words, *ours]
    try:
        with _warming_up(known):
            server = Server(command, known, serving.api_key)
            server.wait_until_ready()
        answered = converse_with_any_model(server, model, arguments, serving.requests)
        page_size = re.search(rb'[{,]block_size="(\d+)"', server.answer("/metrics", "/metrics"))
        server.stop()
    except Mismatch as failure:
        failure.account = replace(
            failure.account, lacks_processor=model.lacks_processor, is_weightless=True
        )
        raise
    startup = replace(server.startup, page_size=int(page_size[1]) if page_size else None)
    remarks = list(model.remarks)
    if skips_rehearsals(known, serving):
        remarks.append(
            "Kernels that only tuning or other sizes of batch would take were not tried."
        )
    if source and serving.model and serving.model.expected and not are_small(weights_in(source)):
        remarks.append("Its `expect` was not judged, which takes weights of at most 1 GiB.")
    return Account(
        " ".join([answered, _of_the_checkpoint(headers), *remarks]),
        backend=startup.backend and our_name(startup.backend),
        startup=startup,
        is_weightless=True,
    )
