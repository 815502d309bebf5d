"""The canary's search for a culprit."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smokehouse.lock.culprits import culprits, smallest

NAMES = [f"p{n:02}" for n in range(40)]


@given(st.sets(st.sampled_from(NAMES), min_size=1, max_size=3))
def test_the_smallest_set_is_found_in_few_trials(guilty):
    tried = set()

    def breaks(names):
        tried.add(frozenset(names))
        return guilty <= set(names)

    assert smallest(NAMES, breaks) == sorted(guilty)
    assert len(tried) <= 7 * len(guilty)


def test_two_causes_and_a_package_that_is_only_dragged_along():
    class Trials:
        def moved(self, versions):
            if versions.get("a", "1") == "1":
                return frozenset(versions)
            # A new `a` needs the newest `c`.
            return frozenset({*versions, "c"}) if versions.get("c", "4") == "4" else None

        def breaks(self, versions):
            now = ({"c": "4"} if versions.get("a") == "2" else {}) | versions
            is_bad = now.get("c", "1") >= "3" or now.get("d", "1") >= "2"
            return is_bad and self.moved(versions) is not None

    releases = {"a": ["1", "2"], "b": ["1", "2"], "c": ["1", "2", "3", "4"], "d": ["1", "2", "3"]}
    assert [each.pin for each in culprits(releases, Trials())] == ["c<3", "d<2"]


@pytest.mark.long
@pytest.mark.slow
def test_it_names_the_package_that_breaks_the_server_and_its_first_bad_version(
    launchable, publish, only_probes
):
    only_probes("versions", "launch-card", "launch-serving")
    for name in ("alpha", "router"):
        publish(name, "1")
    project = launchable(packages=["alpha", "router"], targets=["sm75", "sm80"])
    before = project.everything_written()
    publish("alpha", "2", day="2025-06-01")
    for version in "234":
        fault = "" if version == "2" else "import os; os.environ['FAULTS'] += ' no-health'"
        publish("router", version, day="2025-06-01", files={"router.py": "", "router.pth": fault})
    run = project.run("canary", "--only=today", "--json")
    (found,) = run.json["forecasts"]
    assert (run.code, found["line"]) == (1, 'packages: ["router<3"]'), run.err
    assert found["culprits"] == [{"packages": {"router": "3"}, "last_good": {"router": "2"}}]
    assert "launch-serving: the server answers /health with 500" in found["causes"][0]
    tried = [line for line in run.err.splitlines() if line.startswith("With ")]
    assert len(tried) == len(set(tried)) == found["trials"] - 1
    assert project.everything_written() == before
    assert (
        "serves on a virtual Tesla T4"
        in project.ok("canary", "sm75", "--only=today", "--as-of=2025-03-01").out
    )
