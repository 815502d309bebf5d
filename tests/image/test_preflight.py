"""The entrypoint as rendered, on this machine's Python, against a compiled stand-in for the driver."""

import json
import shutil
import subprocess
import sys
import venv

import pytest

from fixtures import cpu_stack, cuda, small_stack
from fixtures.project import HOST_PYTHON

T4, A100, H100, B200, RTX5090 = 75, 80, 90, 100, 120


@pytest.fixture
def start(small, tmp_path):
    """What vLLM was started with, or the refusal."""
    venv.create(tmp_path / "venv", symlinks=True)
    packages = tmp_path / f"venv/lib/python{HOST_PYTHON}/site-packages"
    shutil.copytree(small_stack.PACKAGES / "vllm/vllm", packages / "vllm")
    script = tmp_path / "venv/bin/vllm"
    script.write_text(
        f"#!{tmp_path}/venv/bin/python\nfrom vllm.entrypoints.cli.main import main\nmain()"
    )
    script.chmod(0o755)
    small.locked(cuda="13.0", targets=["sm75", "sm80", "sm100", "sm120"])

    def run(*arguments, cards=(A100,), emulate=None, env=None, **driver):
        # This machine may have a toolkit in the usual place, which the image would not.
        machine = small.images / "machine.py"
        machine.write_text(machine.read_text().replace("/usr/local/cuda", str(tmp_path / "none")))
        (tmp_path / "libcuda.so.1").write_bytes(
            small_stack.driver(*cards, **driver) if cards is not None else b""
        )
        command = ["qemu-x86_64", "-cpu", emulate] if emulate else []
        command += [tmp_path / "venv/bin/python", "-E", "-s", small.images / "entrypoint.py"]
        command[0] = shutil.which(command[0])
        environment = {
            "HOME": str(tmp_path),
            "PATH": str(tmp_path),
            "LD_LIBRARY_PATH": f"{tmp_path}:{sys.base_prefix}/lib",
        }
        done = subprocess.run(
            [*command, *arguments], env=environment | (env or {}), capture_output=True, text=True
        )
        if done.returncode == 0:
            return json.loads(done.stdout)
        (paragraph,) = (line for line in done.stderr.splitlines() if "qemu" not in line)
        assert paragraph.endswith("set SMOKEHOUSE_PREFLIGHT=off.")
        return paragraph

    run.packages = packages
    return run


@pytest.mark.parametrize(
    ("arguments", "machine", "words"),
    [
        (
            [],
            {"cards": None},
            [
                "no NVIDIA driver",
                "--gpus all",
                "sm75 (T4), sm80 (A100), sm100 (B200) or sm120",
                "580.65.06",
            ],
        ),
        ([], {"cards": []}, ["shows no GPU"]),
        ([], {"status": 802}, ["error 802: system not yet initialized"]),
        ([], {"cards": [H100]}, ["NVIDIA H100 (sm90)", "a stack that lists sm90"]),
        (
            [],
            {"cards": [T4], "cuda": 12040},
            ["up to 12.4", "driver 580.65.06", "a stack for CUDA 12"],
        ),
        ([], {"cards": [H100, T4, A100]}, ["GPU 0", "CUDA_VISIBLE_DEVICES=1,2"]),
        (
            [],
            {"cards": [H100, T4], "env": {"CUDA_VISIBLE_DEVICES": "4,6"}},
            ["CUDA_VISIBLE_DEVICES=6 "],
        ),
        (["--tensor_parallel_size", "2"], {"cards": [T4, H100]}, ["GPU 1"]),
        (["--device", "cpu"], {"cards": None}, ["CUDA build", "CPU stack"]),
        (["--device=CPU"], {}, ["CUDA build"]),
        (
            ["--attention-backend", "FLASH_ATTN"],
            {"cards": [T4]},
            ["needs sm80 or later", "Tesla T4", "name XFORMERS."],
        ),
        (["-ac", '{"backend": "flash_attn"}'], {"cards": [T4]}, ["needs sm80 or later"]),
        (
            [],
            {"env": {"VLLM_ATTENTION_BACKEND": "FLASHINFER"}},
            ["needs nvcc", "FLASH_ATTN or XFORMERS"],
        ),
    ],
)
def test_the_wrong_machine_is_refused_in_one_paragraph(start, arguments, machine, words):
    refusal = start(*arguments, **machine)
    assert [word for word in words if word not in refusal] == []
    off = {**machine.pop("env", {}), "SMOKEHOUSE_PREFLIGHT": "OFF"}
    assert start(*arguments, env=off, **machine)["arguments"][0] == "serve"


def test_what_can_work_is_let_through_and_torch_is_never_imported(start):
    (start.packages / "torch.py").write_text("raise SystemExit('torch was imported')")
    for arguments, machine in (
        ([], {"cards": [A100, H100]}),  # vLLM will not touch the second
        ([], {"cuda": 13020}),
        (["--attention-backend=FLEX_ATTENTION"], {"cards": [T4]}),
        (["--help=all"], {"cards": None}),
    ):
        assert start(*arguments, **machine)["arguments"] == ["serve", *arguments]


def test_a_backend_in_a_config_file_counts(start, tmp_path):
    (tmp_path / "serve.yaml").write_text(
        "# attention-backend: XFORMERS\r\nattention_backend: FLASH_ATTN\r\n"
    )
    assert "needs sm80" in start("--config", tmp_path / "serve.yaml", cards=[T4])


def test_ptx_that_the_driver_cannot_compile_is_refused(start, tmp_path):
    library = start.packages.joinpath(small_stack.FA2)
    (tmp_path / "k.cu").write_text("__global__ void k() {}")
    subprocess.run(
        [cuda.TOOLS / "nvcc", "-c", "-arch=sm_80", tmp_path / "k.cu", "-o", library], check=True
    )
    image = tmp_path / "project/images/small/start.json"
    settings = json.loads(image.read_text())
    assert start(cards=[RTX5090], cuda=13000)["arguments"] == ["serve"]  # nvcc 13.0 wrote it
    settings["cuda"]["major"] = 12
    image.write_text(json.dumps(settings))
    assert "Install driver 580.65.06" in start(cards=[RTX5090], cuda=12080)
    assert start(cards=[A100], cuda=12080)["arguments"] == ["serve"]
    assert start("--attention-backend=XFORMERS", cards=[RTX5090], cuda=12080)["uid"] is not None


def test_without_nvcc_it_leaves_flashinfer_only_where_vllm_would_choose_it(start):
    def added(*arguments, **machine):
        return start("model", *arguments, **machine)["arguments"][2 + len(arguments) :]

    assert added(cards=[T4]) == added(cards=[B200]) == ["--attention-backend=TRITON_ATTN"]
    assert added(cards=[A100]) == []
    assert added("--attention-backend", "XFORMERS", cards=[T4]) == []
    assert added("-ac.backend=XFORMERS", cards=[T4]) == []
    assert added(cards=[T4], env={"SMOKEHOUSE_FALLBACK": "off"}) == []
    assert added(cards=[T4], env={"VLLM_ATTENTION_BACKEND": "X"}) == ["--attention-backend=X"]

    (start.packages / "vllm/engine/arg_utils.py").write_text("FLAGS = []")
    started = start(cards=[T4])
    assert (started["arguments"], started["env"]["VLLM_ATTENTION_BACKEND"]) == (
        ["serve"],
        "TRITON_ATTN",
    )


def test_an_emulated_lesser_cpu_is_refused(emulator, on_cpu, start):
    on_cpu.lock_cpu(targets=["cpu-avx512"])
    refusal = start(emulate="Haswell")
    assert "lacks AVX-512" in refusal
    assert "a stack that lists cpu-avx2" in refusal
    on_cpu.lock_cpu(targets=cpu_stack.TARGETS)
    assert start(emulate="Haswell")["arguments"] == ["serve"]
    assert "lacks AVX2" in start(emulate="Nehalem")
    assert "needs a GPU" in start("--attention-backend=FLASH_ATTN")


def test_no_driver_is_named_where_the_stacks_cuda_is_unknown(start, small):
    small.locked(targets=["sm80"])
    assert "on sm80 (A100). Without a GPU" in start(cards=None)


def test_the_variable_turns_compat_off_or_forces_it(start, small, compat_channel, tmp_path):
    small.locked(cuda="13.0", targets=["a100"], compat=True)
    folder, image = tmp_path / "compat", small.images / "start.json"
    folder.mkdir()
    (folder / "libcuda.so.1").write_bytes(small_stack.driver(A100, cuda=13020))
    image.write_text(image.read_text().replace("/opt/compat/cuda-compat", str(folder)))

    def on_old_driver(value):
        return start(cuda=12020, env={"SMOKEHOUSE_COMPAT": value})

    assert "and not on an unknown one" in on_old_driver("")
    assert "SMOKEHOUSE_COMPAT turns the image's" in on_old_driver("Off")
    assert on_old_driver("force")["env"]["LD_LIBRARY_PATH"].startswith(f"{folder}:")
    new_enough = start(env={"SMOKEHOUSE_COMPAT": "force"})
    assert str(folder) not in new_enough["env"]["LD_LIBRARY_PATH"]


def test_a_cpu_image_preloads_its_allocator_and_openmp_unless_told_otherwise(
    on_cpu, start, tmp_path
):
    libraries = [
        start.packages / "vllm/libs/libtcmalloc_minimal.so.4",
        tmp_path / "venv/lib/libiomp5.so",
    ]
    for library in libraries:
        library.parent.mkdir(exist_ok=True)
        library.write_bytes(small_stack.driver(soname=library.name))
    assert "LD_PRELOAD" not in start()["env"]
    on_cpu.lock_cpu()
    assert start()["env"]["LD_PRELOAD"] == ":".join(map(str, libraries))
    assert start(env={"LD_PRELOAD": ""})["env"]["LD_PRELOAD"] == ""
