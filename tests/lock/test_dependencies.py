"""Dependencies with no wheel, built in a real container by the real setuptools."""

import io
import shutil
import subprocess
import tarfile

import pytest

from smokehouse.files import cache_folder

SETUP = """
from setuptools import Extension, setup
assert open("/proc/net/dev").read().count(":") == 1, "the build has a network"
setup(name="native", version="1.0", ext_modules=[Extension("native", ["native.c"])], install_requires=["later"])
"""
NATIVE = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", __FILE__ __DATE__ __TIME__};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""
TABLE = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'


def sdist(folder, name, files):
    path = folder / f"{name}-1.0.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for file, text in files.items():
            header = tarfile.TarInfo(f"{name}-1.0/{file}")
            header.size = len(text)
            archive.addfile(header, io.BytesIO(text.encode()))
    return path


def repository(folder):
    """Its package is in a subfolder, and its backend asks for more than pyproject.toml does."""
    (folder / "inner").mkdir(parents=True)
    (folder / "inner/pyproject.toml").write_text(TABLE)
    (folder / "inner/forked.py").write_text("word = 'first'")
    setup = "setup(name='forked', version='2', py_modules=['forked'], setup_requires=['later'])"
    (folder / "inner/setup.py").write_text(f"from setuptools import setup\n{setup}")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "First"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    (folder / "inner/forked.py").write_text("word = 'second'")
    subprocess.run([*git, "commit", "-am", "Second"], check=True, capture_output=True)
    return commit


@pytest.mark.long
@pytest.mark.slow
def test_an_sdist_and_a_commit_are_built_once_locked_and_built_again_alike(
    buildable, real_wheels, index, publish, docker, tmp_path
):
    files = {"setup.py": SETUP, "native.c": NATIVE, "pyproject.toml": TABLE}
    index.add(*real_wheels, sdist(tmp_path, "native", files))
    publish("later", "1")
    publish("plugin", "1", "native")
    commit = repository(tmp_path / "git")
    forked = f"forked @ git+{(tmp_path / 'git').as_uri()}@{commit}#subdirectory=inner"
    buildable.locked(python="3.11", packages=["plugin", forked])
    origins = {p["name"]: p["built_from"] for p in buildable.lock["packages"] if "built_from" in p}
    assert (origins["native"]["sdist"]["file"], origins["forked"]["commit"]) == (
        "native-1.0.tar.gz",
        commit,
    )
    assert [wheel["name"] for wheel in origins["forked"]["build"]] == ["later", "setuptools"]
    assert "later" in buildable.versions

    buildable.write(python="3.11", packages=["plugin", forked, "later"])
    assert "Building" not in buildable.ok("lock").err

    for package in buildable.lock["packages"]:
        if package["name"] == "native":
            shutil.rmtree(cache_folder() / "wheels" / package["sha256"])
            (buildable.images / "local" / package["file"]).unlink()
    assert buildable.run("audit").code == 3
    assert "Building the wheel of native" in buildable.ok("build").err
    code = "import native, forked; print(forked.word)"
    assert (
        docker(
            "run", "--rm", "--network=none", "--entrypoint=python", buildable.image, "-c", code
        ).stdout
        == "first\n"
    )


def test_a_release_with_wheels_for_other_systems_is_not_built(small, index, publish, tmp_path):
    publish("native", "1.0", tag="cp311-cp311-win_amd64")
    index.add(sdist(tmp_path, "native", {"setup.py": SETUP}))
    publish("plugin", "1", "native")
    small.write(packages=["plugin"])
    assert "Only a release with no wheel at all" in " ".join(small.run("lock").err.split())


def test_with_no_engine_nothing_runs_and_the_message_says_why(
    small, real_wheels, index, monkeypatch, tmp_path
):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    files = {"setup.py": f"open({str(tmp_path / 'ran')!r}, 'w')", "pyproject.toml": TABLE}
    index.add(*real_wheels, sdist(tmp_path, "native", files))
    small.write(packages=["native"])
    run = small.run("lock")
    assert (run.code, "is built in a container" in run.err, (tmp_path / "ran").exists()) == (
        3,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a @ git+https://host/a@main", "must end in a commit"),
        ("git+https://host/a@" + "a" * 40, "needs its package's name"),
        ("a @ git+https://me:secret@host/a@" + "a" * 40, "no password"),
        ("a @ git+ssh://me:secret@host/a@" + "a" * 40, "no password"),
        ("a @ git+https://host/a@" + "a" * 40 + "#subdirectory=a/../..", "must end in a commit"),
    ],
)
def test_a_git_address_that_could_move_or_leak_is_refused(project, text, words):
    project.write(packages=[text])
    run = project.run("list")
    assert (run.code, words in run.err, "secret" in run.err) == (2, True, False)
