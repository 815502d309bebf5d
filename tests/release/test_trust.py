"""Signatures and scans, with the real cosign, the real Grype and a real registry."""

import base64
import hashlib
import json
import socket
import subprocess
from datetime import timedelta

import pytest

from smokehouse.errors import Unavailable
from smokehouse.image.inventory import wheel_licenses
from smokehouse.lock.dates import today
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.schema import Sign, Vulnerabilities
from smokehouse.release.scan import scan
from smokehouse.release.statements import sbom_of
from smokehouse.results.builds import builds_of
from smokehouse.tools.cosign import Cosign

from fixtures.advisories import install_database
from fixtures.evidence import add_build, stack_of
from fixtures.project import fetched


def result_of(gate, target):
    return max(
        gate.project.results.glob(f"{target}-*.json"), key=lambda path: path.stat().st_mtime_ns
    )


@pytest.mark.long
def test_only_signed_results_count_and_verify_refuses_any_mismatch(
    guarded_gate, new_key, guarded_registry, monkeypatch
):
    gate, project, key = guarded_gate, guarded_gate.project, new_key()
    project.top["sign"] = {"key": str(key)}
    gate.build()
    gate.prove("sm75")
    gate.prove("sm80", outcomes={"forward": "not-run"})
    forged = result_of(gate, "sm80")
    forged.write_text(forged.read_text().replace('"not-run"', '"pass"'))
    gate.refuses("Results that are not signed do not count")
    with monkeypatch.context() as patch:
        other_key = new_key("other")
        assert "is not the private half" in project.run("smoke").err
        gate.prove("sm80")
        patch.delenv("SMOKEHOUSE_SIGNING_KEY")
        gate.refuses("Results that are not signed do not count")
    monkeypatch.setenv("SMOKEHOUSE_SIGNING_KEY", str(key.with_suffix(".key")))
    gate.prove("sm80")
    assert (release := gate.release()[1])["status"] == "released", release["reasons"]
    assert b"PRIVATE KEY" not in project.everything_written()

    repository = gate.release("--dry-run")[1]["repository"]
    image = f"{repository}:small"
    answer = project.ok("verify", image, f"--key={key}", "--json").json
    assert (answer["tag"], answer["lock"]) == (
        gate.tag,
        f"sha256:{current_lock(stack_of(project)).checksum}",
    )
    assert answer["targets"]["sm75"]["real"]["name"] == "Card"
    plain = ["cosign", "verify-attestation", f"--key={key}", "--insecure-ignore-tlog"]
    subprocess.run([*plain, "--type=slsaprovenance1", image], check=True, capture_output=True)
    assert project.run("verify", image, f"--key={other_key}").code == 1
    assert project.run("verify", image).code == 2
    for guarded_registry.refused in (429, 503):  # Neither says anything of a signature.
        assert project.run("verify", image, f"--key={key}").code == 3
    guarded_registry.refused = None

    signed = gate.registry.manifest("small")
    gate.registry.put_manifest("changed", signed._replace(data=signed.data + b" "))
    gate.registry.put_manifest(f"another-20260101-{'0' * 12}", signed)
    for tag, words in (
        ("changed", "is not a release signed by"),
        (f"another-20260101-{'0' * 12}", "names the release"),
    ):
        run = project.run("verify", f"{repository}:{tag}", f"--key={key}")
        assert (run.code, words in run.err) == (1, True)
    digits = gate.config_digest.removeprefix("sha256:")
    blob = next(guarded_registry.folder.glob(f"data/**/{digits[:2]}/{digits}/data"))
    sound = blob.read_bytes()
    blob.write_bytes(sound.replace(b"Env", b"env"))
    run = project.run("verify", image, f"--key={key}")
    blob.write_bytes(sound)  # Other tests' images may have the same.
    assert (run.code, "has other bytes" in run.err) == (1, True)


def test_the_public_log_is_given_a_digest_and_nothing_of_the_release(
    guarded_gate, new_key, monkeypatch
):
    """A key stands in for the workflow's identity, which only Sigstore's servers can certify."""
    gate, key, attested, attest = guarded_gate, new_key(), [], Cosign.attest
    monkeypatch.setattr(Cosign, "uses_public_log", True)
    monkeypatch.setattr(
        Cosign, "attest", lambda *given: attested.append(given[3]) or attest(*given)
    )
    gate.project.top["sign"] = {"key": str(key)}
    gate.build(targets=["sm80"])
    gate.prove("sm80")
    image = f"{gate.release()[1]['repository']}:small"
    assert [list(each) for each in attested] == [["artifact"]]
    answer = gate.project.ok("verify", image, f"--key={key}", "--json").json
    assert (answer["tag"], answer["targets"]["sm80"]["proven"]) == (gate.tag, "forward")


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def test_a_signature_cannot_bring_its_own_key(new_key, tmp_path):
    """cosign prefers the key in a bundle of its older format to the one that it is given."""
    ours, theirs = new_key(), new_key("theirs")
    (file := tmp_path / "result.json").write_text("{}")
    Cosign(Sign(key=str(theirs))).sign_file(file, bundle := tmp_path / "bundle")
    assert Cosign(Sign(key=str(theirs))).has_signed_file(file, bundle)
    signature = json.loads(bundle.read_text())["messageSignature"]["signature"]
    older = {"base64Signature": signature, "cert": encoded(theirs.read_text())}
    for content in (older, json.loads(bundle.read_text()) | older):
        bundle.write_text(json.dumps(content))
        assert not Cosign(Sign(key=str(ours))).has_signed_file(file, bundle)


def test_a_statement_counts_only_as_the_signer_made_it(new_key, tmp_path):
    ours, theirs = new_key(), new_key("theirs")
    (file := tmp_path / "image").write_text("{}")
    digest = f"sha256:{hashlib.sha256(b'{}').hexdigest()}"
    attest = ["cosign", "attest-blob", f"--key={theirs.with_suffix('.key')}", "--type=urn:a"]
    attest += ["--use-signing-config=false", "--tlog-upload=false", f"--predicate={file}"]
    subprocess.run([*attest, f"--bundle={tmp_path}/bundle", file], check=True, capture_output=True)
    bundle = json.loads((tmp_path / "bundle").read_text())

    def read(key, content):
        return Cosign(Sign(key=str(key))).statement_in(json.dumps(content).encode(), digest)

    statement = read(theirs, bundle)
    assert statement["predicateType"] == "urn:a"
    older = {"base64Signature": encoded(json.dumps(bundle["dsseEnvelope"]))}
    assert read(ours, bundle | older | {"cert": encoded(theirs.read_text())}) is None
    # With both formats in one file, cosign would check one statement and we would read the other.
    changed = {"payload": encoded(json.dumps(statement | {"predicate": {"proven": "all"}}))}
    assert read(theirs, older | {"dsseEnvelope": changed}) is None


def test_a_service_that_is_down_is_no_bad_signature(tools, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("VAULT_ADDR", f"http://127.0.0.1:{listener.getsockname()[1]}")
    monkeypatch.setenv("VAULT_TOKEN", "a")
    monkeypatch.setenv("VAULT_MAX_RETRIES", "0")
    (tmp_path / "file").write_text("{}")
    with pytest.raises(Unavailable, match="public-key"):
        Cosign(Sign(key="hashivault://ours")).has_signed_file(tmp_path / "file", tmp_path / "file")


def test_a_cosign_that_is_too_old_is_no_bad_signature(tmp_path, monkeypatch):
    (tmp_path / "cosign").write_text("""#!/bin/sh\necho '{"gitVersion": "v2.4.1"}'""")
    (tmp_path / "cosign").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    (key := tmp_path / "cosign.pub").write_text("-----BEGIN PUBLIC KEY-----")
    with pytest.raises(Unavailable, match="not cosign 3"):
        Cosign(Sign(key=str(key))).has_signed_file(key, key)


@pytest.mark.parametrize("entry", [{"logIndex": "7"}, {"logIndex": "7", "integratedTime": "1"}])
def test_an_entry_of_rekor_2_is_dated_by_its_timestamp(tools, tmp_path, monkeypatch, entry):
    """cosign 3.0.4 refuses Sigstore's own sample of such a bundle without this flag."""
    asked = []
    monkeypatch.setattr(Cosign, "_run", lambda _, *arguments: asked.extend(arguments))
    (bundle := tmp_path / "bundle").write_text(
        json.dumps({"verificationMaterial": {"tlogEntries": [entry]}})
    )
    Cosign(Sign(identity="https://example.com/ci")).has_signed_file(bundle, bundle)
    assert ("--use-signed-timestamps" in asked) == ("integratedTime" not in entry)


def test_the_kernel_s_advisories_do_not_block_and_no_variable_hides_a_real_one(
    tools, small, tmp_path, monkeypatch
):
    small.locked()
    stack = stack_of(small)
    packages = {"linux-libc-dev": "6.12.1-1", "libc6": "2.41-1"}
    sources = {"linux-libc-dev": "linux", "libc6": "glibc"}
    add_build(
        stack, "sha256:" + "0" * 64, os_packages=packages, os_sources=sources, os_release="13"
    )
    advisories = [
        (f"CVE-2026-{n}", "high", "deb", name, "7") for n, name in enumerate(sources.values())
    ]
    install_database(tmp_path / "db", *advisories)
    monkeypatch.setenv("GRYPE_ONLY_NOTFIXED", "true")
    found = scan(sbom_of(current_lock(stack), builds_of(stack)[0]), Vulnerabilities())
    assert [line.partition(" 2.")[0] for line in found.blocking] == ["CVE-2026-1 (high) in libc6"]


def test_a_failure_stands_though_its_signature_is_gone(guarded_gate, new_key):
    gate = guarded_gate
    gate.project.top["sign"] = {"key": str(new_key())}
    gate.build(targets=["sm80"])
    gate.prove("sm80", outcomes={"serving": "fail"})
    next(gate.project.results.glob("sm80-*.sigstore")).unlink()
    gate.refuses("serving failed", code=1)
    next(gate.project.results.glob("build-*.sigstore")).unlink()
    gate.refuses("with a signed record")


def test_a_workflow_s_identity_is_its_own_file_and_branch(project, monkeypatch):
    cosign = Cosign(Sign(identity="workflow"))
    assert "id-token: write" in cosign.why_it_cannot_sign()
    for name, value in {
        "ACTIONS": "true",
        "SERVER_URL": "https://git",
        "REPOSITORY": "a/b",
        "WORKFLOW_REF": "a/b/n.yml@main",
    }.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    assert cosign.for_verifying()[0] == "--certificate-identity=https://git/a/b/n.yml@main"


@pytest.mark.parametrize(
    ("top", "words"),
    [
        ({"sign": None}, "`sign` is empty"),
        ({"sign": {"key": "a", "identity": "b"}}, "give one of the two"),
        ({"sign": {"keys": "a"}}, "did you mean `key`"),
        ({"vulnerabilities": {"severity": "hihg"}}, "did you mean `high`"),
        ({"vulnerabilities": {"waive": [{"id": "a", "reason": "b"}]}}, "`until` is missing"),
    ],
)
def test_a_safeguard_that_is_written_wrongly_is_refused(project, top, words):
    project.top = top
    project.write()
    run = project.run("list")
    assert (run.code, words in run.err) == (2, True)


@pytest.mark.long
def test_a_vulnerability_blocks_until_it_is_waived_and_again_once_that_ends(
    guarded_gate, tools, tmp_path
):
    gate, project = guarded_gate, guarded_gate.project

    def policy(**settings):
        project.top["vulnerabilities"] = {"severity": "High", **settings}
        project.write(python="3.11")

    gate.build()
    system = {
        "os_packages": {"libc6": "2.41-1"},
        "os_sources": {"libc6": "glibc"},
        "os_release": "13",
    }
    gate.prove()
    policy()
    gate.refuses("the scan could not run")
    mild = ("GHSA-mild", "medium", "python", "torch", "3")
    install_database(tmp_path / "db", mild)
    gate.refuses("its own packages were not scanned")
    policy(**{"skip-base": "its makers scan it"})
    assert "its makers scan it" in gate.release("--dry-run")[1]["notes"][-1]
    policy()
    add_build(stack_of(project), gate.digest, gate.config_digest, **system)
    install_database(tmp_path / "db", mild, days_old=6)
    gate.refuses("too old")
    install_database(tmp_path / "db", mild, ("GHSA-bad", "high", "python", "vllm", "1.1"))
    gate.refuses("GHSA-bad (high) in vllm 1.0. It is fixed in 1.1.", code=1)
    assert project.ok("report", "--json").json["stacks"][0]["standing"] == "blocked"
    waiver = {"id": "ghsa-bad", "reason": "not reachable"}
    policy(waive=[waiver | {"until": str(today() - timedelta(days=1))}])
    gate.refuses("Its waiver ended on", code=1)
    policy(waive=[waiver | {"until": str(today())}])
    code, release = gate.release()
    assert (code, "is waived until" in release["notes"][-1]) == (0, True)

    install_database(tmp_path / "db", ("CVE-2026-1", "critical", "deb", "glibc", "2.41-2"))
    run = project.run("nightly", "scan", "--json")
    assert (run.code, run.json["scans"][0]["blocking"][0][:34]) == (
        1,
        "CVE-2026-1 (critical) in libc6 2.4",
    )


def test_a_wheel_s_licence_is_read_however_it_is_stated(small, publish):
    stated = {
        "a": "License-Expression: MIT OR Apache-2.0\n",
        "b": f"License: {'Permission is granted. ' * 9}\nClassifier: License :: OSI Approved :: BSD License\n",
        "c": "License: UNKNOWN\n",
    }
    for name, metadata in stated.items():
        publish(name, "1", metadata=metadata)
    small.locked(packages=list(stated))
    fetched(small)
    licenses = wheel_licenses(current_lock(stack_of(small)).wheels)
    assert licenses == {"pypi/a": ["MIT OR Apache-2.0"], "pypi/b": ["BSD License"]}
