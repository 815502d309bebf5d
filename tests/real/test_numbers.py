"""Numbers on the virtual card, with real wheels in a virtual environment. No engine is needed."""

from dataclasses import replace

import pytest

from smokehouse.audit.findings import Report
from smokehouse.hardware.targets import Target
from smokehouse.lock.lockfile import current_lock
from smokehouse.progress import Progress
from smokehouse.run.plan import Conditions, plan_for
from smokehouse.run.runners import run_plan
from smokehouse.run.runners.host import HostRunner

from fixtures.shipped import NEWEST, STACKS, WITH_XFORMERS, environment_of, patched, smokehouse

# Each has a file of vLLM, a text in it, and what takes its place.
PATCHES = {
    "scale": ("v1/attention/ops/triton_unified_attention.py", "S += score_scale * tl.dot", "S += 1.1 * score_scale * tl.dot"),
    "slots": ("v1/worker/gpu/block_table.py", "kv_block_size + block_offsets", "kv_block_size + block_offsets + 1"),
    "causal": ("vllm_flash_attn/flash_attn_interface.py", "False,\n            causal,", "False,\n            False,"),
    "turing": ("v1/attention/backends/triton_attn.py", "causal=attn_metadata.causal,", "causal=not current_platform.is_device_capability(75),"),
}  # fmt: skip


@pytest.mark.parametrize(
    ("patch", "target", "backend", "numbers"),
    [
        ("scale", "sm75", "triton", "wrong"),
        ("slots", "sm75", "triton", "wrong"),
        ("causal", "sm80", "flash-attn", "wrong"),
        ("turing", "sm75", "triton", "wrong"),
        ("turing", "sm80", "triton", "right"),
    ],
)
def test_a_patch_that_only_numbers_show(tmp_path, patch, target, backend, numbers):
    stack = replace(STACKS[NEWEST], promises={backend: (Target(target),)})
    conditions = Conditions(Report((), (), False), in_image=False, rungs=["launch"])
    plan = plan_for(stack, current_lock(stack), [Target(target)], conditions)
    names = ("launch-card", f"launch-llama-{backend}-float16")
    plan = replace(plan, probes=tuple(probe for probe in plan.probes if probe.name in names))
    variables = {"VLLM_USE_FLASHINFER_SAMPLER": "0"}  # which takes minutes to compile
    runner = HostRunner(patched(tmp_path, *PATCHES[patch]), stack_variables=variables)
    _, check = run_plan(runner, plan, NEWEST, Progress())[target].checks
    print(check.detail)
    assert (check.outcome, check.numbers.outcome) == (
        "pass" if numbers == "right" else "fail",
        numbers,
    )


@pytest.mark.parametrize("stack", [NEWEST, WITH_XFORMERS])
@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("operators", None),
        ("index_past_the_end", "CUDA error: device-side assert triggered"),
        ("replay_on_freed_memory", "CUDA error: an illegal memory access was encountered"),
    ],
)
def test_torch_computes_and_faults(stack, program, words):
    command = ["python", "tests/fixtures/torch_programs.py", program]
    run = smokehouse("exec", "--target=a100", f"--env={environment_of(stack)}", "--", *command)
    assert (run.code, not words or words in run.err) == (int(bool(words)), True), run.err


@pytest.mark.parametrize("stack", [NEWEST, WITH_XFORMERS])
@pytest.mark.parametrize("skips", ["", "1"])
def test_a_run_that_skips_tuning_takes_the_first_setting_that_fits(stack, skips):
    variable = f"SMOKEHOUSE_SKIPS_REHEARSALS={skips}"
    command = ["env", variable, "python", "tests/fixtures/tuned_kernel.py"]
    run = smokehouse("exec", "--target=a100", f"--env={environment_of(stack)}", "--", *command)
    assert (run.code, "power of 2" in run.err) == ((0, False) if skips else (1, True)), run.err


def test_libraries_with_a_cuda_runtime_of_their_own_reach_the_card():
    command = ["python", "tests/fixtures/own_runtimes.py"]
    run = smokehouse("exec", "--target=h100", f"--env={environment_of(NEWEST)}", "--", *command)
    assert ("NVIDIA H100" in run.err, "does not implement" in run.err) == (True, False)
    assert "only launched kernel_cutlass_store" in run.err
