"""What the entrypoint does for a server, done for the probes that go round it."""

from __future__ import annotations

from smokehouse.portable import baked, compat, machine
from smokehouse.run.protocol import Known, Probe, Serving


def uses_compat(known: Known, driver: machine.Driver) -> bool:
    rule = known.compat
    if not (rule and driver.gpus and compat.is_needed(rule, driver.cuda, known.capability)):
        return False
    own = [gpu for gpu in driver.gpus if gpu.capability == known.capability]
    return not any(compat.obstacle(rule, machine.host_driver(), gpu.name) for gpu in own)


def as_started(environment: dict[str, str], probe: Probe, known: Known) -> dict[str, str]:
    if isinstance(probe.expect, Serving) and probe.expect.entrypoint:  # It does all this by itself.
        return environment
    if known.compat and known.uses_compat:
        environment = compat.with_libraries(known.compat, environment)
    return baked.with_baked([known.capability], environment)
