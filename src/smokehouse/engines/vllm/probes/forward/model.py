"""A tiny model through `vllm.LLM`, with one backend and one dtype."""

from __future__ import annotations

import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from smokehouse.engines.vllm.probes.forward import worker
from smokehouse.engines.vllm.probes.forward.server_log import telling
from smokehouse.engines.vllm.probes.installed_vllm import (
    imposed_backend,
    layout,
    optional_module,
    our_name,
    spelling_of,
)
from smokehouse.probes.forward import tiny_models
from smokehouse.probes.forward.tiny_models import Completion
from smokehouse.probes.installed import require
from smokehouse.probes.outcome import Failed, Seen, as_raised, diagnose, doing, root_cause

# Small enough to share a card, and the same for `vllm serve`.
ENGINE = {"max_model_len": tiny_models.MAX_LENGTH, "max_num_seqs": 8, "skip_tokenizer_init": True}
ON_GPU = {"gpu_memory_utilization": 0.3}
CPU_CACHE = {"VLLM_CPU_KVCACHE_SPACE": "1"}  # GiB; the default is most of the machine's memory
_DELIBERATE = (ValueError, NotImplementedError, RuntimeError, AssertionError)
_REFUSAL = re.compile(
    r"not support\w*\b[^.]{0,60}(soft.?cap|float)|(soft.?cap\w*|dtype)[^.]{0,20} not supported",
    re.I,
)
# The selector gives a reason for each backend, and a broken one is no refusal.
_FAULT = re.compile(r"ImportError|ModuleNotFoundError|undefined symbol")


def is_refusal(error: BaseException) -> bool:
    """Whether vLLM says that it cannot do what Gemma-2 needs, as against failing while it tries."""
    text = " ".join(str(error).split())
    return (
        isinstance(error, _DELIBERATE) and bool(_REFUSAL.search(text)) and not _FAULT.search(text)
    )


def engine_arguments(vllm: Any, folder: Path, expect: dict[str, Any]) -> dict[str, Any]:
    arguments = {"model": str(folder), "dtype": expect["dtype"], "enforce_eager": True, **ENGINE}
    arguments |= ON_GPU if expect["capability"] else {}
    arguments["worker_extension_cls"] = f"{worker.__name__}.{worker.Witness.__name__}"
    wanted = spelling_of(expect["wanted"]) if expect["wanted"] else imposed_backend(expect)
    variable = layout()["variables"]["backend"]
    if wanted and "attention_backend" in vllm.EngineArgs.__dataclass_fields__:
        os.environ.pop(variable, None)
        arguments["attention_backend"] = wanted
    elif wanted:
        os.environ[variable] = wanted
    return arguments


def sampling(vllm: Any) -> Any:
    return vllm.SamplingParams(
        temperature=0,
        max_tokens=tiny_models.NEW_TOKENS,
        logprobs=tiny_models.TOP,
        ignore_eos=True,
        detokenize=False,
    )


def _complete(vllm: Any, engine: Any) -> list[Completion]:
    prompts = tiny_models.prompts()
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    completions = []
    for prompt, result in zip(prompts, engine.generate(requests, sampling(vllm), use_tqdm=False)):
        output = result.outputs[0]
        top = [{token: each.logprob for token, each in step.items()} for step in output.logprobs]
        completions.append(Completion(prompt, list(output.token_ids), top))
    return completions if len(completions) == len(prompts) else []


def _confirm_backend(reported: list[str], expect: dict[str, Any]) -> str:
    ran = " and ".join(map(our_name, reported))
    # The audit only guesses the default, and the selector gave the one for float16.
    is_free = expect["capability"] and (expect["dtype"] == "float32" or "selected" not in expect)
    wanted = expect["wanted"] or (None if is_free else expect["backend"])
    if not ran or wanted not in (None, ran):
        cause = f"{wanted or 'a backend'} was to run, but vLLM ran {ran or 'none that it names'}."
        raise Failed(cause, "read the log for why vLLM passed over it.")
    return ran


def _without_kernel_store(backend: str, expect: dict[str, Any]) -> str | None:
    """From sm90 on, vLLM prefers kernels that FlashInfer downloads, if it can reach them."""
    if backend != "flashinfer" or expect["capability"] < 90:
        return None
    reaches = getattr(optional_module("flashinfer-helpers"), "has_nvidia_artifactory", None)
    if not reaches or reaches():
        return None
    return (
        "with no network, FlashInfer ran its own kernels. Where NVIDIA's kernel store is in reach, "
        "vLLM may download others, which were not tried."
    )


def _errors_to_come() -> list[str]:
    """vLLM logs why a library did not load, goes on, and later fails in words that hide it."""
    messages: list[str] = []
    listener = logging.Handler(logging.ERROR)
    listener.emit = lambda record: messages.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("vllm").addHandler(listener)
    return messages


def run(expect: dict[str, Any]) -> Seen:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that errors and stacks are ours
    os.environ.update({} if expect["capability"] else CPU_CACHE)
    model, folder = tiny_models.make_model(expect["kind"]), Path(tempfile.mkdtemp())
    model.write(folder)
    vllm = require("vllm", "vllm")
    subject = f"{expect['kind']} in {expect['dtype']}"
    logged = _errors_to_come()
    doing(f"loading {subject}")
    try:
        engine = vllm.LLM(**engine_arguments(vllm, folder, expect))
        doing(f"generating with {subject}")
        completions = _complete(vllm, engine)  # A kernel may refuse only when it is called.
    except Exception as error:
        if expect["kind"] != "gemma2" or not is_refusal(root_cause(error)):
            raised = as_raised(root_cause(error))
            raise diagnose(raised, "the stack", "vllm", telling(logged)) from error
        reason = " ".join(str(root_cause(error)).split())[:500]
        refusal = f"vLLM refuses soft-capping ({subject}, {expect['wanted'] or 'any backend'})"
        if "soft-capping" in expect["features"]:
            fix = "take soft-capping out of `features`, or choose another backend."
            raise Failed(f"{refusal}: {reason}", fix) from error
        return Seen(f"not promised, and refused: {reason}", limit=f"{refusal}.")
    report = engine.collective_rpc(worker.Witness.smokehouse_report.__name__)[0]
    ran = backend = _confirm_backend(report["backends"], expect)
    if not expect["capability"]:
        ran += f" ({worker.check_library(report['libraries'], expect['target'])})"
    verdict = tiny_models.verdict_on(f"{subject} on {ran}", model, completions, expect)
    return Seen(verdict, limit=_without_kernel_store(backend, expect), backend=backend)
