"""The checks that have passed or failed so far, so that an interrupted run need not repeat them.

A run that ends forgets them, since a later one is asked for new evidence.
"""

import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from smokehouse.credentials import redact
from smokehouse.files import cache_folder, checksum_of, code_version, write_bytes
from smokehouse.run.protocol import Observation, Plan, Probe

OBSERVATION = TypeAdapter(Observation)
_OLDEST = 24 * 3600  # seconds


@dataclass(frozen=True)
class Journal:
    keys: Mapping[str, object]  # for each target, all that its checks depend on but their files

    def _folder(self, target: str) -> Path:
        key = checksum_of(self.keys[target], code_version("**/*.py", "**/*.toml", "**/*.[ch]"))
        return cache_folder() / "runs" / key[:32]

    def _file(self, target: str, probe: Probe) -> Path:
        states = {name: Path(path).stat() for name, path in probe.attached.items()}
        files = [(name, state.st_size, state.st_ctime_ns) for name, state in states.items()]
        return self._folder(target) / f"{checksum_of(probe.name, files)[:32]}.json"

    def keep(self, probe: Probe, seen: Observation) -> None:
        """Not on real hardware, where the card and the weights may be others by the next run."""
        for target in seen.targets if probe.rung != "forward" else ():
            own = replace(seen, targets=(target,), log=seen.log and redact(seen.log))
            write_bytes(self._file(target, probe), OBSERVATION.dump_json(own))

    def answered(self, plan: Plan) -> dict[tuple[str, str], Observation]:
        found = {}
        for probe in plan.probes:
            for target in [probe.target] if probe.target else plan.targets:
                with suppress(OSError, ValueError):  # One that is absent or damaged runs again.
                    file = self._file(target, probe)
                    if time.time() - file.stat().st_mtime < _OLDEST:
                        found[target, probe.name] = OBSERVATION.validate_json(file.read_bytes())
        return found

    def forget(self) -> None:
        for target in self.keys:
            shutil.rmtree(self._folder(target), ignore_errors=True)
