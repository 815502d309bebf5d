"""What only a real container can show."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time

import pytest

from smokehouse.oci.engine import CONTAINER_LABEL

from fixtures import small_stack as stack

SERVER = "vllm/entrypoints/openai/api_server.py"
PACKAGES = "/opt/venv/lib/python3.11/site-packages"


@pytest.fixture
def containers(buildable, docker):
    def listed(*options):
        # By image too, since other workers run containers of their own.
        filters = [f"--filter=label={CONTAINER_LABEL}", f"--filter=ancestor={buildable.image}"]
        return set(docker("ps", "-q", *filters, *options).stdout.split())

    before = listed("--all")
    return lambda *options: listed(*options) - before


@pytest.fixture
def over_tcp(engine):
    """The engine behind a loopback port, with nothing to say that it shares our disk."""
    path = os.environ["DOCKER_HOST"].removeprefix("unix://")

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def serve():
        with contextlib.suppress(OSError):
            while client := listener.accept()[0]:
                upstream = socket.socket(socket.AF_UNIX)
                upstream.connect(path)
                for ends in ((client, upstream), (upstream, client)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.slow
def test_probes_run_unprivileged_with_no_network_over_a_remote_host(
    buildable, over_tcp, monkeypatch
):
    server = """
import os
assert os.listdir("/sys/class/net") == ["lo"] and os.getuid() and not os.access("/tmp", os.W_OK)
"""
    buildable.locked(python="3.11", vllm=stack.vllm_wheel(buildable.folder, {SERVER: server}).name)
    monkeypatch.setenv("DOCKER_HOST", over_tcp)
    assert f"{buildable.name} on sm75, in a container" in buildable.ok("smoke", "sm75").out
    assert "Building" not in buildable.ok("smoke", "sm80").err


def test_a_broken_stack_fails_on_each_probe_and_leaves_no_container(buildable, containers):
    changes = {stack.FA2: stack.fa2(on_load='asm("ud2")'), SERVER: "while True: pass"}
    buildable.locked(
        python="3.11",
        vllm=stack.vllm_wheel(buildable.folder, changes).name,
        xformers=stack.xformers_wheel(buildable.folder, torch=3).name,
        overrides=["xformers"],
        omit={"flashinfer-python": "large"},
        backends={"flashinfer": ["sm80"]},
        waive=[
            {"rule": rule, "package": package, "reason": "on purpose", "until": "2999-01-01"}
            for rule, package in (("backend", "flashinfer-python"), ("symbol", "xformers"))
        ],
    )
    buildable.ok("build")
    buildable_image = ["--image", buildable.image]
    run = buildable.run("smoke", "sm75", *buildable_image, "--deadline", "4", "--json")
    failed = ["extensions", "flash-attn-op", "flashinfer-wrappers", "xformers-operators", "server"]
    assert (run.code, run.failures()) == (1, failed)
    assert "SIGILL" in run.check("flash-attn-op")["detail"]
    assert "hung" in run.check("server")["detail"]
    assert not containers("--all")

    matrix = f"--matrix={buildable.folder}/matrix.yaml"
    with subprocess.Popen(
        [sys.executable, "-m", "smokehouse", "smoke", matrix, *buildable_image]
    ) as job:
        while not containers() and job.poll() is None:
            time.sleep(0.1)
        job.terminate()
    assert (job.returncode, containers("--all")) == (130, set())


@pytest.mark.slow
def test_an_image_that_is_not_the_locks_fails(buildable, docker):
    buildable.ok("build")
    steps = f"FROM {buildable.image}\nUSER root\nRUN rm {PACKAGES}/{stack.FA2}"
    docker("build", "--network=none", f"--tag={buildable.image}-cut", "-", input=steps)
    run = buildable.run("smoke", "sm75", "--image", f"{buildable.image}-cut", "--json")
    assert run.failures() == ["extensions", "flash-attn-op"]
    assert "is in the vllm wheel, but not in the image" in run.check("flash-attn-op")["detail"]

    buildable.locked(python="3.11", vllm=stack.vllm_wheel(buildable.folder, {"vllm/x.py": ""}).name)
    run = buildable.run("smoke", "sm75", "--image", buildable.image, "--json")
    assert run.failures() == ["versions"]
    assert "vllm was installed from another wheel" in run.check("versions")["detail"]


@pytest.mark.slow
def test_the_probes_check_what_the_audit_assumed_of_the_system(buildable, docker):
    buildable.ok("build")
    steps = f"FROM {buildable.image}\nUSER root\nRUN rm /usr/bin/g++"
    docker("build", "--network=none", f"--tag={buildable.image}-cut", "-", input=steps)
    run = buildable.run("smoke", "sm75", "--image", f"{buildable.image}-cut", "--json")
    assert run.failures() == ["system"]
    assert "g++ is missing" in run.check("system")["detail"]


def test_a_failed_audit_builds_nothing(buildable):
    buildable.locked(python="3.11", vllm=stack.vllm_wheel(buildable.folder, {stack.FA2: None}).name)
    run = buildable.run("build")
    assert (run.code, "varlen_fwd" in run.out) == (1, True)
    run = buildable.run("smoke", "sm80", "--json")
    assert (run.code, run.failures(rung="audit")) == (1, ["op"])
    assert run.json["cells"][0]["rungs"]["import"] == "not-run"
    assert not list(buildable.results.glob("build-*"))
