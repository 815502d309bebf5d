"""A real engine, made to lose a race that it loses by itself about once in 150 times."""

import json
import os
import subprocess
import sys

import pytest
from docker.errors import NotFound
from docker.models.containers import ContainerCollection

from smokehouse.errors import Unavailable
from smokehouse.oci.engine import Container, containerd_root
from smokehouse.oci.layout import MANIFEST_TYPE
from smokehouse.oci.registry import Manifest

from fixtures.project import eventually

COLLECTED = "parent snapshot sha256:90df4a52ba2d does not exist: not found"


@pytest.fixture
def echo(engine, monkeypatch):
    create = ContainerCollection.create
    base = engine.pull(os.environ["SMOKEHOUSE_BASE"], "x86_64")

    def run(*refusals):
        waiting = list(refusals)

        def refusing(*arguments, **options):
            if waiting:
                raise NotFound("404", explanation=waiting.pop(0))
            return create(*arguments, **options)

        monkeypatch.setattr(ContainerCollection, "create", refusing)
        return b"".join(engine.run(Container(base, ["echo", "ran"], ["/work"]), {}, 60))

    return run


def test_a_container_is_created_again_once_if_its_layers_were_just_collected(echo):
    assert echo(COLLECTED) == b"ran\n"
    with pytest.raises(Unavailable, match="parent snapshot"):
        echo(COLLECTED, COLLECTED)
    with pytest.raises(Unavailable, match="no space left"):
        echo("no space left on device")


def test_a_container_does_not_outlive_a_command_that_is_killed(engine, docker):
    base = os.environ["SMOKEHOUSE_BASE"]
    image = engine.image_id(base) or engine.pull(base, "x86_64")
    code = f"""
from smokehouse.oci.engine import Container, Engine
wanted = Container({image!r}, ["sh", "-c", "hostname; sleep 600"], ["/work"])
for chunk in Engine().run(wanted, {{}}, 600):
    print(chunk.decode(), flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as child:
        container = child.stdout.readline().strip()
        assert docker("inspect", container, check=False).returncode == 0
        child.kill()
    eventually(lambda: docker("inspect", container, check=False).returncode)


def test_a_pull_that_fails_half_way_does_not_give_the_image_of_an_earlier_day(
    engine, docker, token_registry
):
    """The manifest is served, so the engine has answered 200 before it misses the layer."""
    name = f"{token_registry.host}/team/half:latest"
    engine.tag(engine.pull(os.environ["SMOKEHOUSE_BASE"], "x86_64"), name)
    absent = {"digest": "sha256:" + "1" * 64, "size": 9}
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "config": absent | {"mediaType": "application/vnd.oci.image.config.v1+json"},
        "layers": [absent | {"mediaType": "application/vnd.oci.image.layer.v1.tar"}],
    }
    served = Manifest(json.dumps(manifest).encode(), MANIFEST_TYPE)
    for version in ("latest", served.digest):
        token_registry.contents[f"manifests/{version}"] = served
    with pytest.raises(Unavailable, match="could not pull"):
        engine.pull(name, "x86_64")
    docker("rmi", name)


def test_the_disk_is_that_of_the_containerd_which_holds_the_images(engine, monkeypatch, tmp_path):
    monkeypatch.setattr("smokehouse.oci.engine.containerd_root", lambda _: tmp_path)
    own = engine._info["DockerRootDir"]
    for address, folder in (("/run/containerd/containerd.sock", tmp_path), ("/its/own.sock", own)):
        monkeypatch.setitem(engine._info, "Containerd", {"Address": address})
        assert str(engine.data_folder) == str(folder)


def test_a_containerd_store_is_where_its_settings_say(tmp_path):
    assert str(containerd_root(tmp_path / "config.toml")) == "/var/lib/containerd"
    (tmp_path / "config.toml").write_text('version = 2\nroot = "/data/containerd"\n')
    assert str(containerd_root(tmp_path / "config.toml")) == "/data/containerd"
