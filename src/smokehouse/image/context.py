"""The folder images/<stack>: what belongs in it, writing it, and finding drift."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from smokehouse.engines.vllm import source as recipe
from smokehouse.engines.vllm.start import (
    ENTRYPOINT_SCRIPTS,
    SITE_SCRIPT,
    entrypoint_texts,
    start_settings,
)
from smokehouse.errors import BadInput
from smokehouse.files import PACKAGE, replacing, sha256_of, write_text
from smokehouse.image import contents
from smokehouse.image.dockerfile import render_dockerfile
from smokehouse.lock.lockfile import Lock, patches_of
from smokehouse.lock.resolve import KNOWN
from smokehouse.matrix.stack import Matrix, Stack
from smokehouse.parallel import if_killed
from smokehouse.portable import edits
from smokehouse.wheels import conda
from smokehouse.wheels.store import stored_path
from smokehouse.wheels.wheel import Download, Source, Wheel

SCRIPTS = PACKAGE / "image/scripts"
BAKED = "baked.json"  # `build` writes it, and it shapes the baked layers alone
_BAKE_HOOKS = ("baked_triton.py", "flashinfer_jit_cache.py")
SYSTEM_FILES = (
    *(*ENTRYPOINT_SCRIPTS, SITE_SCRIPT.name, *_BAKE_HOOKS, "apt-install.sh", "cuda-home.sh"),
    *("prepare_python.py", "bytecode.py", "conda/packages.json", "conda/conda_script.py"),
)
_SOURCE_SCRIPTS = {path.name: path for path in recipe.SCRIPTS}
# Ours to delete when they are no longer needed. Anything else there is the user's.
_OPTIONAL = (
    *("downloads/*.txt", "local/*.whl", "small-wheels.txt", "cuda-home.sh", "fetch_sdist.py"),
    *(f"source/{name}" for name in (*_SOURCE_SCRIPTS, "requirements.txt", "patches/*")),
    *("source-downloads/*.txt", "apply_patches.py", "edits.py", *_BAKE_HOOKS),
    *("conda/packages.json", "conda/conda_script.py", "conda/requirements.txt"),
    "**/.*.part",  # of a command that was killed
)


def install_argument(wheel: Download) -> str:
    return f"{wheel.file}={wheel.sha256}"


@dataclass(frozen=True)
class Context:
    folder: Path
    texts: dict[str, str]
    local_wheels: dict[str, Path]

    def own_files(self) -> dict[str, Path]:
        """What the user keeps in the folder, for a template to copy."""
        found = {str(p.relative_to(self.folder)): p for p in sorted(self.folder.rglob("*"))}
        ours = {*self.texts, *self.local_wheels, BAKED}
        return {name: path for name, path in found.items() if path.is_file() and name not in ours}

    def own_hashes(self) -> dict[str, str]:
        return {name: sha256_of(path) for name, path in self.own_files().items()}

    def checksum(self) -> str:
        """Of all that the matrix, the lock and the template put into an image."""
        shaping = json.dumps([self.texts, self.own_hashes()], sort_keys=True)
        return hashlib.sha256(shaping.encode()).hexdigest()

    def drift(self) -> list[str]:
        """The files that `write` would change. Line endings do not count: git may change them."""
        expected = {*self.texts, *self.local_wheels}
        present = {str(p.relative_to(self.folder)) for g in _OPTIONAL for p in self.folder.glob(g)}
        outdated = {name for name in expected if not self._is_current(name)}
        return sorted(present - expected | outdated)

    def _is_current(self, name: str) -> bool:
        path = self.folder / name
        if not path.is_file():
            return False
        if name in self.local_wheels:
            return sha256_of(path) == sha256_of(self.local_wheels[name])
        return path.read_text(encoding="utf-8-sig", errors="replace") == self.texts[name]

    def write(self) -> list[str]:
        changed = self.drift()
        for name in changed:
            if name in self.texts:
                write_text(self.folder / name, self.texts[name])
            elif name in self.local_wheels:
                with replacing(self.folder / name) as draft, if_killed("rm", "-f", draft):
                    shutil.copyfile(self.local_wheels[name], draft)
            else:
                (self.folder / name).unlink()
        return changed


def script_text(name: str) -> str:
    return (SCRIPTS / name).read_text(encoding="utf-8")


def patching_texts() -> dict[str, str]:
    """The scripts that apply a lock's patches."""
    scripts = ("apply_patches.py", "install_wheels.py", "bytecode.py")
    texts = {name: script_text(name) for name in scripts}
    return texts | {"edits.py": Path(edits.__file__).read_text(encoding="utf-8")}


def source_texts(stack: Stack, source: Source) -> dict[str, str]:
    """The files that the source's stage reads."""
    texts = {f"source/{name}": path.read_text("utf-8") for name, path in _SOURCE_SCRIPTS.items()}
    texts |= {f"source/patches/{name}": patch.text for name, patch in patches_of(stack).items()}
    pins = (f"{w.name}=={w.version} --hash=sha256:{w.sha256}\n" for w in source.build)
    texts["source/requirements.txt"] = "".join(pins)
    return texts | {"apt-install.sh": script_text("apt-install.sh")}


def context_of(stack: Stack, lock: Lock) -> Context:
    if stack.arch not in lock.installer.file:
        message = f"the lock of {stack.name} was made for the audit alone, and gives no image."
        raise BadInput(
            message, f"run `smokehouse lock {stack.name}`. No wheel moves.", stack.where()
        )
    scripts = ["apt-install.sh", "bytecode.py", "install_wheels.py", "prepare_python.py"]
    scripts += contents.bake_hooks(stack, lock)
    if contents.toolkit(lock):
        scripts.append("cuda-home.sh")
    texts = {name: script_text(name) for name in scripts} | entrypoint_texts(lock)
    texts[SITE_SCRIPT.name] = SITE_SCRIPT.read_text("utf-8")
    if lock.conda:
        texts["conda/packages.json"] = conda.listing(lock.conda)
        texts["conda/conda_script.py"] = conda.SCRIPT.read_text("utf-8")
        texts["conda/requirements.txt"] = KNOWN["conda"]["unpacker"] + "\n"
    if lock.patched:
        texts |= patching_texts()
    texts["Dockerfile"] = render_dockerfile(stack, lock)
    texts["lock.json"] = lock.to_json()
    texts["start.json"] = json.dumps(start_settings(stack, lock), indent=2) + "\n"
    for step in contents.steps(lock):
        if len(step) > 1:
            texts["small-wheels.txt"] = "".join(f"{install_argument(wheel)}\n" for wheel in step)
    texts["downloads/installer.txt"] = _requirement(lock.installer, None)
    context = Context(stack.folder, texts, {})
    _add_downloads(context, "downloads", lock.wheels, stack)
    if lock.source:
        texts["fetch_sdist.py"] = script_text("fetch_sdist.py")
        texts |= source_texts(stack, lock.source)
        _add_downloads(context, "source-downloads", lock.source.build, stack)
    return context


def _add_downloads(context: Context, folder: str, wheels: Sequence[Wheel], stack: Stack) -> None:
    """A list for each index, so that `docker build` can fetch the wheels by itself."""
    for wheel in wheels:
        if wheel.built_from:  # On a machine that has neither copy, `build` makes it again.
            copies = (stored_path(wheel), context.folder / "local" / wheel.file)
            if copy := next(filter(Path.is_file, copies), None):
                context.local_wheels[f"local/{wheel.file}"] = copy
            continue
        pin = stack.pin(wheel.name)
        if pin and pin.file != wheel.file:
            pin = None  # The source's build may need another version than the image.
        if pin and pin.path:
            context.local_wheels[f"local/{wheel.file}"] = pin.path
            continue
        name, header = f"{folder}/default.txt", ""
        if index := stack.index_of(wheel.name):
            name = f"{folder}/index-{index}.txt"
            header = f"--index-url {stack.indexes[index].url}\n"
        context.texts.setdefault(name, header)
        context.texts[name] += _requirement(wheel, pin.url if pin else None)


def _requirement(wheel: Wheel, url: str | None) -> str:
    source = f" @ {url}" if url else f"=={wheel.version}"
    return f"{wheel.name}{source} --hash=sha256:{wheel.sha256}\n"


def current_context(stack: Stack, lock: Lock) -> Context:
    context = context_of(stack, lock)
    # A local wheel is built from the store, so its copy need not have been committed.
    if drifted := [name for name in context.drift() if name not in context.local_wheels]:
        message = f"out of step with the matrix, the lock or the template: {', '.join(drifted)}."
        fix = f"run `smokehouse render {stack.name}`. Steps of your own go in a `template`."
        raise BadInput(message, fix, stack.folder)
    return context


def stray_folders(matrix: Matrix) -> list[Path]:
    """Those under images/ that have a lock, and belong to no stack."""
    locked = {lock.parent for lock in matrix.file.parent.glob("images/*/lock.json")}
    return sorted(locked - {stack.folder for stack in matrix.stacks})
