"""A spliced layer is a true install, and a bad wheel makes none."""

import gzip
import hashlib
import io
import struct
import subprocess
import tarfile
import venv
import warnings
import zipfile
import zlib
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from uv import find_uv_bin

from smokehouse.errors import Broken
from smokehouse.facts import archive
from smokehouse.files import link_or_copy, sha256_of
from smokehouse.image.context import SCRIPTS
from smokehouse.image.splice import layers
from smokehouse.image.splice.layers import write_layer
from smokehouse.oci.layer import LayerWriter
from smokehouse.progress import Progress
from smokehouse.wheels.store import stored_path
from smokehouse.wheels.wheel import Wheel

from fixtures.project import HOST_PYTHON
from fixtures.wheels import awkward_wheel, make_wheel

PACKAGES = f"opt/venv/lib/python{HOST_PYTHON}/site-packages"


@pytest.fixture
def splice(project):
    def run(*paths):
        wheels = []
        for path in paths:
            name = path.name.partition("-")[0].lower().replace("_", "-")
            wheels.append(
                Wheel(
                    name=name,
                    version="1",
                    file=path.name,
                    sha256=sha256_of(path),
                    size=path.stat().st_size,
                )
            )
            link_or_copy(path, stored_path(wheels[-1]))
        output = io.BytesIO()
        layer = write_layer(output, wheels, HOST_PYTHON, None, lambda _: None, Progress())
        data = output.getvalue()
        hashes = [
            f"sha256:{hashlib.sha256(each).hexdigest()}" for each in (data, gzip.decompress(data))
        ]
        assert [layer.digest, layer.diff_id, layer.size] == [*hashes, len(data)]
        return data

    return run


def test_gnu_tar_unpacks_what_uv_would_install(splice, tmp_path):
    wheel = awkward_wheel(tmp_path)
    data = splice(wheel)
    (tmp_path / "ours").mkdir()
    subprocess.run(["tar", "-xpz", "-C", tmp_path / "ours"], input=data, check=True)
    theirs = tmp_path / "theirs"
    venv.create(theirs, symlinks=True)
    before = set(theirs.rglob("*"))
    install = [theirs / "bin/python", "-B", SCRIPTS / "install_wheels.py", "--no-bytecode"]
    subprocess.run([*install, "--uv", find_uv_bin(), tmp_path, wheel.name], check=True)

    def listing(root, paths):
        found = {}
        for path in paths:
            content = path.is_file() and path.read_bytes().replace(bytes(root), b"/opt/venv")
            if path.name == "RECORD":  # A script's hash has the environment's path in it.
                content = sorted(
                    row.partition(b",")[0] if b"/bin/" in row[:14] else row
                    for row in content.splitlines()
                )
            found[str(path.relative_to(root))] = (path.stat().st_mode, content)
        return found

    ours = tmp_path / "ours/opt/venv"
    own = [path for path in ours.rglob("*") if theirs / path.relative_to(ours) not in before]
    assert listing(ours, own) == listing(theirs, set(theirs.rglob("*")) - before)
    assert (ours / "bin/hello").read_text().startswith("#!/opt/venv/bin/python\n")
    assert len(own) > 25


def test_the_wheel_s_own_deflate_stream_is_in_the_layer(splice, tmp_path):
    text = b"".join(b"%d," % n for n in range(200_000))
    deflater = zlib.compressobj(6, zlib.DEFLATED, -15)
    assert deflater.compress(text) + deflater.flush() in splice(
        make_wheel(tmp_path, "demo", "1", {"a.txt": text})
    )


def test_where_two_wheels_have_a_path_it_is_there_once_and_the_later_wins(splice, tmp_path):
    data = splice(
        *(make_wheel(tmp_path, name, "1", {"both.py": name}) for name in ("first", "second"))
    )
    with tarfile.open(fileobj=io.BytesIO(data)) as layer:
        assert len(layer.getnames()) == len(set(layer.getnames()))
        assert layer.extractfile(f"{PACKAGES}/both.py").read() == b"second"


def with_member(folder, name, data=b"some text " * 20, mode=0o100644):
    path = make_wheel(folder, "demo", "1")
    with zipfile.ZipFile(path, "a") as wheel, warnings.catch_warnings(action="ignore"):
        member = zipfile.ZipInfo(name)
        member.external_attr = mode << 16
        wheel.writestr(member, data, zipfile.ZIP_DEFLATED)
    return path


@pytest.mark.parametrize(
    ("name", "mode", "words"),
    [
        ("../../etc/passwd", 0o100644, "leaves its folder"),
        ("/etc/passwd", 0o100644, "leaves its folder"),
        ("demo-1.data/data/../../etc/passwd", 0o100644, "leaves its folder"),
        ("demo\\..\\x", 0o100644, "leaves its folder"),
        ("demo/.wh.torch", 0o100644, "cannot be in a layer"),
        ("demo/" + "é" * 200, 0o100644, "too long"),
        ("demo/link", 0o120777, "is a link"),
        ("demo/__init__.py", 0o100644, "twice"),
        ("demo-1.data/purelib/demo/__init__.py", 0o100644, "two members install to"),
        ("demo/__init__.py/inner", 0o100644, "both a file and a folder"),
        ("demo-1.data/elsewhere/x", 0o100644, "no folder that a wheel can install to"),
        ("demo-1.data/scripts/python", 0o100755, "would replace"),
        ("other-1.dist-info/METADATA", 0o100644, "one .dist-info"),
        ("demo-1.dist-info/entry_points.txt", 0o100644, "cannot be read"),
    ],
)
def test_a_member_that_cannot_be_installed_is_refused(splice, tmp_path, name, mode, words):
    with pytest.raises(Broken, match=words):
        splice(with_member(tmp_path, name, mode=mode))


@pytest.mark.parametrize(("offset", "change"), [(16, 1), (20, 1), (20, -1), (24, 1), (24, -1)])
def test_a_wrong_crc_or_size_is_refused(splice, tmp_path, offset, change):
    path = with_member(tmp_path, "demo/data")
    data = bytearray(path.read_bytes())
    at = data.rindex(b"PK\1\2") + offset
    struct.pack_into("<I", data, at, struct.unpack_from("<I", data, at)[0] + change)
    path.write_bytes(data)
    with pytest.raises(Broken, match="demo/data has a wrong"):
        splice(path)


def test_a_member_past_the_limits_is_refused_unread(splice, tmp_path, monkeypatch):
    with pytest.raises(Broken, match="more than 100 times"):
        splice(with_member(tmp_path, "demo/zeros", bytes(2**27)))
    monkeypatch.setattr(archive, "MAX_MEMBER_BYTES", 1000)
    with pytest.raises(Broken, match="is over"):
        splice(with_member(tmp_path, "demo/zeros", bytes(1001)))


def test_a_member_that_inflates_in_many_steps(splice, tmp_path):
    for size in (2**20, 2**22, 2**22 + 1):
        with tarfile.open(
            fileobj=io.BytesIO(splice(with_member(tmp_path, "z", bytes(size))))
        ) as layer:
            assert layer.extractfile(f"{PACKAGES}/z").read() == bytes(size)


NAME = st.text(st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1, max_size=150)


@settings(max_examples=40)
@given(st.dictionaries(NAME, st.sampled_from([0, 1, 511, 512, 65535, 65536, 140_000]), max_size=5))
def test_any_names_and_sizes_come_back(sizes):
    output = io.BytesIO()
    writer = LayerWriter(output)
    for name, size in sizes.items():
        writer.add_bytes(f"top/{name}", 0o644, b"x" * size)
    writer.finish()
    with tarfile.open(fileobj=io.BytesIO(output.getvalue()), encoding="utf-8") as layer:
        assert {m.name[4:]: len(layer.extractfile(m).read()) for m in layer if m.isfile()} == sizes


def test_a_wheel_whose_bytecode_takes_long_says_how_far_it_is(monkeypatch):
    class Listener(Progress):
        def stage(self, subject, words):
            said.append((subject, words))

    said, clock = [], iter([0, 4, 11, 20])
    monkeypatch.setattr(layers, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    batches = [(["a.py", "b.py"], None), (["c.py", "d.py"], None), (["e.py"], None)]
    assert list(layers._counted(iter(batches), 5, "torch", Listener())) == batches
    assert said == [
        ("torch", "compiling bytecode (4 of 5 files)"),
        ("torch", "compiling bytecode (5 of 5 files)"),
        ("torch", None),
    ]
