"""A real API server admits our Jobs and Deployments, under the strictest standard of pod security."""

import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
import requests
import trustme

from smokehouse.hardware.targets import find_target
from smokehouse.release.deploy import Service, for_kubernetes

from fixtures.project import eventually
from fixtures.shipped import ROOT

IMAGE = "registry.example.com/team/vllm@sha256:" + "1" * 64


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def post(tmp_path):
    tools, authority, (store, peer, port) = (
        tmp_path / "tools",
        trustme.CA(),
        [free_port() for _ in range(3)],
    )
    install = [
        sys.executable,
        ROOT / "scripts/conda_install.py",
        "linux-64",
        tools,
        tools,
        tmp_path / "conda",
    ]
    subprocess.run([*install, "kubernetes-server", "etcd"], check=True)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    own = authority.issue_cert("127.0.0.1")
    own.private_key_pem.write_to_path(tmp_path / "key.pem")
    own.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    (tmp_path / "tokens").write_text("a-token,admin,1,system:masters\n")
    etcd = [tools / "bin/etcd", f"--listen-peer-urls=http://127.0.0.1:{peer}"]
    etcd += [f"--{kind}-client-urls=http://127.0.0.1:{store}" for kind in ("listen", "advertise")]
    server = [tools / "bin/kube-apiserver", f"--etcd-servers=http://127.0.0.1:{store}"]
    server += [f"--secure-port={port}", "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"]
    server += [
        "--tls-cert-file=cert.pem",
        "--tls-private-key-file=key.pem",
        "--token-auth-file=tokens",
    ]
    server += [f"--service-account-{kind}-file=key.pem" for kind in ("key", "signing-key")]
    server += ["--service-account-issuer=tests", "--endpoint-reconciler-type=none"]
    server += ["--disable-admission-plugins=ServiceAccount"]  # No controller makes the default one.
    options = {"headers": {"Authorization": "Bearer a-token"}, "verify": str(tmp_path / "ca.pem")}

    def is_up():
        assert all(each.poll() is None for each in started), (tmp_path / "log").read_text()
        with suppress(requests.ConnectionError):
            return requests.get(f"https://127.0.0.1:{port}/readyz", **options).ok

    with ExitStack() as stack, (tmp_path / "log").open("w") as log:
        started = [
            stack.enter_context(subprocess.Popen(c, cwd=tmp_path, stderr=log))
            for c in (etcd, server)
        ]
        for each in started:
            stack.callback(each.kill)
        eventually(is_up)
        yield lambda path, body: requests.post(
            f"https://127.0.0.1:{port}/{path}?fieldValidation=Strict", json=body, **options
        )


def make_strict_namespace(post):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    assert post("api/v1/namespaces", {"metadata": {"name": "smoke", "labels": labels}}).ok


def test_what_deploy_writes_is_admitted(post, tmp_path):
    make_strict_namespace(post)
    for name, source in (("7B.chat", {"path": "chat"}), ("hub", {"hub": f"team/chat@{'1' * 40}"})):
        proof = {"args": ["--port", "9000"], "gpus": 2, **source}
        served = Service(name, find_target("a100"), IMAGE, proof, tmp_path)
        deployment, service = for_kubernetes(served)
        pod = {"metadata": deployment["metadata"], "spec": deployment["spec"]["template"]["spec"]}
        for path, body in (
            ("apis/apps/v1/namespaces/smoke/deployments", deployment),
            ("api/v1/namespaces/smoke/services", service),
            ("api/v1/namespaces/smoke/pods", pod),
        ):
            answer = post(path, body)
            assert answer.status_code == 201, answer.text[:1000]


def test_each_job_and_its_pod_are_admitted(post, small):
    make_strict_namespace(post)
    assert post(
        "apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    ).ok
    small.locked()
    flags = ["--runtime-class=nvidia", "--tolerate=sku", "--models-claim=weights", "--json"]
    for job in small.ok("smoke", "--emit-job", f"--image={IMAGE}", *flags).json["jobs"]:
        pod = {"metadata": job["metadata"], "spec": job["spec"]["template"]["spec"]}
        for path, body in (
            ("apis/batch/v1/namespaces/smoke/jobs", job),
            ("api/v1/namespaces/smoke/pods", pod),
        ):
            answer = post(path, body)
            assert answer.status_code == 201, answer.text[:1000]
    pod["spec"]["containers"][0]["securityContext"].pop("capabilities")
    assert "violates PodSecurity" in post("api/v1/namespaces/smoke/pods", pod).text
