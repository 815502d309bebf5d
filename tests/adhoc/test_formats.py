"""`check --from` and `init --from`, on files that each format's own tool wrote."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from uv import find_uv_bin

from smokehouse.adhoc.request import make_request
from smokehouse.lock.resolve import INSTALLERS

from fixtures import small_stack as stack
from fixtures.project import BASE
from fixtures.wheels import make_wheel

WRITTEN = Path(__file__).parents[1] / "fixtures/written"
TORCH = "2.13.0+cpu"
PROJECT = """
[project]
name = "serving"
version = "0"
requires-python = ">=3.10,<3.12"
dependencies = [
  "vllm==1.0",
  "windows-only; sys_platform == 'win32'",
  "lib==1; python_version < '3.11'",
  "lib==2; python_version >= '3.11'",
]
optional-dependencies.more = ["web[standard]"]
[dependency-groups]
dev = ["linter"]
"""
AS_SAVED = {
    "clean": lambda text: text.encode(),
    "by Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "by PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "with CR": lambda text: text.replace("\n", "\r").encode(),
    "in a thread": lambda text: f"Here is mine:\n\n```\n{text}\n```\n\nAny idea why?\n".encode(),
}


def uv(project, *arguments):
    command = [find_uv_bin(), *arguments, "--no-cache", "--python=3.11", "--quiet"]
    subprocess.run(
        command, cwd=project.folder, check=True, env=os.environ | {"UV_PYTHON_DOWNLOADS": "never"}
    )


@pytest.fixture
def uv_project(small, publish):
    for name, version in (
        ("windows-only", "1"),
        ("lib", "1"),
        ("lib", "2"),
        ("loop", "1"),
        ("linter", "1"),
    ):
        publish(name, version)
    publish("web", "1", "loop; extra == 'standard'", metadata="Provides-Extra: standard\n")
    (small.folder / "pyproject.toml").write_text(PROJECT)
    uv(small, "lock")
    uv(small, "export", "--all-extras", "--no-dev", "--output-file=pylock.toml")
    return small


def checked(project, file, *more):
    answer = project.run("check", "--from", file, "--target=a100", *more, "--json").json
    return answer["verdict"], {each["name"]: each["version"] for each in answer["packages"]}


@pytest.mark.parametrize("name", ["uv.lock", "pylock.toml"])
def test_a_lock_gives_what_it_installs_on_linux(uv_project, name, tmp_path):
    main = {"vllm": "1.0", "torch": "2.0", "flashinfer-python": "0.5", "xformers": "0.2"}
    expected = main | {"web": "1", "loop": "1", "lib": "2"}
    for save in AS_SAVED.values():
        (tmp_path / "saved").write_bytes(save((uv_project.folder / name).read_text()))
        assert checked(uv_project, tmp_path / "saved") == ("clear", expected)
    assert checked(uv_project, tmp_path / "saved", "--python=3.10")[1]["lib"] == "1"


def test_a_package_that_uv_lists_with_no_file_is_not_a_damaged_lock(uv_project):
    path = uv_project.folder / "pylock.toml"
    text = path.read_text() + '\n[[packages]]\nname = "gone"\nversion = "1"\n'
    for marker, verdict in (("", "unknown"), ("marker = \"sys_platform == 'darwin'\"", "clear")):
        path.write_text(text + marker)
        assert checked(uv_project, path)[0] == verdict


def test_other_bytes_than_a_lock_names_give_no_verdict(uv_project, index, tmp_path):
    index.add(stack.vllm_wheel(tmp_path, {"vllm/more.py": ""}))
    run = uv_project.run("check", "--from", uv_project.folder / "uv.lock", "--target=a100")
    assert (run.code, "is not one that the lock names" in run.out) == (3, True)


@pytest.mark.parametrize("name", ["uv.lock", "pylock.toml"])
def test_a_damaged_lock_is_bad_input(uv_project, name):
    path = uv_project.folder / name
    text = path.read_text()
    for damaged in (
        text.replace('name = "torch"', "name = torch"),
        text.replace('name = "torch"', ""),
    ):
        path.write_text(damaged)
        run = uv_project.run("check", "--from", path, "--target=a100")
        assert (run.code, name in run.err) == (2, True)


def test_our_own_lock_is_judged_without_what_it_omits(small, tmp_path):
    versions = small.locked(omit={"xformers": "No target uses it."})
    for save in AS_SAVED.values():
        (tmp_path / "saved").write_bytes(save((small.images / "lock.json").read_text()))
        assert checked(small, tmp_path / "saved") == ("clear", versions)


def request_from(name, saved):
    text = AS_SAVED[saved]((WRITTEN / name).read_text())
    return make_request([], text.decode("utf-16" if "Power" in saved else "utf-8"), target="t4")


@pytest.mark.parametrize("saved", AS_SAVED)
@pytest.mark.parametrize(
    "name", ["conda-list.txt", "conda-list.json", "conda-export.txt", "environment.yml"]
)
def test_what_conda_writes(name, saved):
    request = request_from(name, saved)
    assert (request.python, list(map(str, request.pins))) == ("3.11", ["einops==0.8.0"])
    assert "numpy==1.26.4" in [str(each.pin) for each in request.of_conda]
    assert "libzlib" in [each.name for each in request.passed_over]
    assert request.unreadable == ()


def test_condas_build_gives_a_dependency_its_version_and_a_compiled_one_is_unread(
    small, publish, tmp_path
):
    publish("numpy", "1.26.4")
    publish("numpy", "2.0.0")
    publish("plugin", "1", "numpy")
    (file := tmp_path / "environment.yml").write_text(
        "dependencies: [python=3.11, 'conda-forge::numpy=1.26', cmake, {pip: [plugin==1]}]"
    )
    assert checked(small, file) == ("clear", {"plugin": "1", "numpy": "1.26.4"})
    file.write_text("name: x\ndependencies:\n  - pytorch::pytorch\n  - pip:\n    - plugin==1\n")
    assert checked(small, file)[0] == "unknown"


@pytest.mark.parametrize("saved", AS_SAVED)
def test_the_reports_of_sglang_and_pytorch(saved):
    for name in ("sglang.txt", "pytorch.txt"):
        request = request_from(name, saved)
        pins = {pin.name: pin.version for pin in request.pins}
        assert (request.python, pins["torch"], request.listed) == ("3.11", TORCH, set(pins))
    assert request_from("sglang.txt", saved).listed == {"torch", "numpy", "psutil", "pyzmq"}


def test_sglangs_report_names_its_cards_and_driver():
    cards = "GPU 0,1,2,3: NVIDIA H20\nGPU 0,1,2,3 Compute Capability: 9.0\nCUDA Driver Version: 535.161.08\n"
    text = (WRITTEN / "sglang.txt").read_text().replace("PyTorch:", f"{cards}PyTorch:")
    for pasted in (text, " ".join(text.split())):
        request = make_request([], pasted)
        assert (request.target_names, request.driver) == (("NVIDIA H20",), "535.161.08")
        assert "pyzmq" in request.listed


def test_a_row_of_sglangs_with_no_version_is_unread_and_ends_nothing():
    text = (WRITTEN / "sglang.txt").read_text().replace("triton: Module Not Found", "triton: dev")
    request = make_request([], text, target="t4")
    assert ([each.name for each in request.unreadable], "pyzmq" in request.listed) == (
        ["triton"],
        True,
    )


def test_a_typed_list_of_dependencies_is_not_condas():
    request = make_request([], "dependencies:\n- torch==2.4.0\n- vllm==0.6.1\n", target="t4")
    assert (len(request.pins), request.unreadable) == (2, ())


def adopted(project, source, *more):
    project.ok("init", "--from", source, *more)
    matrix = yaml.safe_load((project.folder / "matrix.yaml").read_text())
    entry = matrix["stacks"]["production"]
    entry["base"] = BASE
    (project.folder / "matrix.yaml").write_text(yaml.safe_dump(matrix))
    project.images = project.folder / "images/production"
    project.ok("lock")
    return entry


def test_init_turns_a_lock_into_a_matrix_that_locks_the_same(uv_project):
    entry = adopted(uv_project, uv_project.folder / "uv.lock", "--target=A100-80GB")
    assert (entry["vllm"], entry["cuda"], entry["targets"]) == ("1.0", "12.8", ["A100-80GB"])
    assert uv_project.versions == checked(uv_project, uv_project.folder / "uv.lock")[1]
    uv_project.ok("audit")


def test_init_keeps_the_conflicts_that_a_team_really_runs(small, publish, tmp_path):
    publish("lib", "1")
    publish("plugin", "1", "lib>1", "gone")
    report = "[pip3] vllm==1.0\n[pip3] plugin==1\n[pip3] lib==1\nGPU 0: Tesla T4\nNvidia driver version: 550.54.15"
    (tmp_path / "report").write_text(report)
    entry = adopted(small, tmp_path / "report")
    assert (entry["overrides"], list(entry["omit"])) == (["lib==1"], ["gone"])
    assert (entry["targets"], entry["driver"], small.versions["lib"]) == (
        ["Tesla T4"],
        "550.54.15",
        "1",
    )


def test_init_gives_an_environment_without_vllm_one_that_fits(small, tmp_path):
    (tmp_path / "list").write_text("torch==2.0")
    assert adopted(small, tmp_path / "list")["vllm"] == "1.0"


def test_init_writes_nothing_from_a_file_that_names_no_package(project, tmp_path):
    (tmp_path / "empty").write_text("hello")
    assert project.run("init", "--from", tmp_path / "empty").code == 2
    assert list(project.folder.iterdir()) == []


def test_aarch64_is_checked_locked_and_audited(project, index, tmp_path):
    for arch, text in (("x86_64", ""), ("aarch64", "import absent")):
        files = {"plugin/__init__.py": text}
        index.add(make_wheel(tmp_path, "plugin", "1", files, tag=f"py3-none-manylinux_2_28_{arch}"))
    index.add(make_wheel(tmp_path, "vllm", "1.0"))
    assert project.run("check", "plugin==1", "--target=h200").code == 0
    for flags in (["--target=gh200"], ["--target=h200", "--arch=arm64"]):
        run = project.run("check", "plugin==1", *flags)
        assert (run.code, "arch aarch64" in run.out) == (1, True)
    assert project.run("check", "plugin==1", "--target=gh200,h200").code == 2
    project.locked(packages=["plugin==1"], targets=["NVIDIA GB10"])
    assert project.lock["packages"][0]["file"].endswith("aarch64.whl")
    assert "plugin imports absent" in project.run("audit").out

    # An earlier release wrote this lock with x86-64's installer, and rendered nothing.
    earlier = project.lock | {"installer": INSTALLERS["x86_64"].model_dump(exclude_none=True)}
    (project.images / "lock.json").write_text(json.dumps(earlier))
    assert "plugin imports absent" in project.run("audit").out
    assert "run `smokehouse lock small`" in project.run("render").err
    project.ok("lock")
    assert project.lock["packages"] == earlier["packages"]
    project.ok("render", "--check")
