"""Start `vllm serve` with the container's arguments, as any user and on a read-only root."""

from __future__ import annotations

import json
import os
import re
import sys
import sysconfig
import textwrap
from pathlib import Path
from typing import Any

from fallback import fallback_backend, is_off
from machine import Driver, ask_driver, has_nvcc
from preflight import option, refusal

BACKEND_VARIABLE = "VLLM_ATTENTION_BACKEND"
VLLM = Path(sysconfig.get_path("purelib"), "vllm")


def prepare_folders() -> None:
    cache = os.environ["HOME"]
    if not os.access(cache, os.W_OK):
        sys.exit(f"smokehouse: UID {os.getuid()} cannot write to {cache}. Mount a volume there.")
    if not os.access(os.environ.get("TMPDIR", "/tmp"), os.W_OK):
        os.environ["TMPDIR"] = f"{cache}/tmp-{os.getuid()}"
        Path(os.environ["TMPDIR"]).mkdir(exist_ok=True)


def search(file: Path, pattern: str) -> re.Match[str] | None:
    return re.search(pattern, file.read_text("utf-8", "replace")) if file.is_file() else None


def backend_in(arguments: list[str]) -> str | None:
    """The backend that the arguments, or the file that they name, ask for."""
    flags = ("--attention-backend", "--attention-config.backend", "-ac.backend")
    if named := option(arguments, *flags):
        return named
    found = re.search(
        r'"backend"\s*:\s*"(\w+)', option(arguments, "--attention-config", "-ac") or ""
    )
    if not found and (config := option(arguments, "--config")):
        setting = r"(?m)^[^#\n]*attention[-_](?:backend|config(?s:.*?)\bbackend)\W+(\w+)"
        found = search(Path(config), setting)
    return found[1] if found else None


def backend_without_nvcc(image: dict[str, Any], driver: Driver) -> str | None:
    """The backend to take where vLLM would choose FlashInfer, which compiles at its first call."""
    capability = driver.gpus[0].capability if driver.gpus else 0  # vLLM chooses by the first.
    platform = VLLM / "@cuda-platform@"
    if backend := fallback_backend(image.get("fallback"), capability, has_nvcc(), platform):
        print(
            f"smokehouse: using {backend} on sm{capability}, since FlashInfer needs nvcc and this "
            "image has none. Name a backend, or set SMOKEHOUSE_FALLBACK=off, to choose otherwise.",
            file=sys.stderr,
            flush=True,
        )
    return backend


def main(arguments: list[str]) -> None:
    prepare_folders()
    image = json.loads(Path(__file__).with_name("start.json").read_bytes())
    driver = ask_driver() if image["cuda"] else Driver(0, [], "")
    named, from_variable = backend_in(arguments), os.environ.get(BACKEND_VARIABLE)
    only_asks = any(argument.partition("=")[0] in ("-h", "--help") for argument in arguments)
    if not (only_asks or is_off("SMOKEHOUSE_PREFLIGHT")) and (
        cause := refusal(image, driver, arguments, named or from_variable, has_nvcc())
    ):
        text = f"smokehouse: {cause} To start anyway, set SMOKEHOUSE_PREFLIGHT=off."
        sys.exit(textwrap.fill(text, 100, break_on_hyphens=False) if sys.stderr.isatty() else text)
    if not named:
        backend = from_variable or backend_without_nvcc(image, driver)
        # Later releases dropped the variable for a flag, and would ignore it without a word.
        if backend and search(VLLM / "@arguments@", '"--attention-backend"'):
            os.environ.pop(BACKEND_VARIABLE, None)
            arguments = [*arguments, f"--attention-backend={backend}"]
        elif backend:
            os.environ[BACKEND_VARIABLE] = backend
    vllm = str(Path(sys.prefix, "bin/vllm"))
    os.execv(vllm, [vllm, "serve", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
