"""A stack's `patches`: find where each hunk applies in a locked wheel, and lock that as edits."""

import ast
import hashlib
import re
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk, PatchedFile, PatchSet

from smokehouse.errors import BadInput, Broken, Unavailable, suggest
from smokehouse.facts.archive import Zipped, members_in
from smokehouse.facts.extract import installed_path
from smokehouse.facts.gather import read_with
from smokehouse.facts.model import Damaged
from smokehouse.lock.lockfile import Entry, Patch, read_patches
from smokehouse.matrix.stack import Stack
from smokehouse.portable.edits import edited, lines_of
from smokehouse.wheels import wheel as locked
from smokehouse.wheels.index import Catalog

Edit = tuple[int, int, str]


def with_patches(packages: Sequence[Entry], stack: Stack, catalog: Catalog) -> tuple[Entry, ...]:
    by_name = {entry.name: entry for entry in packages}
    for name in stack.patches:
        if name not in by_name:
            message = f"{stack.name} has no package {name} to patch."
            raise BadInput(message, suggest(name, by_name), stack.where("patches"))
        if by_name[name].kind == "source":
            fix = "move its patches to `source: {patches: […]}`."
            raise BadInput(f"{name} is built from its sdist.", fix, stack.where("patches"))
    return tuple(
        entry.model_copy(update={"patched": _patched(entry, stack, catalog)})
        if entry.kind == "wheel"
        else entry
        for entry in packages
    )


def _patched(wheel: locked.Wheel, stack: Stack, catalog: Catalog) -> locked.Patched | None:
    if not (patches := read_patches(stack, stack.patches.get(wheel.name, []), "patches")):
        return None
    try:
        files = read_with(partial(_patched_files, wheel, list(patches.values())), wheel, catalog)
    except Damaged as damage:
        raise Unavailable(f"{wheel.file} is damaged: {damage}.", "get it again.") from None
    hashes = tuple((name, patch.sha256) for name, patch in patches.items())
    return locked.Patched(patches=hashes, files=files)


def _patched_files(
    wheel: locked.Wheel, patches: list[Patch], stream: Any, _verified: bool
) -> tuple[locked.PatchedFile, ...]:
    members = {installed_path(member.name): member for member in members_in(stream, wheel.size)}
    contents: dict[str, bytes] = {}
    edits: dict[str, list[Edit]] = {}
    for patch in patches:
        for diff in _diffs_in(patch):
            path = _path_in_wheel(diff, {*members, *contents}, patch, wheel)
            before = contents.setdefault(path, _content(members.get(path)))
            shift = 0  # how far this diff's earlier hunks have moved the lines
            for number, hunk in enumerate(diff, start=1):
                if not (edit := _placed(hunk, contents[path], shift)):
                    raise _refusal(f"hunk {number} of {path}", hunk, contents[path], patch, wheel)
                shift = edit[0] - _start_of(hunk) + hunk.target_length - hunk.source_length
                contents[path] = edited(contents[path], [edit])
                edits.setdefault(path, []).append(edit)
            if (error := _syntax_error(contents[path])) and not _syntax_error(before):
                raise Broken(f"with it, {path} is not Python: {error}.", "mend it.", patch.path)
    return tuple(
        locked.PatchedFile(
            path=path,
            sha256=hashlib.sha256(contents[path]).hexdigest(),
            edits=tuple(edits.get(path, ())),
        )
        for path in sorted(contents)
    )


def _content(member: Zipped | None) -> bytes:
    return b"".join(member.pieces()) if member else b""


def _diffs_in(patch: Patch) -> list[PatchedFile]:
    fix = "write it again with `git diff` or `diff -u`."
    try:
        # An editor may have cut the last line's end.
        diffs = list(PatchSet(patch.text.removesuffix("\n") + "\n"))
    except UnidiffParseError as error:
        raise BadInput(f"not a unified diff: {str(error).strip()}.", fix, patch.path) from None
    if not diffs:
        raise BadInput("the file holds no diff.", fix, patch.path)
    return diffs


def _path_in_wheel(diff: PatchedFile, paths: set[str], patch: Patch, wheel: locked.Wheel) -> str:
    """A repository may keep the package in a folder such as src/."""
    is_new = diff.source_file == "/dev/null"
    parts = diff.target_file.split("/")
    ends = ["/".join(parts[start:]) for start in range(len(parts))]
    tops = {path.partition("/")[0] for path in paths}
    path = next((end for end in ends if end.partition("/")[0] in tops), "")
    if diff.target_file == "/dev/null" or (
        diff.is_rename and not is_new and diff.source_file.split("/")[1:] != parts[1:]
    ):
        message, fix = f"it removes or renames {diff.source_file}.", "change the file in its place."
    elif not re.fullmatch(locked.PYTHON_FILE, path) or (path not in paths and not is_new):
        message = f"{diff.path} is not a Python file of {wheel.name} {wheel.version}."
        fix = "leave the other files out of the diff; for compiled code, pin a wheel of your own."
    elif is_new and path in paths:
        message = f"it adds {path}, which {wheel.name} {wheel.version} has already."
        fix = "drop the patch if this release has it."
    else:
        return path
    raise Broken(message, fix, patch.path)


def _start_of(hunk: Hunk) -> int:
    return hunk.source_start - 1 if hunk.source_length else hunk.source_start


def _places(wanted: Sequence[Any], data: bytes) -> list[int]:
    """Where the lines stand, whatever their endings."""
    have = [line.rstrip(b"\r\n") for line in lines_of(data)]
    want = [line.value.rstrip("\r\n").encode() for line in wanted]
    last = len(have) - len(want)
    return [
        at
        for at in range(last + 1)
        if have[at : at + 1] == want[:1] or not want
        if have[at : at + len(want)] == want
    ]


def _placed(hunk: Hunk, data: bytes, shift: int) -> Edit | None:
    """As git does: lines may have moved, and all of the context must be there."""
    places = _places(list(hunk.source_lines()), data)
    if not places:
        return None
    start = min(places, key=lambda at: abs(at - _start_of(hunk) - shift))
    return start, hunk.source_length, "".join(line.value for line in hunk.target_lines())


def _refusal(which: str, hunk: Hunk, data: bytes, patch: Patch, wheel: locked.Wheel) -> Broken:
    header = str(hunk).partition("\n")[0]
    message = f"{which} does not apply to {wheel.name} {wheel.version}: {header}"
    fix = "make the diff again against that release."
    if hunk.added and _places(list(hunk.target_lines()), data):
        fix = "drop it, since that release has the change already."
    return Broken(message, fix, f"{patch.path}:{(hunk[0].diff_line_no or 1) - 1}")


def _syntax_error(data: bytes) -> SyntaxError | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(data, "the file")
    except SyntaxError as error:
        return error
    return None
