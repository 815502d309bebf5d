"""Imported by every Python of the image as it starts, so it does little.

It puts what a derived image installed before the locked packages. And since a manifest's `command`
replaces the entrypoint, it sends a server that was started another way through it.
"""

from __future__ import annotations

import os
import site
import sys

ENTRYPOINT = "/etc/smokehouse/entrypoint.py"
ADDED = "/opt/added/lib/python{}.{}/site-packages".format(*sys.version_info)


def prefer_added_packages() -> None:
    if ADDED not in sys.path:
        sys.path.insert(sys.path.index(__file__.rpartition("/")[0]), ADDED)
        site.addsitedir(ADDED)


def module_being_run() -> str:
    """Python does not yet tell the name after -m."""
    with open("/proc/self/cmdline", "rb") as command:  # noqa: PTH123 - pathlib is slow to import
        words = command.read().split(b"\0")[:-1]
    return os.fsdecode(words[-len(sys.argv)]).removeprefix("-m")


def enter_if_a_server() -> None:
    if os.environ.get("SMOKEHOUSE_ENTERED") == str(os.getpid()):
        return
    program, *arguments = sys.argv
    module = module_being_run() if program == "-m" else ""
    if module.startswith("vllm.") and module.endswith(".api_server"):
        os.environ["SMOKEHOUSE_MODULE"] = module
    elif program.endswith("/vllm") and arguments[:1] == ["serve"]:
        del arguments[0]
    else:
        return
    os.execv(sys.executable, [sys.executable, "-E", "-s", "-B", ENTRYPOINT, *arguments])


prefer_added_packages()
enter_if_a_server()
