import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smokehouse.adhoc.request import make_request
from smokehouse.errors import BadInput

OLD = """\
PyTorch version: 2.4.0+cu121
Libc version: glibc-2.35
Python version: 3.10.12 (main) [GCC 11.4.0] (64-bit runtime)
GPU models and configuration:
GPU 0: NVIDIA A100-SXM4-80GB
GPU 1: NVIDIA A100-SXM4-80GB

Nvidia driver version: 535.104.05
[pip3] torch==2.4.0
[pip3] Flash_Attn==2.6.3
[conda] flash-attn   1.0    pypi_0    pypi
[conda] mkl          2023.1.0  h213fc3f_46344
vLLM Version: 0.6.1@3fd2b0d
"""
NEW = (
    OLD.replace(": ", "      : ")
    .replace("      : NVIDIA", ": NVIDIA")
    .replace("@3fd2b0d", " (git sha: 3f)")
)


def understood(text, **options):
    request = make_request([], text, **options)
    unreadable = {mention.name: mention.pin.version or "" for mention in request.unreadable}
    return sorted(map(str, request.pins)), unreadable


@pytest.mark.parametrize(
    "text",
    [
        OLD,
        NEW,
        " ".join(OLD.split()),
        "\ufeff" + OLD.replace("\n", "\r\n"),
        "".join(f"> {line}\n" for line in OLD.replace("[", "\\[").splitlines()),
        f"It worked with\nvllm==0.5.0\non Ubuntu 22.04\n<details>\n\n```text\n{OLD}```\nThanks!",
    ],
)
def test_collect_env_however_it_is_pasted(text):
    request = make_request([], text)
    assert understood(text) == (["flash-attn==2.6.3", "torch==2.4.0+cu121", "vllm==0.6.1"], {})
    assert (request.python, request.glibc, request.driver) == ("3.10", "2.35", "535.104.05")
    assert list(map(str, request.targets)) == ["sm80"]


@pytest.mark.parametrize(
    "text",
    [
        "torch==2.4.0\nvllm==0.6.1\n",
        "torch==2.4.0 vllm==0.6.1",
        "# ours\n--index-url https://example.com\nTorch == 2.4.0 \\\n  --hash=sha256:00\nvllm==0.6.1  # why",
        "$ pip list\nPackage Version\n------- -------\ntorch   2.4.0\nvllm    0.6.1\n",
        "CUDA 12.1\ntorch   2.4.0\nvllm    0.6.1\n",
        "# Name Version Build Channel\nopenssl 3.0.13 h7f8727e_0\ntorch 2.4.0 pypi_0 pypi\nvllm 0.6.1 pypi_0 pypi",
        "torch=2.4.0\nvllm = 0.6.1",
        "torch (==2.4.0)\nvllm (== 0.6.1)",
        "Versions:\n- torch==2.4.0\n* `vllm==0.6.1`\nThanks",
        "1. **torch**: 2.4.0\n2) vLLM version: v0.6.1",
        "dependencies = [\n  \"torch==2.4.0\",\n  'vllm==0.6.1'\n]",
        "“torch==2.4.0”, “vllm==0.6.1”",
        "| Package | Version |\n|---|---|\n| torch | 2.4.0 |\n| vllm | 0.6.1 |",
        "$ pip install -U --no-cache-dir 'torch==2.4.0' \\\n  vllm==0.6.1 && echo done",
        "torch==2.4.0 (the newest)\nvllm==0.6.1 <- this one",
        "torch\nvllm>=0.6\nvllm==0.6.1\ntorch==2.4.0\ntorch<3",
        "Name: torch\nVersion: 2.4.0\n---\nName: vllm\nVersion: 0.6.1\nLocation: /opt",
        "Hello\n\ntorch==2.4.0\nvllm==0.6.1\nOMP_NUM_THREADS=8\n\nI set\ntemperature=0.7\nSee\nhttps://example.com/issues/1",
    ],
)
def test_lists_of_packages(text):
    assert understood(text, target="t4") == (["torch==2.4.0", "vllm==0.6.1"], {})


def test_a_report_and_the_freeze_after_it_are_one_environment():
    pins, _ = understood(OLD + "\n$ pip freeze\ntorch==2.4.0\ntorchvision==0.19.0\n")
    assert pins == ["flash-attn==2.6.3", "torch==2.4.0+cu121", "torchvision==0.19.0", "vllm==0.6.1"]


def test_every_line_of_a_requirements_file_is_read():
    wheel = "https://example.com/xformers-0.2-py3-none-any.whl"
    text = f"Pillow\n\n# ours\nray[default]>=2\nray<3\n{wheel}\ndeepspeed=0.15\n"
    assert understood(text, target="t4") == (
        ["deepspeed==0.15", "pillow", "ray[default]<3,>=2", wheel.rpartition("/")[2]],
        {},
    )


def test_a_pin_in_talk_is_passed_over_and_named():
    request = make_request(
        [], f"It worked with\nvllm==0.5.0\nand I tried xformers==0.0.20 too.\n{OLD}"
    )
    passed_over = {(str(mention.pin), mention.line) for mention in request.passed_over}
    assert passed_over == {
        ("vllm==0.5.0", 2),
        ("xformers==0.0.20", 3),
        ("flash-attn==1.0", 14),
        ("mkl==2023.1.0", 15),
    }


def test_xformers_info():
    text = "xFormers 0.0.28.post1\npytorch.version:   2.4.1+cu121\ngpu.compute_capability:   8.9\n"
    assert understood(text)[0] == ["torch==2.4.1+cu121", "xformers==0.0.28.post1"]
    assert str(make_request([], text).targets[0]) == "sm89"


@pytest.mark.parametrize(
    ("text", "elsewhere"),
    [
        ("-e git+https://example.com/vllm@abc#egg=vllm", {"vllm": ""}),
        ("vllm @ file:///gone/vllm-0.6.1-py3-none-any.whl", {"vllm": "0.6.1"}),
        ("git+https://me:hunter2@example.com/team/vllm.git@main", {"vllm": ""}),
        ("https://example.com/vllm-0.6.1.tar.gz", {"vllm": "0.6.1"}),
        ("- vllm@git+https://example.com/fork", {"vllm": ""}),
        (
            "# Editable install with no version control (vllm==0.9.2)\n-e /workspace/ours",
            {"vllm": ""},
        ),
        ("-e .", {"the-project": ""}),
        ("vllm==0.6.1\n-e /src/vllm", {"vllm": "0.6.1"}),
        ("[pip3] vllm==unknown", {"vllm": ""}),
        ("vLLM Version: dev", {"vllm": ""}),
        ("vllm=>0.6", {"vllm": ""}),
        ("Name: vllm\nVersion: 0.6.1\nEditable project location: /src", {"vllm": "0.6.1"}),
        (
            "[pip3] torch==2.4.0\n[conda] pytorch 2.4.0 py3.10_cuda12.1_0 pytorch",
            {"torch": "2.4.0"},
        ),
        ("pytorch 2.4.0 py3.10_cuda12.1_0 pytorch", {"torch": "2.4.0"}),
        ("Package Version Editable project location\nvllm 0.6.1 /src/vllm", {"vllm": "0.6.1"}),
    ],
)
def test_a_package_from_elsewhere_is_not_taken_for_the_indexs(text, elsewhere):
    assert understood(text, target="t4") == ([], elsewhere)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("Tesla V100-PCIE-32GB", "sm70"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "sm89"),
        ("NVIDIA RTX A6000", "sm86"),
        ("NVIDIA RTX 5000 Ada Generation", "sm89"),
        ("Quadro RTX 6000", "sm75"),
        ("NVIDIA H100 80GB HBM3", "sm90"),
    ],
)
def test_gpus_by_the_drivers_names(name, target):
    assert str(make_request([], OLD.replace("NVIDIA A100-SXM4-80GB", name)).targets[0]) == target


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("It does not work", "no package and version"),
        ("vllm==1\nvllm==2", "the report:2: vllm is listed as 1 and as 2"),
        ("vllm>=2\n\nvllm==1", "listed as >=2 and as 1, on lines 1 and 3"),
        ("torch==2.4.0+cu118\ntorch==2.4.0+cu121", "listed as 2.4.0.cu118 and as 2.4.0.cu121"),
        (OLD + "$ pip freeze\ntorch==2.5.0", "torch is listed as 2.4.0.cu121 and as 2.5.0"),
        ("Package Version\ntorch 1\nray 1\nPackage Version\ntorch 2", "listed as 1 and as 2"),
        (
            "Works:\ntorch==1\nray==1\nFails:\ntorch==1\nxformers==1",
            "line 2 has ray, and that of line 5 has xformers",
        ),
        (OLD + OLD.replace("Flash_Attn", "xformers"), "two lists that differ"),
        (
            OLD + OLD.replace("535.104.05", "550.54"),
            "driver is 535.104.05 on line 8, and 550.54 on line 21",
        ),
        ("vllm==1\n-c limits.txt", "the report:2: another file"),
        ("-r base.txt\nvllm==1", "the report:1: another file"),
        (OLD + OLD.replace("2.4.0", "2.5.0"), "torch is listed as 2.4.0 and as 2.5.0"),
        (OLD.replace("A100", "Z9"), "--target"),
        ("vllm==1" + " " * 2**20, "larger than"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_ambiguous_is_refused(text, words):
    with pytest.raises(BadInput, match=words):
        make_request([], text)


@given(st.integers(0, len(OLD)), st.integers(0, 80), st.text("=@[]: \n1.+-a(", max_size=8))
def test_damage_never_gives_a_traceback(at, length, piece):
    with contextlib.suppress(BadInput):
        assert make_request([], OLD[:at] + piece + OLD[at + length :]).targets
