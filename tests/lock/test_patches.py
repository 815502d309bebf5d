"""`patches`, from diffs that git wrote."""

import pytest

from smokehouse.portable.edits import edited

from fixtures import small_stack
from fixtures.patches import diff_of

INIT = small_stack.sources_of("vllm")["vllm/__init__.py"].decode()
FILE = "vllm/numbers.py"
TEXT = "".join(f"n{number} = {number}\n" for number in range(40))
CHANGED = TEXT.replace("n5 = 5", "n5 = 'five'\nmore = 1").replace("n30 = 30\n", "")


@pytest.fixture
def patch(small, index, tmp_path):
    """Locks the stack with these patches, on a vLLM whose FILE has this text."""

    def lock(*diffs, text=TEXT, package="vllm"):
        index.add(small_stack.vllm_wheel(tmp_path / "own", {FILE: text}))
        for number, diff in enumerate(diffs):
            (small.folder / f"{number}.patch").write_bytes(diff.encode())
        small.write(patches={package: [f"{number}.patch" for number in range(len(diffs))]})
        return small.run("lock")

    return lock


def results(project, text=TEXT):
    (entry,) = (each for each in project.lock["packages"] if "patched" in each)
    files = entry["patched"]["files"]
    return {
        f["path"]: edited(text.encode() if f["path"] == FILE else b"", f["edits"]).decode()
        for f in files
    }


@pytest.mark.parametrize(
    "saved",
    [
        lambda diff: diff,
        lambda diff: "\ufeff" + diff.replace("\n", "\r\n"),
        lambda diff: f"From: a list\nSubject: [PATCH] why\n\nText.\n---\n{diff}-- \n2.39.5\n",
        lambda diff: diff.replace("/vllm/", "/src/vllm/").rstrip("\n"),
    ],
)
def test_a_diff_however_it_is_saved(patch, small, saved):
    assert patch(saved(diff_of({FILE: TEXT}, {FILE: CHANGED}))).code == 0
    assert results(small) == {FILE: CHANGED}


def test_hunks_follow_lines_that_moved_and_a_patch_builds_on_the_one_before(patch, small):
    first = diff_of({FILE: TEXT}, {FILE: CHANGED, "vllm/new/mine.py": "a = 1\n"})
    second = diff_of({FILE: CHANGED}, {FILE: CHANGED.replace("more = 1", "more = 2")})
    moved = "# A later release\n" * 9
    assert patch(first, second, text=moved + TEXT).code == 0
    expected = moved + CHANGED.replace("more = 1", "more = 2")
    assert results(small, moved + TEXT) == {FILE: expected, "vllm/new/mine.py": "a = 1\n"}


@pytest.mark.parametrize(
    ("before", "after", "text", "words"),
    [
        ({FILE: TEXT}, {FILE: CHANGED}, TEXT.replace("n29", "m29"), "0.patch:15: hunk 2 of vllm/numbers.py does not apply to vllm 1.0: @@ -28,7"),
        ({FILE: TEXT}, {FILE: CHANGED}, CHANGED, "has the change already"),
        ({FILE: TEXT}, {FILE: TEXT + "def ("}, TEXT, "vllm/numbers.py is not Python"),
        ({"csrc/a.cu": "a\n"}, {"csrc/a.cu": "b\n"}, TEXT, "csrc/a.cu is not a Python file of vllm 1.0"),
        ({}, {"tests/test_a.py": "b\n"}, TEXT, "tests/test_a.py is not a Python file"),
        ({FILE: TEXT}, {}, TEXT, "removes or renames"),
        ({FILE: TEXT}, {"vllm/other.py": TEXT}, TEXT, "removes or renames"),
        ({}, {FILE: "a = 1\n"}, TEXT, "has already"),
    ],
)  # fmt: skip
def test_what_does_not_apply_is_named_and_nothing_is_locked(
    patch, small, before, after, text, words
):
    run = patch(diff_of(before, after), text=text)
    assert (run.code, words in run.err, small.images.exists()) == (1, True, False), run.err


def test_bad_input(patch):
    diff = diff_of({FILE: TEXT}, {FILE: CHANGED})
    assert "did you mean `vllm`" in patch(diff, package="vlm").err
    assert "holds no diff" in patch("hello").err
    assert "not a unified diff" in patch(diff.replace(" n4 = 4\n", "")).err


def test_an_edited_patch_stales_the_lock_and_moves_no_wheel(patch, small):
    patch(diff_of({FILE: TEXT}, {FILE: CHANGED}))
    (small.folder / "0.patch").write_text(diff_of({FILE: TEXT}, {FILE: TEXT + "last = 1\n"}))
    assert "older than its patches" in small.run("audit").err
    assert small.ok("lock", "--json").json["locks"][0]["changes"] == [
        "vllm 1.0 now has other patches"
    ]
    small.locked()
    assert "patched" not in str(small.lock)
    assert not (small.images / "apply_patches.py").exists()


def test_the_audit_reads_the_patched_files_and_a_virtual_environment_runs_them(small):
    (small.folder / "a.patch").write_text(
        diff_of({"vllm/__init__.py": INIT}, {"vllm/__init__.py": INIT + "import absent\n"})
    )
    small.locked(patches={"vllm": "a.patch"})
    run = small.run("audit")
    assert (run.code, "vllm imports absent as it loads" in run.out) == (1, True)
    failing = INIT + "raise RuntimeError('the patch ran')\n"
    (small.folder / "a.patch").write_text(
        diff_of({"vllm/__init__.py": INIT}, {"vllm/__init__.py": failing})
    )
    small.ok("lock")
    run = small.run("smoke", "--runner=venv", "sm80", "--up-to=import", "--require=import")
    assert (run.code, "the patch ran" in run.out) == (1, True)
