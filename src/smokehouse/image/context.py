"""The folder images/<stack>: what belongs in it, writing it, and finding drift."""

import json
import shutil
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from smokehouse.errors import BadInput
from smokehouse.files import replacing, sha256_of, write_text
from smokehouse.image import contents
from smokehouse.image.dockerfile import render_dockerfile
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.wheel import Wheel

SCRIPTS = Path(str(files("smokehouse.image") / "scripts"))
# Ours to delete when they are no longer needed. Anything else there is the user's.
_OPTIONAL = ("downloads/*.txt", "local/*.whl", "small-wheels.txt", "cuda-home.sh")


def install_argument(wheel: Wheel) -> str:
    return f"{wheel.file}={wheel.sha256}"


@dataclass(frozen=True)
class Context:
    folder: Path
    texts: dict[str, str]
    local_wheels: dict[str, Path]

    def drift(self) -> list[str]:
        """The files that `write` would change. Line endings do not count: git may change them."""
        expected = {*self.texts, *self.local_wheels}
        present = {str(p.relative_to(self.folder)) for g in _OPTIONAL for p in self.folder.glob(g)}
        return sorted(
            present - expected | {name for name in expected if not self._is_current(name)}
        )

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
                with replacing(self.folder / name) as draft:
                    shutil.copyfile(self.local_wheels[name], draft)
            else:
                (self.folder / name).unlink()
        return changed


def context_of(stack: Stack, lock: Lock) -> Context:
    scripts = ["apt-install.sh", "entrypoint.py", "install_wheels.py"]
    scripts += ["cuda-home.sh"] if contents.toolkit(lock) else []
    texts = {name: (SCRIPTS / name).read_text(encoding="utf-8") for name in scripts}
    texts["Dockerfile"] = render_dockerfile(stack, lock)
    texts["lock.json"] = lock.to_json()
    texts["start.json"] = json.dumps(contents.start_settings(lock)) + "\n"
    for layer in contents.layers(lock):
        if len(layer) > 1:
            texts["small-wheels.txt"] = "".join(f"{install_argument(wheel)}\n" for wheel in layer)
    local_wheels = {}
    for wheel in lock.wheels:
        is_installer = wheel is lock.installer
        pin = None if is_installer else stack.pin(wheel.name)
        index = None if is_installer else stack.index_of(wheel.name)
        if pin and pin.path:
            local_wheels[f"local/{wheel.file}"] = pin.path
            continue
        listing = "installer" if is_installer else f"index-{index}" if index else "default"
        header = f"--index-url {stack.indexes[index].url}\n" if index else ""
        source = f" @ {pin.url}" if pin and pin.url else f"=={wheel.version}"
        name = f"downloads/{listing}.txt"
        texts[name] = (
            texts.get(name, header) + f"{wheel.name}{source} --hash=sha256:{wheel.sha256}\n"
        )
    return Context(stack.folder, texts, local_wheels)


def current_context(stack: Stack, lock: Lock) -> Context:
    context = context_of(stack, lock)
    # A local wheel is built from the store, so its copy need not have been committed.
    if drifted := [name for name in context.drift() if name not in context.local_wheels]:
        raise BadInput(
            f"out of step with the matrix, the lock or the template: {', '.join(drifted)}.",
            f"run `smokehouse render {stack.name}`. Steps of your own go in a `template`.",
            stack.folder,
        )
    return context
