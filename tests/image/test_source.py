"""A CPU stack from its sdist: locked without running it, built once, and audited once built."""

import json
import os

import pytest

from smokehouse.image.request import apt_source

from fixtures import cpu_stack

PATCH = "--- a/vllm/greeting.py\r\n+++ b/vllm/greeting.py\r\n@@ -1 +1 @@\r\n-WORD = 'hello'\r\n+WORD = 'patched'\r\n"


@pytest.fixture
def from_source(on_cpu, index, tmp_path):
    index.files.pop(next(name for name in index.files if name.startswith("vllm-")))
    index.add(cpu_stack.sdist(tmp_path))
    (on_cpu.folder / "my fix.patch").write_bytes(PATCH.encode())
    return on_cpu


def source_of(project):
    return next(entry for entry in project.lock["packages"] if entry["kind"] == "source")


def test_the_lock_has_the_cpu_requirements_and_all_that_shapes_the_build(from_source, index):
    versions = from_source.lock_cpu(
        vllm="1.0", source={"patches": "my fix.patch", "env": {"MAX_JOBS": 1}}
    )
    assert (versions.keys(), versions["vllm"]) == ({"numpy", "torch", "vllm"}, "1.0+cpu")
    source = source_of(from_source)
    assert [wheel["name"] for wheel in source["build"]] == ["numpy", "setuptools", "torch"]
    assert (list(source["patches"]), source["env"]["MAX_JOBS"]) == (["001-my-fix.patch"], "1")
    assert b"example.com" not in from_source.everything_written()
    assert index.root.encode() not in from_source.everything_written()
    run = from_source.run("audit")
    assert (run.code, "audited once it is built" in run.out) == (3, True)

    (from_source.folder / "my fix.patch").write_text(PATCH.replace("\r", ""))
    from_source.ok("render", "--check")
    (from_source.folder / "my fix.patch").write_text(PATCH.replace("patched", "other"))
    assert "older than its source" in from_source.run("render").err
    assert "built another way" in from_source.ok("lock").out


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ({"cmake/cpu_extension.cmake": "-march=native"}, {}, "only for the CPU that compiles it"),
        (
            {"requirements/cpu.txt": "triton @ https://example.com/triton-1-py3-none-any.whl"},
            {},
            "under `packages`",
        ),
        ({"requirements/cpu.txt": "-r gone.txt"}, {}, "no requirements/gone.txt"),
        ({}, {"source": {"patches": ["absent.patch"]}}, "there is no patch"),
        ({}, {"vllm": "1.0+cpu", "source": {"env": {"A": "b"}}}, "is not built from an sdist"),
    ],
)
def test_what_cannot_be_built_is_refused_when_locking(
    from_source, index, tmp_path, changes, settings, words
):
    index.add(cpu_stack.sdist(tmp_path, changes))
    from_source.write(**{"python": "3.11", "targets": cpu_stack.TARGETS} | settings)
    run = from_source.run("lock")
    assert (run.code in (1, 2), words in run.err) == (True, True), run.err


@pytest.mark.long
@pytest.mark.slow
def test_it_is_compiled_once_and_docker_build_works_alone(
    engine, docker, shared_layers, installer, from_source, index, publish, tmp_path
):
    settings = {"vllm": "1.0", "source": {"patches": ["my fix.patch"], "env": {"FLAVOUR": "a $b"}}}
    from_source.lock_cpu(**settings)
    run = from_source.ok("smoke", "--json", "--up-to=import", "cpu-avx2")
    assert "Compiling" in run.err
    (record,) = (json.loads(p.read_text()) for p in from_source.results.glob("build-*"))
    assert {cell["built_wheel"] for cell in run.json["cells"]} == {record["built"]["sha256"]}
    from_source.ok("audit")

    publish("extra", "1")
    from_source.lock_cpu(packages=["extra"], **settings)
    assert "Compiling" not in from_source.ok("build").err

    index.add(installer)
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {index.url}\n")
    options = ["--network=host", f"--build-arg=BASE={os.environ['SMOKEHOUSE_BASE']}"]
    options += [
        f"--secret=id=pip.conf,src={tmp_path / 'pip.conf'}",
        "--secret=id=apt-mirror,env=SMOKEHOUSE_APT_MIRROR",
    ]
    options += [
        f"--build-arg=APT_SOURCE={apt_source(record['overrides']['apt-mirror'])}"
    ]  # for BuildKit's cache
    index.swapped["vllm-1.0.tar.gz"] = b"A proxy's error page, which BuildKit must not keep."
    refused = docker("build", *options, from_source.images, check=False)
    assert "vllm-1.0.tar.gz: FAILED" in refused.stderr
    index.swapped.clear()
    docker("build", *options, f"--tag={from_source.image}-alone", from_source.images)
    show = "import vllm.greeting as g, pathlib; print(g.WORD, pathlib.Path(g.__file__).with_name('flavour.py').read_text())"
    for image in (from_source.image, f"{from_source.image}-alone"):
        assert (
            docker("run", "--rm", "--network=none", "--entrypoint=python", image, "-c", show).stdout
            == "patched 'a $b'\n"
        )
