"""Releases, in a real registry that asks for a password."""

import json
import os
import re
import shutil
from datetime import UTC, datetime
from functools import partial

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from smokehouse.results.cells import Hardware

from fixtures.gate import OTHER
from fixtures.registry import PASSWORD


@pytest.fixture
def gate(guarded_gate):
    return guarded_gate


def test_a_release_has_its_tags_its_bill_and_its_evidence_and_can_run_twice(buildable, gate):
    gate.really_build()
    gate.prove("sm75")
    gate.prove("sm80", hardware=Hardware(name="Card", driver="580.65.06"))
    assert (gate.release("--dry-run")[1]["status"], gate.tags()) == ("would-release", {})
    code, release = gate.release()
    tags = gate.tags()
    assert (code, release["status"], tags.keys()) == (
        0,
        "released",
        {buildable.name, gate.tag, f"{gate.tag}.evidence"},
    )
    assert tags[buildable.name] == tags[gate.tag] == gate.digest
    assert [note.split()[0] for note in release["notes"]] == ["built", "built", "sm80:"]
    assert "from driver 580.65.06, and the stack allows the older 525.60.13" in release["notes"][2]

    manifest = json.loads(gate.registry.manifest(f"{gate.tag}.evidence").data)
    assert manifest["subject"]["digest"] == gate.digest
    (referrer,) = json.loads(gate.registry.manifest(gate.digest.replace(":", "-")).data)[
        "manifests"
    ]
    assert referrer["digest"] == tags[f"{gate.tag}.evidence"]  # This registry has no API for them.
    bill, evidence = (
        gate.registry._call("GET", f"blobs/{layer['digest']}").text for layer in manifest["layers"]
    )
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(bill) is None
    purls = " ".join(component.get("purl", "") for component in json.loads(bill)["components"])
    assert (
        "pkg:pypi/vllm@1.0 " in purls,
        "pkg:deb/debian/g%2B%2B@" in purls,
        "distro=debian-13" in purls,
    ) == (True,) * 3
    by_name = {component["name"]: component for component in json.loads(bill)["components"]}
    assert "upstream=glibc" in by_name["libc6"]["purl"]
    assert (len(json.loads(evidence)["cells"]), json.loads(evidence)["notes"]) == (
        2,
        release["notes"],
    )
    assert PASSWORD not in evidence + gate.project.everything_written().decode()
    assert (gate.release()[1]["status"], gate.tags()) == ("unchanged", tags)


def edit(gate, old, new):
    for path in gate.project.results.glob("*.json"):
        path.write_text(path.read_text().replace(old, new))


def test_the_image_itself_must_agree_with_its_record(gate):

    gate.build()
    first = gate.digest
    gate.build(packages=["xformers"])  # another lock
    gate.prove()
    for path in gate.project.results.glob("build-*"):
        if first in path.read_text():
            path.unlink()
    edit(gate, gate.digest, first)
    gate.refuses("was not built from this stack's lock")
    edit(gate, first, OTHER)
    gate.refuses("does not hold")
    edit(gate, OTHER, gate.digest)
    gate.registry.put_manifest(gate.tag, gate.registry.manifest(first))
    gate.refuses("is never moved")


def test_a_refusal_names_the_step_that_is_next(gate):
    def reasons():
        return " ".join(gate.release()[1]["reasons"])

    gate.build()
    assert ("smokehouse smoke small" in reasons(), "lower it" in reasons()) == (True, False)
    gate.prove(outcomes={"forward": "not-run"}, virtual=True)
    assert ("smokehouse smoke" in reasons(), "lower it" in reasons()) == (False, True)
    edit(gate, gate.digest, OTHER)
    assert reasons().partition(". ")[2].startswith("Run `smokehouse build small --push`")


def test_a_base_that_is_named_by_a_tag_is_refused(buildable, gate):
    by_tag = os.environ["SMOKEHOUSE_BASE"].partition("@")[0]
    gate.really_build(f"--base={by_tag}")
    gate.prove()
    gate.refuses("is not named by digest")
    edit(gate, f'"{by_tag}"', f'"{by_tag}@{OTHER}"')
    gate.refuses("was not named by digest")


def test_a_rollback_stays_until_it_is_undone(gate):
    gate.build()
    gate.prove()
    gate.release()
    first, first_tag = gate.digest, gate.tag
    gate.build(env={"NEW": "1"})
    gate.prove()
    gate.release()
    assert gate.release("--to", first_tag, "--dry-run")[1]["status"] == "would-release"
    assert gate.tags()["small"] == gate.digest
    assert (gate.release("--to", first_tag)[1]["status"], gate.tags()["small"]) == (
        "rolled-back",
        first,
    )
    gate.refuses("was rolled back")
    assert gate.release("--to", first_tag)[1]["status"] == "unchanged"

    unproven = f"small-20200101-{first[7:19]}"
    gate.registry.put_manifest(unproven, gate.registry.manifest(first))
    for tag in (
        unproven,
        "small",
        f"staging-small-{first[7:19]}",
        "small-20200101-" + "0" * 12,
        "",
    ):
        assert gate.project.run("release", "--to", tag).code == 2
    gate.release("--to", gate.tag)
    assert (gate.tags()["small"], gate.release()[1]["status"]) == (gate.digest, "unchanged")


@pytest.mark.slow
def test_a_registry_that_dies_at_any_request_leaves_nothing_unreported(gate, guarded_registry):
    gate.build()
    gate.prove()
    seen = set()
    allowed = 0
    while True:  # Each try gets one request further, and starts over once a tag was written.
        guarded_registry.requests_left = allowed
        code, release = gate.release()
        guarded_registry.requests_left = None
        tags = gate.tags()
        assert "small" not in tags or {gate.tag, f"{gate.tag}.evidence"} <= tags.keys()
        if code == 0:
            break
        assert (code, release["status"]) == (3, "interrupted")
        assert "Run the same command again" in release["reasons"][1]
        assert "was interrupted" in gate.project.run("report").out
        if "small" in tags and "small" not in seen:
            assert "may or may not have moved" in release["reasons"][1]
        allowed = 0 if tags.keys() - seen else allowed + 1
        seen |= tags.keys()
    assert (code, tags["small"], len(seen)) == (0, gate.digest, 3)


def test_a_candidate_passed_all_that_could_run_and_never_gets_the_release_s_tag(gate):
    no_card = {"virtual": True, "outcomes": {"forward": "not-run"}}
    gate.build()
    gate.prove("sm75", **no_card)
    assert gate.release()[1]["candidate"] is None  # Nothing has run for sm80.
    gate.prove("sm80", virtual=True, outcomes={"launch": None, "forward": "not-run"})
    assert gate.release()[1]["candidate"] is None  # Its launch could have run.
    gate.prove("sm80", **no_card)
    code, release = gate.release()
    assert (code, release["status"], release["candidate"]) == (3, "refused", "small-candidate")
    assert (gate.registry.digest_of("small-candidate"), gate.tags()) == (gate.digest, {})
    assert [reason[:33] for reason in release["reasons"]] == ["sm75, sm80: forward is required, "]
    assert gate.release("--allow-candidates")[0] == 0
    gate.prove("sm80", virtual=True, outcomes={"launch-serving": "fail"})
    code, release = gate.release("--allow-candidates")
    assert (code, release["candidate"]) == (1, None)


def test_a_failure_outlives_the_results_and_is_stored_once(gate):
    gate.build()
    for _ in range(2):
        gate.prove("sm80", outcomes={"serving": "fail"})
        gate.refuses("serving failed on gpu-1", code=1)
    shutil.rmtree(gate.project.results)
    gate.build()
    gate.prove()
    gate.refuses("serving failed on gpu-1", code=1)
    gate.refuses("serving failed on gpu-1", code=1)
    assert len([tag for tag in gate.registry.tags() if ".failure-" in tag]) == 1


@pytest.mark.parametrize("hidden", [".failure-", "/tags/list"])
def test_a_registrys_404_does_not_forget_a_failure(gate, guarded_registry, hidden):
    gate.build()
    gate.prove("sm80", outcomes={"serving": "fail"})
    gate.release()
    shutil.rmtree(gate.project.results)
    gate.build()
    gate.prove()
    guarded_registry.hidden = hidden
    code, release = gate.release()
    assert (code, release["status"]) == (3, "interrupted")


def test_a_crash_that_may_be_ours_earns_no_candidate(gate):
    outcomes = {"forward": "not-run", "launch-serving": "not-run"}
    gate.build()
    gate.prove(virtual=True, outcomes=outcomes, fields={"launch-serving": {"unfinished": True}})
    gate.prove(virtual=True, outcomes=outcomes)
    assert gate.release()[1]["candidate"] is None


def test_production_is_visible_before_and_after_a_rollback(gate, monkeypatch):
    def status():
        return gate.project.ok("status", "--json").json["stacks"][0]

    def reported():
        (row,) = gate.project.run("report", "--json").json["stacks"]
        return row["standing"], re.search(r":(small[\w-]+)@", row["live"])[1]

    tags, long_ago = [], datetime(2020, 1, 1, tzinfo=UTC)
    for hour in range(3):
        gate.build(env={f"NEW_{hour}": "1"})
        gate.prove()
        monkeypatch.setattr(
            "smokehouse.release.statements.now", partial(long_ago.replace, hour=hour)
        )
        gate.release()
        tags.append(gate.tag)
    live = status()["live"]
    assert (live["tag"], live["since"][:13], live["versions"]["vllm"]) == (
        tags[2],
        "2020-01-01T02",
        "1.0",
    )
    assert (live["targets"]["sm80"]["proven"], reported()) == ("forward", ("released", tags[2]))

    assert gate.release("--to", "previous")[1]["tag"] == tags[1]
    assert status()["live"]["since"] > "2020-01-02"
    assert [(each["tag"], each["withdrawn"]) for each in status()["releases"]] == [
        (tags[2], True), (tags[1], False), (tags[0], False)
    ]  # fmt: skip
    assert reported() == ("withdrawn", tags[1])
    gate.refuses("was rolled back")
    assert reported() == ("withdrawn", tags[1])
    (night,) = gate.project.run("report", "--json").json["stacks"][0]["nights"]
    assert night["ending"] == "refused"
    matrix = gate.project.folder / "matrix.yaml"
    matrix.write_text((withdrawn := matrix.read_text()).replace("NEW_2", "NEW_3"))
    gate.project.ok("lock")
    gate.refuses("smokehouse build")
    matrix.write_text(withdrawn)
    gate.project.ok("lock")
    assert reported() == ("withdrawn", tags[1])
    gate.project.write(packages=["another"])  # which makes the lock stale
    assert reported() == ("unknown", tags[1])

    assert gate.release("--to", "previous")[1]["tag"] == tags[0]
    assert "no earlier release" in gate.project.run("release", "--to", "previous").err
    foreign = gate.registry.manifest(tags[0])
    gate.registry.put_manifest("small", foreign._replace(data=foreign.data + b" "))
    run = gate.project.run("status")
    assert (run.code, "which is no release" in run.out) == (1, True)


def test_a_rolled_back_image_does_not_return_under_another_digest(gate):
    gate.build()
    gate.prove()
    gate.release()
    first = gate.tag
    gate.build(env={"NEW": "1"})
    gate.prove()
    gate.release()
    gate.release("--to", first)
    old = gate.registry.manifest(gate.digest)
    twin = old._replace(data=old.data + b" ")
    gate.registry.put_manifest("staging-twin", twin)
    edit(gate, gate.digest, twin.digest)
    gate.refuses("was rolled back")


def test_the_report_knows_what_changed_since_the_last_release(gate, publish):
    for version in "12":
        publish("helper", version)
    gate.build(packages=["helper==1"])
    gate.prove()
    gate.release()
    gate.build(packages=["helper==2"])
    for standing in ("unproven", "released"):
        (row,) = gate.project.ok("report", "--json").json["stacks"]
        assert (row["standing"], row["changes"]) == (standing, ["helper 1 → 2"])
        gate.prove()
        gate.release()
