"""The built image, started as its users start it."""

import json

import pytest

from fixtures import small_stack

AWKWARD = "a \"b\" $HOME `id` \\ 'c' #d {{ e }} \\"


@pytest.fixture
def start(buildable, docker, tmp_path):
    def run(*arguments, gpu=80, options=(), **settings):
        buildable.locked(
            python="3.11", targets=["sm75", "sm80", "sm100"], env={"AWKWARD": AWKWARD}, **settings
        )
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


def test_it_serves_as_any_user_on_a_read_only_root(start, buildable, docker):
    started = start("--model", "a b", "--port", "8000")
    assert started["arguments"] == ["serve", "--model", "a b", "--port", "8000"]
    assert started["uid"] == 10001
    assert started["env"]["AWKWARD"] == AWKWARD
    assert started["env"]["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64:/usr/local/nvidia/lib"
    locked_down = ["--read-only", "--user=54321:54321"]
    assert start(options=[*locked_down, "--volume=/cache"])["uid"] == 54321
    assert "Mount a volume there" in start(options=locked_down)

    config = json.loads(docker("inspect", buildable.image).stdout)[0]["Config"]
    assert config["ExposedPorts"] == {"8000/tcp": {}}
    assert config["Labels"]["org.opencontainers.image.version"] == "1.0"
    assert config["Labels"]["org.opencontainers.image.base.digest"].startswith("sha256:")


def test_the_preflight_is_in_the_image_and_finds_a_cluster_s_driver(start):
    assert "This image needs a GPU" in start(gpu=None)
    assert "GPU 0 is a NVIDIA H100 (sm90)" in start(gpu=90)
    assert start("model", gpu=75)["arguments"][2:] == ["--attention-backend=TRITON_ATTN"]
