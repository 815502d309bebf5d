"""An entry with cards of both x86-64 and Arm hosts, from its locks to a rollback."""

import json

import pytest
import yaml

from smokehouse.matrix.read import read_matrix

from fixtures.evidence import add_build, add_result, push_image


class Both:
    def __init__(self, gate):
        self.gate, self.project, self.digests = gate, gate.project, {}

    def build(self, **settings):
        self.project.locked(python="3.11", vllm="2.0", targets=["h100", "gh200"], **settings)
        self.stacks = {s.arch: s for s in read_matrix(self.project.folder / "matrix.yaml").stacks}
        for arch, stack in self.stacks.items():
            self.digests[arch], config_digest = push_image(stack, self.gate.registry)
            add_build(stack, self.digests[arch], config_digest)

    def prove(self, *arches, **changes):
        for arch in arches or self.stacks:
            add_result(self.stacks[arch], "sm90", self.digests[arch], **changes)

    def served(self):
        images = self.gate.registry.images_at("small")
        return {arch: image.digest for arch, image in images.items()}

    def standings(self):
        rows = self.project.run("report", "--json").json["stacks"]
        return [(row["stack"], row["standing"]) for row in rows]


@pytest.fixture
def both(guarded_gate, publish):
    publish("vllm", "2.0")
    return Both(guarded_gate)


def test_the_tag_moves_only_when_each_image_has_its_own_evidence(both):
    both.build()
    both.prove("x86_64")
    add_result(both.stacks["aarch64"], "sm90", both.digests["x86_64"])  # the other image's
    both.gate.refuses("aarch64, sm90: forward is required")
    assert both.standings() == [("small", "unproven"), ("small-arm64", "unproven")]

    both.prove("aarch64", emulated=True)
    code, release = both.gate.release()
    assert (code, both.served()) == (0, both.digests)
    assert "aarch64, sm90: it was probed under an emulator of aarch64." in release["notes"]
    assert both.standings() == [("small", "released"), ("small-arm64", "released")]
    assert both.gate.release()[1]["status"] == "unchanged"
    (status,) = both.project.ok("status", "--json").json["stacks"]
    assert [image["arch"] for image in status["live"]["images"]] == ["x86_64", "aarch64"]
    for row in both.project.run("report", "--json").json["stacks"]:
        assert row["live"].endswith(f"{release['tag']}@{release['digest']}")
    listing = json.loads(both.gate.registry.manifest("small").data)
    assert [each["platform"]["architecture"] for each in listing["manifests"]] == ["amd64", "arm64"]


def test_a_rollback_moves_both_images(both):
    both.build()
    both.prove()
    both.gate.release()
    first = dict(both.digests)
    both.build(env={"NEW": "1"})
    both.prove()
    both.gate.release()
    assert both.served() == both.digests != first
    tags = sorted(tag for tag in both.gate.tags() if "." not in tag and tag != "small")
    earlier = next(
        tag for tag in tags if both.gate.registry.digest_of(tag) != both.gate.tags()["small"]
    )
    assert (both.gate.release("--to", earlier)[1]["status"], both.served()) == (
        "rolled-back",
        first,
    )
    assert both.standings() == [("small", "withdrawn"), ("small-arm64", "withdrawn")]
    both.gate.refuses("was rolled back")


def test_a_deployment_goes_to_nodes_of_its_card_s_processor(both, monkeypatch):
    monkeypatch.setattr("smokehouse.release.models.CurrentModel.objection", lambda *_: None)
    both.build(models={"chat": {"path": "chat", "targets": ["gh200"]}})
    both.prove()
    both.gate.release()
    deployment, _ = yaml.safe_load_all(both.project.ok("deploy", "small", "chat", "gh200").out)
    assert deployment["spec"]["template"]["spec"]["nodeSelector"]["kubernetes.io/arch"] == "arm64"
    assert "has no model `chat`" in both.project.run("deploy", "small", "chat", "h100").err


@pytest.mark.slow
def test_verify_takes_the_signed_list_and_no_other(both, new_key):
    key = new_key()
    both.project.top["sign"] = {"key": str(key)}
    both.build()
    both.prove()
    repository = both.gate.release()[1]["repository"]
    answer = both.project.ok("verify", f"{repository}:small", f"--key={key}", "--json").json
    assert [image["arch"] for image in answer["images"]] == ["x86_64", "aarch64"]
    signed = both.gate.registry.manifest("small")
    swapped = signed.data.replace(b"amd64", b"other").replace(b"arm64", b"amd64")
    both.gate.registry.put_manifest("small", signed._replace(data=swapped))
    assert both.project.run("verify", f"{repository}:small", f"--key={key}").code == 1
