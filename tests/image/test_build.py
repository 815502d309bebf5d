"""Builds, with a real engine and a real registry."""

import json
import os
import random
import shutil
from types import SimpleNamespace

import pytest

from smokehouse.files import cache_folder
from smokehouse.image.disk import SYSTEM_BYTES

from fixtures import small_stack
from fixtures.wheels import make_wheel


@pytest.mark.long
@pytest.mark.slow
def test_two_dockerfile_builds_from_nothing_give_one_digest(buildable, index, tmp_path):
    for name in ("clash-a", "clash-b"):
        index.add(make_wheel(tmp_path, name, "1", {"both.py": f"owner = {name!r}"}))
    buildable.locked(python="3.11", packages=["clash-a", "clash-b"], apt=["nano"])
    (first,) = buildable.ok(
        "build", "--no-cache", "--builder=dockerfile", "--oci", tmp_path / "a,b", "--json"
    ).json["images"]

    shutil.rmtree(cache_folder())
    umask = os.umask(0o077)
    try:
        fresh = tmp_path / "elsewhere"
        fresh.mkdir()
        shutil.copyfile(buildable.folder / "matrix.yaml", fresh / "matrix.yaml")
        buildable.folder = fresh
        buildable.ok("lock")
        (second,) = buildable.ok("build", "--no-cache", "--builder=dockerfile", "--json").json[
            "images"
        ]
    finally:
        os.umask(umask)

    assert first["digest"] == second["digest"]
    listed = json.loads((tmp_path / "a,b/index.json").read_text())["manifests"]
    assert [entry["digest"] for entry in listed] == [first["digest"]]
    run = buildable.ok("smoke", "sm75", "--up-to=import", "--builder=dockerfile", "--json")
    (cell,) = run.json["cells"]
    assert (cell["runner"], cell["rungs"]["import"]) == ("container", "pass")
    assert cell["image"]["digest"] == first["digest"]


def test_the_record_names_overrides_and_os_packages_and_no_password(buildable, docker):
    mirror = os.environ["SMOKEHOUSE_APT_MIRROR"]
    run = buildable.ok("build", "--apt-mirror", mirror.replace("://", "://me:hunter2@"))
    (record,) = (json.loads(p.read_text()) for p in buildable.results.glob("build-*"))
    assert record["overrides"] == {"base": os.environ["SMOKEHOUSE_BASE"], "apt-mirror": mirror}
    assert "apt_snapshot" not in record
    assert {"g++", "libc6"} <= record["os_packages"].keys()
    history = docker("history", "--no-trunc", record["digest"]).stdout
    assert "hunter2" not in history + run.out + run.err + buildable.everything_written().decode()


def test_a_pushed_image_keeps_its_digest_and_can_be_a_base_by_tag(buildable, docker):
    (image,) = buildable.ok("build", "--push", "--json").json["images"]
    assert f":staging-{buildable.name}-" in image["reference"]
    assert image["digest"] in docker("pull", image["reference"]).stdout
    buildable.locked(base=image["reference"])
    assert buildable.lock["base"] == f"{image['reference']}@{image['digest']}"


@pytest.mark.slow
def test_docker_build_works_alone(buildable, index, docker, publish, new_index, tmp_path):
    other = new_index()
    publish("tied", "1", on=other)
    by_url = publish("linked", "1", on=other)
    buildable.locked(
        python="3.11",
        vllm=small_stack.vllm_wheel(buildable.folder).name,
        packages=[f"{other.root}/files/{by_url.name}"],
        indexes={"theirs": {"url": other.url, "packages": ["tied"]}},
    )
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {index.url}\n")
    alone = shutil.copytree(buildable.images, tmp_path / "alone")
    options = ["--network=host", f"--build-arg=BASE={os.environ['SMOKEHOUSE_BASE']}"]
    options += [f"--secret=id=pip.conf,src={tmp_path / 'pip.conf'}"]
    options += ["--secret=id=apt-mirror,env=SMOKEHOUSE_APT_MIRROR"]
    docker("build", *options, f"--tag={buildable.image}-alone", alone)
    (cell,) = buildable.ok("smoke", "sm75", "--image", f"{buildable.image}-alone", "--json").json[
        "cells"
    ]
    assert cell["rungs"]["import"] == "pass"
    assert "digest" not in cell["image"] or cell["image"]["digest"] is None


def test_a_build_audits_the_whole_wheels_and_records_a_changed_audit(buildable, index, tmp_path):
    large = {"vllm/a.bin": random.Random(0).randbytes(1_000_000)}  # It is read by range at first.
    index.add(small_stack.vllm_wheel(tmp_path, large))
    shutil.rmtree(buildable.images)
    for settings in ({}, {"driver": "550"}):
        buildable.locked(python="3.11", **settings)
        buildable.ok("build")
        (cell, _) = buildable.ok("report", "--json").json["stacks"][0]["cells"]
        assert cell["proven"] == "audit"


def test_too_little_disk_is_refused_at_once(buildable, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    run = buildable.run("build")
    assert (run.code, "docker builder prune" in run.err) == (3, True)
    assert "Splicing" not in run.err


@pytest.mark.slow
def test_the_layers_that_the_engine_holds_need_no_room_again(buildable, monkeypatch):
    buildable.ok("build")
    buildable.locked(python="3.11", env={"ANOTHER": "image"})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=SYSTEM_BYTES))
    buildable.ok("build")


def test_a_wrong_apt_package_is_broken_and_a_dead_mirror_is_not(buildable, index):
    buildable.locked(python="3.11", apt=["no-such-package"])
    run = buildable.run("build")
    assert (run.code, "no-such-package" in run.err) == (1, True)
    run = buildable.run("build", "--apt-mirror", f"{index.root}/snapshots/@SNAPSHOTID@")
    assert (run.code, "--apt-mirror" in run.err) == (3, True)
    assert any(path.startswith("/snapshots/20250810T000000Z/dists/") for path, _ in index.requests)
