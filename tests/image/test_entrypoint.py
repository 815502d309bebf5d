"""The built image, started as its users start it."""

import json

import pytest

from fixtures import small_stack

AWKWARD = "a \"b\" $HOME `id` \\ 'c' #d {{ e }} \\"


@pytest.fixture
def start(buildable, docker, tmp_path):
    def run(*arguments, gpu=None, options=(), **settings):
        buildable.locked(python="3.11", env={"AWKWARD": AWKWARD}, **settings)
        (image,) = buildable.ok("build", "--json").json["images"]
        if gpu:
            folder = tmp_path / f"driver{gpu}"
            folder.mkdir(exist_ok=True)
            (folder / "libcuda.so.1").write_bytes(small_stack.driver(gpu))
            options = (*options, f"--volume={folder}:/usr/local/nvidia/lib64:ro")
        done = docker(
            "run", "--rm", "--network=none", *options, image["reference"], *arguments, check=False
        )
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    return run


def test_it_serves_as_any_user_on_a_read_only_root(start, docker):
    started = start("--model", "a b", "--port", "8000")
    assert started["arguments"] == ["serve", "--model", "a b", "--port", "8000"]
    assert started["uid"] == 10001
    assert started["env"]["AWKWARD"] == AWKWARD
    assert started["env"]["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64:/usr/local/nvidia/lib"
    locked_down = ["--read-only", "--user=54321:54321"]
    assert start(options=[*locked_down, "--volume=/cache"])["uid"] == 54321
    assert "Mount a volume there" in start(options=locked_down)

    config = json.loads(docker("inspect", "smokehouse/vllm:small").stdout)[0]["Config"]
    assert config["ExposedPorts"] == {"8000/tcp": {}}
    assert config["Labels"]["org.opencontainers.image.version"] == "1.0"
    assert config["Labels"]["org.opencontainers.image.base.digest"].startswith("sha256:")


def test_without_nvcc_it_leaves_flashinfer_only_where_vllm_would_choose_it(start):
    def added(*arguments, **options):
        return start("model", *arguments, **options)["arguments"][2 + len(arguments) :]

    assert added(gpu=75) == added(gpu=100) == ["--attention-backend=TRITON_ATTN"]
    assert added(gpu=80) == added() == []
    assert added("--attention-backend", "FLASHINFER", gpu=75) == []
    assert added("-ac.backend=FLASHINFER", gpu=75) == []
    assert added(gpu=75, options=["-eSMOKEHOUSE_FALLBACK=off"]) == []
    assert added(gpu=75, options=["-eVLLM_ATTENTION_BACKEND=X"]) == ["--attention-backend=X"]


def test_a_vllm_with_no_such_flag_gets_the_variable(start, buildable):
    wheel = small_stack.vllm_wheel(buildable.folder, {"vllm/engine/arg_utils.py": "FLAGS = []"})
    started = start(gpu=75, vllm=wheel.name)
    assert started["arguments"] == ["serve"]
    assert started["env"]["VLLM_ATTENTION_BACKEND"] == "TRITON_ATTN"
