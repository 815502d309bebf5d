"""Lock a CPU build of vLLM from its sdist. The sdist is read, and none of it is run."""

import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, date
from pathlib import Path

from packaging.specifiers import SpecifierSet

from smokehouse.engines.vllm import source as recipe
from smokehouse.errors import BadInput, Broken
from smokehouse.files import sha256_of
from smokehouse.lock.lockfile import patches_of
from smokehouse.lock.resolve import resolve
from smokehouse.lock.uv import ResolverInput
from smokehouse.matrix.pins import Invalid, Pin, marker_holds, parse_requirement
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.index import Catalog, Offer
from smokehouse.wheels.store import measure, stored_file
from smokehouse.wheels.wheel import SDIST_SUFFIX, Source, Wheel

_MAX_TEXT_BYTES = 2**20
_USE_A_WHEEL = "pin another vLLM, or the address of a +cpu wheel."


@dataclass(frozen=True)
class Sdist:
    offer: Offer
    sha256: str
    size: int
    texts: Mapping[str, str]  # its lists of requirements, and its CMake file for CPUs


def _offered_sdists(stack: Stack, catalog: Catalog, as_of: date | None) -> list[Offer]:
    """The default index has only CUDA wheels, so a plain version means the sdist on a CPU."""
    pin = stack.pin("vllm")
    if not pin or stack.is_gpu or pin.file or "+" in pin.specifier or stack.index_of("vllm"):
        return []
    offers = catalog.anywhere("vllm", SDIST_SUFFIX)
    allowed = set(SpecifierSet(pin.specifier).filter(offer.version for offer in offers))
    fitting = [offer for offer in offers if offer.version in allowed]
    if pin.version:
        return fitting
    return [offer for offer in fitting if _was_out(offer, as_of)]


def sdist_for(
    stack: Stack, catalog: Catalog, as_of: date | None, old: Source | None
) -> Sdist | None:
    if not (offers := _offered_sdists(stack, catalog, as_of)):
        if stack.source.patches or stack.source.env:
            message = f"{stack.name} has `source`, but is not built from an sdist."
            fix = "that takes CPU targets, and a plain version of vLLM whose sdist is on the index."
            raise BadInput(message, fix, stack.where("source"))
        return None
    offer = max(offers, key=lambda offer: (bool(old and offer.file == old.file), offer.version))
    path = stored_file(offer.sha256 or "unknown", offer.file)
    if not (path.is_file() and sha256_of(path) == offer.sha256):
        path = stored_file(measure(offer.url, offer.file, catalog)[0], offer.file)
    if offer.sha256 not in (None, path.parent.name):
        raise Broken(f"{offer.url} is not the file that its index describes.", "find out why.")
    return Sdist(offer, path.parent.name, path.stat().st_size, _texts(path))


def _was_out(offer: Offer, as_of: date | None) -> bool:
    is_late = as_of and offer.uploaded and offer.uploaded.astimezone(UTC).date() > as_of
    return not (is_late or offer.yanked)


def _texts(path: Path) -> dict[str, str]:
    texts = {}
    try:
        with tarfile.open(path, "r|gz") as archive:
            for member in archive:
                name = member.name.partition("/")[2]
                is_wanted = recipe.is_needed_for_locking(name)
                if is_wanted and member.isfile() and (stream := archive.extractfile(member)):
                    texts[name] = stream.read(_MAX_TEXT_BYTES).decode("utf-8-sig", "replace")
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise Broken(f"{path.name} is damaged: {error}.", _USE_A_WHEEL) from None
    if not recipe.builds_for_any_cpu(texts):
        raise Broken(f"{path.name} builds only for the CPU that compiles it.", _USE_A_WHEEL)
    return texts


def _lines(sdist: Sdist, name: str, seen: set[str]) -> Iterator[str]:
    if name not in sdist.texts:
        raise Broken(f"{sdist.offer.file} has no {name}.", _USE_A_WHEEL)
    seen.add(name)
    for line in re.sub(r"(?m)(^|\s)#.*", "", sdist.texts[name]).splitlines():
        if line.startswith("-r "):
            included = posixpath.normpath(posixpath.join(name, "..", line[3:].strip()))
            yield from _lines(sdist, included, seen) if included not in seen else ()
        elif line.strip() and not line.startswith("-"):
            yield line.strip()


def _requirements(sdist: Sdist, names: list[str], stack: Stack) -> list[Pin]:
    name = next((name for name in names if name in sdist.texts), names[0])
    try:
        pins = [parse_requirement(line, Path()) for line in _lines(sdist, name, set())]
    except Invalid as error:
        raise Broken(f"{sdist.offer.file}: {error.message}", _USE_A_WHEEL) from None
    pins = [p for p in pins if marker_holds(p.marker, stack.python) and p.name not in stack.omit]
    for pin in pins:
        if pin.file and not stack.pin(pin.name):  # A lock holds no address, so the matrix must.
            message = f"{sdist.offer.file} needs {pin.name} from {pin.url}."
            fix = "list that address under `packages`, or the package under `omit`."
            raise Broken(message, fix, stack.where("vllm"))
    return [pin for pin in pins if not pin.file]


def run_time_requirements(sdist: Sdist, stack: Stack) -> list[Pin]:
    """The sdist's own metadata lists the CUDA dependencies, so its list for CPUs stands in."""
    return _requirements(sdist, recipe.REQUIREMENTS, stack)


def at_run_time(wanted: ResolverInput, sdist: Sdist, stack: Stack) -> ResolverInput:
    own = (pin for pin in wanted.requirements if pin.name != "vllm")
    needed = run_time_requirements(sdist, stack)
    constraints = tuple(text for text in wanted.constraints if not text.startswith("vllm="))
    return replace(wanted, requirements=(*own, *needed), constraints=constraints)


def source_entry(
    wanted: ResolverInput,
    sdist: Sdist,
    stack: Stack,
    catalog: Catalog,
    wheels: tuple[Wheel, ...],
    old: Source | None,
) -> Source:
    held = old.build if old else ()
    needed = _requirements(sdist, recipe.BUILD_REQUIREMENTS, stack)
    torch = [wheel for wheel in wheels if wheel.name == "torch"]
    wanted = replace(
        wanted,
        requirements=(*needed, *(pin for pin in stack.pins if pin.name == "torch")),
        constraints=tuple(f"torch=={wheel.version}" for wheel in torch),
        preferred={wheel.name: wheel.version for wheel in held},
    )
    version = f"{sdist.offer.version}+cpu"
    return Source(
        name="vllm",
        version=version,
        file=sdist.offer.file,
        sha256=sdist.sha256,
        size=sdist.size,
        apt=recipe.BUILD_APT,
        env={**stack.source.env, **recipe.build_variables(version)},
        patches={name: patch.sha256 for name, patch in patches_of(stack).items()},
        build=resolve(wanted, stack, catalog, keep={wheel.sha256 for wheel in (*held, *torch)}),
    )
