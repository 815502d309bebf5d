"""The launch rung by itself, with no rung below it, on real wheels that are known to fail."""

import contextlib
from dataclasses import replace

import pytest

from smokehouse.audit.findings import Report
from smokehouse.hardware.targets import Target
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.read import read_matrix
from smokehouse.progress import Progress
from smokehouse.run.plan import Conditions, plan_for
from smokehouse.run.runners import run_plan
from smokehouse.run.runners.container import ContainerRunner

from fixtures.shipped import (
    LAST_CUDA_12,
    NEWEST,
    PACKAGES,
    ROOT,
    WITH_XFORMERS,
    broken_image,
    image_of,
    xformers_of_another_torch,
)


@pytest.fixture
def launch(engine, docker, tmp_path):
    """Gives the named checks, from the stack's image after `steps`."""

    def run(name, target, *checks, steps=None, promised=None, driver=None):
        image, target = image_of(name), Target(target)
        if steps:
            image = images.enter_context(broken_image(docker, name, steps, tmp_path))
        stack = next(each for each in read_matrix(ROOT / "matrix.yaml").stacks if each.name == name)
        stack = replace(
            stack,
            promises={promised: (target,)} if promised else {},
            drivers={target: driver} if driver else {},
        )
        conditions = Conditions(Report((), (), False), rungs=["launch"])
        plan = plan_for(stack, current_lock(stack), [target], conditions)
        names = [f"launch-{check}" for check in ("card", *checks)]
        plan = replace(plan, probes=tuple(probe for probe in plan.probes if probe.name in names))
        runner = ContainerRunner(engine, engine.image_id(image))
        _, *results = run_plan(runner, plan, name, Progress())[target.name].checks
        for check in results:
            print(check.name, check.outcome, check.detail, check.fix, sep=" | ")
        return results

    with contextlib.ExitStack() as images:
        yield run


def fails_with(check, *words):
    return check.outcome == "fail" and all(each in check.detail for each in words)


@pytest.mark.parametrize("stack", [NEWEST])
def test_a_card_that_the_wheels_dropped_is_refused_at_its_first_kernel(launch, stack):
    (model,) = launch(stack, "sm70", "llama-default-float16")
    assert fails_with(model, "no kernel image is available", "from torch", "the card is sm70")
    assert model.launches == 0


@pytest.mark.parametrize("stack", [NEWEST])
def test_ptx_needs_the_driver_that_can_compile_it(launch, stack):
    (old,), (new,) = (
        launch(stack, "sm120", "kernel-flash-attn", promised="flash-attn", driver=driver)
        for driver in ("580", "595")
    )
    assert fails_with(old, "unsupported toolchain", "only PTX 9.2", "_vllm_fa2_C")
    assert ("driver 595" in old.fix, new.outcome) == (True, "pass")


@pytest.mark.parametrize("stack", [NEWEST])
def test_a_kernel_without_a_reference_is_not_run(launch, stack):
    """FlashAttention 4, which no shipped cell takes by itself."""
    (model,) = launch(stack, "sm100", "llama-flash-attn-bfloat16", promised="flash-attn")
    assert (model.outcome, "only launched" in model.detail) == ("not-run", True)


@pytest.mark.parametrize("stack", [LAST_CUDA_12])
def test_a_cap_that_vllm_drops_on_blackwell_is_named(launch, stack):
    """It takes TensorRT-LLM's attention there, which has no such argument."""
    (model,) = launch(stack, "sm100", "gemma2-flashinfer-bfloat16", promised="flashinfer")
    assert (model.outcome, "no attn_logit_softcapping" in model.detail) == ("fail", True)


@pytest.mark.parametrize("stack", [WITH_XFORMERS])
def test_xformers_built_for_another_torch(launch, stack, tmp_path):
    checks, steps = (
        ("kernel-xformers", "llama-xformers-float16"),
        xformers_of_another_torch(tmp_path),
    )
    kernel, model = launch(stack, "sm80", *checks, steps=steps, promised="xformers")
    assert (kernel.outcome, "built for another torch" in kernel.fix) == ("fail", True)
    assert fails_with(model, "XFORMERS_AVAILABLE")


@pytest.mark.parametrize("stack", [WITH_XFORMERS])
def test_xformers_cannot_decode_on_turing(launch, stack):
    (model,) = launch(stack, "sm75", "llama-xformers-float16", promised="xformers")
    assert fails_with(model, "No operator found for `memory_efficient_attention_forward`")


@pytest.mark.parametrize("stack", [WITH_XFORMERS])
def test_varlen_fwd_missing(launch, stack):
    """The library loads, and registers the op under another name."""
    rename = r"s/varlen_fwd\([(\x00]\)/varlen_old\1/g"
    steps = f"RUN LC_ALL=C sed -i '{rename}' {PACKAGES}/vllm/vllm_flash_attn/_vllm_fa2_C.*"
    checks = launch(stack, "sm80", "llama-default-float16", "serving", steps=steps)
    error = "'_vllm_fa2_C' object has no attribute 'varlen_fwd'"
    assert [fails_with(check, error) for check in checks] == [True, True]


@pytest.mark.parametrize("stack", [WITH_XFORMERS])
def test_flash_attentions_library_missing(launch, stack):
    steps = f"RUN rm {PACKAGES}/vllm/vllm_flash_attn/_vllm_fa2_C.*"
    checks = launch(stack, "sm80", "llama-default-float16", "serving", steps=steps)
    assert [fails_with(check, "_vllm_fa2_C") for check in checks] == [True, True]


@pytest.mark.parametrize("stack", [WITH_XFORMERS])
def test_flashinfer_forced_and_absent(launch, stack):
    steps = f"RUN rm -r {PACKAGES}/flashinfer {PACKAGES}/flashinfer_python-*"
    steps += "\nENV VLLM_ATTENTION_BACKEND=FLASHINFER SMOKEHOUSE_PREFLIGHT=off"
    checks = launch(stack, "sm80", "llama-default-float16", "serving", steps=steps)
    assert [fails_with(check, "flashinfer module was not found") for check in checks] == [
        True,
        True,
    ]


@pytest.mark.parametrize("stack", [WITH_XFORMERS])
def test_flash_attention_forced_on_turing(launch, stack):
    checks = ("kernel-flash-attn", "llama-flash-attn-float16")
    kernel, model = launch(stack, "sm75", *checks, promised="flash-attn")
    assert fails_with(kernel, "FlashAttention only supports Ampere GPUs or newer")
    assert fails_with(model, "compute capability not supported")
