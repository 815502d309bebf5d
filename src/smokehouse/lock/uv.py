"""One run of uv's resolver, for the stack's Python and platform and with none of the host's say."""

import json
import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from smokehouse.files import cache_folder, scratch_folder
from smokehouse.hardware.targets import X86
from smokehouse.matrix.pins import Pin
from smokehouse.parallel import die_with_parent, run_child
from smokehouse.wheels.index import Catalog, local_path

# In seconds. A sound resolution takes a few, and a hopeless one backtracks for many minutes.
DEADLINE = 180
_UV_GLIBCS = (17, 28, *range(31, 41))
_ACCESS = re.compile(r"UV_(INDEX_\w+_(USERNAME|PASSWORD)|HTTP_\w+|CREDENTIALS_DIR)")


@dataclass(frozen=True)
class ResolverInput:
    python: str
    glibc: str
    requirements: tuple[Pin, ...]
    as_of: date | None
    overrides: tuple[Pin, ...] = ()
    omit: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()
    preferred: Mapping[str, str] = field(default_factory=dict)
    later: Mapping[str, date] = field(default_factory=dict)  # packages with a date of their own
    arch: str = X86
    unbuilt: tuple[str, ...] = ()  # Their sdists may be chosen, and count as needing nothing.
    patience: int | None = None  # in seconds, for an attempt that has another behind it

    @property
    def platform(self) -> str:
        """The newest platform that uv has a name for and the glibc satisfies."""
        minor = int(self.glibc.split(".")[1])
        return f"manylinux_2_{max(known for known in _UV_GLIBCS if known <= max(minor, 17))}"


class Unresolved(Exception):
    def __init__(self, output: str, timed_out: bool = False) -> None:
        super().__init__(output)
        self.output, self.timed_out = output, timed_out


def ask_uv(wanted: ResolverInput, catalog: Catalog) -> list[dict[str, Any]]:
    """The packages of the resolution, as pylock.toml lists them."""
    with scratch_folder() as folder:
        _write_inputs(folder, wanted, catalog)
        try:
            done = run_child(
                find_uv_bin(),
                "pip",
                "compile",
                *_arguments(wanted, catalog),
                cwd=folder,
                env=_environment(catalog),
                timeout=min(DEADLINE, wanted.patience or DEADLINE),
                preexec_fn=die_with_parent,
            )
        except subprocess.TimeoutExpired as expired:
            raise Unresolved((expired.stderr or b"").decode(errors="replace"), True) from None
        if done.returncode:
            raise Unresolved(re.sub(r"warning: Requirements file .*\n", "", done.stderr))
        packages = tomllib.loads(done.stdout).get("packages", [])
        for package in packages:
            for file in (*package.get("wheels", []), package.get("archive", {})):
                if "path" in file:
                    file["url"] = Path(os.path.normpath(folder / file["path"])).as_uri()
        return list(packages)


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)  # JSON's strings and lists are also TOML's


def _write_inputs(folder: Path, wanted: ResolverInput, catalog: Catalog) -> None:
    direct = {pin.name for pin in (*wanted.requirements, *wanted.overrides) if pin.file}
    tied = {package: index for package, index in catalog.tied.items() if package not in direct}
    dependencies = [*(pin.requirement() for pin in wanted.requirements), *tied]
    project = ["[project]", 'name = "this-stack"', 'version = "0"']
    project += [f"dependencies = {_quoted(dependencies)}", "[tool.uv.sources]"]
    project += [f"{_quoted(p)} = {{ index = {_quoted(name)} }}" for p, name in tied.items()]
    for name, url in catalog.named.items():
        project += ["[[tool.uv.index]]", f"name = {_quoted(name)}", f"url = {_quoted(url)}"]
        project.append("explicit = true")
    preferred = ", ".join(
        f"{{ name = {_quoted(name)}, version = {_quoted(version)} }}"
        for name, version in wanted.preferred.items()
    )
    files = {
        "pyproject.toml": "\n".join(project),
        "overrides.txt": "\n".join(pin.requirement() for pin in wanted.overrides),
        "constraints.txt": "\n".join(wanted.constraints),
        "uv.toml": "\n".join(
            f"[[dependency-metadata]]\nname = {_quoted(name)}" for name in wanted.unbuilt
        ),
        "omit.txt": "\n".join(wanted.omit),
        # uv keeps the versions that it finds in its output file.
        "pylock.toml": f'lock-version = "1.0"\ncreated-by = "uv"\npackages = [{preferred}]',
    }
    for name, text in files.items():
        (folder / name).write_text(text + "\n", encoding="utf-8")


def _end_of(day: date) -> str:
    return f"{day + timedelta(days=1)}T00:00:00Z"  # uv would read a bare date in the host's zone


def _arguments(wanted: ResolverInput, catalog: Catalog) -> list[str]:
    arguments = ["pyproject.toml", "--output-file=pylock.toml"]
    if wanted.unbuilt:  # uv.toml answers for their metadata, so uv still builds nothing.
        arguments += ["--config-file=uv.toml", "--only-binary=:all:"]
        arguments += [f"--no-binary={name}" for name in wanted.unbuilt]
    else:
        arguments += ["--no-config", "--no-build"]
    arguments += ["--overrides=overrides.txt", "--constraints=constraints.txt"]
    arguments += ["--excludes=omit.txt"]
    arguments += [f"--python={sys.executable}", f"--python-version={wanted.python}"]
    arguments += [f"--python-platform={wanted.arch}-{wanted.platform}", "--no-python-downloads"]
    arguments += [f"--cache-dir={cache_folder() / 'uv'}", "--color=never", "--no-progress"]
    if wanted.as_of:
        arguments.append(f"--exclude-newer={_end_of(wanted.as_of)}")
        dates = {name: _end_of(day) for name, day in wanted.later.items()}
        dates |= dict.fromkeys(catalog.tied, "false")
        arguments += [f"--exclude-newer-package={name}={day}" for name, day in dates.items()]
    sources = catalog.sources
    arguments += [f"--allow-insecure-host={host}" for host in sources.insecure_hosts]
    arguments.append("--offline" if sources.offline else "--refresh")
    if sources.keyring:
        arguments.append("--keyring-provider=subprocess")
    if sources.default is None:
        arguments.append("--no-index")
    return arguments


def _environment(catalog: Catalog) -> dict[str, str]:
    """Addresses go by environment, where other users cannot read their passwords."""
    sources = catalog.sources
    names = {url: name for name, url in sources.named.items()}

    def entry(url: str) -> str:
        return f"{names[url]}={url}" if url in names else url

    # pip passes over a folder that is not there, and uv would stop.
    folders = [url for url in sources.folders if (path := local_path(url)) is None or path.exists()]
    settings = {
        "UV_DEFAULT_INDEX": entry(sources.default) if sources.default else "",
        "UV_INDEX": " ".join(map(entry, sources.extras)),
        "UV_FIND_LINKS": ",".join(folders),
        "SSL_CERT_FILE": str(sources.authorities),
        "UV_NO_WRAP": "1",
    }
    kept = {k: v for k, v in os.environ.items() if not k.startswith("UV_") or _ACCESS.fullmatch(k)}
    return kept | {name: value for name, value in settings.items() if value}
