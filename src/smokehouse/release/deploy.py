"""Manifests that serve one model as it was proven, from the image that is live."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smokehouse.errors import BadInput, Unavailable, suggest
from smokehouse.hardware.targets import X86, Target
from smokehouse.image.contents import CACHE
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.stack import Stack
from smokehouse.portable.flags import Flags
from smokehouse.release.gate import candidate_of
from smokehouse.release.history import History
from smokehouse.release.statements import proven_models
from smokehouse.run.plan import ARBITRARY_UID
from smokehouse.run.runners.kubernetes import Nodes, hardened_context, placement_of

_MODELS = "/models"
_START_SECONDS = 1800  # A first start downloads the weights, and compiles.
_ASK_HEALTH = "import urllib.request as r; r.urlopen('http://127.0.0.1:{}/health', timeout=5)"


@dataclass(frozen=True)
class Service:
    model: str
    target: Target
    arch: str
    image: str  # by digest
    proof: dict[str, Any]  # see `proven_models`
    folder: Path  # that a model's path starts from

    @property
    def name(self) -> str:
        """As a name in DNS, which begins with a letter."""
        name = re.sub("[^a-z0-9]+", "-", f"{self.model[:45]}-{self.target}".lower()).strip("-")
        name += "" if self.arch == X86 else "-arm"
        return name if name[0].isalpha() else f"model-{name}"

    @property
    def port(self) -> int:
        written = Flags(tuple(self.proof["args"])).get("--port") or ""
        return int(written) if written.isdecimal() else 8000

    @property
    def arguments(self) -> list[str]:
        """Both Kubernetes and Compose take `$$` for a plain dollar sign."""
        given = Flags(tuple(self.proof["args"]))
        if "hub" in self.proof:
            place, _, commit = self.proof["hub"].partition("@")
            defaults = {"--revision": commit}
        else:
            place, defaults = f"{_MODELS}/{self.model}", {"--served-model-name": self.model}
        added = [f"{flag}={value}" for flag, value in defaults.items() if given.get(flag) is None]
        return [word.replace("$", "$$") for word in (place, *given.words, *added)]


def _proven_here(stack: Stack, target: Target, digest: str) -> dict[str, Any]:
    """Arguments may be proven later than the release, since they do not change the image."""
    try:
        candidate = candidate_of(stack, current_lock(stack))
    except BadInput:  # The matrix has moved on.
        return {}
    is_live = candidate.build and candidate.build.digest == digest
    own = (each for each in candidate.targets if each.target == target and is_live)
    return next((proven_models(candidate, each) for each in own), {})


def service_for(
    stack: Stack, model: str, target: Target, repository: str, history: History
) -> Service:
    if not (history.live and history.serving):
        raise Unavailable(
            f"{stack.name} has no live release.", f"see `smokehouse status {stack.name}`."
        )
    if not (evidence := history.images_of(history.live.tag).get(stack.arch)):
        message = f"{history.live.tag} has no image for {stack.arch}."
        raise Unavailable(message, f"see `smokehouse status {stack.tag}`.")
    proven = evidence.get("models", {}).get(target.name, {})
    proven = proven | _proven_here(stack, target, evidence["digest"])
    if model not in proven and model not in stack.models:
        raise BadInput(
            f"{stack.name} has no model `{model}`.", suggest(model, [*stack.models, *proven])
        )
    if model not in proven:
        message = f"{model} is not proven on {target} with {history.live.tag}."
        raise Unavailable(message, f"run `smokehouse smoke {stack.name} {target}` on that image.")
    image = f"{repository}@{history.serving}"
    return Service(model, target, stack.arch, image, proven[model], stack.matrix_file.parent)


def for_kubernetes(service: Service) -> list[dict[str, Any]]:
    def probe(period: int, failures: int) -> dict[str, Any]:
        health = {"path": "/health", "port": "http"}
        return {
            "httpGet": health,
            "periodSeconds": period,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        }

    volumes: dict[str, tuple[str, dict[str, Any]]] = {
        "cache": (CACHE, {"emptyDir": {}}),
        "shm": ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),
    }
    container: dict[str, Any] = {
        "name": "server",
        "image": service.image,
        "args": service.arguments,
        "ports": [{"name": "http", "containerPort": service.port}],
        "startupProbe": probe(10, _START_SECONDS // 10),
        "readinessProbe": probe(5, 3),
        "livenessProbe": probe(10, 6),
        "securityContext": hardened_context(),
    }
    if service.target.is_gpu:
        container["resources"] = {"limits": {"nvidia.com/gpu": str(service.proof["gpus"])}}
    if "hub" in service.proof:
        secret = {"name": "hf-token", "key": "token", "optional": True}
        container["env"] = [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": secret}}]
    else:
        claim = {"claimName": "models", "readOnly": True}
        volumes["models"] = (_MODELS, {"persistentVolumeClaim": claim})
    container["volumeMounts"] = [
        {"name": name, "mountPath": path} for name, (path, _) in volumes.items()
    ]
    pod = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT, which vLLM reads.
        **placement_of(service.target, service.arch, Nodes({})),
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
        "containers": [container],
    }

    def labels() -> dict[str, str]:  # anew each time, or YAML would write an anchor
        return {"app.kubernetes.io/name": service.name}

    template = {"metadata": {"labels": labels()}, "spec": pod}
    deployment = {"replicas": 1, "selector": {"matchLabels": labels()}, "template": template}
    ports = [{"name": "http", "port": service.port, "targetPort": "http"}]
    return [
        {
            "apiVersion": version,
            "kind": kind,
            "metadata": {"name": service.name, "labels": labels()},
            "spec": spec,
        }
        for version, kind, spec in (
            ("apps/v1", "Deployment", deployment),
            ("v1", "Service", {"selector": labels(), "ports": ports}),
        )
    ]


def for_compose(service: Service) -> list[dict[str, Any]]:
    server: dict[str, Any] = {
        "image": service.image,
        "command": service.arguments,
        "ports": [f"127.0.0.1:{service.port}:{service.port}"],
        "user": f"{ARBITRARY_UID}:{ARBITRARY_UID}",
        "read_only": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
        "shm_size": "4g",
        "restart": "unless-stopped",
        "volumes": [f"cache:{CACHE}"],
        "healthcheck": {
            "test": ["CMD", "python3", "-c", _ASK_HEALTH.format(service.port)],
            "interval": "10s",
            "start_period": f"{_START_SECONDS}s",
        },
    }
    if service.target.is_gpu:
        cards = {"driver": "nvidia", "count": service.proof["gpus"], "capabilities": ["gpu"]}
        server["deploy"] = {"resources": {"reservations": {"devices": [cards]}}}
    if "hub" in service.proof:
        server["environment"] = ["HF_TOKEN"]
    else:
        path = (service.folder / Path(service.proof["path"]).expanduser()).absolute()
        source = str(path.parent if path.suffix == ".json" else path).replace("$", "$$")
        place = f"{_MODELS}/{service.model}"
        server["volumes"].append(
            {"type": "bind", "source": source, "target": place, "read_only": True}
        )
    return [{"services": {service.name: server}, "volumes": {"cache": {}}}]
