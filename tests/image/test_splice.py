"""The splice, with a real engine and a real registry."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from smokehouse.files import cache_folder, sha256_of
from smokehouse.image import contents
from smokehouse.lock.lockfile import Lock
from smokehouse.oci.engine import Engine
from smokehouse.oci.layout import Image
from smokehouse.oci.loading import load

from fixtures import small_stack
from fixtures.images import differences
from fixtures.patches import diff_of
from fixtures.wheels import awkward_wheel, make_wheel

SHIPPED = Path(__file__).parents[2] / "images"


@pytest.fixture
def awkward(buildable, tmp_path):
    wheels = [awkward_wheel(buildable.folder)]
    wheels += [
        make_wheel(buildable.folder, f"clash-{n}", "1", {"both.py": f"owner = {n}"})
        for n in range(4)
    ]
    settings = {
        "python": "3.11",
        "packages": [w.name for w in wheels],
        "env": {"USER": "x $y", "A": "b"},
    }
    buildable.locked(**settings)
    buildable.settings = settings
    return buildable


def built(project, *arguments):
    return project.ok("build", "--json", *arguments).json["images"][0]


def test_both_builders_give_the_same_image(awkward, tmp_path):
    for builder in ("splice", "dockerfile"):
        assert (
            built(awkward, f"--builder={builder}", "--oci", tmp_path / builder)["builder"]
            == builder
        )
    assert differences(tmp_path / "splice", tmp_path / "dockerfile") == {}

    awkward.locked(**awkward.settings | {"env": {}})
    built(awkward, "--oci", tmp_path / "other")
    assert (
        {"etc/smokehouse/lock.json", "config: Env"}
        >= differences(tmp_path / "splice", tmp_path / "other").keys()
        >= {"config: Env"}
    )


@pytest.mark.slow
def test_a_patch_is_the_same_under_both_builders_and_changes_one_layer(awkward, docker, tmp_path):
    def layers(name, *arguments):
        built(awkward, "--oci", tmp_path / name, *arguments)
        return [layer["digest"] for layer in Image.only_in(tmp_path / name).manifest["layers"]]

    plain, text = layers("plain"), "class App:\n    def run(): print('hello')\n"
    after = {"p/cli.py": text.replace("hello", "patched"), "p/new/mine.py": "a = 1\n"}
    (awkward.folder / "a.patch").write_text(diff_of({"p/cli.py": text}, after))
    awkward.locked(**awkward.settings, patches={"My_Pkg": ["a.patch"]})
    patched = layers("splice")
    assert (patched[:-1], patched[-1] != plain[-1]) == (plain[:-1], True)
    layers("dockerfile", "--builder=dockerfile")
    assert differences(tmp_path / "splice", tmp_path / "dockerfile") == {}
    image = built(awkward)["reference"]
    assert (
        docker("run", "--rm", "--network=none", "--entrypoint=hello", image).stdout == "patched\n"
    )

    smoke = ("smoke", "sm80", f"--image={image}", "--up-to=import", "--require=import", "--json")
    assert awkward.run(*smoke).check("versions")["outcome"] == "pass"
    awkward.locked(**awkward.settings)
    assert "my-pkg has other patches" in awkward.run(*smoke).check("versions")["detail"]


@pytest.mark.slow
def test_the_digest_is_the_same_from_nothing_elsewhere(awkward, docker, tmp_path, monkeypatch):
    first = built(awkward, "--workers=1")
    check = "import p.cli, os; print(os.path.exists(p.cli.__cached__), os.popen('hello').read())"
    assert docker(
        "run", "--rm", "--network=none", "--entrypoint=python", first["reference"], "-c", check
    ).stdout.split() == ["True", "hello"]
    monkeypatch.setenv("SMOKEHOUSE_CACHE", str(tmp_path / "another cache"))
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    umask = os.umask(0o077)
    try:
        awkward.folder = shutil.copytree(
            awkward.folder, tmp_path / "elsewhere", copy_function=shutil.copyfile
        )
        second = built(awkward, "--no-cache", "--workers=5", "--oci", tmp_path / "a,b")
    finally:
        os.umask(umask)
    assert first["digest"] == second["digest"] == Image.only_in(tmp_path / "a,b").digest


@pytest.mark.xdist_group("other engines")
@pytest.mark.slow
def test_overlay2_and_podman_run_it_from_a_registry(awkward, other_engines):
    image = built(awkward, "--push")
    by_digest = f"{image['reference'].rpartition(':')[0]}@{image['digest']}"
    for run in other_engines:
        assert run("run", "--rm", "--network=none", "--entrypoint=hello", by_digest) == "hello\n"
        assert by_digest in run("image", "inspect", by_digest)


@pytest.mark.xdist_group("other engines")
@pytest.mark.slow
def test_a_second_load_sends_only_new_layers_to_either_store(
    buildable, other_engines, docker, monkeypatch, tmp_path
):
    layouts = []
    for number in range(2):
        fork = small_stack.vllm_wheel(
            buildable.folder, {"vllm/fork.py": f"print({number}) # {os.urandom(4).hex()}"}
        )
        buildable.locked(python="3.11", vllm=fork.name)
        built(buildable, "--oci", tmp_path / str(number))
        layouts.append(Image.only_in(tmp_path / str(number)))
    for host in (os.environ["DOCKER_HOST"], other_engines[0].host):
        monkeypatch.setenv("DOCKER_HOST", host)
        for image in layouts:
            amounts = []
            load(Engine(), image, "smokehouse/test:loaded", amounts.append)
        assert sum(amounts[1:]) < 200_000 < amounts[0]
        assert (
            docker(
                "run",
                "--rm",
                "--network=none",
                "--entrypoint=python",
                "smokehouse/test:loaded",
                "-m",
                "vllm.fork",
            ).stdout
            == "1\n"
        )


def test_a_new_vllm_makes_and_pushes_its_own_layer_alone(buildable):
    first = built(buildable, "--push")
    fork = small_stack.vllm_wheel(buildable.folder, {"vllm/fork.py": repr(os.urandom(8))})
    buildable.locked(python="3.11", vllm=fork.name)
    run = buildable.ok("build", "--push", "--json")
    assert "Splicing 1 of" in run.err
    assert "system stage" not in run.err
    assert 0 < run.json["images"][0]["pushed_bytes"] < 100_000 < first["size"]
    again = buildable.ok("build", "--push", "--json")
    assert "Reusing all" in again.err
    assert again.json["images"][0]["pushed_bytes"] == 0


@pytest.mark.slow
def test_a_template_s_later_steps_choose_the_dockerfile_and_say_why(buildable, docker):
    template = '{%% extends "smokehouse/Dockerfile.j2" %%}{%% block %s %%}\nRUN touch /ours\n{%% endblock %%}'
    for block, builder in (("system", "splice"), ("image", "dockerfile")):
        (buildable.folder / "ours.j2").write_text(template % block)
        buildable.locked(python="3.11", template="ours.j2")
        run = buildable.ok("build", "--json")
        assert run.json["images"][0]["builder"] == builder
        assert ("ours.j2 has steps" in run.err) == (builder == "dockerfile")
        docker("run", "--rm", "--network=none", "--entrypoint=ls", buildable.image, "/ours")
    assert buildable.run("build", "--builder=splice").code == 2


@pytest.fixture
def slow(buildable):
    """With a wheel whose layer takes a moment, and a cache that a test is free to damage."""
    (cache_folder() / "layers").unlink()  # the link to the layers that all tests share
    files = {f"slow/m{n}.py": f"x = {os.urandom(4)}" for n in range(300)} | {
        "slow/data": os.urandom(2**23)
    }
    buildable.locked(
        python="3.11", packages=[make_wheel(buildable.folder, "slow", "1", files).name]
    )
    buildable.command = [
        sys.executable,
        "-m",
        "smokehouse",
        "build",
        "--json",
        f"--matrix={buildable.folder}/matrix.yaml",
    ]
    return buildable


def is_whole(layout):
    image = Image.only_in(layout)
    return all(part["digest"] == f"sha256:{sha256_of(image.blob(part))}" for part in image.parts)


@pytest.mark.slow
def test_a_killed_build_then_two_at_once_leave_a_sound_cache(slow, tmp_path):
    with subprocess.Popen([*slow.command, f"--oci={tmp_path}/killed"]) as victim:
        while victim.poll() is None and not any(cache_folder().glob("tmp/*/entry/layer.tar.gz")):
            time.sleep(0.005)
        assert slow.run("cache", "--prune").code == 3
        victim.kill()
    assert victim.returncode == -signal.SIGKILL
    twins = [
        subprocess.Popen([*slow.command, f"--oci={tmp_path}/{n}"], stdout=subprocess.PIPE)
        for n in "ab"
    ]
    assert len({json.loads(twin.communicate()[0])["images"][0]["digest"] for twin in twins}) == 1
    assert is_whole(tmp_path / "a")
    assert slow.ok("cache", "--prune", "--json").json["freed"] >= 0
    assert not any((cache_folder() / "tmp").iterdir())

    image = Image.only_in(tmp_path / "a")
    with image.blob(image.manifest["layers"][-2]).open(
        "r+b"
    ) as linked:  # It is the cache's file too.
        linked.write(b"spoiled")
    assert built(slow, "--oci", tmp_path / "c")["digest"] == image.digest
    assert is_whole(tmp_path / "c")


@pytest.mark.slow
def test_a_full_disk_is_said_and_leaves_a_sound_cache(slow, tmp_path, monkeypatch):
    """Layers are written to /dev/full, whose every write fails as a full disk's does."""
    opened = Path.open
    with monkeypatch.context() as patch:
        patch.setattr(
            Path,
            "open",
            lambda path, *a, **k: opened(
                Path("/dev/full") if path.name == "layer.tar.gz" else path, *a, **k
            ),
        )
        run = slow.run("build", "--oci", tmp_path / "layout")
    assert (run.code, "the disk is full" in run.err) == (3, True)
    built(slow, "--oci", tmp_path / "layout")
    assert is_whole(tmp_path / "layout")


@pytest.mark.parametrize(
    "path", sorted(SHIPPED.glob("*/lock.json")), ids=lambda path: path.parent.name
)
def test_layers_stay_under_budget_and_one_pin_moves_few(path):
    lock = Lock.read(path, "")
    before = contents.built_layers(lock, None)
    assert sorted(w.name for layer in before for w in layer) == [w.name for w in lock.wheels]
    assert len(before) <= 57
    for wheel in lock.wheels[::7]:
        without = lock.model_copy(
            update={"packages": tuple(p for p in lock.packages if p != wheel)}
        )
        assert sum(layer not in before for layer in contents.built_layers(without, None)) <= 1
