"""Compiler caches in a real registry, with the real cosign."""

import io
import os
import tarfile
from dataclasses import replace

import pytest

from smokehouse.cli.terminal import Terminal
from smokehouse.matrix.schema import Sign
from smokehouse.oci.artifacts import pushed_artifact
from smokehouse.oci.layout import MANIFEST_TYPE
from smokehouse.oci.registry import Manifest, Repository
from smokehouse.reference import parse_reference
from smokehouse.smoke.shared_caches import Entry, SharedCaches


class Machines:
    def __init__(self, repository, folder):
        self.registry, self.folder = Repository(parse_reference(repository)), folder
        self.image = pushed_artifact(self.registry, Manifest(b"", MANIFEST_TYPE), {"a/b": {}}, {})
        self.registry.put_manifest("image", self.image)

    def new(self, sign, **changes):
        entry = Entry("sm80", "a" * 64, "b" * 64, self.folder / os.urandom(4).hex())
        caches = SharedCaches(self.registry, self.image.digest, sign, Terminal(as_json=False))
        return caches, replace(entry, **changes)

    def push(self, *names, sign=None, checks=1, **changes):
        caches, entry = self.new(sign, **changes)
        with tarfile.open(entry.archive, "w") as archive:
            for name in names:
                archive.addfile(tarfile.TarInfo(f"./{name}"), io.BytesIO())
        caches.push(entry, checks)

    def fetched(self, sign=None, **changes):
        caches, entry = self.new(sign, **changes)
        caches.fetch([entry])
        if not entry.archive.exists():
            return None
        with tarfile.open(entry.archive) as archive:
            return [name.removeprefix("./") for name in archive.getnames()]


@pytest.fixture
def machines(project, guarded_registry, log_in, tmp_path):
    log_in(guarded_registry.host)
    return Machines(f"{guarded_registry.host}/caches/{os.urandom(4).hex()}", tmp_path)


def test_a_new_machine_gets_the_fullest_cache_of_its_key_and_no_model(machines):
    machines.push("vllm/half", "model-0123/tokenizer.json", "huggingface/modules/own.py", "tmp-1/a")
    assert machines.fetched() == ["vllm/half"]
    machines.push("vllm/whole", checks=5)
    machines.push("vllm/again", checks=5)
    machines.push("vllm/other-models", checks=9, asked="c" * 64)
    assert machines.fetched() == ["vllm/whole"]
    assert machines.fetched(asked="d" * 64) == ["vllm/other-models"]
    assert machines.fetched(key="e" * 64) is None


def test_a_matrix_that_signs_takes_only_what_it_signed_for_that_key(machines, new_key, capfd):
    machines.push("vllm/unsigned", checks=3)
    machines.push("vllm/theirs", sign=Sign(key=str(new_key("theirs"))), checks=2)
    ours = Sign(key=str(new_key()))
    machines.push("vllm/of-another-card", sign=ours, key="e" * 64)
    (signed,) = (tag for tag in machines.registry.tags() if "e" * 12 in tag)
    machines.registry.put_manifest(
        signed.replace("e" * 12, "a" * 12), machines.registry.manifest(signed)
    )
    assert machines.fetched(ours) is None
    assert capfd.readouterr().err.count("is not signed for this image") == 3
    machines.push("vllm/ours", sign=ours)
    assert machines.fetched(ours) == ["vllm/ours"]


def test_a_registry_that_refuses_costs_only_the_cache(machines, log_in, capfd):
    log_in("elsewhere")
    machines.registry._authorization = None
    machines.push("vllm/a")
    assert machines.fetched() is None
    assert capfd.readouterr().err.count("UNAUTHORIZED: authentication required") == 2
