"""`compat`, from the lock to a launch on a virtual card whose host has an old driver."""

import json
import subprocess
import sys

import pytest
import yaml

from smokehouse.hardware import compat
from smokehouse.virtual_gpu.build import build_card, with_card
from smokehouse.virtual_gpu.cards import describe

from fixtures import gpu_stack, small_stack
from fixtures.virtual_card import Cards
from fixtures.wheels import make_wheel


def on_old_driver(launchable, card, driver="535.161.08", **settings):
    return launchable(
        architectures=(80, 89), targets=[card], driver=driver, backends={}, **settings
    )


def launch(project):
    run = project.run("smoke", "--runner=venv", "--json")
    assert run.out, run.err
    return run


def driver_finding(run):
    findings = run.json.get("findings") or run.json["stacks"][0]["findings"]
    return next((each for each in findings if each["rule"] == "driver"), None)


@pytest.mark.slow
def test_an_a100_launches_on_535_with_it_and_not_without(launchable, compat_channel, only_probes):
    only_probes("launch-card", "launch-llama-*", "launch-serving")
    project = on_old_driver(launchable, "a100", compat=True)
    run = launch(project)
    (cell,) = run.json["cells"]
    assert (cell["rungs"]["audit"], cell["rungs"]["launch"]) == ("pass", "pass"), run.failures()
    assert (cell["virtual_card"]["driver"], cell["oldest_driver"]) == ("535.161.08", "535")
    assert "libraries 595.45.04 are used" in run.check("launch-card")["detail"]
    assert compat_channel.url.encode() not in project.everything_written()

    run = launch(on_old_driver(launchable, "a100"))
    assert "launch-llama-default-bfloat16" in run.failures(rung="launch")
    assert "try `compat: true`" in run.check("launch-serving")["detail"]
    assert "add `compat: true`" in driver_finding(project.run("audit", "--json"))["fix"]


@pytest.mark.slow
def test_an_rtx_4090_is_refused_with_the_reason(launchable, compat_channel, only_probes):
    only_probes("launch-card", "launch-serving")
    run = launch(on_old_driver(launchable, "rtx4090", compat=True))
    reason = "on data-centre cards, and not on the NVIDIA GeForce RTX 4090"
    assert reason in run.check("launch-serving")["detail"]
    assert reason in run.out.partition("launch-card")[0]  # The audit says so too.


@pytest.mark.parametrize(
    ("target", "driver", "version", "cause"),
    [
        ("l4", "570.86.10", "595.45.04", None),
        ("a100", "550.54.14", "590.48.01", None),
        ("a100", "545", "595.45.04", "535, 570, 580 and 590, and not on 545"),
        ("rtxa6000", "570", "595.45.04", "on some workstation cards"),
        ("rtx3080", "570", "595.45.04", "data-centre cards"),
        ("b200", "535", "595.45.04", "sm100 needs driver 570"),
    ],
)
def test_the_audit_takes_them_only_for_a_pair_that_nvidia_supports(
    launchable, compat_channel, target, driver, version, cause
):
    project = on_old_driver(launchable, target, driver, compat=True)
    assert [package["version"] for package in project.lock["conda"]] == [version]
    finding = driver_finding(project.run("audit", "--json"))
    assert cause in finding["message"] if cause else not finding


def test_check_and_suggest_offer_them(servable):
    fleet = ["--target=a100", "--driver=535.161.08"]
    assert (
        "add --compat"
        in driver_finding(servable.run("check", "vllm==1.0", *fleet, "--json"))["fix"]
    )
    assert (
        servable.ok("check", "vllm==1.0", *fleet, "--compat", "--json").json["verdict"] == "clear"
    )
    (entry,) = yaml.safe_load(servable.ok("suggest", *fleet).out)["stacks"].values()
    assert (entry["compat"], entry["targets"]) == (True, ["a100"])
    assert "compat" not in servable.ok("suggest", "--target=a100", "--driver=580").out
    assert servable.run("suggest", *fleet, "--no-compat").code == 1
    assert servable.run("suggest", "--target=rtx4090", "--driver=535").code == 1


def test_suggest_does_not_rule_out_by_one_wheel_what_they_would_mend(servable, index, tmp_path):
    files = {small_stack.CORE: gpu_stack.kernels((80,))}
    index.add(make_wheel(tmp_path, "vllm", "2.0", files, ["torch==2.0"], gpu_stack.TAG))
    fleet = ["--target=a100", "--driver=535.161.08"]
    assert "needs driver 580" in servable.run("suggest", *fleet, "--no-compat").out
    assert "needs driver 580" not in servable.ok("suggest", *fleet).out


def test_other_bytes_than_the_locked_ones_are_refused(launchable, compat_channel):
    project = on_old_driver(launchable, "a100", compat=True)
    compat_channel.newest.write_bytes(b"other")
    assert "is not the locked cuda-compat-impl" in launch(project).check("install")["detail"]


def test_a_cpu_stack_passes_over_the_defaults_and_refuses_its_own(project):
    stack = "stacks: {a: {python: 3.11, vllm: 1.0, targets: cpu-avx2%s}}"
    (project.folder / "matrix.yaml").write_text("format: 1\ndefaults: {compat: Yes}\n" + stack % "")
    project.ok("list")
    (project.folder / "matrix.yaml").write_text("format: 1\n" + stack % ", bake: true")
    assert "matrix.yaml:2: `bake` is for stacks with GPU targets" in project.run("list").err


@pytest.mark.parametrize(
    ("product", "driver", "status"),
    [("a100", "535", 0), ("a100", "545", 803), ("rtx4090", "535", 804)],
)
def test_the_virtual_card_answers_as_the_libraries_would(
    compiler, tmp_path, product, driver, status
):
    (tmp_path / "libcuda.so.1").touch()
    rule = compat.rule_for("595.45.04", "13.0", str(tmp_path))
    build_card(
        describe(product, driver, 1, rule), Cards(tmp_path).packages, tmp_path / "card", ["-O0"]
    )
    code = (
        "from ctypes import *\ncuda, version = CDLL('libcuda.so.1'), c_int()\n"
        "cuda.cuDriverGetVersion(byref(version))\n"
        "print([version.value, cuda.cuInit(0), int(hasattr(cuda, 'cuCtxGetDevice_v2'))])"
    )
    host = with_card({}, tmp_path / "card")
    forward = host | {"LD_LIBRARY_PATH": f"{tmp_path}:{host['LD_LIBRARY_PATH']}"}
    said = [
        json.loads(subprocess.check_output([sys.executable, "-c", code], env=env))
        for env in (host, forward)
    ]
    assert (said[0][0] // 1000, said[0][1:], said[1]) == (12, [0, 0], [13020, status, 1])
