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

import baked
import compat
from fallback import fallback_backend, is_off
from folders import prepare_folders, use_model_cache
from machine import Driver, ask_driver, has_nvcc, host_driver
from preflight import option, refusal

BACKEND_VARIABLE = "VLLM_ATTENTION_BACKEND"
VLLM = Path(sysconfig.get_path("purelib"), "vllm")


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


def say(text: str) -> None:
    print(f"smokehouse: {text}", file=sys.stderr, flush=True)


def backend_without_nvcc(image: dict[str, Any], driver: Driver) -> str | None:
    """The backend to take where vLLM would choose FlashInfer, which compiles at its first call."""
    capability = driver.gpus[0].capability if driver.gpus else 0  # vLLM chooses by the first.
    platform = VLLM / "platforms/cuda.py"
    if backend := fallback_backend(image.get("fallback"), capability, has_nvcc(), platform):
        cause = "FlashInfer needs nvcc and this image has none"
        if has_nvcc():
            cause = "this image does not promise FlashInfer there"
        say(
            f"using {backend} on sm{capability}, since {cause}. Name a backend, or set "
            "SMOKEHOUSE_FALLBACK=off, to choose otherwise."
        )
    return backend


def start_again_with_compat(rule: dict[str, Any] | None, driver: Driver) -> str | None:
    """Where the driver is too old, this does not return, unless it is to say why not."""
    if not (rule and driver.gpus) or rule["folder"] in os.environ.get("LD_LIBRARY_PATH", ""):
        return None
    if not compat.is_needed(rule, driver.cuda, driver.gpus[0].capability):
        return None
    if is_off(compat.VARIABLE):
        return f"{compat.VARIABLE} turns the image's forward-compatible libraries off"
    cause = compat.obstacle(rule, host_driver(), driver.gpus[0].name)
    if cause and os.environ.get(compat.VARIABLE, "").strip().lower() != "force":
        return cause
    say(f"using the forward-compatible libraries {rule['version']} on driver {host_driver()}.")
    command = [sys.executable, "-E", "-s", "-B", *sys.argv]
    return os.execve(sys.executable, command, compat.with_libraries(rule, os.environ))


def preload_for_cpus() -> None:
    """tcmalloc and Intel's OpenMP, as in upstream's image. An LD_PRELOAD that is set wins."""
    allocators = sorted(VLLM.glob("libs/libtcmalloc*.so*"))[:1]
    libraries = [*allocators, *Path(sys.prefix).glob("lib/libiomp5.so")]
    if libraries:
        os.environ.setdefault("LD_PRELOAD", ":".join(map(str, libraries)))


def refuse(cause: str) -> None:
    text = f"smokehouse: {cause}"
    sys.exit(textwrap.fill(text, 100, break_on_hyphens=False) if sys.stderr.isatty() else text)


def main(arguments: list[str]) -> None:
    image = json.loads(Path(__file__).with_name("start.json").read_bytes())
    driver = ask_driver() if image["cuda"] else Driver(0, [], "")
    image["why_no_compat"] = start_again_with_compat(image.get("compat"), driver)
    prepare_folders()
    named, from_variable = backend_in(arguments), os.environ.get(BACKEND_VARIABLE)
    only_asks = any(argument.partition("=")[0] in ("-h", "--help") for argument in arguments)
    if not (only_asks or is_off("SMOKEHOUSE_PREFLIGHT")) and (
        cause := refusal(image, driver, arguments, named or from_variable, has_nvcc())
    ):
        refuse(f"{cause} To start anyway, set SMOKEHOUSE_PREFLIGHT=off.")
    if not only_asks and (cause := use_model_cache(arguments)):
        refuse(cause)
    os.environ.update(baked.with_baked([gpu.capability for gpu in driver.gpus], os.environ))
    if not image["cuda"]:
        preload_for_cpus()
    if not named:
        backend = from_variable or backend_without_nvcc(image, driver)
        # Later releases dropped the variable for a flag, and would ignore it without a word.
        if backend and search(VLLM / "engine/arg_utils.py", '"--attention-backend"'):
            os.environ.pop(BACKEND_VARIABLE, None)
            arguments = [*arguments, f"--attention-backend={backend}"]
        elif backend:
            os.environ[BACKEND_VARIABLE] = backend
    os.environ["SMOKEHOUSE_ENTERED"] = str(os.getpid())  # for smokehouse_site.py
    command = [str(Path(sys.prefix, "bin/vllm")), "serve"]
    if module := os.environ.pop("SMOKEHOUSE_MODULE", None):
        command = [sys.executable, "-m", module]
    os.execv(command[0], [*command, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
