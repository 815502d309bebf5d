"""A later Transformers than the stack's, for a model whose configuration was saved by one."""

from collections.abc import Mapping

from packaging.version import InvalidVersion, Version

from smokehouse.errors import SmokehouseError
from smokehouse.lock.resolve import NEWEST_GLIBC, resolve
from smokehouse.lock.uv import ResolverInput, Unresolved
from smokehouse.matrix.pins import Pin
from smokehouse.matrix.stack import Stack
from smokehouse.models import Files, read_config
from smokehouse.portable.model_files import CONFIG
from smokehouse.progress import Progress
from smokehouse.run.protocol import JUDGE_WHEELS
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch_all, stored_path

_JUDGE = "transformers"


def judge_wheels(
    model: Files, versions: Mapping[str, str], stack: Stack, catalog: Catalog, progress: Progress
) -> Files:
    """Those that the stack lacks for it, by the ends of their paths.

    If there are none to be had, the probe finds its Transformers too old and says so.
    """
    if CONFIG not in model or _JUDGE not in versions:
        return {}
    try:
        saved = Version(str(read_config(model[CONFIG]).get("transformers_version"))).base_version
        if Version(Version(versions[_JUDGE]).base_version) >= Version(saved):
            return {}
    except InvalidVersion:
        return {}
    others = {name: version for name, version in versions.items() if name != _JUDGE}
    numpy = [f"numpy=={versions['numpy']}"] if "numpy" in versions else []  # which torch has loaded
    for specifier in (f"~={saved}", f">={saved}"):
        pins = (Pin(_JUDGE, specifier),)
        wanted = ResolverInput(
            stack.python, NEWEST_GLIBC, pins, None, constraints=tuple(numpy), preferred=others
        )
        try:
            with progress.step(f"Fetching Transformers {saved}, to judge the model's numbers"):
                wheels = resolve(wanted, stack, catalog)
                lacking = [wheel for wheel in wheels if versions.get(wheel.name) != wheel.version]
                fetch_all(lacking, catalog, Progress())
        except (Unresolved, SmokehouseError):
            continue
        return {f"{JUDGE_WHEELS}/{wheel.file}": stored_path(wheel) for wheel in lacking}
    return {}
