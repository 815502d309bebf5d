"""What the audit does not recognise is never clear. The wheels are really compiled."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import smokehouse

from fixtures import cpu_stack
from fixtures import small_stack as stack
from fixtures.small_stack import BACKENDS, CORE
from fixtures.wheels import make_wheel

SERVER = "vllm/entrypoints/openai/api_server.py"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def for_aarch64(library):
    return library[:18] + (183).to_bytes(2, "little") + library[20:]


def renamed(folder, old, new):
    """The sound wheel, with a name changed in its paths and in its Python."""
    changes = {}
    with zipfile.ZipFile(stack.vllm_wheel(folder)) as wheel:
        for path in (name for name in wheel.namelist() if name.endswith(".py")):
            text = wheel.read(path).decode().replace(old.replace("/", "."), new.replace("/", "."))
            changes |= {path: None} | {path.replace(old, new): text}
    return changes


def audit(project, changes=None, **settings):
    project.locked(vllm=stack.vllm_wheel(project.folder, changes).name, **settings)
    run = project.run("audit", "--json")
    findings = run.json["stacks"][0]["findings"]
    assert run.code == {"clear": 0, "broken": 1, "unknown": 3}[run.json["verdict"]]
    return run.json["verdict"], " ".join(
        f"{f['rule']}: {f['message']} {f['fix']}" for f in findings
    )


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "attention/backends",
            "attention/kinds",
            "which may now be vllm.v1.attention.kinds.flash_attn",
        ),
        ("backends/flash_attn", "backends/flash", "the backend flash-attn"),
        ("openai/api_server", "openai/app", "the server module"),
        ("worker/gpu_worker", "worker/cuda_worker", "the gpu-worker module"),
        ("_C.rms_norm", "_C.norm", "_C::rms_norm"),
        ("varlen_fwd", "ragged_fwd", "_vllm_fa2_C::varlen_fwd"),
    ],
)
def test_a_part_of_vllm_that_has_moved_is_unknown(small, tmp_path, old, new, words):
    verdict, said = audit(small, renamed(tmp_path, old, new), backends={"flash-attn": ["sm80"]})
    assert (verdict, words in said) == ("unknown", True), said


def test_a_wheel_with_no_backend_at_all_is_unknown_unless_that_is_waived(small):
    gone = dict.fromkeys([f"{BACKENDS}/flash_attn.py", "vllm/attention/backends/xformers.py"])
    verdict, said = audit(small, gone)
    assert (verdict, "a backend for sm75" in said) == ("unknown", True)
    waiver = {"rule": "layout", "package": "vllm", "reason": "our fork", "until": "2999-01-01"}
    assert audit(small, gone, waive=[waiver])[0] == "clear"


def test_an_edit_to_the_layout_alone_teaches_it_a_release(small, tmp_path):
    changes = renamed(tmp_path, "v1/attention/backends", "v1/attention/kinds")
    assert audit(small, changes)[0] == "unknown"
    copy = shutil.copytree(Path(smokehouse.__file__).parent, tmp_path / "edited/smokehouse")
    with (copy / "engines/vllm/layout.toml").open("a") as layout:
        layout.write('[[release]]\nfrom = "1.0"\n')
        layout.write('backends.flash-attn = "vllm.v1.attention.kinds.flash_attn"\n')
        layout.write('backends.flashinfer = "vllm.v1.attention.kinds.flashinfer"\n')
    done = subprocess.run(
        [sys.executable, "-m", "smokehouse", "smoke", "--runner=venv", "sm80"],
        cwd=small.folder,
        env=os.environ | {"PYTHONPATH": str(copy.parent)},
        capture_output=True,
        text=True,
    )
    assert "audit pass  import pass" in done.stdout


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ({SERVER: "import uvloop"}, {}, "api_server imports uvloop as it loads"),
        ({SERVER: "from vllm.gone import app"}, {}, "imports vllm.gone, which is not in the wheel"),
        (
            {SERVER: "import flashinfer"},
            {"omit": {"flashinfer-python": "large"}},
            "take flashinfer-python out of `omit`",
        ),
    ],
)
def test_a_server_that_imports_what_nothing_installs_is_broken(small, changes, settings, words):
    verdict, said = audit(small, changes, **settings)
    assert (verdict, words in said) == ("broken", True), said


def test_a_library_in_another_wheels_private_folder_is_not_found(small):
    library = stack.driver(soname="libnuma.so.1")
    other = make_wheel(small.folder, "other", "1", {"other.libs/libnuma.so.1": library})
    needing = {CORE: stack.core(needs="libnuma.so.1")}
    verdict, said = audit(small, needing, packages=[other.name])
    assert (verdict, "needs libnuma.so.1, which no wheel gives" in said) == ("broken", True)
    assert audit(small, needing | {"vllm.libs/libnuma.so.1": library}) == ("clear", "")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"", "is empty"),
        (lambda: LFS_POINTER, "is a Git LFS pointer"),
        (lambda: for_aarch64(stack.core()), "is built for aarch64"),
        (lambda: "<html>502 Bad Gateway</html>", "is not a shared library"),
    ],
)
def test_an_extension_that_no_loader_takes_is_broken(small, content, words):
    xformers = stack.xformers_wheel(small.folder, changes={"xformers/_C.so": content()})
    verdict, said = audit(small, {"vllm/_rare_C.abi3.so": content()}, xformers=xformers.name)
    assert verdict == "broken"
    assert f"xformers/_C.so (xformers 0.2) {words}" in said
    assert f"vllm/_rare_C.abi3.so (vllm 1.0) {words}" in said


def test_files_that_are_not_for_this_loader_by_design_are_silent(small):
    changes = {
        "vllm/debugger/attach_linux_aarch64.so": for_aarch64(stack.core()),
        "vllm/lib/libfoo.so": "INPUT(libfoo.so.1)",
        "vllm/lib/libbar.so": "libbar.so.1",
    }
    assert audit(small, changes) == ("clear", "")


@pytest.mark.parametrize(
    ("base", "verdict", "words"),
    [
        ("python:{python}-slim", "unknown", "no Debian release"),
        ("registry.example.com/team/base:7", "unknown", "no Debian release"),
        ("nvidia/cuda:12.8.0-base-ubuntu24.04", "broken", "is ubuntu"),
        ("python:{python}-alpine3.20", "broken", "is alpine"),
        ("python:{python}-slim-bullseye", "broken", "is Debian bullseye"),
        ("debian:trixie", "broken", "has no Python"),
        ("python:3.9-slim-trixie", "broken", "has Python 3.9"),
        ("registry.example.com/ubuntu-team/kubi:bookworm", "clear", ""),
    ],
)
def test_a_base_that_is_unknown_or_would_not_build(small, base, verdict, words):
    found, said = audit(small, base=f"{base}@sha256:{'0' * 64}")
    assert (found, words in said) == (verdict, True), said


def test_an_audit_that_skipped_everything_is_unknown_and_keeps_its_exit_code(
    on_cpu, index, tmp_path
):
    index.add(cpu_stack.sdist(tmp_path))
    on_cpu.lock_cpu(vllm="1.0")
    answer = on_cpu.ok("audit", "--skip-unbuilt", "--json").json
    assert (answer["verdict"], answer["stacks"]) == ("unknown", [])
    assert [skipped["stack"] for skipped in answer["skipped"]] == ["small"]
