"""Where the server writes, and the model cache that manifests for upstream's image mount."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from preflight import option

UPSTREAM_CACHES = (Path("/root/.cache"), Path("/home/vllm/.cache"))
_CHOOSE_THE_CACHE = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
_OF_COMPILERS = (".cache", ".triton", "vllm")


def prepare_folders() -> None:
    cache = Path(os.environ["HOME"])
    if not os.access(cache, os.W_OK):
        sys.exit(f"smokehouse: UID {os.getuid()} cannot write to {cache}. Mount a volume there.")
    if not os.access(os.environ.get("TMPDIR", "/tmp"), os.W_OK):
        os.environ["TMPDIR"] = _own_folder(cache, "tmp")
    for mounted in (folder / "vllm" for folder in UPSTREAM_CACHES):
        if os.access(mounted, os.W_OK):
            os.environ.setdefault("VLLM_CACHE_ROOT", str(mounted))
    earlier = (cache / name for name in _OF_COMPILERS)
    if any(folder.exists() and not os.access(folder, os.W_OK) for folder in earlier):
        os.environ["HOME"] = _own_folder(cache, "home")  # Another UID has used the volume.
        os.environ.setdefault("VLLM_CACHE_ROOT", f"{os.environ['HOME']}/vllm")


def _own_folder(cache: Path, name: str) -> str:
    folder = cache / f"{name}-{os.getuid()}"
    folder.mkdir(exist_ok=True)
    return str(folder)


def use_model_cache(arguments: list[str]) -> str | None:
    """Point Hugging Face's library at a mounted cache. Returns why that cannot work."""
    if any(name in os.environ for name in _CHOOSE_THE_CACHE):
        return None
    for home in (folder / "huggingface" for folder in UPSTREAM_CACHES):
        hub = home / "hub"
        for folder in (*reversed(hub.parents), hub):
            if os.access(folder, os.F_OK) and not os.access(folder, os.X_OK):
                return _refusal(folder, "look into")
        if not home.is_dir():
            continue
        nearest = hub if hub.is_dir() else home
        if not os.access(nearest, os.W_OK):
            if not _needs_no_download(hub, arguments):
                return _refusal(nearest, "download the model into")
            # Nothing from the hub could be kept, and vLLM stops if it cannot list the files there.
            os.environ.setdefault("HF_HUB_OFFLINE", "1")
        os.environ["HF_HUB_CACHE"] = str(hub)
        if os.access(home / "token", os.R_OK):
            os.environ.setdefault("HF_TOKEN_PATH", str(home / "token"))
        elif (home / "token").exists():
            print(f"smokehouse: UID {os.getuid()} cannot read {home}/token.", file=sys.stderr)
        break
    return None


def _needs_no_download(hub: Path, arguments: list[str]) -> bool:
    positional = [word for word in arguments[:1] if not word.startswith("-")]
    model = option(arguments, "--model") or next(iter(positional), None)
    if not model:
        return False  # It is in a file of settings, or it is vLLM's default.
    if os.access(model, os.F_OK) or "://" in model:
        return True
    files = list(hub.glob(f"models--{model.replace('/', '--')}/snapshots/*/*"))
    return bool(files) and all(os.access(file, os.R_OK) for file in files)


def _refusal(folder: Path, action: str) -> str:
    owner = folder.stat().st_uid
    if owner == os.getuid() or os.statvfs(folder).f_flag & os.ST_RDONLY:
        fix = "Mount it so that it can be written"
    else:
        fix = (
            f'Run as its owner, with `user: "{owner}"` in Compose, `--user {owner}` in docker run, '
            f"or `securityContext: {{runAsUser: {owner}}}` in Kubernetes"
        )
    return (
        f"UID {os.getuid()} cannot {action} {folder}, where upstream's image keeps its models. "
        f"{fix}. To keep models elsewhere, set HF_HOME."
    )
