"""An observation's facts, as sentences. Nothing here decides anything."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath

from smokehouse.audit.rules.linking import demangled
from smokehouse.engines.vllm.symptoms import FIGURES, Symptom
from smokehouse.errors import first_few
from smokehouse.hardware.cuda import driver_for_ptx
from smokehouse.portable.paths import in_wheel
from smokehouse.portable.wording import death, first_errors
from smokehouse.run.protocol import LONGEST, Known, Observation, Probe, Raised, Serving
from smokehouse.virtual_gpu.log import FAULT, Gap, Log, Refusal, short_module

_NOISE = re.compile(  # what pydantic and torch add to their errors
    r", input_value=.*(?=\])|For further information visit \S+| Of the allocated memory .*"
)
_FRAMES_SHOWN = 4


def short_name(kernel: str) -> str:
    """Without its namespaces and template arguments, which fill pages."""
    name = demangled(kernel).replace("(anonymous namespace)::", "")
    while (shorter := re.sub(r"<[^<>]*>", "", name)) != name:
        name = shorter
    return re.split(r"[<(]", name)[0].rpartition("::")[2].rpartition(" ")[2] or kernel


def names_of(work: Iterable[str]) -> tuple[str, ...]:
    """Of kernels and operators. nvcc's are mangled, and the CuTe DSL's list their arguments."""
    plain = (short_name(name) if name.startswith("_Z") else name for name in work)
    return tuple(sorted({re.sub(r"_(object_at|tensorptr)\w*", "", name) for name in plain}))


def _one_line(text: str, most: int) -> str:
    """A compiler puts its verdict after the source, so both ends are kept."""
    text = " ".join(_NOISE.sub("", text).split())
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def of_error(error: Raised) -> str:
    # A build's output is mostly commands, and a bare `assert` has no words but its own.
    text = first_errors(error.text) if "build failed" in error.text[:100] else error.text
    text = re.sub(r"(?<=undefined symbol: )\w+", lambda found: demangled(found[0]), text)
    text = _one_line(text, 1000) or (error.code and f"`{error.code}` failed")
    places = [f" ({frame.file}:{frame.line})" for frame in error.frames if frame.is_installed]
    return f"{error.kind}: {text}{''.join(places[-1:])}"


def _innermost(stack: str) -> str:
    """faulthandler lists the main thread last."""
    main = re.split(r"(?m)^(?:Current t|T)hread 0x.*\n", in_wheel(stack))[-1]
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', main)
    return "".join(f"\n  {file}:{line} in {name}" for file, line, name in frames[:_FRAMES_SHOWN])


def _remarks_in(log: str) -> str:
    """What may explain an error that comes later."""
    kinds = ("fallback", "diagnostic", "complaint")
    found = [each for kind in kinds for each in re.findall(FIGURES[kind], log)]
    return _one_line(" ".join(dict.fromkeys(found)), 600)


def for_advice(seen: Observation, error: Raised | None, refusal: Refusal | None) -> str:
    """What went wrong, without the names of files, which speak of all that a kernel can do."""
    words = [refusal.error, refusal.reason] if refusal else []
    if error:
        words += [f"{each.kind}: {each.text or each.code}" for each in seen.errors[:3]]
    if error or seen.account.http_status:
        words += [seen.account.text, _remarks_in(seen.log or "")]
    return re.sub(r"(?<!\S)\S*/\S*/\S+", "", " ".join(words))


def of_failure(probe: Probe, seen: Observation) -> str:
    text, status = seen.account.text, seen.account.exit_status or 0
    if seen.ending == "died":
        text = f"{death(status)}{'' if status < 0 else ' and no result'} while {seen.activity}."
    elif seen.ending == "too-long":
        seconds = probe.longest or LONGEST * probe.deadline
        text = f"it was still {seen.activity} after {seconds:g} s. Raise --deadline."
    elif seen.ending == "hung":
        seconds = seen.deadline or probe.deadline
        text = f"hung while {seen.activity}, and was killed after {seconds:g} s of no "
        is_a_client = isinstance(probe.expect, Serving)  # Its own stack only shows that it waits.
        text += f"progress.{'' if is_a_client else _innermost(seen.stack)}"
    if seen.errors:
        text += f" It raised {of_error(seen.errors[0])}"
    if (seen.errors or seen.account.http_status) and (remarks := _remarks_in(seen.log or "")):
        text += f"\nIts log has: {remarks}"
    text += "".join(f"\nIt also raised {of_error(error)}" for error in seen.errors[1:3])
    text += "".join(f"\nOne of its processes {death(-number)}." for number in seen.signals)
    return text.strip()


def of_refusal(refusal: Refusal, wheel: str | None) -> str:
    library, name = refusal.kernel
    if refusal.rule == FAULT:
        return f'{name} stops the card with "{refusal.error}": {in_wheel(refusal.reason)}.'
    subject = f"the kernel {short_name(name)}" if name else "a call"
    if wheel:
        subject += f" of {in_wheel(library)}, from {wheel},"
    elif library:
        subject += f" of {PurePath(library).name}, which was compiled at run time,"
    return f'the card refuses {subject} with "{refusal.error.rstrip(".")}": {refusal.reason}.'


def of_gaps(gaps: list[Gap]) -> str:
    first = gaps[0]
    caller = f", which {in_wheel(first.caller)} asked for" if first.caller else ""
    text = f"the virtual card does not implement {first.call}{caller}."
    if first.call == "cuGetExportTable":
        text += " That library carries a CUDA runtime of its own, which needs the real driver."
    if others := list(dict.fromkeys(gap.call for gap in gaps if gap.call != first.call)):
        text += f" Nor does it implement {', '.join(others[:5])}."
    return text


def of_launches(card: Log, seen: Observation) -> str:
    wheels = Counter(seen.wheels.get(each.library, "run-time compilers") for each in card.kernels)
    sources = ", ".join(f"{count} from {wheel}" for wheel, count in wheels.most_common())
    text = f"The card accepted {card.launches:,} launches. Its kernels: {sources or 'none'}."
    executed, answered = len(names_of(card.executed)), len(names_of(card.by_reference))
    text += f" It executed {executed} of Triton's, and answered {answered} operators by reference."
    if only_launched := names_of(card.only_launched):
        text += f" It only launched {first_few(list(only_launched), 5)}."
    if modules := sorted(set(map(short_module, card.partly_compiled))):
        text += f" Of FlashInfer's {first_few(modules, 5)}, only what it asked for was compiled."
    return text


def advice_for(symptom: Symptom, text: str, wheel: str | None, known: Known) -> str:
    ptx = re.search(r"only PTX (\d+)\.(\d)", text)
    driver = f"driver {driver_for_ptx(int(ptx[1] + ptx[2]))} or later" if ptx else "a newer driver"
    wheel = wheel or "the package that has this kernel"
    return symptom.advice.format(wheel=wheel, target=known.target, driver=driver)
