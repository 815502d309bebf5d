"""A card beside its virtual twin. The "real" card is a stand-in driver that runs no kernel."""

import pytest

from smokehouse.results.cells import Check
from smokehouse.run.protocol import Known
from smokehouse.run.runners import Probed
from smokehouse.smoke.calibrate import compare

from fixtures import small_stack
from fixtures.shipped import PACKAGES
from fixtures.wheels import make_wheel


def probed(rung, answers, outcomes):
    checks = [Check(rung=rung, name=n, outcome=o, detail="why") for n, o in outcomes.items()]
    return Probed(checks, Known(answers=answers))


def test_only_two_equal_answers_agree():
    real = probed(
        "forward",
        {"same": "0", "differs": "1", "only real": "0"},
        {"hardware": "pass", "a": "pass", "b": "fail", "c": "pass", "d": "not-run", "e": "fail"},
    )
    virtual = probed(
        "launch",
        {"same": "0", "differs": "2"},
        {"launch-a": "pass", "launch-b": "pass", "launch-d": "not-run", "launch-e": "fail"},
    )
    assert {each.subject: each.outcome for each in compare(real, virtual)} == {
        **dict.fromkeys(("same", "a", "e"), "pass"),
        **dict.fromkeys(("differs", "b"), "fail"),
        **dict.fromkeys(("only real", "c", "d"), "not-run"),
    }


def test_it_takes_one_cell(small):
    small.locked(targets=["sm75", "sm80"])
    run = small.run("calibrate")
    assert (run.code, "of one GPU cell" in run.err) == (2, True)


@pytest.mark.long
@pytest.mark.slow
def test_a_card_that_refuses_what_its_twin_accepts_is_listed(
    engine, installer, index, shared_layers, launchable, tmp_path
):
    driver = {"card/libcuda.so.1": small_stack.driver(75)}
    index.add(installer, make_wheel(tmp_path / "card", "card", "1.0", driver, tag=small_stack.TAG))
    env = {"LD_LIBRARY_PATH": f"{PACKAGES}/card"}
    project = launchable(python="3.11", packages=["card"], env=env)
    project.ok("build")

    run = project.run("calibrate", "sm80")
    assert (run.code, "needs a GPU of sm80" in run.err) == (3, True)

    run = project.run("calibrate", "sm75", "--json")
    assert (run.code, run.json["virtual_card"], run.json["driver"]) == (1, "Tesla T4", "580.65.06")
    sides = {each["subject"]: (each["real"], each["virtual"]) for each in run.json["comparisons"]}
    assert sides["llama-default-float16"] == ("fail", "pass")
    assert sides["program"] == (None, None)  # This stack has no nvcc.
    assert not list(project.results.glob("sm75-*"))
