"""A thin front over the `smokehouse` command, and the project's own checks."""

from pathlib import Path

import nox

nox.needs_version = ">=2025.5.1"
nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "uv|virtualenv"
PROJECT = nox.project.load_toml("pyproject.toml")
SOURCE = Path("src/smokehouse")
# The scripts of an image lie in one folder there, and import each other by bare names.
SCRIPT_FOLDERS = [SOURCE / "image/scripts", SOURCE / "engines/vllm/runtime"]
SHELL_SCRIPTS = [
    ".ci/run",
    "scripts/local-engine",
    "scripts/nox",
    *map(str, SOURCE.rglob("*.sh")),
]


def install(session: nox.Session, *groups: str) -> None:
    session.install("--editable", ".", *nox.project.dependency_groups(PROJECT, *groups))


def front(name: str, command: str) -> None:
    def run(session: nox.Session) -> None:
        install(session)
        session.run("smokehouse", command, *session.posargs)

    run.__doc__ = f"smokehouse {command}"
    nox.session(name=name)(run)


front("lock", "lock")
front("render", "render")
front("audit", "audit")
front("build-images", "build")
front("smoke", "smoke")
front("report", "report")
front("release", "release")


@nox.session
def tests(session: nox.Session) -> None:
    """The test suite, on small stacks."""
    install(session, "tests")
    session.env["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin.
    session.run("pytest", "--numprocesses=2", "--dist=loadgroup", *session.posargs)


@nox.session(name="slow-tests")
def slow_tests(session: nox.Session) -> None:
    """The other half of the suite, in which each test is slow. Needs an engine and podman."""
    install(session, "tests")
    session.run("pytest", "--numprocesses=2", "--dist=loadgroup", "--slow", *session.posargs)


@nox.session(name="real-stacks")
def real_stacks(session: nox.Session) -> None:
    """Build, smoke and break the shipped stacks. Needs an engine and 60 GB of disk."""
    install(session, "tests")
    session.run("pytest", "--real-stacks", "tests/real", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Each benchmark in scripts/, beside its plain peer. Or name some."""
    install(session)
    for name in session.posargs or ("audit", "images", "launch", "executor", "run", "bake", "cpu"):
        session.run("python", f"scripts/bench_{name}.py")


@nox.session(name="model-table")
def model_table(session: nox.Session) -> None:
    """Serve a model of each kind on three virtual cards. Or name models and cards."""
    install(session)
    session.run("python", "scripts/model_table.py", *session.posargs)


@nox.session(name="audit-releases")
def audit_releases(session: nox.Session) -> None:
    """Audit each vLLM since 0.6.0 as of its own day. Or name versions."""
    install(session)
    session.run("python", "scripts/audit_releases.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, mypy, gcc, shellcheck, the workflows' linters, and drift of the generated files."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    scripts = [str(path) for folder in SCRIPT_FOLDERS for path in folder.glob("*.py")]
    search_path = ":".join(map(str, (*SCRIPT_FOLDERS, SOURCE / "portable")))
    session.run("mypy", "--explicit-package-bases", *scripts, env={"MYPYPATH": search_path})
    session.run("python", "scripts/lint_c.py")
    session.run("shellcheck", *SHELL_SCRIPTS)
    tools = (session.cache_dir / "actionlint").absolute()  # Its makers publish no wheel.
    if not (tools / "bin/actionlint").exists():
        cache = session.cache_dir / "conda"
        session.run(
            "python",
            "scripts/conda_install.py",
            "linux-64",
            *map(str, (tools, tools, cache)),
            "actionlint",
        )
    session.run(str(tools / "bin/actionlint"), external=True)
    session.run("zizmor", "--offline", ".github")
    session.run("smokehouse", "render", "--check")
