"""Verdicts on what was observed of the real vLLM, and on those runs with one fact changed.

Each file of recorded/ is the observation.json that `check` kept, with fewer kernels.
"""

import errno
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smokehouse.run.journal import OBSERVATION
from smokehouse.run.protocol import Account, Comparison, Known, Machine, Probe, Serving
from smokehouse.run.verdict import judge, numbers_of
from smokehouse.virtual_gpu.cards import describe
from smokehouse.virtual_gpu.log import Gap, Kernel, Refusal

PROBE = Probe("launch", "model", "", expect=Serving(()), must_launch=True)
KNOWN = Known(target="sm80", capability=80, on_host=True, has_toolkit=True)
RECORDED = {
    path.stem: OBSERVATION.validate_json(path.read_bytes())
    for path in Path(__file__).with_name("recorded").glob("*.json")
}
SERVED, CRASHED = RECORDED["served"], RECORDED["tokenizer-lacks-an-attribute"]
(ERROR,) = CRASHED.errors
HUNG = replace(SERVED, ending="hung")
WEIGHTLESS = replace(CRASHED, account=replace(CRASHED.account, is_weightless=True))
FAULTED = Refusal(True, "fault", Kernel("", "gather"), "device-side assert triggered", "at a.py:3")


def outcome_of(seen, known=KNOWN):
    return judge(PROBE, known, seen).outcome


def with_error(**changes):
    return replace(CRASHED, errors=(replace(ERROR, **changes),))


def with_card(seen, **changes):
    return replace(seen, card=seen.card._replace(**changes))


def raised_in(file, function):
    return with_error(frames=(ERROR.frames[-1]._replace(file=file, function=function),))


@pytest.mark.parametrize(
    ("name", "outcome", "cause", "named"),
    [
        ("served", "pass", None, "launches"),
        ("tokenizer-lacks-an-attribute", "fail", None, "all_special_tokens_extended"),
        ("metrics-give-500", "fail", None, "_IncludedRouter"),
        ("plugin-raises", "fail", None, "PLUGIN_KEY"),
        ("kernel-needs-more-shared-memory", "fail", None, "65536"),
        ("type-that-the-card-lacks", "fail", None, "fp8e4nv"),
        ("weights-do-not-fit", "fail", "memory", "OutOfMemoryError"),
    ],
)
def test_each_real_run_has_its_verdict(name, outcome, cause, named):
    verdict = judge(PROBE, KNOWN, RECORDED[name])
    assert (verdict.outcome, verdict.cause, named in verdict.detail) == (outcome, cause, True)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ('raise ValueError( f"blocks ({kv_cache_config.num_blocks})" )', "memory"),
        ("raise ValueError(msg)", None),
    ],
)
def test_of_the_refusals_to_capture_graphs_only_one_is_for_memory(code, cause):
    seen = raised_in("vllm/config/compilation.py", "resolve_cudagraph_mode_and_sizes")
    seen = replace(seen, errors=(replace(seen.errors[0], kinds=("ValueError",), code=code),))
    assert judge(PROBE, KNOWN, seen).cause == cause


EXCUSES = ["num_output_placeholders", "No space left on device", "is not supported", "Killed"]


@given(st.sampled_from(sorted(RECORDED)), st.sampled_from(EXCUSES) | st.text(max_size=30))
def test_no_words_change_an_outcome(name, words):
    seen = RECORDED[name]
    errors = tuple(replace(error, text=f"{error.text} {words}") for error in seen.errors)
    reworded = replace(seen, errors=errors, log=words, account=replace(seen.account, text=words))
    assert outcome_of(reworded) == outcome_of(seen)


@pytest.mark.parametrize(
    "seen",
    [
        with_error(errnos=(errno.EMFILE,)),
        with_error(errnos=(errno.ENOSPC,)),
        with_error(errnos=(errno.ENETUNREACH,)),
        with_error(kinds=("MemoryError",)),
        with_error(kinds=("LocalEntryNotFoundError",)),
        replace(CRASHED, signals=(signal.SIGKILL,)),
        replace(CRASHED, machine=Machine(oom_kills=1)),
        replace(CRASHED, machine=Machine(is_disk_full=True)),
        replace(CRASHED, ending="too-long"),
        with_card(CRASHED, gaps=[Gap("torch/lib/libc10_cuda.so", "cuNew")]),
        with_card(HUNG, only_launched=["marlin"]),
        with_card(CRASHED, only_launched=["marlin"]),
        with_card(WEIGHTLESS, only_launched=["marlin"], refusals=[FAULTED]),
    ],
)
def test_a_failure_that_may_be_ours_or_the_machine_s_is_unfinished(seen):
    verdict = judge(PROBE, KNOWN, seen)
    assert (verdict.outcome, verdict.is_unfinished) == ("not-run", True)


@pytest.mark.parametrize(
    "seen",
    [
        replace(CRASHED, errors=(), signals=(signal.SIGSEGV,)),
        with_error(errnos=(errno.ENOENT,)),
        with_card(WEIGHTLESS, only_launched=["marlin"]),
        with_card(replace(SERVED, plugin_errors=(ERROR,)), only_launched=["marlin"]),
        with_card(SERVED, refusals=[FAULTED]),
        HUNG,
        replace(SERVED, plugin_errors=(ERROR,)),
    ],
)
def test_any_other_failure_is_the_stack_s(seen):
    assert outcome_of(seen) == "fail"


def test_a_pass_needs_launches_and_a_card_that_lacked_nothing():
    assert outcome_of(with_card(SERVED, launches=0)) == "not-run"
    assert outcome_of(with_card(SERVED, gaps=[Gap("", "cuNew")])) == "not-run"


def test_a_kernel_that_does_not_compile_is_the_stack_s_fault_only_with_its_own_toolkit():
    seen = raised_in("flashinfer/jit/cpp_ext.py", "run_ninja")
    assert outcome_of(seen) == "fail"
    assert outcome_of(seen, replace(KNOWN, borrows_toolkit=True)) == "not-run"
    assert outcome_of(replace(seen, machine=Machine(lacks=("g++",)))) == "not-run"


RIGHT = replace(SERVED, account=Account("It agrees.", comparison=Comparison(0.01, 0.3)))
WRONG = replace(
    RIGHT, ending="mismatch", counts=True, account=Account(comparison=Comparison(4, 0.3))
)
REFUSED_BY_THE_LOADER = raised_in("vllm/model_executor/models/utils.py", "load_weights")


@pytest.mark.parametrize(
    ("sequel", "outcome", "numbers"),
    [
        (RIGHT, "pass", "right"),
        (WRONG, "fail", "wrong"),
        (with_card(RIGHT, only_launched=["gemm"]), "pass", "unchecked"),
        (with_card(WRONG, only_launched=["gemm"]), "pass", "unchecked"),
        (replace(SERVED, ending="cannot-tell"), "pass", "unchecked"),
        # We cut it down, so that may be why it does not start. Its own weights are the user's.
        (CRASHED, "pass", "unchecked"),
        (REFUSED_BY_THE_LOADER, "pass", "unchecked"),
        (replace(CRASHED, has_own_weights=True), "not-run", "unchecked"),
        (replace(REFUSED_BY_THE_LOADER, has_own_weights=True), "fail", "unchecked"),
        (replace(HUNG, counts=True), "fail", "unchecked"),
    ],
    ids=range(10),
)
def test_a_second_start_counts_only_for_what_is_not_of_our_making(sequel, outcome, numbers):
    probe, seen = replace(PROBE, sequel=PROBE), replace(SERVED, sequel=sequel)
    verdict, found = judge(probe, KNOWN, seen), numbers_of(probe, seen)
    assert (verdict.outcome, found.outcome) == (outcome, numbers)
    if (outcome, numbers) == ("pass", "unchecked"):
        assert f"unchecked, since {found.reason}" in verdict.detail


@pytest.mark.parametrize(
    ("kind", "text", "log", "words"),
    [
        ("TypeError", "type 'array.array' is not subscriptable", "", "a later Python"),
        ("RuntimeError", "in /c/flashinfer/fp8_kv_cache/a.cu: it is odd", "", "knows no fix"),
        ("RuntimeError", "PassManager::run failed", "a.py:3:1: error: no such dot", "no such dot"),
        ("KeyError", "'x'", "Using Transformers modeling backend.", "no code of its own"),
    ],
)
def test_advice_goes_by_the_error_and_the_log_and_not_by_a_files_name(kind, text, log, words):
    (error,) = raised_in("flashinfer/comm/fd_exchange.py", "<module>").errors
    seen = replace(CRASHED, errors=(replace(error, kind=kind, text=text),), log=log)
    verdict = judge(PROBE, KNOWN, seen)
    assert words in f"{verdict.detail} {verdict.fix}"


def test_under_an_emulator_a_crash_or_a_hang_is_not_the_stack_s_and_an_error_is():
    crash = replace(SERVED, ending="died", account=Account(exit_status=-signal.SIGSEGV))
    for seen, outcome in ((crash, "not-run"), (HUNG, "not-run"), (CRASHED, "fail")):
        assert outcome_of(seen) == "fail"
        assert outcome_of(replace(seen, machine=Machine(is_emulated=True))) == outcome


def test_a_card_that_shares_its_host_s_memory_is_not_judged_by_this_machine_s():
    spark, full = replace(KNOWN, card=describe("gb10", "580")), RECORDED["weights-do-not-fit"]
    assert outcome_of(full, spark) == "fail"  # The card itself has refused.
    assert outcome_of(with_card(full, refusals=[]), spark) == "not-run"
