"""Results as the first release wrote them still open whole."""

import json
import shutil
from pathlib import Path

import pytest

from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.read import read_matrix
from smokehouse.results.builds import builds_of
from smokehouse.results.cells import cells_of
from smokehouse.results.releases import releases_of

from fixtures.evidence import stack_of

DIGEST, TIME = "sha256:" + "a" * 64, "2026-12-25T15:00:00Z"
BUILD = {
    "format": 1,
    "stack": "small",
    "digest": DIGEST,
    "config_digest": DIGEST,
    "size": 1,
    "inputs": "i",
    "lock": "l",
    "base": "b",
    "apt_snapshot": "2026-12-09",
    "overrides": {},
    "os_packages": {"g++": "14"},
    "seconds": 1.5,
    "time": TIME,
}
CELL = {
    "format": 1,
    "stack": "small",
    "target": "sm75",
    "runner": "container",
    "lock": "l",
    "wheels_verified": True,
    "time": TIME,
    "image": {"reference": "r", "id": DIGEST, "digest": DIGEST, "config_digest": DIGEST},
    "rungs": {"audit": "pass", "import": "fail", "compile": "not-run", "forward": "not-run"},
    "checks": [
        {
            "rung": "import",
            "name": "server",
            "outcome": "fail",
            "detail": "d",
            "fix": "f",
            "seconds": 1.0,
            "log": "l",
        }
    ],
}


def test_a_build_and_a_cell(small):
    small.locked()
    folder = small.folder / "results/small"
    folder.mkdir(parents=True)
    (folder / "build-1.json").write_text(json.dumps(BUILD))
    (folder / "sm75-1.json").write_text(json.dumps(CELL))
    for read, written in ((builds_of, BUILD), (cells_of, CELL)):
        (opened,) = read(stack_of(small))
        assert opened.model_dump(mode="json", exclude_unset=True) == written
    small.ok("report")


@pytest.fixture
def released(project):
    shutil.copytree(Path(__file__).with_name("released"), project.folder, dirs_exist_ok=True)
    return project


def test_each_released_format_opens_whole(released):
    stack, from_source = read_matrix(released.folder / "matrix.yaml").stacks
    opened = {
        "images/*cu130/lock.json": current_lock(stack),
        "images/*cpu/lock.json": current_lock(from_source),
        "results/*/build-*": builds_of(stack)[0],
        "results/*/sm75-*": cells_of(stack)[0],
        "results/*/release-*": releases_of(stack)[-1],
    }
    for pattern, record in opened.items():
        (path,) = released.folder.glob(pattern)
        assert record.model_dump(mode="json", exclude_unset=True) == json.loads(path.read_text())


def test_released_results_are_still_shown_and_prove_no_other_image(released):
    (row,) = released.ok("report", "sm75", "--json").json["stacks"]
    (cell,) = row["cells"]
    assert (row["release"], cell["outcome"], cell["proven"]) == ("released", "pass", "compile")
    assert (row["standing"], row["reasons"][0][:21]) == ("unproven", "an earlier Smokehouse")
