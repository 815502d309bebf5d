"""The launch rung beside its plain form: a fresh process for each check, and nothing kept.

    python scripts/bench_launch.py [TARGET]

It needs an engine that has the stack's image. Each variant runs once.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

from smokehouse.hardware.targets import Target
from smokehouse.image.build import local_name
from smokehouse.matrix.read import read_matrix
from smokehouse.oci.engine import Engine
from smokehouse.progress import Progress
from smokehouse.run.runners import card_of, compiled_entry, run_plan
from smokehouse.run.runners.container import ContainerRunner
from smokehouse.smoke.calibrate import built_in_plan
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources

STACK = "vllm0.35-cu130"


def main():
    target = Target(sys.argv[1] if sys.argv[1:] else "sm75")
    stack = next(stack for stack in read_matrix(Path("matrix.yaml")).stacks if stack.name == STACK)
    engine, quiet = Engine(), Progress()
    image = engine.image_id(local_name(stack)) or sys.exit(f"Run `smokehouse build {STACK}` first.")
    catalog = Catalog(stack, read_sources(Path()))
    plan = built_in_plan(engine, image, stack, target, catalog, quiet)
    ours = plan.part("launch")
    plain = replace(ours, probes=tuple(replace(probe, preload=()) for probe in ours.probes))
    kept = compiled_entry(image, card_of(ours)).with_suffix(".tar")

    def seconds(plan, is_cold):
        if is_cold:
            kept.unlink(missing_ok=True)
        started = time.monotonic()
        probed = run_plan(ContainerRunner(engine, image), plan, STACK, quiet)
        assert {c.outcome for c in probed[target.name].checks} == {"pass"}
        return time.monotonic() - started

    times = {
        "fresh processes, nothing kept": seconds(plain, is_cold=True),
        "a warm parent, nothing kept": seconds(ours, is_cold=True),
        "fresh processes, caches kept": seconds(plain, is_cold=False),
        "a warm parent, caches kept": seconds(ours, is_cold=False),
    }
    peer = next(iter(times.values()))
    for name, taken in times.items():
        print(f"{name:32}{taken:6.0f} s {peer / taken:5.1f}x")


main()
