"""vLLM's native libraries load, and have the op that its Python calls."""

from __future__ import annotations

import ast
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from smokehouse.engines.vllm.probes import installed_vllm
from smokehouse.engines.vllm.probes.installed_vllm import libraries
from smokehouse.portable import machine
from smokehouse.portable.paths import module_name
from smokehouse.portable.wording import death
from smokehouse.probes import installed
from smokehouse.probes.child import note_cause
from smokehouse.probes.installed import REBUILD, libraries_of, load_library, require
from smokehouse.probes.outcome import Account, CannotTell, Mismatch, per_target
from smokehouse.run.protocol import Known

_TOOLKIT_LIBRARY = re.compile(
    r"/\S*/lib(?:cudart|cublas|cudnn|nccl|nvrtc|cusparse|cufft)\S*\.so\S*"
)
ROLE = "flash-attention-2"
_ONE_COMMIT = (
    "use a vLLM wheel whose Python and binaries come from one commit; "
    "VLLM_USE_PRECOMPILED mixes two."
)


def _toolkit_outside_prefix() -> list[str]:
    mapped = _TOOLKIT_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace"))
    return sorted({path for path in mapped if not path.startswith(os.path.realpath(sys.prefix))})


def _load_alone(file: str, path: Path) -> list[str]:
    """Load in a fork: one library cannot mask another's missing need, or end the rest's turn."""
    with tempfile.TemporaryFile() as report:
        if (child := os.fork()) == 0:
            try:
                load_library("vllm", file, path)
                pickle.dump(_toolkit_outside_prefix(), report)
            except Mismatch as failure:
                note_cause(failure)
                pickle.dump(failure.account, report)
            finally:
                report.flush()
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        report.seek(0)
        answer = None if status else pickle.loads(report.read() or pickle.dumps(None))
    if answer is None:
        fix = "pin a vLLM that was built for this torch and this CPU."
        raise Mismatch(f"{death(status)} while loading {file}.", fix, Account(exit_status=status))
    if isinstance(answer, Account):
        raise Mismatch(answer.text, answer.fix)
    return list(answer)


def _too_new_for_this_cpu() -> list[str]:
    """A CPU build has a library for each ISA, and loading one for a better CPU is SIGILL."""
    if not libraries("cpu-avx2"):
        return []
    if machine.cpu_target() != "cpu-avx512":
        return [*libraries("cpu"), *libraries("cpu-avx512")]
    if "avx512_bf16" not in machine.cpu_features():
        return list(libraries("cpu"))
    return []


def _link_alone(file: str, path: Path) -> None:
    """The loader binds every symbol, as for `ldd -r`, and runs none of the library's code."""
    if not path.is_file():
        raise Mismatch(f"{file} is in the vllm wheel, but not in the image.", REBUILD)
    torch = Path(str(require("torch").__file__)).with_name("lib")
    environment = dict.fromkeys(("LD_TRACE_LOADED_OBJECTS", "LD_BIND_NOW", "LD_WARN"), "1")
    environment["LD_LIBRARY_PATH"] = f"{torch}:{os.environ.get('LD_LIBRARY_PATH', torch)}"
    done = subprocess.run(
        ["/lib64/ld-linux-x86-64.so.2", path],
        env=environment,
        capture_output=True,
        errors="replace",
    )
    output = done.stdout + done.stderr
    unmet = re.findall(r"(\S+) => not found|undefined symbol: (?!_?Py)(\S+)", output)
    if unmet or done.returncode:
        lacking = ", ".join("".join(each) for each in unmet[:3]) or done.stderr.strip()
        fix = "pin a vLLM that was built for this torch, or add the library's package to `apt`."
        raise Mismatch(f"{file} does not link: {lacking}.", fix)


def extensions(known: Known) -> str:
    """Every native library in the vLLM wheel loads."""
    files = libraries_of("vllm")
    if not files:
        raise Mismatch("the vLLM wheel has no compiled extension.", "pin a wheel of a full build.")
    require("torch")
    if not known.capability:
        per_target()  # Whether SIGILL is the library's fault depends on the target.
    failures, outside = [], set()
    too_new = _too_new_for_this_cpu()
    for file, path in files.items():
        try:
            if file in too_new:
                _link_alone(file, path)
            else:
                outside.update(_load_alone(file, path))
        except Mismatch as failure:
            failures.append(failure)
    if failures:
        causes = " ".join(map(str, failures[:3]))
        first = failures[0].account
        count = f"{len(failures)} of {len(files)} extensions do not load"
        raise Mismatch(f"{count}: {causes}", first.fix, first)
    if outside and known.on_host:
        raise CannotTell(
            f"they load only with this machine's {', '.join(sorted(outside))}, which the image "
            "may lack. Smoke it in a container."
        )

    def listed(files: Iterable[str]) -> str:
        return ", ".join(module_name(file).removeprefix("vllm.") for file in files)

    if not too_new:
        return f"all {len(files)} load: {listed(files)}."
    loaded = listed(file for file in files if file not in too_new)
    return f"these load: {loaded}. These link, and need a better CPU to load: {listed(too_new)}."


def calls_to_op() -> list[tuple[str, str, ast.Call]]:
    """Each call in vLLM's source: its place, the op's name, and the call."""
    calls = []
    for op in installed_vllm.layout()["ops"][ROLE]:
        spelled = "torch.ops." + op.replace("::", ".")
        for file, source in installed.sources_mentioning("vllm", spelled):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == spelled:
                    calls.append((f"{file}:{node.lineno}", op, node))
    return calls


def mismatch(call: ast.Call, parameters: list[Any]) -> str | None:
    """Why the dispatcher would refuse this call, as far as the source shows."""
    if any(isinstance(a, ast.Starred) for a in call.args) or not all(k.arg for k in call.keywords):
        raise CannotTell("vLLM passes the op unpacked arguments, which cannot be counted.")
    positional = [parameter.name for parameter in parameters if not parameter.kwarg_only]
    if len(call.args) > len(positional):
        return f"passes {len(call.args)} arguments, and the op takes {len(positional)}"
    passed = dict(zip(positional, call.args))
    for keyword in call.keywords:
        if keyword.arg in passed or keyword.arg not in {p.name for p in parameters}:
            return f"passes `{keyword.arg}`, which the op does not take there"
        passed[keyword.arg] = keyword.value
    for parameter in parameters:
        value = passed.get(parameter.name)
        if value is None and not parameter.has_default_value():
            return f"passes {len(passed)} arguments and leaves out `{parameter.name}`"
        if isinstance(value, ast.Constant) and not _fits(value.value, str(parameter.type)):
            return f"passes {value.value!r} as `{parameter.name}`, which is a {parameter.type}"
    return None


def _fits(literal: object, schema_type: str) -> bool:
    if literal is None:
        return schema_type.startswith("Optional") or schema_type == "Tensor"
    return not re.search("Tensor|Generator", schema_type)


def _without_a_call(promised: bool) -> str:
    """Early releases leave FlashAttention to another package, or do without."""
    if any("flash_attn" in file for file in installed.libraries_of("vllm")):
        raise installed_vllm.not_found("call to FlashAttention 2")
    for interface in installed_vllm.layout()["modules"]["flash-attention"]:
        if any(installed.sources_mentioning("vllm", interface)):
            installed.require(interface)
            message = f"vLLM uses {interface}, but its wheel has no library there."
            raise Mismatch(message, _ONE_COMMIT)
    if promised:
        raise CannotTell("this vLLM has no FlashAttention of its own, and no probe reads others.")
    return "this vLLM has no FlashAttention of its own, and none is promised."


def flash_attn_op(known: Known, is_promised: bool) -> str | Account:
    """FlashAttention 2's op has a schema and a CUDA kernel, and takes what vLLM's Python passes."""
    calls = calls_to_op()
    if not calls:
        return _without_a_call(is_promised)
    place, qualified, _ = calls[0]
    namespace, name = qualified.split("::")
    op = f"torch.ops.{namespace}.{name}"
    if not installed_vllm.libraries(ROLE):
        if any(f"/{namespace}." in file for file in installed.libraries_of("vllm")):
            raise installed_vllm.not_found("library for FlashAttention 2")
        cause = f"{op} is missing: {place} calls it, but the vLLM wheel has no {namespace} library."
        raise Mismatch(cause, _ONE_COMMIT)
    for file, path in installed_vllm.libraries(ROLE).items():
        try:
            installed.load_library("vllm", file, path)
        except Mismatch as failure:
            raise Mismatch(f"{op} is missing: {failure}", failure.account.fix) from failure
    packet = getattr(getattr(installed.require("torch").ops, namespace), name, None)
    if packet is None:
        raise Mismatch(f"{namespace} loads, but registers no {name}.", _ONE_COMMIT)
    if not installed.has_cuda_kernel(qualified):
        raise Mismatch(f"{op} has a schema but no CUDA kernel.", "pin a CUDA build of vLLM.")
    parameters = packet.default._schema.arguments
    for place, _, call in calls:
        if problem := mismatch(call, parameters):
            raise Mismatch(f"{place} cannot call {op}: it {problem}.", _ONE_COMMIT)
    installed_vllm.simulate(known.capability)
    installed_vllm.module("flash-attention")
    text = f"{op} has a CUDA kernel and takes the {len(call.args)} arguments that vLLM passes."
    return Account(text, loads_backend="flash-attn")
