"""A checksum of what the matrix and the lock ask of a cell. Results store it as `asked`.

What only some checks depend on, a model's files and a probe's revision, is stored with the check.
"""

import hashlib
import json

from smokehouse.hardware.targets import Target
from smokehouse.lock.dates import today
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack


def expectations_checksum(stack: Stack, lock: Lock, target: Target) -> str:
    def applies(targets: list[str]) -> bool:
        return not targets or target.name in targets

    asked = {
        "lock": lock.checksum,
        "cuda": stack.cuda,
        "env": stack.env,
        "promised": sorted(stack.promised_on(target)),
        "features": sorted(stack.features),
        "driver": stack.drivers.get(target),
        "models": {
            name: model.model_dump(exclude={"path", "hub", "targets"})
            for name, model in stack.models.items()
            if applies(model.targets)
        },
        "waived": sorted(
            (waiver.rule, waiver.package)
            for waiver in stack.waivers
            if applies(waiver.targets) and waiver.until >= today()
        ),
    }
    # Unset ones are left out, so that a setting added in a later release voids no evidence.
    text = json.dumps({key: value for key, value in asked.items() if value}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
