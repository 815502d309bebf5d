"""Run the probes in an environment on this machine. That proves the wheels, and no image."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from smokehouse.errors import BadInput
from smokehouse.files import checksum_of, scratch_folder, write_bytes
from smokehouse.parallel import if_killed
from smokehouse.run.plan import ARBITRARY_UID
from smokehouse.run.protocol import Isolation, Plan
from smokehouse.run.runners import card_of, compiled_entry
from smokehouse.run.shipping import ARGUMENTS, SCRIPT, Inventory, probe_files, read_inventory
from smokehouse.run.toolkit import SYSTEM_PATH, Toolkit

# Under the user's home. A run has a home of its own, and these are hidden as well.
_CREDENTIALS = (
    *(".aws", ".azure", ".config", ".docker", ".git-credentials", ".gnupg", ".huggingface"),
    *(".kube", ".netrc", ".npmrc", ".pip", ".pypirc", ".ssh", ".local/share/keyrings"),
    ".local/share/uv/credentials",
)


def homes(home: object) -> dict[str, str]:
    return {"HOME": str(home), "XDG_CACHE_HOME": str(home), "USER": "smokehouse"}


def _credentials() -> tuple[str, ...]:
    named = [os.environ.get(name) for name in ("HF_TOKEN_PATH", "NETRC", "DOCKER_CONFIG")]
    for hub in filter(None, (os.environ.get("HF_HOME"), Path.home() / ".cache/huggingface")):
        named += [f"{hub}/token", f"{hub}/stored_tokens"]
    paths = [*(Path.home() / name for name in _CREDENTIALS), *map(Path, filter(None, named))]
    return tuple(str(path) for path in paths if path.exists())


def require_environment(folder: Path) -> None:
    if not (folder / "bin/python").exists():
        fix = "name the top folder of a virtual or conda environment."
        raise BadInput(f"there is no {folder / 'bin/python'}.", fix)


def kept(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    os.utime(folder)  # `cache prune` goes by the last use
    return folder


@dataclass(frozen=True)
class HostRunner:
    venv: Path
    identity: str = ""  # of the packages in it
    toolkit: Toolkit | None = None
    is_ours: bool = True  # in the cache, where a run may write
    entrypoint: Sequence[str] = ()
    stack_variables: Mapping[str, str] = field(default_factory=dict)
    _running: set[subprocess.Popen[str]] = field(default_factory=set)

    @property
    def key(self) -> str:
        return checksum_of(self.venv, self.identity, self.inventory, self._variables)

    @property
    def resources(self) -> tuple[int, int]:
        return os.cpu_count() or 1, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    @property
    def _variables(self) -> dict[str, str]:
        """None of the user's, which hold credentials and could mend a broken stack."""
        toolkit = self.toolkit or Toolkit(self.venv / "no-toolkit")
        variables = {"PATH": f"{self.venv}/bin:{toolkit.home}/bin:{SYSTEM_PATH}", "LANG": "C.UTF-8"}
        if toolkit.includes:
            variables["CPATH"] = ":".join(toolkit.includes)
        return {**variables, "CUDA_HOME": str(toolkit.home), **self.stack_variables}

    @cached_property
    def inventory(self) -> Inventory:
        command = [str(self.venv / "bin/python"), *SCRIPT]
        done = subprocess.run(command, cwd="/", env=self._variables, capture_output=True)
        return read_inventory(done.stderr + done.stdout, self.venv, "make the environment again.")

    def _caches(self, plan: Plan, work: Path) -> dict[str, str]:
        if not (card := card_of(plan)):
            return homes(work)
        # What nvcc and Triton make does not depend on the card's answers, and takes the longest.
        shared = kept(compiled_entry((self.venv, self.inventory, self._variables), None))
        home = kept(compiled_entry(self.key, card))
        # vLLM starts a process to learn what a model's class can do, which is the same on any card.
        with suppress(FileExistsError):
            (kept(home / "vllm") / "modelinfos").symlink_to(shared / "modelinfos")
        kept(shared / "modelinfos")
        variables = homes(home)
        variables |= {
            "FLASHINFER_WORKSPACE_BASE": str(shared),
            "TRITON_CACHE_DIR": f"{shared}/triton",
            "HUMMING_CACHE_DIR": f"{shared}/humming",
            "DG_JIT_CACHE_DIR": f"{shared}/deep_gemm",
            "TRTLLM_DG_CACHE_DIR": f"{shared}/tensorrt_llm",
        }
        bytecode = {} if self.is_ours else {"PYTHONPYCACHEPREFIX": f"{shared}/bytecode"}
        return variables | bytecode

    @property
    def is_emulated(self) -> bool:
        return False

    def end_runs(self) -> None:
        for supervisor in list(self._running):
            supervisor.terminate()

    def output(self, plan: Plan) -> Iterator[str]:
        read_only = () if self.is_ours else (str(self.venv),)
        plan = replace(plan, isolation=Isolation(ARBITRARY_UID, _credentials(), read_only))
        # A server keeps sockets in the scratch folder, and a socket's path may have only 107 bytes.
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            scratch_folder() as work,
            if_killed("rm", "-rf", scratch, work) as until_it_ends,
        ):
            for name, content in probe_files(plan).items():
                write_bytes(work / name, content)
            with (
                subprocess.Popen(
                    [self.venv / "bin/python", *ARGUMENTS, scratch],
                    cwd=work,
                    env=self._variables | self._caches(plan, work),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    errors="replace",
                    pass_fds=[until_it_ends],
                    start_new_session=True,  # It must outlive a kill, to end its probe.
                ) as supervisor,
                if_killed("sh", "-c", f"kill {supervisor.pid}"),
            ):
                self._running.add(supervisor)
                try:
                    yield from supervisor.stdout or ()
                finally:
                    supervisor.terminate()
                    supervisor.wait()
                    self._running.discard(supervisor)
