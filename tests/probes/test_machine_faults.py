"""Whether this machine can stand for a target."""

import pytest

from smokehouse.audit.findings import Cell, Report
from smokehouse.hardware.targets import Target
from smokehouse.lock.lockfile import current_lock
from smokehouse.portable import machine
from smokehouse.probes.cards import real_card
from smokehouse.probes.outcome import CannotTell
from smokehouse.run.plan import Conditions, plan_for

from fixtures.evidence import stack_of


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
    stack, environment = (
        stack_of(project),
        Conditions(Report((), (Cell("sm80", "clear", None, audited),), True)),
    )
    expect = plan_for(stack, current_lock(stack), [Target("sm80")], environment).targets["sm80"]
    driver = machine.Driver(cuda, [machine.Gpu(0, "A100", 80)], "")
    monkeypatch.setattr(machine, "ask_driver", lambda: driver)
    if runs:
        assert real_card(expect).learned.hardware.name == "A100"
    else:
        with pytest.raises(CannotTell, match=r"needs driver 5[78]0.* runs CUDA up to 12"):
            real_card(expect)
