"""`smokehouse`, with no probe below the launch rung but the one that names the backend."""

import functools
import sys

from smokehouse.cli import main, smoke


def is_wanted(probe):
    name = probe["name"] if isinstance(probe, dict) else probe.name
    return name == "selector" or name.startswith("launch-")


# The benchmark runs this in the last release too, which has another name for the class.
runner = "StackTest" if hasattr(smoke, "StackTest") else "Climber"
setattr(smoke, runner, functools.partial(getattr(smoke, runner), is_wanted=is_wanted))
sys.exit(main.main())
