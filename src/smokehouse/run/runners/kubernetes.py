"""A Kubernetes Job that runs one cell's probes, and the header by which its log is known."""

import base64
import fnmatch
import hashlib
import json
import lzma
import math
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from smokehouse.hardware.targets import OCI_ARCHES, Target
from smokehouse.image.contents import CACHE
from smokehouse.matrix.stack import Stack
from smokehouse.results.cells import Rung
from smokehouse.run.plan import ARBITRARY_UID, MODELS
from smokehouse.run.protocol import LONGEST, Plan
from smokehouse.run.shipping import ARGUMENTS, FOLDER, probe_files
from smokehouse.stored import Frozen

MODELS_HINT = (
    "Emit the Job with --models-claim, and keep it in a folder of its name on that volume."
)
_ARGUMENT_BYTES = 60_000  # Linux takes 128 KiB in one argument.
_PULL_SECONDS = 3600
_KEPT_SECONDS = 7 * 24 * 3600  # Its log goes with it.
_CORES = 2
_UNPACK = f"""\
import base64, lzma, os, pathlib, pickle, sys
for name, content in pickle.loads(lzma.decompress(base64.b64decode("".join(sys.argv[1:])))).items():
    pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(name).write_bytes(content)
os.makedirs("scratch", exist_ok=True)
os.execv(sys.executable, [sys.executable, *{json.dumps([*ARGUMENTS, f"{FOLDER}/scratch"])}])
"""


class Header(Frozen):
    stack: str
    target: str
    image: str  # by digest
    asked: str  # a checksum of what the matrix and the lock asked of the cell
    up_to: Rung = "forward"


def _without_comments(c_source: bytes) -> bytes:
    """`kubectl apply` takes only 256 KiB. Each line keeps its number."""
    return re.sub(rb"(?s)(?<!\S)/\* .*?\*/", lambda found: b"\n" * found[0].count(b"\n"), c_source)


def _packed(plan: Plan) -> list[str]:
    """The probes travel in the arguments, so that the Job is one object and needs no network."""
    for_text = [{"id": lzma.FILTER_LZMA2, "pb": 0}]
    files = probe_files(plan)
    for name in fnmatch.filter(files, "smokehouse/virtual_gpu/c/*"):
        files[name] = _without_comments(files[name])
    packed = lzma.compress(pickle.dumps(files, protocol=4), filters=for_text)
    text = base64.b64encode(packed).decode()
    return [text[at : at + _ARGUMENT_BYTES] for at in range(0, len(text), _ARGUMENT_BYTES)]


@dataclass(frozen=True)
class Nodes:
    """What a cluster asks of a pod before it runs it on the wanted nodes."""

    selector: Mapping[str, str]
    tolerated: Sequence[str] = ()  # the keys of their taints
    runtime_class: str | None = None


def _longest_run(plan: Plan, hardware: Target | None) -> int:
    """In which every probe may hang, and one may last as long as any is let."""
    probes = [each for each in plan.probes if not (hardware and each.rung == "launch")]
    deadlines = [each.deadline for probe in probes for each in (probe, probe.sequel) if each]
    return math.ceil(sum(deadlines) + LONGEST * max(deadlines, default=0))


def placement_of(target: Target | None, arch: str, nodes: Nodes) -> dict[str, Any]:
    """By the labels of NVIDIA's GPU Feature Discovery, or of Node Feature Discovery."""
    selector = {"kubernetes.io/arch": OCI_ARCHES[arch], **nodes.selector}
    placement: dict[str, Any] = {"nodeSelector": selector}
    taints = [*nodes.tolerated, *(["nvidia.com/gpu"] if target and target.is_gpu else [])]
    if taints:
        keys = dict.fromkeys(taints)
        placement["tolerations"] = [{"key": key, "operator": "Exists"} for key in keys]
    if nodes.runtime_class:
        placement["runtimeClassName"] = nodes.runtime_class
    if nodes.selector or not target:
        return placement
    if target.is_gpu:
        major, minor = divmod(target.capability, 10)
        labels = {
            "nvidia.com/gpu.compute.major": str(major),
            "nvidia.com/gpu.compute.minor": str(minor),
        }
        placement["nodeSelector"] |= labels
        return placement
    flag = "feature.node.kubernetes.io/cpu-cpuid.{}".format
    placement["nodeSelector"][flag("AVX512VL" if target.name == "cpu-avx512" else "AVX2")] = "true"
    if target.name == "cpu-avx2":  # On a better CPU vLLM would load another library.
        terms = [{"matchExpressions": [{"key": flag("AVX512VL"), "operator": "DoesNotExist"}]}]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        placement["affinity"] = {"nodeAffinity": required}
    return placement


def hardened_context() -> dict[str, Any]:
    return {
        "runAsUser": ARBITRARY_UID,
        "runAsGroup": ARBITRARY_UID,
        "runAsNonRoot": True,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def job_for(
    header: Header, stack: Stack, plan: Plan, nodes: Nodes, models_claim: str | None
) -> dict[str, Any]:
    target = Target(header.target)
    hardware = target if header.up_to == "forward" else None  # Any node serves the lower rungs.
    volumes: dict[str, tuple[str, dict[str, Any]]] = {
        "probes": (FOLDER, {"emptyDir": {}}),
        "cache": (CACHE, {"emptyDir": {}}),
        "shm": ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),
    }
    if models_claim:
        claim = {"claimName": models_claim, "readOnly": True}
        volumes["models"] = (MODELS, {"persistentVolumeClaim": claim})
    resources: dict[str, Any] = {"requests": {"cpu": str(_CORES), "memory": "8Gi"}}
    if hardware and hardware.is_gpu:
        own = (probe.gpus for probe in plan.part("forward").probes)
        resources["limits"] = {"nvidia.com/gpu": str(max(own, default=1))}
    container: dict[str, Any] = {
        "name": "probes",
        "image": header.image,
        "workingDir": FOLDER,
        "resources": resources,
        "securityContext": hardened_context(),
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
        "command": ["python3", "-c", _UNPACK],
        "args": _packed(replace(plan, header=header.model_dump_json(), compile_jobs=_CORES)),
    }
    if "limits" not in resources:  # Where NVIDIA's runtime is the default, it would get every card.
        container["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    readable = re.sub("[^a-z0-9]+", "-", stack.name.lower())[:30].strip("-")
    labels = {"app.kubernetes.io/name": "smokehouse"}
    pod = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT, which vLLM reads.
        **placement_of(hardware, stack.arch, nodes),
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
        "containers": [container],
    }
    # A Job's pod cannot be changed, so another pod needs another name.
    unique = hashlib.sha256(json.dumps(pod).encode()).hexdigest()[:8]
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": f"smoke-{readable}-{target}-{unique}", "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "activeDeadlineSeconds": _longest_run(plan, hardware) + _PULL_SECONDS,
            "template": {"metadata": {"labels": dict(labels)}, "spec": pod},
        },
    }
