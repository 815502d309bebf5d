"""`bake`, with a real engine and registry. The real compilers are in tests/real."""

import json
import shutil
import tarfile

import pytest

from smokehouse.files import cache_folder
from smokehouse.lock.lockfile import current_lock
from smokehouse.portable import baked
from smokehouse.release.statements import sbom_of
from smokehouse.results.builds import builds_of

from fixtures.evidence import stack_of


def digest_of(project, *arguments):
    run = project.ok("build", "--json", *arguments)
    return run.json["images"][0]["digest"], "Baking" in run.err


@pytest.mark.long
@pytest.mark.slow
def test_it_is_baked_once_used_by_the_launch_and_found_again_by_its_hash(
    engine, installer, launchable, index, shared_layers, compat_channel, only_probes, monkeypatch
):
    only_probes("versions", "selector", "launch-card", "launch-serving")
    index.add(installer)
    settings = {"python": "3.11", "targets": ["t4"], "bake": True, "compat": True, "driver": "535"}
    project = launchable("compiles", **settings)
    digest, was_baked = digest_of(project, "--push")
    record = json.loads((project.images / "baked.json").read_text())["targets"]["sm75"]
    layer = cache_folder() / "wheels" / record["digest"].removeprefix("sha256:")
    with tarfile.open(layer / "baked.tar.gz") as archive:
        assert [member.name for member in archive if member.isfile()] == [
            "opt/baked/sm75/flashinfer/0.5/75/cached_ops/sampling/sampling.so",
            f"opt/baked/sm75/triton/{'A' * 52}/kernel.cubin",
        ]

    stack = stack_of(project)
    bill = sbom_of(current_lock(stack), builds_of(stack)[0])
    assert {"/opt/baked/sm75", "cuda-compat-impl"} <= {each["name"] for each in bill["components"]}

    shutil.rmtree(layer)  # as on another machine
    assert (was_baked, digest_of(project)) == (True, (digest, False))
    project.ok("smoke", "--require=launch")
    checks = json.loads(next(project.results.glob("sm75-*")).read_text())["checks"]
    log = next(check["log"] for check in checks if check["name"] == "launch-serving")
    assert "Loaded /opt/baked/sm75/flashinfer" in log
    assert "using the forward-compatible libraries 595.45.04 on driver 535" in log

    shutil.rmtree(layer)
    monkeypatch.delenv("SMOKEHOUSE_REGISTRY")
    run = project.run("build", "--oci", project.folder / "oci")
    assert (run.code, "baked.json" in run.err, "Baking" in run.err) == (3, True, False)

    run = launchable("compiles", "no-health", **settings).run("build")
    assert (run.code, "nothing is baked" in run.err) == (1, True)


@pytest.mark.parametrize(
    ("cards", "variables", "is_used"),
    [
        ([80, 80], {}, True),
        ([86], {}, False),
        ([80, 90], {}, False),
        ([], {}, False),
        ([80], {"SMOKEHOUSE_BAKED": "Off"}, False),
    ],
)
def test_it_is_never_used_for_another_card(tmp_path, monkeypatch, cards, variables, is_used):
    monkeypatch.setattr(baked, "FOLDER", str(tmp_path))
    for name in ("sm80", "sm90"):
        (tmp_path / name).mkdir()
    environment = baked.with_baked(cards, variables)
    assert environment.get(baked.CHOSEN) == (str(tmp_path / "sm80") if is_used else None)
    assert ("TRITON_CACHE_MANAGER" in environment) == is_used
