"""Imports between packages. Python itself says, for each pair of texts, what is right."""

import subprocess
import sys

import pytest

from fixtures.facts import SLIM, audit, found, library, package, provider, vllm

LAZY = """
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    from .inner import Thing
def __getattr__(name):
    if name != "Thing":
        raise AttributeError(name)
    from . import inner
    return inner.Thing
"""
# What the middle package says, and the modules of the one that it uses.
PAIRS = [
    ("from lib import Thing", {"lib": "class Thing: ..."}),
    ("from lib import Thing", {"lib": "class Other: ..."}),
    ("from lib import (  # why\r\n    A,\r\n    Thing as T,\r\n)", {"lib": "A = 1"}),
    ("from lib import Thing", {"lib": '"""\nclass Thing: ...\n"""\n# Thing = 1'}),
    ("from lib import Thing", {"lib": "def f():\n    Thing = 1"}),
    ("from lib import Thing", {"lib": "def f():\n    global Thing\n    Thing = 1\nf()"}),
    ("from lib import Thing", {"lib": "globals()['Th' + 'ing'] = 1"}),
    ("from lib import Thing", {"lib": "from .inner import *", "lib.inner": "Thing = 1"}),
    ("from lib import Thing", {"lib": "from .inner import *", "lib.inner": "Other = 1"}),
    ("from lib import Thing", {"lib": LAZY, "lib.inner": "class Thing: ..."}),
    ("from lib import Other", {"lib": LAZY, "lib.inner": "class Thing: ..."}),
    ("from lib import Thing", {"lib": LAZY, "lib.inner": "from middle import Gone as Thing"}),
    ("import lib", {"lib": LAZY, "lib.inner": "from middle import Gone as Thing"}),
    ("from lib import inner", {"lib": "", "lib.inner": ""}),
    ("import lib.gone", {"lib": "", "lib.inner": ""}),
    ("import lib.made", {"lib": "import sys\nsys.modules['lib.made'] = sys"}),
    ("import lib.models.a_fast", {"lib": "import sys\nfor a in 'a':\n    sys.modules[f'lib.models.{a}_fast'] = sys", "lib.models": "", "lib.models.a": ""}),
    ("import lib.models.a_fast", {"lib": "", "lib.models": "", "lib.models.a": ""}),
    ("import lib\nlib.Thing = 1\nfrom lib import Thing", {"lib": ""}),
    ("import absent", {"lib": ""}),
    ("def later():\n    from lib import Thing", {"lib": ""}),
    ('"""\nfrom lib import Thing\n"""', {"lib": ""}),
    ("try:\n    from lib import Thing\nexcept ImportError:\n    pass", {"lib": ""}),
    ("try:\n    from lib import Thing\nexcept ModuleNotFoundError:\n    pass", {"lib": ""}),
    ("try:\n    from lib import Thing\nexcept ImportError:\n    raise", {"lib": ""}),
    ("try:\n    import lib\nexcept ImportError:\n    pass", {"lib": "import absent"}),
    ("try:\n    import absent\nexcept ImportError:\n    from lib import Thing", {"lib": ""}),
    ("import contextlib\nwith contextlib.suppress(ImportError):\n    import absent", {"lib": ""}),
    ("import typing\nif typing.TYPE_CHECKING:\n    from lib import Thing", {"lib": ""}),
    ("import sys\nif sys.platform == 'win32':\n    import absent", {"lib": ""}),
    ("import sys\nif sys.version_info >= (3, 9):\n    import absent", {"lib": ""}),
    ("import os\nif os.environ.get('UNSET'):\n    import absent", {"lib": ""}),
    ("from importlib.util import find_spec\nif find_spec('lib'):\n    from lib import Thing", {"lib": ""}),
    ("from importlib.util import find_spec\nif find_spec('absent'):\n    import absent", {"lib": ""}),
]  # fmt: skip


@pytest.mark.parametrize(("text", "modules"), PAIRS)
def test_the_audit_agrees_with_python_through_a_third_party(text, modules, tmp_path):
    stack = [provider("middle", "middle", text), package("lib", "1", modules=modules)]
    for each in stack:
        for path in each.python:
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(each.text_of(path))
    done = subprocess.run([sys.executable, "-S", "-c", "import middle"], cwd=tmp_path)
    report = audit(vllm(source="import middle"), unnamed=stack)
    assert report.verdict == ("broken" if done.returncode else "clear"), str(report)


def test_a_finding_says_how_the_server_gets_there_and_guesses_at_a_pin():
    stack = [provider("middle", "middle", "from lib import Thing"), provider("lib", "lib", "")]
    (finding,) = found(vllm(source="import middle"), unnamed=stack)
    assert "lib 1.0 lacks lib.Thing, imported by middle (middle 1.0)" in finding
    assert (
        "loaded through vllm. try lib as it was when middle 1.0 came out. That is a guess"
        in finding
    )


def test_a_package_that_was_named_is_meant_to_load_and_one_that_is_only_listed_is_not():
    plugin, lib = provider("plugin", "plugin", "from lib import Thing"), provider("lib", "lib", "")
    assert audit(plugin, lib).verdict == "broken"
    assert audit(plugin, lib, listed=True).verdict == "clear"
    assert audit(unnamed=[plugin, lib]).verdict == "clear"


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("import ctypes\nctypes.CDLL('libcudnn.so.8')", "broken"),
        ("import ctypes\ndef load():\n    return ctypes.CDLL('libcudnn.so.8')\nload()", "broken"),
        ("import ctypes\ndef load():\n    return ctypes.CDLL('libcudnn.so.8')", "clear"),
        ("import ctypes\ntry:\n    ctypes.CDLL('libcudnn.so.8')\nexcept OSError:\n    pass", "clear"),
        ("import ctypes\nctypes.CDLL('libcudart.so.12')", "clear"),
        ("import ctypes\nctypes.CDLL('libcuda.so.1')", "clear"),
    ],
)  # fmt: skip
def test_a_library_that_is_opened_by_name_as_the_server_loads(text, verdict):
    report = audit(vllm(source="import lib"), unnamed=[provider("lib", "lib", text)], system=SLIM)
    assert report.verdict == verdict


def test_an_extension_that_a_third_party_imports_must_link():
    extension = library("cv2/cv2.abi3.so", needed=("libxcb.so.1",), imports=())
    stack = [
        provider("middle", "middle", "import cv2"),
        package("opencv", "1", extension, modules={"cv2": ""}),
    ]
    (finding,) = found(vllm(source="import middle"), unnamed=stack)
    assert finding.startswith("error library: cv2/cv2.abi3.so (opencv 1) needs libxcb.so.1")
    assert audit(unnamed=stack).verdict == "clear"


def test_a_loader_that_tries_a_build_for_each_ffmpeg_does_not_find_another_wheels_copy():
    loader = """
def load():
    for version in (7, 6):
        try:
            return torch.ops.load_library(f"libcodec_core{version}")
        except OSError:
            pass
    raise RuntimeError("no FFmpeg")
load()
"""
    builds = [library(f"codec/libcodec_core{n}.so", (f"libavutil.so.5{n}",), ()) for n in (6, 7)]
    other = package("other", "1", library("other/libavutil.so.57", (), ()))
    stack = [package("codec", "1", *builds, modules={"codec": loader}), other]
    (finding,) = found(vllm(source="import codec"), unnamed=stack)
    assert finding.startswith(
        "error library: codec/libcodec_core7.so (codec 1) needs libavutil.so.57"
    )
    assert (
        audit(vllm(source="try:\n    import codec\nexcept Exception: ..."), unnamed=stack).verdict
        == "clear"
    )


def test_a_module_in_a_folder_that_a_pth_file_may_name_is_not_called_absent():
    inner = package(
        "dsl-libs", "1", modules={"dsl.packages.cutlass": "", "dsl.packages.cutlass.a": ""}
    )
    server = vllm(source="import cutlass")
    assert audit(server, unnamed=[inner]).verdict == "broken"
    assert (
        audit(server, unnamed=[inner, package("dsl", "1", files={"dsl.pth": 0})]).verdict == "clear"
    )
