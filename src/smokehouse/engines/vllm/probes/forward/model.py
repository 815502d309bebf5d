"""A tiny model through `vllm.LLM`, with one backend and one dtype."""

from __future__ import annotations

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from smokehouse.engines.vllm.probes.forward import worker
from smokehouse.engines.vllm.probes.forward.kernels import declines_soft_cap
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
from smokehouse.probes.outcome import Account, Mismatch, doing
from smokehouse.run.protocol import Known, TinyModel

# Small enough to share a card, and the same for `vllm serve`.
ENGINE = {"max_model_len": tiny_models.MAX_LENGTH, "max_num_seqs": 8, "skip_tokenizer_init": True}
ON_GPU = {"gpu_memory_utilization": 0.3}
CPU_CACHE = {"VLLM_CPU_KVCACHE_SPACE": "1"}  # GiB; the default is most of the machine's memory


def engine_arguments(vllm: Any, folder: Path, tiny: TinyModel, known: Known) -> dict[str, Any]:
    arguments = {"model": str(folder), "dtype": tiny.dtype, "enforce_eager": True, **ENGINE}
    arguments |= ON_GPU if known.capability else {}
    arguments["worker_extension_cls"] = f"{worker.__name__}.{worker.Witness.__name__}"
    wanted = spelling_of(tiny.backend) if tiny.backend else imposed_backend(known)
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


def _confirm_backend(reported: list[str], tiny: TinyModel, known: Known) -> str:
    ran = " and ".join(map(our_name, reported))
    # The audit only guesses the default, and the selector gave the one for float16.
    is_free = known.capability and (tiny.dtype == "float32" or not known.is_selected)
    wanted = tiny.backend or (None if is_free else known.backend)
    if not ran or wanted not in (None, ran):
        cause = f"{wanted or 'a backend'} was to run, but vLLM ran {ran or 'none that it names'}."
        raise Mismatch(cause, "read the log for why vLLM passed over it.")
    return ran


def _without_kernel_store(backend: str, known: Known) -> str | None:
    """From sm90 on, vLLM prefers kernels that FlashInfer downloads, if it can reach them."""
    if backend != "flashinfer" or known.capability < 90:
        return None
    reaches = getattr(optional_module("flashinfer-helpers"), "has_nvidia_artifactory", None)
    if not reaches or reaches():
        return None
    return (
        "with no network, FlashInfer ran its own kernels. Where NVIDIA's kernel store is in reach, "
        "vLLM may download others, which were not tried."
    )


def run(known: Known, tiny: TinyModel) -> Account:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that errors and stacks are ours
    os.environ.update({} if known.capability else CPU_CACHE)
    model, folder = tiny_models.make_model(tiny.kind), Path(tempfile.mkdtemp())
    model.write(folder)
    vllm, subject = require("vllm"), f"{tiny.kind} in {tiny.dtype}"
    doing(f"loading {subject}")
    try:
        engine = vllm.LLM(**engine_arguments(vllm, folder, tiny, known))
        doing(f"generating with {subject}")
        completions = _complete(vllm, engine)  # A kernel may refuse only when it is called.
    except Exception as error:
        declines = tiny.kind == "gemma2" and declines_soft_cap(error, tiny.dtype, known)
        facts = Account(declines_soft_cap=declines)
        raise Mismatch(f"{subject} does not run.", None, facts) from error
    report = engine.collective_rpc(worker.Witness.smokehouse_report.__name__)[0]
    ran = backend = _confirm_backend(report["backends"], tiny, known)
    if not known.capability:
        ran += f" ({worker.check_library(report['libraries'], known.target)})"
    judged = tiny_models.judge(
        f"{subject} on {ran}", model, completions, tiny.dtype, bool(known.capability)
    )
    return replace(judged, limit=_without_kernel_store(backend, known), backend=backend)
