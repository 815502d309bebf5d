"""The shipped stacks on real wheels: sound as built, and caught when broken on purpose.

Choose one stack at a time with -k. Each takes up to three hours on two cores, and about 50 GB.
"""

import json

import pytest

from smokehouse.portable import machine

from fixtures import small_stack
from fixtures.images import differences
from fixtures.shipped import (
    CPU,
    LAST_CUDA_12,
    NEWEST,
    PACKAGES,
    WITH_XFORMERS,
    broken_image,
    image_of,
    smokehouse,
    xformers_of_another_torch,
)


@pytest.fixture
def broken(docker, tmp_path):
    def smoke(stack, steps, target="sm75"):
        with broken_image(docker, stack, steps, tmp_path) as image:
            run = smokehouse("smoke", stack, target, f"--image={image}", "--up-to=compile")
        print(run.out)
        assert run.code == 1
        return run

    return smoke


@pytest.mark.parametrize("stack", [NEWEST, LAST_CUDA_12, WITH_XFORMERS])
def test_every_cell_passes(engine, stack):
    run = smokehouse("smoke", stack, "--runner=container", "--require=launch")
    assert run.code == 0, run.out


@pytest.mark.parametrize("stack", [NEWEST])
def test_flash_attention_removed(broken, stack):
    run = broken(stack, f"RUN rm {PACKAGES}/vllm/vllm_flash_attn/_vllm_fa2_C.*")
    assert run.failures() == ["extensions", "flash-attn-op"]
    assert "varlen_fwd is missing" in run.check("flash-attn-op")["detail"]


@pytest.mark.parametrize("stack", [NEWEST])
def test_flashinfer_removed_while_promised(broken, stack):
    run = broken(stack, f"RUN rm -r {PACKAGES}/flashinfer {PACKAGES}/flashinfer_python-*")
    assert "No module named 'flashinfer'" in run.check("flashinfer-wrappers")["detail"]


@pytest.mark.parametrize("stack", [WITH_XFORMERS])
def test_xformers_built_for_another_torch(broken, stack, tmp_path):
    run = broken(stack, xformers_of_another_torch(tmp_path))
    assert run.check("versions")["outcome"] == "pass"
    assert "says torch 2.7.1" in run.check("xformers-operators")["detail"]


@pytest.mark.parametrize("stack", [NEWEST])
def test_cuda_home_compiles_and_links(docker, stack):
    script = """
set -e; cd /cache; export TMPDIR=/cache
cat >k.cu <<CU
#include <cuda.h>
__global__ void kernel() {}
int main() { kernel<<<1, 1>>>(); CUcontext c; return cuCtxGetCurrent(&c); }
CU
nvcc -arch=sm_75 -Xcompiler -fPIC -c k.cu
g++ -shared k.o -L$CUDA_HOME/lib64 -L$CUDA_HOME/lib64/stubs -lcudart -lcublas -lcuda -o k.so
readelf -d k.so
echo 'int main() {}' >m.cu; nvcc m.cu
find / -xdev -name 'libcuda.so.1' 2>/dev/null | sed 's/^/found /'
"""
    options = ["--rm", "--network=none", "--read-only", "--volume=/cache", "--entrypoint=sh"]
    output = docker("run", *options, image_of(stack), "-c", script).stdout
    assert "[libcuda.so.1]" in output
    assert "[libcudart.so.13]" in output
    assert "found" not in output


@pytest.mark.parametrize("stack", [NEWEST, LAST_CUDA_12, WITH_XFORMERS])
def test_vllms_own_parser_takes_what_the_entrypoint_passes_on_a_t4(docker, stack, tmp_path):
    """`vllm` is replaced by a script that parses its arguments as `vllm serve` does."""
    (tmp_path / "libcuda.so.1").write_bytes(small_stack.driver(75))
    (tmp_path / "vllm").write_text("""#!/opt/venv/bin/python
import json, os, vllm.platforms
from vllm.platforms.cpu import CpuPlatform
vllm.platforms._current_platform = CpuPlatform()
from vllm.entrypoints.cli.serve import cmd_init
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
cmd_init()[0].subparser_init(parser.add_subparsers(dest="subparser"))
args = parser.parse_args()
backend = getattr(args, "attention_backend", None) or os.environ.get("VLLM_ATTENTION_BACKEND")
print(json.dumps([args.model_tag, args.port, backend]))
""")
    (tmp_path / "vllm").chmod(0o755)
    options = ["--rm", "--network=none", "--read-only", "--volume=/cache", "--user=54321"]
    options += [f"--volume={tmp_path}/libcuda.so.1:/usr/local/nvidia/lib64/libcuda.so.1:ro"]
    options += [f"--volume={tmp_path}/vllm:/opt/venv/bin/vllm:ro"]
    output = docker("run", *options, image_of(stack), "--model", "org/name").stdout
    backend = None if stack == NEWEST else "TRITON_ATTN"
    assert json.loads(output.splitlines()[-1]) == ["org/name", 8000, backend]


@pytest.mark.parametrize("stack", [NEWEST])
@pytest.mark.parametrize(
    ("removed", "causes"),
    [
        ("/usr/bin/g++ /usr/bin/c++", ["g++ is missing", "c++ is missing"]),
        ("/opt/cuda/lib64/libcudart.so", ["cannot find -lcudart"] * 2),
    ],
)
def test_a_cut_toolchain_fails_the_compile_rung(broken, stack, removed, causes):
    run = broken(stack, f"RUN rm {removed}", target="sm90")
    for name, cause in zip(("toolchain", "flashinfer-module"), causes, strict=True):
        assert cause in run.check(name)["detail"]


@pytest.mark.parametrize("stack", [CPU])
def test_this_cpu_passes_forward_and_the_other_is_not_run(engine, stack):
    run = smokehouse("smoke", stack, "--runner=container")
    forward = {cell["target"]: cell["rungs"]["forward"] for cell in run.json["cells"]}
    assert (run.code, forward.pop(machine.cpu_target()), *forward.values()) == (
        0,
        "pass",
        "not-run",
    )


@pytest.mark.parametrize("stack", [NEWEST])
def test_both_builders_give_the_same_image(engine, stack, tmp_path):
    for builder in ("splice", "dockerfile"):
        run = smokehouse("build", stack, f"--builder={builder}", f"--oci={tmp_path / builder}")
        assert run.code == 0, run.err
    assert differences(tmp_path / "splice", tmp_path / "dockerfile") == {}
