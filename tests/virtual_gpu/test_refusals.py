"""A program built by the real nvcc meets each refusal, and each one's twin is accepted."""

import functools
import re
import subprocess

import pytest

from smokehouse.engines.vllm.symptoms import symptom_of
from smokehouse.virtual_gpu.program import build_program

from fixtures.cuda import TOOLS

pytestmark = pytest.mark.xdist_group("virtual cards")
OK, INVALID = "cudaSuccess", "cudaErrorInvalidValue"
BAD_SHAPE, BAD_CLUSTER = "cudaErrorInvalidConfiguration", "cudaErrorInvalidClusterSize"


@pytest.fixture(scope="module")
def program(compiler, tmp_path_factory):
    return build_program(TOOLS.parent, tmp_path_factory.mktemp("program"))


@pytest.fixture(scope="module")
def run(cards, program):
    @functools.cache
    def on(product, driver="580"):
        ran = cards.run(product, driver, program)
        assert (ran.status, ran.log.gaps) == (0, []), ran.output
        return dict(line.split("\t") for line in ran.output.splitlines()), ran.log

    return on


@pytest.mark.parametrize(
    ("product", "accepted"),
    [
        ("t4", "sm_75"),
        ("a100", "sm_80 compute_80"),
        ("l4", "sm_80 sm_86 compute_80"),
        ("h100", "sm_90a compute_80 compute_90a"),
        ("b200", "sm_100f sm_100a compute_80 compute_100f"),
        ("b300", "sm_100f compute_80 compute_100f"),
        ("rtx5090", "compute_80"),
    ],
)
def test_each_unit_of_one_program_is_judged_by_its_own_code(run, product, accepted):
    units = {name[5:]: answer for name, answer in run(product)[0].items() if name[:5] == "only_"}
    assert len(units) == 9
    assert {name for name in units if units[name] == OK} == set(accepted.split())
    assert set(units.values()) == {OK, "cudaErrorNoKernelImageForDevice"}


@pytest.mark.parametrize("product", ["t4", "a100", "h100", "rtx5090"])
def test_what_every_card_refuses_and_accepts(run, product):
    expected = {
        "the largest grid and block": OK,
        "a grid too tall": BAD_SHAPE,
        "an empty grid": BAD_SHAPE,
        "too many threads": BAD_SHAPE,
        "a block too deep": BAD_SHAPE,
        "within its launch bounds": OK,
        "past its launch bounds": INVALID,
        "enough registers": OK,
        "too many registers": "cudaErrorLaunchOutOfResources",
        "static shared memory": "16384",
        "48 KiB unasked": OK,
        "more than 48 KiB unasked": INVALID,
        "opting in to the most": OK,
        "opting in to too much": INVALID,
        "the most shared memory": OK,
        "too much shared memory": INVALID,
        "a cooperative launch": OK,
        "a cooperative launch too large": "cudaErrorCooperativeLaunchTooLarge",
        "an eighth of its memory": OK,
        "more than the card's memory": "cudaErrorMemoryAllocation",
        "a number copied there and back": "42",
        "a capture": OK,
        "waiting during a capture": "cudaErrorStreamCaptureUnsupported",
        "a capture that waited": "cudaErrorStreamCaptureInvalidated",
        "a grid that clusters do not fill": BAD_CLUSTER,
        "clusters of 16 unasked": BAD_CLUSTER,
        "a product in float16": "0",
        "a product in bfloat16": "0",
    }
    answers = run(product)[0]
    assert {case: answers[case] for case in expected} == expected


@pytest.mark.parametrize(
    ("case", "answers"),
    [
        ("clusters of 2", {"l4": BAD_CLUSTER, "h100": OK}),
        ("a product in fp8", {"a100": "15", "l4": "0"}),
        ("shared memory of a block", {"t4": "65536", "a100": "166912", "h100": "232448"}),
        ("multiprocessors", {"t4": "40", "h100": "132"}),
        ("has clusters", {"l4": "0", "h100": "1"}),
        ("blocks by shared memory", {"t4": "3", "a100": "9", "h100": "12"}),
    ],
)
def test_what_depends_on_the_card(run, case, answers):
    assert {product: run(product)[0][case] for product in answers} == answers


def test_what_depends_on_the_driver(run):
    assert [run("t4", driver)[0]["PTX 9.0"] for driver in ("580", "595")] == ["0", "0"]
    assert [run("t4", driver)[0]["PTX 9.2"] for driver in ("580", "595")] == ["222", "0"]
    assert run("t4", "570")[0] == {"starting": "cudaErrorInsufficientDriver"}


def test_registers_are_those_that_cuobjdump_reads(run, program):
    listing = subprocess.check_output([TOOLS / "cuobjdump", "-res-usage", program], text=True)
    for product, code in (("t4", "75"), ("h100", "90"), ("rtx5090", "120")):
        pattern = rf"(?s)arch = sm_{code}\n(?:(?!arch = ).)*?many_registers\w*:\s+REG:(\d+)"
        assert run(product)[0]["registers"] == re.search(pattern, listing)[1]


def test_the_log_names_each_refusal_and_each_has_a_fix(run, program):
    log = run("t4")[1]
    refusal = next(each for each in log.refusals if "only_sm_90a" in each.kernel.name)
    assert refusal.is_launch
    assert refusal.kernel.library == str(program)
    assert refusal.reason == "it has code for sm90a, and the card is sm75"
    assert "only_sm_75" in " ".join(kernel.name for kernel in log.kernels)
    assert log.launches == 9
    rules = {each.rule for each in (*log.refusals, *run("t4", "570")[1].refusals)}
    assert len(rules) == 12
    assert all(symptom_of("", rule) for rule in rules)
