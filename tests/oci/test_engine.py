"""A real engine, made to lose a race that it loses by itself about once in 150 times."""

import os
import subprocess
import sys

import pytest
from docker.errors import NotFound
from docker.models.containers import ContainerCollection

from smokehouse.errors import Unavailable
from smokehouse.oci.engine import Container

from fixtures.project import eventually

COLLECTED = "parent snapshot sha256:90df4a52ba2d does not exist: not found"


@pytest.fixture
def echo(engine, monkeypatch):
    create = ContainerCollection.create
    base = engine.pull(os.environ["SMOKEHOUSE_BASE"])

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
    image = engine.image_id(base) or engine.pull(base)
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
