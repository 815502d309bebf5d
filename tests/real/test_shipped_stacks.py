"""The shipped stacks on real wheels: sound as built, and caught when broken on purpose.

Choose one stack at a time with -k. Each takes up to an hour on two cores, and about 50 GB.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from smokehouse.hardware.targets import Target
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.read import read_matrix
from smokehouse.oci.engine import Container
from smokehouse.probes import machine
from smokehouse.smoke.answers import read_answers
from smokehouse.smoke.plan import ARGUMENTS, FOLDER, Environment, plan_for, probe_files

from fixtures import small_stack
from fixtures.images import differences
from fixtures.project import Run

ROOT = Path(__file__).parents[2]
PACKAGES = "/opt/venv/lib/python3.11/site-packages"
NEWEST, LAST_CUDA_12, WITH_XFORMERS = "vllm0.35-cu130", "vllm0.19-cu128", "vllm0.11-cu128"
CPU = "vllm0.30-cpu"


def smokehouse(*arguments):
    command = [sys.executable, "-m", "smokehouse", *arguments, "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return Run(done.returncode, done.stdout, done.stderr)


def image_of(stack):
    run = smokehouse("build", stack)
    assert run.code == 0, run.err
    return run.json["images"][0]["reference"]


@pytest.fixture
def broken(docker, tmp_path):
    def smoke(stack, steps, target="sm75"):
        dockerfile = f"FROM {image_of(stack)}\nUSER root\n{steps}\nUSER 10001\n"
        (tmp_path / "Dockerfile").write_text(dockerfile)
        docker("build", "--network=none", "--tag=smokehouse-test:broken", tmp_path)
        run = smokehouse("smoke", stack, target, "--image=smokehouse-test:broken")
        docker("rmi", "smokehouse-test:broken")
        print(run.out)
        assert run.code == 1
        return run

    return smoke


@pytest.mark.parametrize("stack", [NEWEST, LAST_CUDA_12, WITH_XFORMERS])
def test_every_cell_passes(engine, stack):
    run = smokehouse("smoke", stack, "--runner=container", "--require=compile")
    assert run.code == 0, run.out


@pytest.mark.parametrize("stack", [NEWEST])
def test_flash_attention_removed(broken, stack):
    run = broken(stack, f"RUN rm {PACKAGES}/vllm/vllm_flash_attn/_vllm_fa2_C.*")
    assert run.failures() == ["extensions", "flash-attn-op"]
    assert "varlen_fwd is missing" in run.check("flash-attn-op")["detail"]


@pytest.mark.parametrize("stack", [NEWEST])
def test_flashinfer_removed_while_promised(broken, stack):
    run = broken(stack, f"RUN rm -r {PACKAGES}/flashinfer {PACKAGES}/flashinfer_python-*")
    assert "needs the module flashinfer" in run.check("flashinfer-wrappers")["detail"]


@pytest.mark.parametrize("stack", [WITH_XFORMERS])
def test_xformers_built_for_another_torch(broken, stack, tmp_path):
    """The files are another release's, and the metadata still says the locked version."""
    install = [find_uv_bin(), "pip", "install", "--system-certs", "--no-deps", "--no-cache"]
    install += [f"--python={sys.executable}", "--python-version=3.11", f"--target={tmp_path}"]
    subprocess.run([*install, "xformers==0.0.31.post1"], check=True)
    run = broken(stack, f"RUN rm -r {PACKAGES}/xformers\nCOPY xformers {PACKAGES}/xformers")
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


@pytest.mark.parametrize("stack", [NEWEST, LAST_CUDA_12, WITH_XFORMERS])
def test_the_gpu_probes_fit_the_real_signatures(engine, stack):
    (entry,) = (each for each in read_matrix(ROOT / "matrix.yaml").stacks if each.name == stack)
    plan = plan_for(entry, current_lock(entry), [Target("sm90")], Environment(None, {}))
    parts = [{"part": "flash", "flash_attention": version} for version in (2, 3)]
    parts += [
        {"part": name}
        for name in ("flashinfer", "triton", "engine", *["xformers"] * (stack == WITH_XFORMERS))
    ]
    plan["probes"] = [
        {
            "rung": "compile",
            "name": str(part),
            "module": "smokehouse.probes.rehearsal",
            "revision": 1,
            "deadline": 900,
            "expect": part,
        }
        for part in parts
    ]
    files = probe_files(plan) | {"scratch/": b""}
    files["smokehouse/probes/rehearsal.py"] = Path(__file__).with_name("rehearsal.py").read_bytes()
    container = Container(
        image_of(stack), ["python3", *ARGUMENTS, f"{FOLDER}/scratch"], (FOLDER, "/cache")
    )
    checks = read_answers(plan, b"".join(engine.run(container, files, 3600)).decode())[
        "sm90"
    ].checks
    for check in checks:
        print(
            check.name,
            check.outcome,
            check.detail,
            check.log[-1500:] if check.outcome != "pass" else "",
        )
    assert [check.outcome for check in checks] == ["pass"] * len(parts)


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
