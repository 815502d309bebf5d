"""A thin front over the installed `smokehouse` command: nox -s smoke -- sm75."""

import os
import sysconfig

import nox

nox.options.sessions = ["render"]
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])


def front(name: str, command: str) -> None:
    def run(session: nox.Session) -> None:
        session.run("smokehouse", command, *session.posargs, env={"PATH": PATH})

    run.__doc__ = f"smokehouse {command}"
    nox.session(name=name, python=False)(run)


front("lock", "lock")
front("render", "render")
front("audit", "audit")
front("build-images", "build")
front("smoke", "smoke")
