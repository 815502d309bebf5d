"""The forward rung's verdicts on what is, and is not, the image's fault. No engine is needed."""

import pytest

from smokehouse.engines.vllm.probes.forward.model import is_refusal
from smokehouse.hardware.systems import System
from smokehouse.hardware.targets import Target
from smokehouse.lock.lockfile import current_lock
from smokehouse.portable import machine
from smokehouse.probes.forward import hardware
from smokehouse.probes.outcome import NotRun
from smokehouse.run.plan import Environment, plan_for

from fixtures.evidence import stack_of


@pytest.mark.parametrize(
    ("error", "counts"),
    [
        (ValueError("XFormers does not support attention logits soft capping."), True),
        (NotImplementedError("FlexAttention does not support logits soft cap yet."), True),
        (ValueError("Attention logits soft-capping is not supported."), True),
        (
            ValueError("No valid attention backend found. Reasons: {A: [dtype not supported]}."),
            True,
        ),
        (TypeError("forward() got an unexpected keyword argument 'soft_cap'"), False),
        (AttributeError("'Config' object has no attribute 'attn_logit_softcapping'"), False),
        (RuntimeError("CUDA error in flash_fwd_softcap: an illegal memory access"), False),
        (ValueError("No valid attention backend found. Reasons: {A: [ImportError]}."), False),
        (ValueError("Reasons: {A: [dtype not supported], B: [ImportError]}."), False),
    ],
)
def test_only_a_deliberate_refusal_of_gemma_is_a_limit(error, counts):
    assert is_refusal(error) == counts


@pytest.mark.parametrize(
    ("settings", "audited", "cuda", "runs"),
    [
        ({}, "580.65.06", 12080, False),
        ({}, "580.65.06", 13000, True),
        ({}, "570.26", 12040, False),  # for the PTX of its kernels
        ({"cuda": "13.0"}, None, 12080, False),
        ({"cuda": "13.0"}, "520.61.05", 12080, False),
        ({"driver": "550"}, "570.26", 12040, True),  # The matrix promises this very driver.
    ],
)
def test_a_driver_that_is_too_old_is_the_machines_fault(
    project, publish, monkeypatch, settings, audited, cuda, runs
):
    publish("vllm", "1.0")
    project.locked(**settings)
    stack, environment = stack_of(project), Environment(System(), oldest_drivers={"sm80": audited})
    expect = plan_for(stack, current_lock(stack), [Target("sm80")], environment)["targets"]["sm80"]
    driver = machine.Driver(cuda, [machine.Gpu(0, "A100", 80)], "")
    monkeypatch.setattr(machine, "ask_driver", lambda: driver)
    if runs:
        assert hardware.run(expect).found["hardware"]["name"] == "A100"
    else:
        with pytest.raises(NotRun, match=r"needs driver 5[78]0.* runs CUDA up to 12"):
            hardware.run(expect)
