"""Bases are read from their files, and get what they lack."""

import io
import json
import os
import re
import sqlite3
import struct
import tarfile
from contextlib import closing

import pytest

from smokehouse.image.inventory import system_packages
from smokehouse.lock.system import KEPT_FILES, base_in
from smokehouse.oci.file_tree import FileTree
from smokehouse.oci.layout import write_image

from fixtures.engines import bare_base
from fixtures.images import differences, files_in

UBI = {
    "lib64": "->usr/lib64",
    "bin": "->usr/bin",
    "etc/os-release": "->../usr/lib/os-release",
    "usr/lib/os-release": 'NAME="Red Hat"\nID="rhel"\nVERSION_ID="9.4"\n',
    "usr/lib64/libc.so.6": "GNU C Library (GNU libc) stable release version 2.34.",
    "usr/lib64/libstdc++.so.6": "->libstdc++.so.6.0.29",
    "usr/lib64/libstdc++.so.6.0.29": "GLIBCXX_3.4.9\0GLIBCXX_3.4.29\0",
    "usr/lib64/libgone.so.1": "",
    "usr/lib64/libloop.so.1": "->libloop.so.1x/../libloop.so.1",
    "usr/lib64/libdangling.so.1": "->nowhere",
    "usr/bin/sh": "",
    "usr/bin/microdnf": "",
    "usr/bin/python3.9": "",
    "usr/bin/python3.11": "",
    "usr/include/python3.11/Python.h": "",
    "usr/lib64/python3.11/ensurepip/__init__.py": "",
    "opt/old/libold.so.1": "",
}


def read(tmp_path, *layers, **variables):
    files = FileTree(KEPT_FILES)
    for members in layers:
        with tarfile.open(tmp_path / "layer", "w:gz") as archive:
            for name, text in members.items():
                header = tarfile.TarInfo(name)
                if text.startswith("->"):
                    header.type, header.linkname, text = tarfile.SYMTYPE, text[2:], ""
                header.size = len(text)
                archive.addfile(header, io.BytesIO(text.encode()))
        files.add_layer(tmp_path / "layer")
    return base_in(files, variables)


def test_links_whiteouts_and_the_loader_s_folders_are_followed(tmp_path):
    upper = {
        "opt/old/libnew.so.2": "",
        "opt/old/.wh..wh..opq": "",
        "usr/lib64/.wh.libgone.so.1": "",
        "etc/ld.so.conf.d/a.conf": "# theirs\n/opt/old\n",
        "cuda/libcudart.so.12": "",
    }
    base = read(tmp_path, UBI, upper, LD_LIBRARY_PATH="/cuda")
    assert (base.distribution, base.glibc, base.glibcxx) == ("rhel", "2.34", "3.4.29")
    assert base.libraries == ("libc.so.6", "libcudart.so.12", "libnew.so.2", "libstdc++.so.6")
    assert (base.pythons, base.programs, base.takes_apt) == (("3.11",), ("sh", "microdnf"), False)
    assert read(tmp_path, {"lib/ld-musl-x86_64.so.1": "", "bin/sh": ""}) is None


@pytest.mark.parametrize(
    ("release", "takes_apt"),
    [("ubuntu 24.04", True), ("ubuntu 20.04", False), ("debian 12", True), ("debian 11", False)],
)
def test_apt_is_used_where_it_knows_snapshots(tmp_path, release, takes_apt):
    own = {
        "usr/lib/os-release": "ID={}\nVERSION_ID={}".format(*release.split()),
        "usr/bin/apt-get": "",
    }
    assert read(tmp_path, UBI, own).takes_apt == takes_apt


def test_the_audit_says_what_a_base_must_bring(small, tmp_path):
    small.locked(apt=["ffmpeg"])
    lock = small.lock | {"system": read(tmp_path, UBI).model_dump(exclude_none=True)}
    (small.images / "lock.json").write_text(json.dumps(lock))
    run = small.run("audit", "--json")
    found = [f for f in run.json["stacks"][0]["findings"] if f["rule"] == "base"]
    assert (run.code, [f["severity"] for f in found]) == (1, ["error", "error"])
    assert "lacks g++" in found[0]["message"]
    assert "`microdnf install gcc-c++`" in found[0]["fix"]
    assert "cannot be given ffmpeg" in found[1]["message"]


@pytest.mark.long
@pytest.mark.slow
def test_a_base_with_no_python_and_no_apt_gets_the_same_image_from_both_builders(
    engine, installer, launchable, index, shared_layers, common_folder, monkeypatch, tmp_path
):
    """The Python is conda-forge's own."""
    base = bare_base(common_folder)
    monkeypatch.delenv("SMOKEHOUSE_BASE")
    index.add(installer)
    project = launchable(python="3.11", base=base, targets=["sm75"])
    assert (project.lock["system"]["pythons"], project.lock["system"]["distribution"]) == (
        [],
        "acme",
    )
    project.ok("build", "--oci", tmp_path / "spliced")
    project.ok("build", "--oci", tmp_path / "whole", "--builder=dockerfile", "--no-cache")
    assert differences(tmp_path / "spliced", tmp_path / "whole") == {}
    assert not any("cuda-12.4/compat" in path for path in files_in(tmp_path / "spliced"))
    project.ok("smoke", "--require=launch")
    variables = engine.variables_of(project.image)
    assert (variables["NVIDIA_REQUIRE_CUDA"], variables["NVIDIA_DISABLE_REQUIRE"]) == (
        "cuda>=12.4",
        "1",
    )


def test_the_base_that_a_variable_names_is_locked_where_the_matrix_names_none(engine, small):
    small.locked(python="3.11", base=None)
    assert small.lock["base"] == os.environ["SMOKEHOUSE_BASE"]


def test_a_base_that_the_matrix_names_is_not_replaced_by_the_variable(small, monkeypatch):
    small.locked()
    named = small.lock["base"]
    monkeypatch.setenv("SMOKEHOUSE_BASE", "example.com/other@sha256:" + "1" * 64)
    small.ok("lock", "--upgrade")
    assert small.lock["base"] == named


def test_a_base_for_another_processor_is_refused(engine, project, publish):
    publish("vllm", "1.0")
    project.write(python="3.11", base=os.environ["SMOKEHOUSE_BASE"], targets=["gh200"])
    assert "has no image for linux/arm64" in project.run("lock").err


def rpm_header(texts):
    """By RPM's format: two counts, a row for each tag, and the strings."""
    rows, data = b"", b""
    for tag, text in texts.items():
        rows += struct.pack(">4i", tag, 6, len(data), 1)
        data += text.encode() + b"\0"
    return struct.pack(">2i", len(texts), len(data)) + rows + data


@pytest.mark.slow
def test_syft_lists_the_packages_of_an_rpm_base(project, tmp_path):
    root = tmp_path / "root"
    for folder in ("var/lib/rpm", "etc"):
        (root / folder).mkdir(parents=True)
    (root / "etc/os-release").write_text(UBI["usr/lib/os-release"])
    header = rpm_header(
        {1000: "glibc", 1001: "2.34", 1002: "100.el9", 1014: "LGPLv2+", 1022: "x86_64"}
    )
    with closing(sqlite3.connect(root / "var/lib/rpm/rpmdb.sqlite")) as database, database:
        database.execute("create table Packages (hnum integer primary key, blob blob)")
        database.execute("insert into Packages values (1, ?)", [header])
    with tarfile.open(tmp_path / "layer", "w") as archive:
        archive.add(root, ".")
    layer = {"digest": "sha256:" + "1" * 64}
    image = write_image(tmp_path / "layout", {}, [layer], {layer["digest"]: tmp_path / "layer"})
    found = system_packages(image)
    assert (found.release, found.versions) == ("9.4", {"glibc": "2.34-100.el9"})
    assert re.fullmatch(
        r"pkg:rpm/redhat/glibc@2.34-100.el9\?.*distro=rhel-9.4.*", found.purls["glibc"]
    )
