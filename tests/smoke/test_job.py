"""A Job is valid, and its container, run as Kubernetes would run it, gives the same result."""

import json

import kubernetes_validate
import pytest
import yaml

from smokehouse.portable import machine

IMAGE = "registry.example.com/team/vllm@sha256:" + "1" * 64


def jobs_of(project, *arguments):
    jobs = list(yaml.safe_load_all(project.ok("smoke", "--emit-job", *arguments).out))
    for job in jobs:
        kubernetes_validate.validate(job, kubernetes_validate.latest_version(), strict=True)
        assert len(job["metadata"]["name"]) <= 63
    return [job["spec"]["template"]["spec"] for job in jobs]


def run_pod(docker, pod, folder):
    (container,) = pod["containers"]
    security = container["securityContext"]
    options = [
        "--rm",
        "--network=none",
        "--read-only",
        "--cap-drop=ALL",
        f"--workdir={container['workingDir']}",
    ]
    options += [
        f"--user={security['runAsUser']}:{security['runAsGroup']}",
        f"--entrypoint={container['command'][0]}",
    ]
    for mount in container["volumeMounts"]:
        (empty := folder / "volumes" / mount["name"]).mkdir(parents=True)
        empty.chmod(0o777)  # as Kubernetes makes an emptyDir
        options.append(f"--volume={empty}:{mount['mountPath']}")
    return docker(
        "run", *options, container["image"], *container["command"][1:], *container["args"]
    ).stdout


def test_each_cell_gets_a_valid_job_for_its_own_nodes(small):
    small.locked(
        targets=["sm75", "sm120"], models={"big": {"path": "big", "gpus": 2, "targets": ["sm120"]}}
    )
    turing, blackwell = jobs_of(small, "--image", IMAGE, "--models-claim=weights")
    assert turing["containers"][0]["image"] == IMAGE
    assert [pod["nodeSelector"]["nvidia.com/gpu.compute.major"] for pod in (turing, blackwell)] == [
        "7",
        "12",
    ]
    assert [pod["containers"][0]["resources"]["limits"] for pod in (turing, blackwell)] == [
        {"nvidia.com/gpu": n} for n in "12"
    ]
    (pod,) = jobs_of(small, "sm75", "--image", IMAGE, "--node-selector=pool=t4")
    assert pod["nodeSelector"] == {"kubernetes.io/arch": "amd64", "pool": "t4"}
    (pod,) = jobs_of(small, "sm75", "--image", IMAGE, "--tolerate=sku", "--runtime-class=nvidia")
    assert [each["key"] for each in pod["tolerations"]] == ["sku", "nvidia.com/gpu"]
    assert pod["runtimeClassName"] == "nvidia"
    assert "--push" in small.run("smoke", "--emit-job").err

    (job,) = small.ok("smoke", "--emit-job", "sm75", "--image", IMAGE, "--json").json["jobs"]
    for flag in ("--tolerate=sku", "--deadline=99"):  # A Job that exists cannot be changed.
        emitted = small.ok("smoke", "--emit-job", "sm75", "--image", IMAGE, flag, "--json")
        assert emitted.json["jobs"][0]["metadata"]["name"] != job["metadata"]["name"]
    assert job["spec"]["ttlSecondsAfterFinished"] == 7 * 24 * 3600
    assert 4 < job["spec"]["activeDeadlineSeconds"] / 3600 < 9
    assert len(json.dumps(job)) < 250_000  # `kubectl apply` keeps a copy in a note of 256 KiB.
    job["spec"]["template"]["spec"]["nodeSelectors"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, kubernetes_validate.latest_version(), strict=True)


@pytest.mark.long
@pytest.mark.slow
def test_its_log_collects_into_the_result_of_a_container(
    engine, docker, shared_layers, on_cpu, tmp_path
):
    target = machine.cpu_target()
    on_cpu.lock_cpu()
    (image,) = on_cpu.ok("build", "--push", "--json").json["images"]
    (direct,) = on_cpu.ok("smoke", target, "--require=forward", "--json").json["cells"]
    (pod,) = jobs_of(on_cpu, target)
    assert pod["containers"][0]["image"].endswith("@" + image["digest"])
    log = run_pod(docker, pod, tmp_path)

    def collect(text):
        (tmp_path / "job.log").write_bytes(text if isinstance(text, bytes) else text.encode())
        return on_cpu.run("smoke", "--collect", tmp_path / "job.log", "--require=forward", "--json")

    def essence(cell):
        checks = [{**check, "seconds": None} for check in cell["checks"]]
        return {
            **cell,
            "checks": checks,
            "image": cell["image"]["digest"],
            "time": None,
            "in_job": None,
            "machine": None,
        }

    stamped = "\ufeff$ kubectl logs\r\n" + "".join(
        f"2026-01-01T00:00:00Z {line}\r\n" for line in log.splitlines()
    )
    for text in (log, stamped):
        run = collect(text)
        assert (run.code, essence(run.json["cells"][0])) == (0, essence(direct))
    run = collect(log[:-20])
    assert (run.code, run.check("serving")["outcome"]) == (3, "not-run")
    assert collect(log.partition("\n")[0]).json["cells"][0]["rungs"]["import"] == "not-run"
    assert "UTF-16" in collect(log.encode("utf-16")).err
    on_cpu.lock_cpu(features=["soft-capping"])
    run = collect(log)
    assert (run.code, run.json["cells"]) == (2, [])


@pytest.mark.long
@pytest.mark.slow
def test_up_to_launch_it_needs_no_card(
    engine, docker, installer, index, shared_layers, launchable, tmp_path
):
    index.add(installer)
    project = launchable(python="3.11")
    project.ok("build", "--push")
    (pod,) = jobs_of(project, "sm75", "--up-to=launch")
    assert pod["nodeSelector"] == {"kubernetes.io/arch": "amd64"}
    assert "limits" not in pod["containers"][0]["resources"]
    assert pod["containers"][0]["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    (tmp_path / "job.log").write_text(run_pod(docker, pod, tmp_path))
    run = project.ok("smoke", "--collect", tmp_path / "job.log", "--require=launch", "--json")
    assert run.check("launch-serving")["launches"] == 1
