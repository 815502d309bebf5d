"""Each rule on a few lines of facts: the sound stack, with one thing changed."""

import pytest

from smokehouse.audit.package import Package
from smokehouse.engines.vllm.backends import fallback_rule
from smokehouse.engines.vllm.runtime.fallback import fallback_backend
from smokehouse.hardware.cuda import code_runs_on
from smokehouse.hardware.systems import System
from smokehouse.matrix.schema import Waiver

from fixtures.facts import (
    GENERAL,
    audit,
    flashinfer,
    found,
    library,
    nvidia,
    package,
    provider,
    torch,
    triton,
    units,
    vllm,
)
from fixtures.wheels import facts_of, make_wheel


@pytest.mark.parametrize(
    ("target", "backend", "driver"),
    [
        ("sm75", "triton", "525.60.13"),
        ("sm86", "flash-attn", "525.60.13"),
        ("sm90", "flash-attn", "570.26"),
    ],
)
def test_the_sound_stack_is_silent(target, backend, driver):
    report = audit(on=target, driver="570")
    assert (report.verdict, report.findings) == ("clear", ())
    assert (report.cells[0].backend, report.cells[0].oldest_driver) == (backend, driver)


NEW_NCCL = {
    "needed": ("libtorch.so", "libnccl.so.2", "libcudart.so.12"),
    "imports": ("ncclCommShrink",),
}
OLD_NCCL = nvidia(
    "nvidia-nccl-cu12", "2.1", "libnccl.so.2", exports="".join(f"\nncclF{n}" for n in range(20))
)
NVCC = package("nvidia-cuda-nvcc", "12.8.1")
FAULTS = [
    ("error requirement", "vllm 1.0 requires torch==2.0", [torch("2.1")], {}),
    ("warning requirement", "by an override", [torch("2.1")], {"image": True}),
    ("warning requirement", "no wheel", [package("a", "1", requires=("gone",))], {}),
    ("error symbol", "at::Tensor::new()", [torch(exports="other")], {}),
    ("error symbol", "that nvidia-nccl-cu12 2.1 lacks", [vllm(core=NEW_NCCL), OLD_NCCL], {}),
    ("warning symbol", "does without it", [], {"unnamed": [package("a", "1", library("a/_C.so", imports=("_ZN3c101fEv",)))]}),
    ("error symbol", "a/_C.so (a 1)", [package("a", "1", library("a/_C.so", imports=("_ZN3c101fEv",)))], {}),
    ("error toolchain", "ptxas of CUDA 13.0, whose code needs driver 580", [triton({"ptxas": "13.0"})], {"driver": "570"}),
    ("error library", "has libcudart.so.12", [vllm(core={"needed": ("libcudart.so.13",)}), package("torchvision", "1", library("torchvision/_C.so", ("libcudart.so.12",)))], {}),
    ("error library", "`apt: [libnuma1]`", [vllm(core={"needed": ("libnuma.so.1", "libcuda.so.1")})], {}),
    ("warning library", "libnuma", [vllm(core={"needed": ("libnuma.so.1", "libcuda.so.1")})], {"system": System()}),
    ("error glibc", "GLIBC_2.42", [vllm(core={"versions": ("GLIBC_2.9", "GLIBC_2.42")})], {}),
    ("error glibc", "GLIBCXX_3.4.34", [vllm(core={"versions": ("GLIBCXX_3.4.34",)})], {}),
    ("warning glibc", "probably has", [vllm(core={"versions": ("GLIBCXX_3.4.29",)})], {"system": System("2.28")}),
    ("error kernel-arch", "sm70", [vllm(core={"units": (GENERAL, units(1, 70), units(40, 80))})], {"on": "sm70"}),
    ("error kernel-arch", "a later vllm", [vllm(core={"units": (GENERAL, units(16, (80, "", 87)))})], {"on": "sm120"}),
    ("error driver", "525.60.13", [], {"driver": "470.161.03"}),
    ("error ptx-driver", "PTX 8.7", [], {"on": "sm90", "driver": "550"}),
    ("warning ptx-driver", "5 of 35", [vllm(core={"units": (GENERAL, units(5, (75, "", 88)))})], {"driver": "570"}),
    ("error op", "torch.ops._vllm_fa2_C.varlen_fwd", [vllm(fa2=False)], {}),
    ("warning op", "varlen_fwd", [vllm(fa2=False)], {"on": "sm75"}),
    ("error op", "_C.rms_norm", [vllm(core={"words": "_C"})], {}),
    ("error op", "_C.newer", [vllm(source="OP = torch.ops._C.newer.default")], {}),
    ("error python-api", "transformers.Gone", [vllm(source="from transformers import Common, Gone")], {}),
    ("warning python-api", "vllm/rare_model", [provider("transformers", "transformers", "")], {}),
    ("error python-api", "flashinfer.Wrapper", [flashinfer(""), NVCC], {"promise": "flashinfer"}),
    ("error companion", "flashinfer-cubin==1.0", [flashinfer(), package("flashinfer-cubin", "0.9")], {}),
    ("error companion", "torch 2.2", [package("torchvision", "1+cu121torch2.2", library("torchvision/_C.so"))], {}),
    ("error companion", "says 12.8", [], {"cuda": "13.0"}),
    ("error file-clash", "libcudart.so.12", [package("b", "1", files={"nvidia/lib/libcudart.so.12": 7})], {}),
    ("error toolchain", "no wheel gives nvcc", [flashinfer()], {"promise": "flashinfer"}),
    ("warning toolchain", "nvcc", [flashinfer(), vllm(build_info={"flashinfer-from": "7, 5"})], {"on": "sm75", "system": System()}),
    ("error toolchain", "nvcc of CUDA 13.0, whose code needs driver 580", [flashinfer()], {"promise": "flashinfer", "driver": "570", "system": System(nvcc="13.0", compilers=frozenset({"nvcc", "g++", "gcc", "Python.h"}))}),
    ("error toolchain", "headers", [flashinfer(), package("nvidia-cuda-nvcc", "12.9.1")], {"promise": "flashinfer", "image": True}),
    ("error device", "links no CUDA", [torch(cuda=None)], {}),
    ("error backend", "needs a CPU", [], {"on": "sm75", "promise": "cpu"}),
    ("error backend", "not in the stack", [], {"promise": "flashinfer"}),
    ("error backend", "not among the backends", [], {"promise": "xformers"}),
    ("warning layout", "the ptxas in triton 3", [triton({"ptxas": ""})], {}),
    ("warning layout", "main library of torchvision 1", [package("torchvision", "1", library("torchvision/image.so"))], {}),
    ("error python-api", "imports imp", [vllm(source="import imp, tomllib")], {"python": "3.12"}),
    ("error python-api", "imports pkg_resources", [vllm(source="import pkg_resources")], {"image": True}),
    ("error backend", "no bfloat16", [], {"on": "sm75", "dtype": "bfloat16"}),
    ("error backend", "no float32", [], {"promise": "flash-attn", "dtype": "float32"}),
]  # fmt: skip


@pytest.mark.parametrize(("kind", "words", "changed", "options"), FAULTS, ids=lambda v: str(v)[:20])
def test_each_fault_is_found_and_nothing_else(kind, words, changed, options):
    findings = found(*changed, **options)
    assert [finding.partition(":")[0] for finding in findings] == [kind]
    assert words in findings[0]


def test_a_forced_backend_is_traced_to_its_variable_if_vllm_reads_that():
    def with_settings(text):
        forced = {"VLLM_ATTENTION_BACKEND": "FLASH_ATTN"}
        return audit(vllm(modules={"vllm.envs": text}), on="sm75", env=forced)

    finding, *_ = with_settings("{'VLLM_ATTENTION_BACKEND': None}").findings
    assert "flash-attn, which VLLM_ATTENTION_BACKEND forces, cannot run" in finding.message
    assert finding.fix.startswith("remove VLLM_ATTENTION_BACKEND")
    later = with_settings("{'VLLM_PORT': None}")
    assert (later.verdict, later.cells[0].backend) == ("clear", "triton")


def test_xformers_takes_a_paged_mask_only_from_ampere_on():
    mask = "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask"
    guarded = f"try:\n    from xformers import {mask}\nexcept ImportError: ..."
    paged = {"vllm.v1.attention.backends.xformers": guarded}
    older = {"vllm.attention.backends.xformers": "import xformers"}
    extension = library("xformers/_C.so", units=(GENERAL,))
    xformers = package("xformers", "1", extension, modules={"xformers": f"{mask} = 1"})

    def on(target, modules):
        return found(vllm(modules=modules), xformers, on=target, promise="xformers")

    (finding,) = on("sm75", paged)
    assert "cannot decode on sm75" in finding
    assert on("sm80", paged) == on("sm75", older) == on("sm75", paged | older) == []


@pytest.mark.parametrize(
    "changed",
    [
        package("a", "1", library("a/mpi_plugin.so", needed=("libmpi.so.40",))),
        package(
            "a", "1", library("a/lib_cuda12.so"), library("a/lib_cuda13.so", ("libcudart.so.13",))
        ),
        package("a", "1", files={"vllm.py": 7, "tests/__init__.py": 7}),
        vllm(library("vllm/_hopper_C.abi3.so", units=(units(9, (90, "a", 0)),))),
        flashinfer(""),
        vllm(source="import imp, pkg_resources\ntry: import optional\nexcept: pass"),
    ],
    ids=[
        "plug-in",
        "variants",
        "strays",
        "one-GPU kernels",
        "unused backend",
        "modules that Python has",
    ],
)
def test_what_is_unused_by_design_is_silent(changed):
    assert found(changed) == []


def test_a_binding_that_cannot_load_is_told_of_only_in_a_package_that_the_user_named():
    binding = package("a", "1", library("a/x.so"), library("a/z.so", ("libcudnn.so.8",)))
    assert found(unnamed=[binding]) == []
    assert [finding.partition(":")[0] for finding in found(binding)] == ["warning library"]


def test_general_kernels_count_though_specialised_ones_outnumber_them():
    assert (
        found(vllm(core={"units": (units(5, 75, 80, 90), units(30, 80, 86, 89, 90))}), on="sm75")
        == []
    )


def test_our_entrypoint_spares_the_default_path_its_need_for_nvcc():
    changed = (flashinfer(), vllm(build_info={"flashinfer-from": "7, 5", "knows-fallback": "yes"}))
    assert audit(*changed, on="sm75").cells[0].backend == "flashinfer"
    report = audit(*changed, on="sm75", image=True)
    assert (report.cells[0].backend, report.findings) == ("triton", ())


def test_the_sampler_needs_nvcc_unless_it_is_turned_off():
    changed = (flashinfer(), vllm(build_info={"flashinfer-sampler": "True"}))
    assert [finding.rule for finding in audit(*changed).findings] == ["toolchain"]
    assert found(*changed, env={"VLLM_USE_FLASHINFER_SAMPLER": "0"}) == []


@pytest.mark.parametrize(
    ("build_info", "on", "env", "fails"),
    [
        ({"ptxas": "12.8"}, "sm100", {}, False),
        ({"ptxas": "12.8"}, "sm103", {}, True),
        ({"ptxas": "12.8"}, "sm103", {"TRITON_PTXAS_PATH": "/opt/ptxas"}, False),
        ({"ptxas": "12.8", "ptxas-blackwell": "12.9"}, "sm103", {}, False),
        ({"ptxas": "12.4", "ptxas-blackwell": "12.8"}, "sm103", {}, True),
        ({"ptxas": "12.9", "ptxas-blackwell": "13.3"}, "sm70", {}, False),
        ({"ptxas": "13.0"}, "sm70", {}, True),
    ],
)
def test_the_ptxas_that_triton_takes_must_know_the_target(build_info, on, env, fails):
    report = audit(triton(build_info), on=on, env=env)
    of_triton = [(f.rule, f.severity) for f in report.findings if f.package == "triton"]
    assert of_triton == [("toolchain", "error")] * fails


@pytest.mark.parametrize("path", ["torchvision/_C_stable.so", "torchvision/renamed.so"])
def test_a_main_library_under_a_new_name_is_still_judged(path):
    assert (
        audit(package("torchvision", "9", library(path, imports=("aoti_torch_new",)))).verdict
        == "broken"
    )


def test_unread_is_never_clear_and_broken_outranks_it():
    old = Package("flashinfer", "0.0.8+cu121torch2.0", None)
    assert audit(old, promise="flashinfer").verdict == "unknown"
    report = audit(old, promise="flashinfer", on="sm75")
    assert report.verdict == "broken"
    assert "goes by the version number" in report.findings[0].message


def test_a_module_that_a_pth_file_puts_on_the_path_is_installed():
    files = {"dsl.pth": 1, "dsl/python_packages/cutlass/__init__.py": 1}
    assert found(vllm(source="import cutlass"), package("dsl", "1", files=files)) == []


@pytest.mark.parametrize("switch", ["", "off", " FALSE", "0", "no", "on"])
@pytest.mark.parametrize("platform", ["TRITON_ATTN", "TRITON_ATTN_VLLM_V1"])
def test_the_audit_expects_what_the_entrypoint_does(tmp_path, monkeypatch, switch, platform):
    env = {"SMOKEHOUSE_FALLBACK": switch}
    monkeypatch.setenv("SMOKEHOUSE_FALLBACK", switch)
    (tmp_path / "cuda.py").write_text(platform)
    build_info = facts_of(
        make_wheel(tmp_path, "vllm", "1", {"vllm/platforms/cuda.py": platform}), "vllm"
    ).build_info
    imposed = fallback_backend(
        fallback_rule(["flashinfer-python"], None, [], {}), 100, False, tmp_path / "cuda.py"
    )
    report = audit(flashinfer(), vllm(build_info=build_info), on="sm100", image=True, env=env)
    assert report.cells[0].backend == ("triton" if imposed else "flashinfer")


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "clear"),
        ({"until": "2025-12-31"}, "broken"),
        ({"targets": ["t4"]}, "broken"),
        ({"package": "torch"}, "broken"),
    ],
)
def test_a_waiver_holds_for_its_finding_its_targets_and_its_time(changes, verdict):
    written = {"rule": "op", "package": "vllm", "reason": "unused", "until": "2026-01-01"} | changes
    assert audit(vllm(fa2=False), waivers=(Waiver.model_validate(written),)).verdict == verdict


@pytest.mark.parametrize(
    ("code", "runs_on"),
    [
        ((80, "", False), [80, 86]),
        ((86, "", True), [86, 90, 100, 103, 120]),
        ((100, "a", False), [100]),
        ((90, "a", True), [90]),
        ((100, "f", False), [100, 103]),
    ],
)
def test_which_code_runs_where(code, runs_on):
    assert [c for c in (75, 80, 86, 90, 100, 103, 120) if code_runs_on(c, *code)] == runs_on
