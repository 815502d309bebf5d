"""What an observation comes to. Only facts decide it: words may choose the advice, and no more."""

import errno
import re
import signal
from dataclasses import asdict, dataclass, replace
from typing import Literal

from smokehouse.credentials import redact
from smokehouse.engines.vllm.backends import BACKENDS
from smokehouse.engines.vllm.remedies import narrow_fit
from smokehouse.engines.vllm.symptoms import is_caused_by, symptom_of
from smokehouse.errors import first_few
from smokehouse.hardware.targets import Target
from smokehouse.results.cells import Check, Memory, ModelFiles, Numbers, Outcome
from smokehouse.run import wording
from smokehouse.run.protocol import Account, Known, Observation, Probe, Raised, Serving, TinyModel
from smokehouse.virtual_gpu.log import FAULT, Refusal

_USAGE_ERROR = 2  # argparse's exit status
_ERRNOS_OF_THE_MACHINE = {
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "this machine allows too few open files"),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "the disk is full"),
    errno.ENOMEM: "this machine ran out of memory",
}
# How glibc's loader names a library that it cannot find. CUDA's and torch's are the stack's own.
_OF_THE_SYSTEM = re.compile(r"\blib(?!cu(?!rl)|nv|nccl|torch|c10)\S+: cannot open shared object")
_UNKNOWN_CAUSE = "Smokehouse knows no fix for this error. The log has all of it."
_AFTER_A_HANG = "read its whole stack in the log. On a slow machine, raise --deadline."


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str
    fix: str | None = None
    limit: str | None = None
    cause: Literal["memory", "input"] | None = None
    wheel: str | None = None  # whose kernel the card refused
    error: Raised | None = None
    tries: tuple[str, ...] = ()  # the changes that may mend it
    is_unfinished: bool = False  # It crashed or hung, perhaps by no fault of the stack's.


def judge(probe: Probe, known: Known, seen: Observation) -> Verdict:
    verdict = _judge(probe, known, seen)
    if seen.plugin_errors:
        account = Account("vLLM went on without a plugin.")
        card = seen.card and seen.card._replace(only_launched=[])  # Plugins load before any kernel.
        alone = Observation(seen.name, "mismatch", account, errors=seen.plugin_errors, card=card)
        of_plugin = _judge(probe, known, alone)
        if verdict.outcome == "pass":
            verdict = of_plugin
        elif verdict.outcome == "not-run" and of_plugin.outcome == "fail":
            verdict = replace(of_plugin, detail=f"{of_plugin.detail}\nBesides, {verdict.detail}")
        elif verdict.error not in seen.plugin_errors:
            verdict = replace(verdict, detail=f"{verdict.detail}\nBesides, {of_plugin.detail}")
    if verdict.outcome == "pass" and probe.sequel and seen.sequel:
        own_log = (seen.log or "").rpartition(f"--- {probe.sequel.name} ---")[2]
        verdict = _with_sequel(verdict, probe.sequel, known, replace(seen.sequel, log=own_log))
    return replace(verdict, detail=redact(verdict.detail))


def _with_sequel(first: Verdict, probe: Probe, known: Known, seen: Observation) -> Verdict:
    """A model has served at its full size, and then in a setting of our own making."""
    second = _judge(probe, known, seen)
    if second.outcome == "pass":
        unchecked = seen.account.why_unchecked
        remark = f" Its numbers are unchecked, since {unchecked}." if unchecked else ""
        return replace(first, detail=f"{first.detail}\n{second.detail}{remark}")
    is_of_the_weights = seen.has_own_weights and is_caused_by("checkpoint", second.error)
    if second.outcome == "fail" and (seen.counts or is_of_the_weights):
        return replace(second, cause=None)
    if seen.has_own_weights:
        detail = f"it serves without its weights, but with them there is no answer: {second.detail}"
        return Verdict("not-run", detail, is_unfinished=second.is_unfinished)
    remark = f"Its numbers are unchecked, since {_why_not_compared(probe, seen)}."
    return replace(first, detail=f"{first.detail}\n{remark}")


def _why_not_compared(probe: Probe, seen: Observation) -> str:
    """Of a sequel."""
    if seen.card and (seen.card.only_launched or seen.card.gaps):
        return _why_unchecked(seen)
    if seen.ending == "finished":
        return seen.account.why_unchecked or "none were compared"
    if seen.ending == "cannot-tell":
        return seen.account.text.rstrip(".")
    failure = wording.of_failure(probe, seen).partition("\n")[0].rstrip(".")
    return f"the model did not run once it was cut down: {failure}"


def _judge(probe: Probe, known: Known, seen: Observation) -> Verdict:
    has_failed = seen.ending not in ("finished", "cannot-tell")
    said = wording.of_failure(probe, seen) if has_failed else seen.account.text
    error = next(iter(seen.errors), None) if has_failed else None
    refusal = None if probe.provokes_refusals else _refusal_that_counts(seen, has_failed)
    lacks_memory = is_caused_by("memory", error) or is_caused_by("full-card", error)
    lacks_memory |= bool(refusal and refusal.rule == "memory")

    def undecided(reason: str) -> Verdict:
        detail = f"{reason}\nThe probe said: {said}" if seen.ending != "finished" else reason
        return Verdict("not-run", detail, error=error, is_unfinished=has_failed)

    if seen.ending in ("lost", "too-long"):
        return Verdict("not-run", said, is_unfinished=True)
    if has_failed and not refusal and (fault := _fault_of_the_machine(probe, known, seen)):
        return undecided(f"{fault}.")
    if lacks_memory and not refusal and seen.card and _shares_memory(known):
        return undecided("this card's memory is its host's, and so this machine's was counted.")
    if lacks_memory and known.card and getattr(probe.expect, "memory_is_assumed", False):
        return undecided(f"it does not fit a {known.card.name}. Name your own card in `targets`.")
    if _may_follow_from_a_number(seen, error, refusal):
        doubt = f"{_why_unchecked(seen)}, and what went wrong may follow from that."
        return undecided(f"{doubt}\nThen {wording.of_refusal(refusal, None)}" if refusal else doubt)
    if refusal:
        wheel = seen.wheels.get(refusal.kernel.library)
        then = f"The probe said: {said}" if has_failed else "The stack did not notice."
        verdict = Verdict("fail", f"{wording.of_refusal(refusal, wheel)}\n{then}", wheel=wheel)
    elif seen.card and seen.card.gaps:
        return undecided(wording.of_gaps(seen.card.gaps))
    elif seen.ending == "cannot-tell":
        return Verdict("not-run", said)
    elif not has_failed:
        return _passed(probe, known, seen)
    elif reason := _lacking_here(known, seen, error):
        return undecided(f"{reason}.")
    elif isinstance(probe.expect, TinyModel) and probe.expect.kind == "gemma2":
        return _of_soft_capping(probe.expect, known, seen, said)
    else:
        verdict = Verdict("fail", said)
    if lacks_memory:
        verdict = replace(verdict, cause="memory")
    elif is_caused_by("input", error) or (not error and seen.account.exit_status == _USAGE_ERROR):
        verdict = replace(verdict, cause="input")
    return _with_advice(replace(verdict, error=error), known, seen, refusal)


def _shares_memory(known: Known) -> bool:
    return bool(known.card and known.card.attributes["INTEGRATED"])


def _passed(probe: Probe, known: Known, seen: Observation) -> Verdict:
    text, limit, card = seen.account.text, seen.account.limit, seen.card
    if (name := seen.account.loads_backend) and not BACKENDS[name].runs_on(Target(known.target)):
        lowest = BACKENDS[name].lowest_capability
        text += f" It loads but cannot run on {known.target}: it needs sm{lowest} or later."
    if reason := probe.rung == "launch" and seen.machine.why_not_isolated:
        text += f" Neither the network nor your files were hidden from it, since {reason}."
    if not (card and probe.must_launch):
        return Verdict("pass", text, limit=limit)
    if not card.launches:
        return Verdict("not-run", "nothing was launched on the virtual card.")
    if seen.account.comparison and card.only_launched:
        return Verdict("not-run", f"its numbers are unchecked, since {_why_unchecked(seen)}.")
    if seen.account.startup:
        limit = narrow_fit(seen.account.startup, probe.gpus)
    return Verdict("pass", f"{text} {wording.of_launches(card, seen)}", limit=limit)


def _refusal_that_counts(seen: Observation, has_failed: bool) -> Refusal | None:
    """A refused launch always does. Programs make other calls just to see if they work."""
    refusals = seen.card.refusals if seen.card else []
    if lost := next((each for each in refusals if each.is_launch), None):
        return lost
    if not has_failed:
        return None
    raised = " ".join([seen.account.text, *(error.text for error in seen.errors)])
    has_launched = bool(seen.card and seen.card.launches)
    for refusal in reversed(refusals):
        if refusal.error in raised or (refusal.rule == "driver" and not has_launched):
            return refusal
    return None


def _fault_of_the_machine(probe: Probe, known: Known, seen: Observation) -> str | None:
    signals = {*seen.signals, -(seen.account.exit_status or 0)}
    for error in seen.errors:
        for number in _ERRNOS_OF_THE_MACHINE.keys() & set(error.errnos):
            return _ERRNOS_OF_THE_MACHINE[number]
        if "MemoryError" in error.kinds:
            return _ERRNOS_OF_THE_MACHINE[errno.ENOMEM]
        if probe.rung == "forward" and is_caused_by("full-card", error):
            return "the card is full"
    if seen.machine.is_disk_full:
        return _ERRNOS_OF_THE_MACHINE[errno.ENOSPC]
    if signal.SIGKILL in signals or seen.machine.oom_kills:
        return "a process was killed from outside, most likely for lack of memory"
    if seen.machine.is_emulated and _may_be_the_emulator(seen, signals):
        return "it ran under an emulator, which may be at fault"
    if signal.SIGILL in signals and not known.capability:
        if known.target == "cpu-avx512" and seen.machine.cpu_target != known.target:
            return "it needs a CPU with AVX-512"
        return None if seen.machine.cpu_target else "it needs a CPU with AVX2"
    return None


def _may_be_the_emulator(seen: Observation, signals: set[int]) -> bool:
    """QEMU lacks some instructions and system calls, and can hang in a process with threads."""
    lacks_a_call = any(errno.ENOSYS in error.errnos for error in seen.errors)
    return seen.ending == "hung" or lacks_a_call or any(number > 0 for number in signals)


def _lacking_here(known: Known, seen: Observation, error: Raised | None) -> str | None:
    """What production would have, and a run has not."""
    if not error:
        return None
    if is_caused_by("network", error) or errno.ENETUNREACH in error.errnos:
        return "it wants to download something, and a run has no network"
    is_hollow = seen.account.is_weightless and is_caused_by("hollow-file", error)
    if seen.card and (is_hollow or is_caused_by("weights", error)):
        return "it cannot start without its weights"
    if seen.account.lacks_processor and is_caused_by("processor", error):
        return "it needs the model's own tokenizer and processor, which are not among its files"
    if not (known.on_host and seen.card):
        return None
    compilers = [name for name in seen.machine.lacks if name != "nvcc"]
    if compilers and is_caused_by("needs-compiler", error):
        return f"this machine lacks {compilers[0]}, which the stack needs"
    if known.borrows_toolkit and is_caused_by("needs-nvcc", error):
        return "the stack has no CUDA toolkit of its own, and none here compiles its kernels"
    if is_caused_by("needs-library", error) or _OF_THE_SYSTEM.search(error.text):
        return "this machine lacks a library that the stack needs"
    return None


def _may_follow_from_a_number(
    seen: Observation, error: Raised | None, refusal: Refusal | None
) -> bool:
    """From one that the card did not compute. Without weights it is zero, and mostly right."""
    if not (seen.card and seen.card.only_launched):
        return False
    if refusal:
        return refusal.rule == FAULT
    if seen.card.gaps or seen.ending in ("finished", "cannot-tell"):
        return False
    if not seen.account.is_weightless:  # It was whatever lay in that memory.
        return True
    return seen.account.rests_on_numbers or is_caused_by("numbers", error)


def _why_unchecked(seen: Observation) -> str:
    if seen.card and seen.card.only_launched:
        names = list(wording.names_of(seen.card.only_launched))
        return f"the card only launched {first_few(names, 5)}"
    if seen.card and seen.card.gaps:
        return f"the card lacks {seen.card.gaps[0].call}"
    if seen.account.is_weightless:
        return "the model was served with all its weights zero"
    return "none were compared"


def numbers_of(probe: Probe, seen: Observation) -> Numbers | None:
    reason = _why_unchecked(seen)
    if probe.sequel and seen.sequel:
        reason = _why_not_compared(probe.sequel, seen.sequel)
        seen = seen.sequel if seen.sequel.card and seen.sequel.card.launches else seen
    card, comparison = seen.card, seen.account.comparison
    if not (card and probe.must_launch):
        return None
    numbers = Numbers(
        outcome="unchecked",
        executed=wording.names_of(card.executed),
        by_reference=wording.names_of(card.by_reference),
        only_launched=wording.names_of(card.only_launched),
    )
    if not comparison or card.only_launched or card.gaps:
        return numbers.model_copy(update={"reason": redact(reason)})
    outcome = "right" if comparison.is_right else "wrong"
    return numbers.model_copy(update={"outcome": outcome, **asdict(comparison)})


def _of_soft_capping(model: TinyModel, known: Known, seen: Observation, said: str) -> Verdict:
    """A backend may refuse Gemma-2. That is a limit, unless the matrix has promised it."""
    error = next(iter(seen.errors), None)
    is_deliberate = error and error.code.startswith("raise ") and is_caused_by("refusal", error)
    if not (error and (is_deliberate or seen.account.declines_soft_cap)):
        return _with_advice(Verdict("fail", said, error=error), known, seen, None)
    refusal = (
        f"vLLM refuses soft-capping (gemma2 in {model.dtype}, {model.backend or 'any backend'})"
    )
    if "soft-capping" in known.features:
        fix = "take soft-capping out of `features`, or choose another backend."
        return Verdict("fail", f"{refusal}: {wording.of_error(error)}", fix)
    detail = f"not promised, and refused: {wording.of_error(error)}"
    return Verdict("pass", detail, limit=f"{refusal}.")


def _with_advice(
    verdict: Verdict, known: Known, seen: Observation, refusal: Refusal | None
) -> Verdict:
    words = wording.for_advice(seen, verdict.error, refusal)
    symptom = symptom_of(words, refusal.rule if refusal else "", None if refusal else verdict.error)
    advice = symptom and wording.advice_for(symptom, words, verdict.wheel, known)
    fallback = _AFTER_A_HANG if seen.ending == "hung" else _UNKNOWN_CAUSE
    fix = advice if refusal else seen.account.fix or advice
    return replace(verdict, fix=fix or fallback, tries=symptom.tries if symptom else ())


def _memory_of(probe: Probe, known: Known, seen: Observation) -> Memory | None:
    startup = seen.account.startup
    if not (startup and startup.weights):
        return None
    card = known.card.memory if known.card and probe.rung == "launch" else None
    cache = max(startup.cache or 0, 0)
    return Memory(weights=startup.weights, cache=cache, card=card)


def as_check(probe: Probe, known: Known, seen: Observation) -> Check:
    verdict = judge(probe, known, seen)
    model = probe.expect.model if isinstance(probe.expect, Serving) else None
    files = None
    if model and seen.model_checksum:
        files = ModelFiles(path=model.source, contents=seen.model_checksum)
    kernels = seen.card and {wording.short_name(kernel.name) for kernel in seen.card.kernels}
    return Check(
        rung=probe.rung,
        name=probe.name,
        outcome=verdict.outcome,
        detail=verdict.detail,
        fix=verdict.fix,
        limit=verdict.limit,
        seconds=seen.seconds,
        log=seen.log and redact(seen.log),
        revision=seen.revision,
        model=files,
        backend=seen.account.backend,
        launches=seen.card and seen.card.launches,
        kernels=None if kernels is None else tuple(sorted(kernels)),
        numbers=numbers_of(probe, seen),
        memory=_memory_of(probe, known, seen) if model else None,
        unfinished=verdict.is_unfinished or None,
    )
