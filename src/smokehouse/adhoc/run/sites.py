"""Where a stack is installed: in an environment on this machine, or in an image."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from smokehouse.errors import Unavailable, tail
from smokehouse.files import checksum_of
from smokehouse.image import contents
from smokehouse.oci.engine import Container, Engine
from smokehouse.probes import inventory
from smokehouse.smoke.compiled import compiled_entry, compiled_folder
from smokehouse.smoke.host import SYSTEM_PATH, run_probes
from smokehouse.smoke.plan import ARBITRARY_UID, ARGUMENTS, FOLDER, Plan, longest_run
from smokehouse.smoke.shipping import probe_files
from smokehouse.stored import Frozen

_INVENTORY = ("-B", "-s", "-c", Path(inventory.__file__).read_text(encoding="utf-8"))
# Under the user's home. A run has a home of its own, and these are hidden as well.
_CREDENTIALS = (
    *(".aws", ".azure", ".config", ".docker", ".git-credentials", ".gnupg", ".huggingface"),
    *(".kube", ".netrc", ".npmrc", ".pip", ".pypirc", ".ssh", ".local/share/keyrings"),
    *(
        ".local/share/uv/credentials",
        ".cache/huggingface/token",
        ".cache/huggingface/stored_tokens",
    ),
)


class Inventory(Frozen):
    python: str
    executable: str
    folders: tuple[str, ...]  # those with packages, in the order of importing
    glibc: str
    libraries: tuple[str, ...]
    compilers: dict[str, str]  # their versions; Python.h counts as one


def _inventory_in(output: str, subject: str, fix: str) -> Inventory:
    try:
        return Inventory.model_validate_json(output.strip().rpartition("\n")[2])
    except ValidationError:
        raise Unavailable(
            f"the Python of {subject} does not run:\n{tail(output, 5)}", fix
        ) from None


class Site(Protocol):
    @property
    def key(self) -> str:
        """It changes with anything that could change a run's answer."""

    @property
    def entrypoint(self) -> Sequence[str]:
        """What starts the server, if that is not plain `vllm serve`."""

    @property
    def borrowed(self) -> str | None:
        """What a run takes from this machine. None for an image, which takes nothing."""

    def run(self, plan: Plan) -> str: ...


@dataclass(frozen=True)
class EnvironmentSite:
    folder: Path
    identity: str  # of the packages in it
    inventory: Inventory
    toolkit: Path | None  # its CUDA_HOME
    is_ours: bool  # in the cache, where a run may write
    toolkit_origin: str = ""  # where that is not this machine's
    entrypoint: Sequence[str] = ()

    @property
    def key(self) -> str:
        return checksum_of(self.folder, self.identity, self.inventory, self.toolkit)

    @property
    def borrowed(self) -> str:
        taken = dict(self.inventory.compilers)
        if self.toolkit_origin:
            taken.pop("nvcc", None)
        listed = "".join(f"{name} {version}, " for name, version in taken.items())
        text = f"From this machine it had {listed}glibc {self.inventory.glibc} and its libraries."
        if self.toolkit and self.toolkit_origin:
            text += f" Its CUDA_HOME {self.toolkit_origin}."
        return text

    def run(self, plan: Plan) -> str:
        (known,) = plan["targets"].values()
        # What nvcc and Triton make does not depend on the card's answers, and takes the longest.
        shared, home = compiled_folder(self.key, None), compiled_folder(self.key, known["card"])
        variables = _variables(self.folder, self.toolkit) | _homes(str(home))
        variables["FLASHINFER_WORKSPACE_BASE"] = str(shared)
        variables["TRITON_CACHE_DIR"] = str(shared / "triton")
        if not self.is_ours:
            variables["PYTHONPYCACHEPREFIX"] = str(shared / "bytecode")
        confinement = {
            "uid": ARBITRARY_UID,
            "hides_toolkit": not self.toolkit,
            "hidden": [str(path) for path in _credentials() if path.exists()],
            "read_only": [] if self.is_ours else [str(self.folder)],
        }
        plan = plan | {"isolate": confinement, "compile_jobs": _compile_jobs()}
        return run_probes(self.folder / "bin/python", variables, plan)


def _credentials() -> list[Path]:
    named = [os.environ.get(name) for name in ("HF_TOKEN_PATH", "NETRC", "DOCKER_CONFIG")]
    if hub := os.environ.get("HF_HOME"):
        named += [f"{hub}/token", f"{hub}/stored_tokens"]
    return [*(Path.home() / name for name in _CREDENTIALS), *map(Path, filter(None, named))]


def _compile_jobs() -> int:
    """nvcc takes about 3 GiB for one of FlashInfer's sources."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(os.cpu_count() or 1, memory // (4 * 2**30)))


def _homes(home: str) -> dict[str, str]:
    return {"HOME": home, "XDG_CACHE_HOME": home, "USER": "smokehouse"}


def _variables(folder: Path, toolkit: Path | None) -> dict[str, str]:
    """None of the user's, which hold credentials and could mend a broken stack."""
    home = toolkit or folder / "no-toolkit"
    path = f"{folder}/bin:{home}/bin:{SYSTEM_PATH}"
    return {"PATH": path, "CUDA_HOME": str(home), "LANG": "C.UTF-8"}


def toolkit_of_this_machine() -> Path | None:
    nvcc = shutil.which("nvcc")
    homes = (os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).parents[1], "/usr/local/cuda")
    return next((Path(h) for h in homes if h and Path(h, "bin/nvcc").exists()), None)


def inventory_of(folder: Path, toolkit: Path | None) -> Inventory:
    done = subprocess.run(
        [folder / "bin/python", *_INVENTORY],
        cwd="/",
        env=_variables(folder, toolkit),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    return _inventory_in(done.stdout, str(folder), "make the environment again.")


@dataclass(frozen=True)
class ImageSite:
    engine: Engine
    key: str  # the image's id
    borrowed: None = None

    @property
    def entrypoint(self) -> Sequence[str]:
        """Ours takes a model first, as `vllm serve` does. What another takes is not known."""
        own = self.engine.entrypoint(self.key)
        return own if own == list(contents.ENTRYPOINT) else ()

    def _output(self, container: Container, files: Mapping[str, bytes], seconds: float) -> str:
        return b"".join(self.engine.run(container, files, seconds)).decode(errors="replace")

    def inventory(self, reference: str) -> Inventory:
        container = Container(self.key, ["sh", "-c", 'python3 "$@"', "sh", *_INVENTORY], (FOLDER,))
        fix = "name an image that has vLLM's Python on its PATH as python3."
        return _inventory_in(self._output(container, {}, 120), reference, fix)

    def run(self, plan: Plan) -> str:
        (known,) = plan["targets"].values()
        home = f"{contents.CACHE}/home"
        container = Container(
            self.key,
            ["python3", *ARGUMENTS, f"{FOLDER}/scratch"],
            (FOLDER, contents.CACHE),
        )
        kept = {contents.CACHE: compiled_entry(f"check {self.key}", known["card"])}
        plan = plan | {"environment": plan["environment"] | _homes(home), "compile_jobs": 2}
        files = probe_files(plan) | {"scratch/": b""}
        return self._output(replace(container, kept=kept), files, longest_run(plan))
