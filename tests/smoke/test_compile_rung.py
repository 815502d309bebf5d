"""The compile rung in a real container. Real Triton and FlashInfer are in tests/real."""

import pytest

from fixtures import small_stack as stack
from fixtures.wheels import make_wheel

TOOLKIT = "nvidia/cu13"
JIT = """
import os, subprocess, types
def gen_batch_decode_module(*_):
    def build():
        done = subprocess.run(["nvcc", os.environ["FLASHINFER_CUDA_ARCH_LIST"]], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError("Ninja build failed. Ninja output:\\n[1/2] nvcc\\n" + done.stdout)
    return types.SimpleNamespace(is_aot=False, build_and_load=build)
"""
NVCC = (
    '#!/bin/sh\n[ "$1" != 10.0 ] || { echo "nvcc fatal : Unsupported gpu architecture"; exit 1; }\n'
)
SCRIPT = "[console_scripts]\nninja = ninja:main\n"


@pytest.fixture
def smoke(buildable, index, tmp_path):
    vllm = stack.vllm_wheel(buildable.folder, stack.sources_of("vllm_selector"))
    flashinfer = stack.flashinfer_wheel(buildable.folder, {"flashinfer/jit/attention.py": JIT})
    runtime = {f"{TOOLKIT}/lib/libcudart.so.13": stack.driver(soname="libcudart.so.13")}
    index.add(
        make_wheel(tmp_path, "nvidia-cuda-nvcc", "13.0", {f"{TOOLKIT}/bin/nvcc": NVCC}),
        make_wheel(tmp_path, "nvidia-cuda-runtime", "13.0", runtime),
        make_wheel(tmp_path, "ninja", "1", {"ninja.py": "", "{info}/entry_points.txt": SCRIPT}),
    )

    def run(*arguments, **settings):
        buildable.locked(
            python="3.11",
            vllm=vllm.name,
            flashinfer=flashinfer.name,
            packages=["nvidia-cuda-nvcc", "nvidia-cuda-runtime", "ninja"],
            targets=["sm75", "sm80", "sm90", "sm100"],
            **settings,
        )
        return buildable.run("smoke", "--json", "--require=compile", *arguments)

    return run


@pytest.mark.long
@pytest.mark.slow
def test_each_target_gets_its_own_answer_and_shares_the_toolchain(smoke):
    run = smoke(backends={"flashinfer": ["sm80", "sm90", "sm100"]})
    cells = run.json["cells"]
    assert [cell["backend"] for cell in cells[::2]] == ["xformers", "flash-attn"]
    assert [run.failures(n, "compile") for n in range(4)] == [
        [],
        ["selector"],
        [],
        ["flashinfer-module"],
    ]
    assert "refuses the backend FLASHINFER on sm80" in run.check("selector", 1)["detail"]
    assert "compiles, links and loads for sm90" in run.check("flashinfer-module", 2)["detail"]
    assert "Unsupported gpu architecture" in run.check("flashinfer-module", 3)["detail"]
    assert "flashinfer-module" not in [check["name"] for check in cells[0]["checks"]]
    assert len({run.check("toolchain", n)["seconds"] for n in range(4)}) == 1
    assert "needs a GPU of sm75, such as the T4" in run.check("hardware")["detail"]
    assert {cell["rungs"]["forward"] for cell in cells} == {"not-run"}


@pytest.mark.parametrize(
    ("removed", "cause"),
    [("/usr/bin/g++", "g++ is missing"), ("/opt/cuda/lib64/libcudart.so", "cannot find -lcudart")],
)
@pytest.mark.slow
def test_a_cut_toolchain_fails_with_the_cause(
    smoke, buildable, docker, only_probes, removed, cause
):
    only_probes("versions", "selector", "toolchain")
    assert smoke("sm75").code == 0
    steps = f"FROM {buildable.image}\nUSER root\nRUN rm {removed}\nUSER 10001"
    docker("build", "--network=none", f"--tag={buildable.image}-cut", "-", input=steps)
    run = smoke("sm75", f"--image={buildable.image}-cut")
    assert (run.code, run.failures(rung="compile")) == (1, ["toolchain"])
    assert cause in run.check("toolchain")["detail"]


@pytest.mark.slow
def test_one_card_proves_only_its_own_target(buildable, docker, only_probes, tmp_path):
    """The driver is a stand-in with a T4 and an H100, so no kernel can run on what it finds."""
    only_probes("hardware", "llama-default-*")
    buildable.locked(python="3.11", cuda="12.8", targets=["sm75", "sm80", "sm90"])
    buildable.ok("build")
    (tmp_path / "context").mkdir()
    (tmp_path / "context/libcuda.so.1").write_bytes(stack.driver(75, 90))
    steps = f"FROM {buildable.image}\nCOPY libcuda.so.1 /usr/local/nvidia/lib64/"
    docker("build", f"--tag={buildable.image}-cards", "--file=-", tmp_path / "context", input=steps)
    run = buildable.run(
        "smoke", "sm80", "sm90", f"--image={buildable.image}-cards", "--gpu=0,1", "--json"
    )
    ampere, hopper = run.json["cells"]
    assert (ampere["rungs"]["forward"], ampere["hardware"]) == ("not-run", None)
    assert "here is Tesla T4 (sm75), NVIDIA H100 (sm90)" in run.check("hardware")["detail"]
    assert (hopper["rungs"]["forward"], hopper["hardware"]["name"]) == ("fail", "NVIDIA H100")

    (tmp_path / "context/libcuda.so.1").write_bytes(stack.driver(90, cuda=11080))
    docker("build", f"--tag={buildable.image}-cards", "--file=-", tmp_path / "context", input=steps)
    run = buildable.run("smoke", "sm90", f"--image={buildable.image}-cards", "--json")
    assert run.json["cells"][0]["rungs"]["forward"] == "not-run"
    assert "needs driver 525.60.13 or later" in run.check("hardware")["detail"]
