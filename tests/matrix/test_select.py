import pytest

MATRIX = """
format: 1
defaults: {python: 3.11, vllm: 1.0}
stacks:
  new-cu130: {targets: [sm75, sm90]}
  old-cu128: {targets: [sm70, sm75]}
  new-cpu: {targets: [cpu-avx2]}
"""


@pytest.fixture
def matrix(project):
    (project.folder / "matrix.yaml").write_text(MATRIX)
    return project


@pytest.mark.parametrize(
    ("words", "cells"),
    [
        ("T4", "new-cu130/sm75 old-cu128/sm75"),
        ("new-* 9.0 cpu-*", "new-cu130/sm90 new-cpu/cpu-avx2"),
        ("OLD-cu128", "old-cu128/sm70 old-cu128/sm75"),
        ("", "new-cu130/sm75 new-cu130/sm90 old-cu128/sm70 old-cu128/sm75 new-cpu/cpu-avx2"),
    ],
)
def test_selection(matrix, words, cells):
    expected = [dict(zip(("stack", "target"), c.split("/"), strict=True)) for c in cells.split()]
    assert matrix.ok("list", *words.split(), "--json").json == {"format": 1, "cells": expected}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("old-cu182", "did you mean `old-cu128`?"),
        ("sm75 sm120", "`sm120` matches no stack and no target"),
        ("old-cu128 h100", "matrix.yaml:6: old-cu128 has no target `h100`"),
        ("old-cu128 new-cpu sm75", "`new-cpu` has none of the targets sm75"),
    ],
)
def test_a_word_that_selects_nothing_is_bad_input(matrix, words, message):
    run = matrix.run("list", *words.split())
    assert run.code == 2
    assert message in run.err
