"""The probes, on compiled wheels in a virtual environment. Each is shown failing."""

import json
import os
from pathlib import Path

import pytest

from fixtures import small_stack as stack
from fixtures.small_stack import CORE, FA2, extension, fa2


def smoke(project, *arguments, **settings):
    project.locked(**settings)
    return project.run("smoke", "--runner=venv", "--up-to=import", "--json", *arguments)


@pytest.fixture
def with_vllm(small):
    def run(changes, *arguments):
        return smoke(small, *arguments, vllm=stack.vllm_wheel(small.folder, changes).name)

    return run


def test_a_sound_stack_passes_and_says_what_it_did_not_prove(small):
    run = smoke(small, cuda="12.8")
    assert run.code == 0
    turing, ampere = run.json["cells"]
    assert turing["runner"] == "venv"
    assert turing["rungs"] == ampere["rungs"]
    assert turing["rungs"] == {
        "audit": "pass",
        "import": "pass",
        "compile": "not-run",
        "launch": "not-run",
        "forward": "not-run",
    }
    assert [c["name"] for c in turing["checks"] if c["rung"] == "import"] == [
        "versions",
        "device",
        "extensions",
        "flash-attn-op",
        "flashinfer-wrappers",
        "xformers-operators",
        "server",
    ]
    assert "loads but cannot run on sm75" in run.check("flash-attn-op", 0)["detail"]
    assert "cannot run" not in run.check("flash-attn-op", 1)["detail"]
    (saved,) = small.folder.glob("results/small/sm75-*.json")
    assert json.loads(saved.read_text())["rungs"] == turing["rungs"]


def test_a_required_rung_that_was_not_run_is_exit_3(small, only_probes):
    only_probes("versions", "hardware")
    small.locked()
    assert small.run("smoke", "--runner=venv", "--require=forward").code == 3


def test_with_no_engine_it_falls_back_and_says_so(small, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    small.locked()
    run = small.ok("smoke", "sm75", "--up-to=import")
    assert "no Docker engine answers" in run.err
    assert "small on sm75, in a virtual environment" in run.out
    assert small.run("smoke", "--runner", "container").code == 3


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        (lambda: None, "has no _vllm_fa2_C library"),
        (lambda: fa2(torch=3), "torch::Library::def(char const*, c10::Abi<3>)"),
        (lambda: fa2(needs="libcudart.so.99"), "libcudart.so.99"),
        (lambda: fa2(op="_vllm_fa2_C::fwd"), "registers no varlen_fwd"),
        (lambda: fa2(key="CPU"), "no CUDA kernel"),
        (lambda: fa2(parameters="Tensor q, Tensor k"), "passes 5 arguments, and the op takes 2"),
        (lambda: fa2(parameters=stack.VARLEN_FWD + ", int splits"), "leaves out `splits`"),
        (lambda: fa2(parameters=stack.VARLEN_FWD.replace("Tensor?", "int")), "None as `out`"),
    ],
)
def test_a_faulty_flash_attention_fails_on_its_op(with_vllm, only_probes, library, cause):
    only_probes("versions", "flash-attn-op")
    run = with_vllm({FA2: library()})
    check = run.check("flash-attn-op")
    assert (run.code, check["outcome"]) == (1, "fail")
    assert cause in check["detail"]
    assert check["fix"]
    assert run.check("versions")["outcome"] == "pass"


def test_flashinfer_left_out_while_promised(small):
    run = smoke(small, omit={"flashinfer-python": "large"}, backends={"flashinfer": ["sm80"]})
    assert run.failures() == ["flashinfer-wrappers"]
    detail = run.check("flashinfer-wrappers")["detail"]
    assert "as None" in detail
    assert "No module named 'flashinfer'" in detail


def test_flashinfer_left_out_and_not_promised_is_no_fault(small):
    assert smoke(small, omit={"flashinfer-python": "large"}).code == 0


def test_flashinfers_swallowed_error_is_the_one_reported(small, only_probes):
    only_probes("flashinfer-wrappers")
    wheel = stack.flashinfer_wheel(small.folder, {"flashinfer/__init__.py": "import tvm_ffi"})
    run = smoke(small, flashinfer=wheel.name)
    assert "No module named 'tvm_ffi'" in run.check("flashinfer-wrappers")["detail"]


def test_xformers_built_for_another_torch(small):
    wheel = stack.xformers_wheel(small.folder, torch=3)
    run = smoke(small, xformers=wheel.name, overrides=["xformers"])
    assert run.failures() == ["xformers-operators"]
    assert "says torch 3.0; the image has 2.0" in run.check("xformers-operators")["detail"]


def test_an_extension_of_any_name_is_loaded(with_vllm):
    run = with_vllm({"vllm/_new_C.abi3.so": extension("_new_C", "_new::op", torch=3)})
    assert run.failures() == ["extensions"]
    assert "1 of 3 extensions do not load: vllm/_new_C" in run.check("extensions")["detail"]


@pytest.mark.parametrize(
    ("on_load", "signal"), [("__builtin_trap()", "SIGILL"), ("*(volatile int *)0 = 1", "SIGSEGV")]
)
def test_a_crash_is_a_named_failure_and_the_other_probes_go_on(with_vllm, on_load, signal):
    run = with_vllm({FA2: fa2(on_load=on_load)})
    assert run.failures() == ["extensions", "flash-attn-op"]
    for name in run.failures():
        assert f"died of {signal} while loading {FA2}" in run.check(name)["detail"]


def test_a_hang_is_killed_with_its_children_and_leaves_its_stack(
    with_vllm, small, only_probes, tmp_path
):
    only_probes("server")
    server = f"""
import subprocess, time
open({str(tmp_path / "pid")!r}, "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
time.sleep(600)
"""
    run = with_vllm({"vllm/entrypoints/openai/api_server.py": server}, "--deadline", "3", "sm75")
    assert run.failures() == ["server"]
    assert "hung while importing vllm.entrypoints.openai" in run.check("server")["detail"]
    assert b'api_server.py\\", line 4' in small.everything_written()
    command_line = Path("/proc", (tmp_path / "pid").read_text(), "cmdline")
    assert not command_line.exists() or not command_line.read_bytes()


@pytest.mark.parametrize(
    ("server", "outcome", "words"),
    [
        ("import os; os._exit(0)", "fail", "exited with status 0 and no result"),
        ("raise SystemExit(0)", "fail", "SystemExit"),
        ("from json import gone", "fail", "cannot import name 'gone'"),
        ("import os; os.kill(os.getpid(), 9)", "not-run", "lack of memory"),
    ],
)
def test_a_server_that_does_not_finish_importing_never_passes(
    with_vllm, only_probes, server, outcome, words
):
    only_probes("server")
    run = with_vllm({"vllm/entrypoints/openai/api_server.py": server})
    assert run.json["cells"][0]["rungs"]["import"] == outcome
    assert run.code == {"fail": 1, "not-run": 3}[outcome]
    assert words in run.check("server")["detail"]


@pytest.mark.parametrize(
    ("old", "name"),
    [
        ("vllm/entrypoints/openai/api_server.py", "server"),
        (f"{stack.BACKENDS}/flashinfer.py", "flashinfer-wrappers"),
    ],
)
def test_a_module_that_has_moved_is_not_the_images_failure(with_vllm, only_probes, old, name):
    only_probes(name)
    run = with_vllm({old: None, "vllm/elsewhere.py": stack.sources_of("vllm")[old]}, "sm80")
    assert (run.code, run.check(name)["outcome"]) == (3, "not-run")


def test_a_fault_on_one_architecture_fails_that_cell_alone(with_vllm):
    server = """
from vllm.platforms import current_platform
if current_platform.has_device_capability(80):
    import ampere_only
"""
    run = with_vllm({"vllm/entrypoints/openai/api_server.py": server})
    assert [run.failures(0), run.failures(1)] == [[], ["server"]]


@pytest.mark.parametrize(
    ("settings", "name", "words"),
    [
        ({"targets": ["cpu-avx2"]}, "device", "torch is a CUDA build, and the target is a CPU"),
        ({"cuda": "13.0"}, "device", "built for CUDA 12.8, not 13.0"),
        ({"backends": {"flash-attn": ["sm75"]}}, "backend", "cannot run on sm75"),
        ({"backends": {"triton": ["sm75"]}}, "triton-backend", "No module named 'triton'"),
    ],
)
def test_what_the_matrix_claims_is_checked(small, only_probes, settings, name, words):
    only_probes(name)
    check = smoke(small, **settings).check(name)
    assert (check["outcome"], words in check["detail"]) == ("fail", True)


def test_the_hosts_libraries_cannot_earn_a_pass(small, only_probes, monkeypatch, tmp_path):
    only_probes("extensions")
    library = stack.driver(soname="libcudart.so.99")
    (tmp_path / "libcudart.so.99").write_bytes(library)
    monkeypatch.setenv("LD_LIBRARY_PATH", os.fspath(tmp_path))
    wheel = stack.vllm_wheel(
        small.folder, {CORE: extension("_C", "_C::op", needs="libcudart.so.99")}
    )
    assert smoke(small, vllm=wheel.name).check("extensions")["outcome"] == "fail"
    found = smoke(small, vllm=wheel.name, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert found.check("extensions")["outcome"] == "not-run"


def test_an_index_out_of_reach_is_not_run(small, index):
    small.locked()
    index.errors = 100
    run = small.run("smoke", "--runner", "venv", "--json")
    assert (run.code, run.json["cells"][0]["rungs"]["import"]) == (3, "not-run")
