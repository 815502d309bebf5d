"""An entry with cards of both x86-64 and Arm hosts stands for two stacks."""

import pytest

from smokehouse.matrix.read import read_matrix

from fixtures.wheels import make_wheel

IMAGE = "registry.example.com/a@sha256:" + "0" * 64


def stacks_of(project, **settings):
    project.write(**{"targets": ["t4", "h100", "gh200", "DGX Spark"]} | settings)
    return read_matrix(project.folder / "matrix.yaml").stacks


def test_a_product_is_for_its_own_image_and_an_architecture_for_both(project):
    x86, arm = stacks_of(
        project,
        driver={"gh200": "580", "sm90": "570"},
        require={"sm90": "launch", "gb10": "import"},
        runners={"sm90": "plain", "gh200": "grace"},
        backends={"flashinfer": ["h100"], "triton": ["sm75", "sm90"]},
        models={"big": {"hub": "a/b", "targets": ["gh200"]}, "any": {"hub": "a/c"}},
    )
    assert [(s.name, s.tag, s.arch, [t.name for t in s.targets]) for s in (x86, arm)] == [
        ("small", "small", "x86_64", ["sm75", "sm90"]),
        ("small-arm64", "small", "aarch64", ["sm90", "sm121"]),
    ]
    assert [list(s.drivers.values()) for s in (x86, arm)] == [["570"], ["580"]]
    assert (x86.required, arm.required) == (
        {"sm90": "launch"},
        {"sm90": "launch", "sm121": "import"},
    )
    assert (x86.runners, arm.runners) == ({"sm90": ["plain"]}, {"sm90": ["grace"]})
    assert (list(x86.promises), list(arm.promises)) == (["flashinfer", "triton"], ["triton"])
    assert (sorted(x86.models), sorted(arm.models)) == (["any"], ["any", "big"])
    assert stacks_of(project, runners={"sm90": "plain"})[1].runners == {}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"require": {"gb200": "import"}}, "names sm100, which is not among"),
        ({"backends": {"triton": ["sm80"]}}, "names sm80, which is not among"),
        ({"targets": ["cpu-avx2", "gh200"]}, "a stack of their own"),
        ({"targets": ["h100", "gb200"], "require": {"gh200": "import"}}, "names sm90"),
    ],
)
def test_a_setting_for_no_image_is_refused(project, settings, words):
    project.write(**{"targets": ["h100", "gh200"]} | settings)
    assert words in project.run("list").err


@pytest.mark.parametrize(
    ("words", "cells"),
    [
        ("small sm90", "small/sm90 small-arm64/sm90"),
        ("small gh200", "small-arm64/sm90"),
        ("h100", "small/sm90"),
        ("small amd64", "small/sm75 small/sm90"),
        ("small-arm64", "small-arm64/sm90 small-arm64/sm121"),
    ],
)
def test_selection(project, words, cells):
    stacks_of(project)
    listed = project.ok("list", *words.split(), "--json").json["cells"]
    assert [f"{cell['stack']}/{cell['target']}" for cell in listed] == cells.split()


def test_each_is_locked_rendered_and_sent_to_machines_of_its_own_processor(
    project, index, tmp_path
):
    for version, arch in ((v, a) for v in ("1.0", "2.0") for a in ("x86_64", "aarch64")):
        index.add(make_wheel(tmp_path, "vllm", version, tag=f"py3-none-manylinux_2_28_{arch}"))
    project.top["registry"] = "registry.example.com/a"
    project.locked(targets=["h100"])
    alone = project.lock
    project.locked(targets=["h100", "gh200"])
    assert project.lock == alone
    of_arm = project.folder / "images/small-arm64"
    assert "x86_64" not in (of_arm / "lock.json").read_text() + (of_arm / "Dockerfile").read_text()

    plan = project.ok("nightly", "plan", "--json").json
    for kind, count in (("build", 1), ("smoke", 1), ("canary", 2)):
        assert [job["runner"] for job in plan[kind]] == [
            ["ubuntu-latest"],
            ["ubuntu-24.04-arm"],
        ] * count
    jobs = project.ok("smoke", "--emit-job", "--image", IMAGE, "--json").json["jobs"]
    pods = [job["spec"]["template"]["spec"] for job in jobs]
    assert [pod["nodeSelector"]["kubernetes.io/arch"] for pod in pods] == ["amd64", "arm64"]

    project.run("upgrade", "small", "--no-run", "--write")
    assert "vllm-2.0" in (of_arm / "lock.json").read_text()
    assert (project.versions["vllm"], project.run("render", "--check").code) == ("2.0", 0)
