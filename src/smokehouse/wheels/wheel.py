"""A lock's entries, each known by its bytes and not by any address."""

from typing import Annotated, Literal

from pydantic import Field

from smokehouse.matrix.pins import WHEEL_FILE
from smokehouse.stored import Frozen

SDIST_SUFFIX = ".tar.gz"
PYTHON_FILE = r"^(\w[\w.-]*/)*\w[\w.-]*\.py$"
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]
Part = Literal["python", "compat", "toolkit"]


class Download(Frozen):
    kind: str
    name: str = Field(pattern=r"^[a-z0-9][a-z0-9-]*$")
    version: str = Field(pattern=r"^[\w.+!]+$")
    file: str
    sha256: Sha256
    size: int = Field(gt=0)


class PatchedFile(Frozen):
    path: str = Field(pattern=PYTHON_FILE)  # from site-packages
    sha256: Sha256  # of the result
    edits: tuple[tuple[int, int, str], ...]  # as `edited` takes them


class Patched(Frozen):
    """Diffs as they were found to apply, so that nobody else need read or place a hunk."""

    patches: tuple[tuple[str, Sha256], ...]  # each with its name
    files: tuple[PatchedFile, ...]


class Sdist(Download):
    kind: Literal["sdist"] = "sdist"
    file: str = Field(pattern=r"^[\w.+!-]+\.tar\.gz$")


class Origin(Frozen):
    """What a dependency with no wheel was built from: an sdist or a commit, and these wheels."""

    sdist: Sdist | None = None
    commit: Commit | None = None
    build: tuple["Wheel", ...] = ()


class Wheel(Download):
    kind: Literal["wheel"] = "wheel"
    file: str = Field(pattern=WHEEL_FILE)
    patched: Patched | None = None
    built_from: Origin | None = None


class CondaPackage(Download):
    """A package of conda-forge. Those of one part are unpacked together, in /opt/<part>."""

    kind: Literal["conda"] = "conda"
    name: str = Field(pattern=r"^[a-z0-9_][a-z0-9_.-]*$")
    file: str = Field(pattern=r"^\w[\w.+!-]*\.(conda|tar\.bz2)$")
    subdir: Literal["linux-64", "linux-aarch64", "noarch"]
    part: Part
    license: str | None = None


class Source(Download):
    """An sdist, with all that its build takes. `version` is that of the wheel that it gives."""

    kind: Literal["source"] = "source"
    file: str = Field(pattern=r"^[\w.+!-]+\.tar\.gz$")
    apt: tuple[Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9+.:-]*$")], ...]
    env: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Annotated[str, Field(pattern="^.*$")]
    ]
    patches: dict[Annotated[str, Field(pattern=r"^\d+-[\w.-]+$")], Sha256]
    build: tuple[Wheel, ...]

    def wheel_file(self, python: str) -> str:
        tag = "cp" + python.replace(".", "")
        return f"{self.name}-{self.version}-{tag}-{tag}-linux_x86_64.whl"
