"""The shape of the source, as docs/architecture.md describes it."""

import ast
import re
import sys
from pathlib import Path

import pytest

import smokehouse
from smokehouse.engines.vllm.backends import BACKENDS
from smokehouse.engines.vllm.layout import LIBRARIES, OPS

ROOT = Path(smokehouse.__file__).parent
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")
}
# A module may import from its own line, and from the lines above it. The longest prefix counts.
LAYERS = [
    "portable virtual_gpu run.protocol run.__init__",
    "probes",
    "engines.vllm.runtime engines.vllm.references engines.vllm.probes",
    "credentials errors files parallel progress reference stored verbose document pythons cache actions",
    "hardware virtual_gpu.cards",
    "engines",
    "matrix",
    "wheels oci models tools",
    "facts",
    "lock",
    "audit",
    "engines.vllm.rules engines.vllm.audit engines.vllm.start engines.vllm.defaults "
    "engines.vllm.architectures",
    "results",
    "image",
    "run",
    "smoke",
    "release",
    "nightly adhoc",
    "api",
    "cli",
    "__init__ __main__",
]
RANKS = {prefix: rank for rank, line in enumerate(LAYERS) for prefix in line.split()}
IN_THE_STACK = RANKS["engines.vllm.probes"]  # the last layer that runs on the stack's Python

_OWN_NAMES = [
    *(op for ops in OPS.values() for op in ops),
    *(op.partition("::")[2] for ops in OPS.values() for op in ops if "_" in op.partition("::")[2]),
    *(name.rpartition(".")[2] for names in LIBRARIES.values() for name in names if "._C_" in name),
    *(spelling for backend in BACKENDS.values() for spelling in backend.spellings),
]
OF_VLLM = re.compile(
    r"(?<![\w./-])vllm[./](?!cmake)[a-z_]|^\s*(from|import) vllm\b|\bVLLM_[A-Z]|_vllm_"
    + "".join(rf"|\b{re.escape(name)}\b" for name in _OWN_NAMES)
)


def rank_of(module):
    return RANKS[max((p for p in RANKS if f"{module}.".startswith(f"{p}.")), key=len)]


def imports_of(module, text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ["smokehouse", *module.split(".")[: -node.level]] if node.level else []
            source = ".".join(filter(None, (*package, node.module)))
            yield from (f"{source}.{alias.name}" for alias in node.names)


def imports_from_below(module, text):
    own = (
        name.removeprefix("smokehouse.")
        for name in imports_of(module, text)
        if name.startswith("smokehouse.")
    )
    return [name for name in own if name != "__version__" and rank_of(name) > rank_of(module)]


def names_of_vllm(file, text):
    """In code and in strings. A comment may give an example, and `vllm` may be a variable."""
    if file.endswith(".py"):
        strings = [n.value for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Constant)]
        imports = [f"import {name}" for name in imports_of("", text)]
        pieces = [*imports, *(each if isinstance(each, str) else repr(each) for each in strings)]
    else:
        pieces = [line.partition("#")[0] for line in text.splitlines()]
    plain = (piece.replace("\\.", ".") for piece in pieces)
    return [found[0] for piece in plain if (found := OF_VLLM.search(piece))]


def test_each_layer_imports_only_those_above_it():
    wrong = {name: imports_from_below(name, path.read_text()) for name, path in SOURCES.items()}
    assert {name: imports for name, imports in wrong.items() if imports} == {}


def test_nothing_on_the_host_imports_a_probe():
    for name, path in SOURCES.items():
        if ".probes." not in f".{name}":
            assert not [i for i in imports_of(name, path.read_text()) if ".probes." in i], name


def test_what_runs_in_the_stack_needs_none_of_our_dependencies():
    beside_the_entrypoint = {
        path.stem for path in SOURCES.values() if path.parent.name == "runtime"
    }
    beside_the_entrypoint |= {"baked", "compat", "machine"}  # copied there from portable/
    allowed = {*sys.stdlib_module_names, "smokehouse", "numpy", *beside_the_entrypoint}
    for name, path in SOURCES.items():
        if rank_of(name) <= IN_THE_STACK:
            tops = {imported.partition(".")[0] for imported in imports_of(name, path.read_text())}
            computes = name.startswith(("virtual_gpu.compute", "engines.vllm.references"))
            own = {"torch"} if computes else set()
            if name.startswith("probes.judge"):
                own = {"torch", "transformers", "safetensors"}
            assert tops <= allowed | own, name


def test_only_its_own_folder_names_vllms_modules_ops_and_variables():
    paths = [path for pattern in ("*.py", "*.toml", "*.sh", "*.c") for path in ROOT.rglob(pattern)]
    paths += (ROOT / "templates").glob("*.j2")
    outside = (path for path in paths if ROOT / "engines/vllm" not in path.parents)
    found = {path.name: names_of_vllm(path.name, path.read_text()) for path in outside}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "text",
    [
        "import vllm.envs",
        "x = 'vllm/platforms/cuda.py'",
        r"x = r'vllm\.v1'",
        "x = 'VLLM_PORT'",
        "x = f'{x} rms_norm'",
        "x = 'FLASH_ATTN'",
    ],
)
def test_a_name_of_vllms_is_seen(text):
    assert names_of_vllm("a.py", text)


def test_an_import_from_below_is_seen():
    assert imports_from_below("audit.run", "from smokehouse.cli import main") == ["cli.main"]
    assert imports_from_below("probes.child", "from ..lock import uv") == ["lock.uv"]
