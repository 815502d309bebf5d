import hashlib

import pytest

from smokehouse.lock import uv

from fixtures.wheels import make_wheel


def test_a_lock_has_hashes_and_no_address(project, publish):
    wheel = publish("vllm", "1.0")
    project.locked()
    assert project.lock["packages"] == [
        {
            "kind": "wheel",
            "name": "vllm",
            "version": "1.0",
            "file": wheel.name,
            "sha256": hashlib.sha256(wheel.read_bytes()).hexdigest(),
            "size": wheel.stat().st_size,
        }
    ]
    assert b"127.0.0.1" not in project.everything_written()


def test_the_stacks_python_and_platform_decide_not_the_hosts(project, publish):
    publish("vllm", "1.0", "old; python_version < '3.10'", "win; sys_platform == 'win32'", "fast")
    publish("old", "1")
    for platform in ("manylinux_2_17_x86_64", "manylinux_2_39_x86_64", "manylinux_2_39_aarch64"):
        publish("fast", "1", tag=f"cp39-cp39-{platform}")
    publish("fast", "1")
    assert project.locked(python="3.9").keys() == {"vllm", "old", "fast"}
    assert project.lock["packages"][0]["file"].endswith("manylinux_2_39_x86_64.whl")
    project.locked(python="3.9", base="python:3.9-slim-bookworm@sha256:" + "1" * 64)
    assert project.lock["packages"][0]["file"].endswith("manylinux_2_17_x86_64.whl")


def test_the_default_date_is_the_day_after_the_newest_pin_in_any_zone(
    project, publish, monkeypatch
):
    monkeypatch.setenv("TZ", "Pacific/Kiritimati")
    publish("vllm", "1.0", "dep", day="2025-03-01")
    publish("dep", "1", day="2025-03-02")
    publish("dep", "2", day="2025-03-03")
    assert project.locked()["dep"] == "1"
    assert project.lock["as_of"] == "2025-03-02"
    assert project.lock["apt_snapshot"] == "2025-08-10"  # No snapshot is older than the base.


def test_nothing_else_of_the_host_leaks_in(project, publish, monkeypatch, tmp_path):
    publish("vllm", "1.0", "dep")
    for version in ("1", "2", "3rc1"):
        publish("dep", version)
    (tmp_path / "limits.txt").write_text("dep==1")
    (project.folder / "uv.toml").write_text('resolution = "lowest"\nprerelease = "allow"')
    for name in ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE", "PIP_CONSTRAINT"):
        monkeypatch.setenv(name, str(tmp_path / "limits.txt"))
    monkeypatch.setenv("UV_EXCLUDE_NEWER", "2020-01-01")
    monkeypatch.setenv("UV_TORCH_BACKEND", "cpu")
    assert project.locked(as_of="none")["dep"] == "2"


def test_a_cpu_torch_lying_in_a_folder_does_not_enter_a_cuda_stack(
    project, publish, monkeypatch, tmp_path
):
    publish("vllm", "1.0", "torch==2.0")
    publish("torch", "2.0")
    monkeypatch.setenv("PIP_FIND_LINKS", str(make_wheel(tmp_path / "f", "torch", "2.0+cpu").parent))
    assert project.locked(targets=["cpu-avx2"])["torch"] == "2.0+cpu"
    assert project.locked()["torch"] == "2.0"


def test_triton_brings_the_setuptools_that_it_does_not_declare(project, publish):
    publish("vllm", "1.0", "triton")
    publish("triton", "3.1")
    publish("setuptools", "70")
    assert "setuptools" in project.locked()


def test_local_url_and_named_index_packages_are_exempt_from_the_date(project, publish, new_index):
    other = new_index()
    other.dated = other.hashed = False
    make_wheel(project.folder / "my wheels", "vllm", "1.0+fork", requires=["torch", "dep"])
    by_url = publish("xformers", "0.2", on=other)
    publish("torch", "2.0+cu128", on=other)
    publish("torch", "3.0")
    publish("dep", "9", on=other)
    publish("dep", "1", day="2020-01-01")
    versions = project.locked(
        vllm="my wheels/vllm-1.0+fork-py3-none-any.whl",
        xformers=f"{other.root}/files/{by_url.name}",
        indexes={"theirs": {"url": other.url, "packages": ["torch"]}},
        as_of="2021-01-01",
    )
    assert versions == {"dep": "1", "torch": "2.0+cu128", "vllm": "1.0+fork", "xformers": "0.2"}
    assert "127.0.0.1" not in str(project.lock)


def test_an_overridden_package_still_comes_from_its_index(project, publish, new_index):
    other = new_index()
    publish("vllm", "1.0", "torch==2.0")
    publish("torch", "2.1")
    publish("torch", "2.1+cu128", on=other)
    tie = {"theirs": {"url": other.url, "packages": ["torch"]}}
    assert project.locked(torch="2.1", overrides=["torch"], indexes=tie)["torch"] == "2.1+cu128"


@pytest.mark.parametrize("settings", [{}, {"as_of": "2025-06-01"}])
def test_an_undated_index_is_told_of_as_of_none(project, publish, index, settings):
    publish("vllm", "1.0")
    index.dated = False
    project.write(**settings)
    run = project.run("lock")
    assert run.code == 3
    assert "`as-of: none`" in run.err
    assert project.locked(as_of="none") == {"vllm": "1.0"}


def test_a_conflict_is_told_in_the_matrixs_terms_and_its_fix_works(project, publish):
    publish("vllm", "1.0", "torch==2.0")
    publish("torch", "2.0")
    publish("torch", "2.1")
    project.write(torch="2.1")
    run = project.run("lock")
    assert run.code == 1
    assert "matrix.yaml:10: small cannot be locked: torch==2.1 conflicts" in run.err
    assert "torch==2.0" in run.err
    assert "`overrides: [torch]`" in run.err
    assert not project.images.exists()
    assert project.locked(torch="2.1", overrides=["torch"])["torch"] == "2.1"


@pytest.mark.parametrize("has_sdist", [True, False])
def test_a_dependency_with_nothing_to_install_is_named(project, publish, index, has_sdist):
    publish("vllm", "1.0", "source-only")
    if has_sdist:
        index.files["source_only-1.0.tar.gz"] = (b"no archive", "2025-01-01")
    project.write()
    run = project.run("lock")
    assert run.code == 1
    assert ("is not a sound sdist" if has_sdist else "`omit: {source-only: why}`") in run.err
    assert project.locked(omit={"source-only": "unused"}) == {"vllm": "1.0"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"as_of": "2024-01-01"}, "set `as-of` to 2025-01-01 or later"),
        ({"vllm": "1.1"}, "vllm==1.1 has no such release"),
        ({"python": "3.9"}, "change `python`"),
        ({"vllm": "2.0"}, "vllm==2.0 has no wheel for Python"),
    ],
)
def test_other_refusals(project, publish, settings, words):
    publish("vllm", "1.0", metadata="Requires-Python: >=3.10\n")
    publish("vllm", "2.0", tag="cp38-cp38-manylinux1_x86_64")
    project.write(**settings)
    run = project.run("lock")
    assert run.code == 1
    assert words in run.err


def test_an_index_out_of_reach_and_an_endless_search_establish_nothing(
    project, publish, index, monkeypatch
):
    publish("vllm", "1.0")
    project.write(as_of="2025-06-01")
    index.errors = 100
    assert project.run("lock").code == 3
    monkeypatch.setattr(uv, "DEADLINE", 0.001)
    run = project.run("lock")
    assert (run.code, "found no answer" in run.err) == (3, True)
