"""What the entrypoint does for a server, done for the probes that go round it."""

from __future__ import annotations

from typing import Any

from . import baked, compat, machine


def uses_compat(expect: dict[str, Any], driver: machine.Driver) -> bool:
    rule = expect.get("compat")
    if not (rule and driver.gpus and compat.is_needed(rule, driver.cuda, expect["capability"])):
        return False
    own = [gpu for gpu in driver.gpus if gpu.capability == expect["capability"]]
    return not any(compat.obstacle(rule, machine.host_driver(), gpu.name) for gpu in own)


def as_started(environment: dict[str, str], expect: dict[str, Any]) -> dict[str, str]:
    if expect.get("entrypoint"):  # It must do all this by itself.
        return environment
    if expect.get("uses_compat"):
        environment = compat.with_libraries(expect["compat"], environment)
    return baked.with_baked([expect["capability"]], environment)
