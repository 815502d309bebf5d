"""`upgrade`, from a small vLLM to a later one."""

import json
import shutil

import pytest

from smokehouse.errors import BadInput
from smokehouse.matrix.edit import with_settings
from smokehouse.matrix.read import read_matrix

from fixtures import gpu_stack, small_stack
from fixtures.project import BASE, HOST_PYTHON
from fixtures.serving import write_model

MATRIX = f"""\ufeff# ours\r
format: 1\r
defaults:\r
  python: "{HOST_PYTHON}"\r
  base: {BASE}\r
  torch: "2.0"  # for all\r
stacks:\r
  small:  # the one that serves\r
    vllm: "1.0"  # since spring\r
    cuda: "12.8"\r
    as-of: 2025-02-01\r
    targets: [sm80]\r
    env: {{VLLM_LOOPBACK_IP: 127.0.0.1}}\r
    models: {{chat: {{path: chat, args: [--swap-space, 4]}}}}\r
"""


def sources(flags, variables):
    declared = "".join(
        f'parser.add_argument("{each}")\n' for each in ["--port", "--max-model-len", *flags]
    )
    listed = "".join(
        f'    {name}: int = {value}  # "{name}"\n' for name, value in variables.items()
    )
    return {
        "vllm/engine/arg_utils.py": f"def add(parser):\n    {declared.replace(chr(10), '; ')}",
        "vllm/envs.py": f"if False:\n{listed}",
    }


@pytest.fixture
def two_releases(small, index, publish, tmp_path):
    old = sources(["--swap-space"], {"VLLM_LOOPBACK_IP": 0, "VLLM_KEPT": 1})
    new = sources([], {"VLLM_KEPT": 2})
    index.add(small_stack.vllm_wheel(tmp_path, old))
    later = small_stack.vllm_wheel(tmp_path, new, "2.0", ["torch==2.1", "helper"])
    index.add(later, small_stack.torch_wheel(tmp_path, "2.1", "12.9"), day="2025-06-01")
    publish("helper", "1")
    (small.folder / "matrix.yaml").write_bytes(MATRIX.encode())
    small.ok("lock")
    return small


def test_an_upgrade_says_what_moves_and_what_is_gone_and_changes_nothing(two_releases, tmp_path):
    project, page = two_releases, tmp_path / "upgrade.md"
    before = project.everything_written(), (project.folder / "matrix.yaml").read_bytes()
    run = project.run("upgrade", "small", "--no-run", "--json", "--markdown", page)
    answer = run.json
    assert (run.code, answer["verdict"], answer["before"]["verdict"]) == (1, "broken", "clear")
    assert [tuple(each.values()) for each in answer["packages"]] == [
        ("vllm", "1.0", "2.0", []),
        ("helper", None, "1", ["vllm"]),
        ("torch", "2.0", "2.1", []),
    ]
    new = {each["rule"]: each["message"] for each in answer["findings"] if each["is_new"]}
    assert ("--swap-space" in new["flag"], "VLLM_LOOPBACK_IP" in new["variable"]) == (True, True)
    assert answer["defaults"] == [{"name": "VLLM_KEPT", "before": "1", "after": "2"}]
    assert 0 < answer["download_bytes"] <= answer["after"]["bytes"]
    assert "| helper |  | 1 | vllm |" in page.read_text()
    assert (project.everything_written(), (project.folder / "matrix.yaml").read_bytes()) == before
    assert "did you mean `2.0`" in project.run("upgrade", "small", "--to", "2.0.1").err


def test_writing_it_keeps_the_rest_of_the_file_and_leaves_a_current_lock(two_releases):
    project = two_releases
    assert (
        "small is broken with vLLM 2.0"
        in project.run("upgrade", "small", "--no-run", "--write").out
    )
    expected = MATRIX.replace('vllm: "1.0"', 'torch: "2.1"\r\n    vllm: "2.0"')
    expected = expected.replace("12.8", "12.9").replace("2025-02-01", "2025-06-02")
    assert (project.folder / "matrix.yaml").read_bytes() == expected.encode()
    assert project.versions["vllm"] == "2.0"
    project.ok("render", "--check")


@pytest.mark.parametrize(
    ("stacks", "edited"),
    [
        ("a: {}", "a: {vllm: 0.2.0}"),
        ("a: {cuda: '12.8'}", "a: {vllm: 0.2.0, cuda: '12.8'}"),
        ("a: {vllm: &shared 0.1.0}\n  b: {vllm: *shared}", None),
        ("a: &shared {vllm: 0.1.0}\n  b: *shared", None),
        ("a{vllm}: {vllm: [0.1.0, 0.1.1]}", None),
    ],
)
def test_no_edit_changes_another_stack(tmp_path, stacks, edited):
    start = "format: 1\ndefaults: {python: '3.11', vllm: 0.1.0, targets: t4}\nstacks:\n  "
    (file := tmp_path / "matrix.yaml").write_text(start + stacks)
    for stack in read_matrix(file).stacks:
        if edited:
            assert with_settings(stack, {"vllm": "0.2.0"}).decode() == start + edited
        else:
            with pytest.raises(BadInput, match="by hand"):
                with_settings(stack, {"vllm": "0.2.0"})


@pytest.mark.slow
def test_each_model_is_served_before_and_after(launchable, index, tmp_path):
    project = launchable()
    write_model(project.folder / "own")
    own = {
        "targets": ["t4"],
        "models": {"own": {"path": "own"}},
        "env": {"SMOKEHOUSE_FALLBACK": "off"},
    }
    project.locked(cuda="13.0", **own)
    failing = gpu_stack.vllm_files() | {"vllm/entrypoints/cli/main.py": "def main():\n    1 / 0"}
    index.add(small_stack.vllm_wheel(tmp_path, failing, "2.0"))
    run = project.run("upgrade", "small", "--json")
    ((before, after),) = ((each["before"], each["after"]) for each in run.json["models"])
    assert (run.code, before["verdict"], after["verdict"]) == (1, "clear", "broken")
    assert (before["run"]["backend"], "ZeroDivisionError" in after["cause"]) == ("flashinfer", True)


def test_suggest_tells_which_releases_know_a_model(small, index, tmp_path):
    table = "vllm/model_executor/models/registry.py"
    known = '{"OwnModel": (\n  "own", "OwnModel"), "OwnModelForOthers": ("own", "Other")}'
    dropped = '{"OwnModel": "4.0", "OwnModelForOthers": ("own", "Other")}'
    for version, text in (("2.0", known), ("3.0", known), ("4.0", known), ("10.0", dropped)):
        index.add(small_stack.vllm_wheel(tmp_path, {table: text}, version))

    def asked(architectures):
        config = {"model_type": "own", "architectures": architectures}
        (small.folder / "config.json").write_text(json.dumps(config))
        return small.run("suggest", "--model", small.folder / "config.json")

    assert "from 2.0 to 4.0" in asked(["OwnModel"]).out
    assert (asked(["Own"]).code, asked("OwnModel").code) == (1, 2)


def test_a_pull_request_is_compared_with_its_base(two_releases, tmp_path):
    project, base = two_releases, tmp_path / "base"
    assert project.run("compare", base).code == 2
    base.mkdir()
    assert "There is nothing to compare" in project.ok("compare", base).err
    shutil.copytree(project.folder, base, dirs_exist_ok=True)
    assert project.ok("compare", base, "--json").json["stacks"] == []

    edited = MATRIX.replace("small:", "renamed:").replace("[sm80]", "[sm75, sm80]")
    (project.folder / "matrix.yaml").write_text(edited)
    project.ok("lock")
    project.run("upgrade", "renamed", "--no-run", "--write")
    run = project.run("compare", base, "--no-run", "--json", "--markdown", tmp_path / "page.md")
    (answer,) = run.json["stacks"]
    assert (run.code, answer["before"]["vllm"], answer["after"]["vllm"]) == (1, "1.0", "2.0")
    assert "| sm75 |  | " in (tmp_path / "page.md").read_text()
