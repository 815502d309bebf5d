"""The launch rung of a shipped stack, beside the last release.

    python scripts/bench_launch.py [TARGET]...

It needs an engine and SMOKEHOUSE_REGISTRY. With all targets the last release takes two hours.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measuring import measure
from releases import both_versions

STACK = "vllm0.35-cu130"
SCRIPT = Path(__file__).with_name("launch_only.py").absolute()


class Rung(NamedTuple):
    seconds: float  # with the fetching of caches
    by_target: dict[str, float]  # the sum of its checks
    command_seconds: float  # with the audit, the pull and the selector too
    memory: int


def pushed_image(project):
    """To a new repository, which has no compiler cache yet."""
    os.environ["SMOKEHOUSE_REGISTRY"] += f"/bench-{os.urandom(4).hex()}"
    shutil.copy("matrix.yaml", project)
    shutil.copytree("images", project / "images")
    command = [sys.executable, "-m", "smokehouse", "build", STACK, "--push", "--json"]
    (build,) = json.loads(subprocess.check_output(command, cwd=project))["images"]
    return f"{os.environ['SMOKEHOUSE_REGISTRY']}@{build['digest']}"


def launch(version, project, image, *options):
    command = [version.python, SCRIPT, "smoke", STACK, *sys.argv[1:], f"--image={image}", *options]
    command += ["--require=audit", "--json", f"--matrix={project / 'matrix.yaml'}"]
    answer, log = project / "answer.json", project / "log"
    print(f"{version.name} is running. Its log is {log}", file=sys.stderr)
    with answer.open("w") as output, log.open("w") as errors:
        cost = measure(*command, output=output, errors=errors, SMOKEHOUSE_CACHE=str(version.cache))
    by_target = {}
    for cell in json.loads(answer.read_text())["cells"]:
        assert cell["rungs"]["launch"] == "pass", cell
        own = (check["seconds"] for check in cell["checks"] if check["rung"] == "launch")
        by_target[cell["target"]] = sum(own)
    steps = re.findall(r"(?m)^(?:Launching|Fetching compiler caches).*: (\d+) s$", log.read_text())
    rung = Rung(sum(map(int, steps)), by_target, cost.seconds, cost.memory)
    print(rung, file=sys.stderr)
    return rung


def main():
    with tempfile.TemporaryDirectory() as folder, both_versions() as (earlier, current):
        project = Path(folder)
        image = pushed_image(project)
        peer = launch(earlier, project, image)
        cold = launch(current, project, image, "--push-caches")
        warm = launch(current, project, image)
        current.forget("compiled")
        second_night = launch(current, project, image)
    rows = {
        f"{earlier.name}, nothing cached": (peer, ""),
        "nothing cached": (cold, f"{peer.seconds / cold.seconds:.1f} times faster"),
        "warm": (warm, ""),
        "caches from the registry": (
            second_night,
            f"{second_night.seconds / warm.seconds:.2f} of warm",
        ),
    }
    for name, (rung, ratio) in rows.items():
        times = f"{rung.seconds:6.0f} s of {rung.command_seconds:5.0f}"
        print(f"{name:26}{times} {rung.memory / 1e9:5.1f} GB  {ratio}")
    print("The sum of each target's checks, of which two run at once where a core is spare:")
    for target, seconds in cold.by_target.items():
        before, when_warm = peer.by_target[target], warm.by_target[target]
        times = f"{before:6.0f} s, now {seconds:4.0f} s, warm {when_warm:4.0f} s"
        print(f"{target:6}{times}  {before / seconds:.1f} times faster")


main()
