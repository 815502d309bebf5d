"""A private authority, tokens with scopes, immutable tags and cut uploads, before a real registry."""

import json
import os
from contextlib import closing

import pytest

from smokehouse.errors import Unavailable
from smokehouse.oci.layout import write_image
from smokehouse.oci.registry import Manifest, Repository
from smokehouse.reference import parse_reference

from fixtures.gate import Gate
from fixtures.registry import StrictRegistry


@pytest.fixture
def strict(guarded_registry, project, log_in, tmp_path, monkeypatch):
    (tmp_path / "strict").mkdir()
    with closing(StrictRegistry(tmp_path / "strict")) as registry:
        log_in(registry.host)
        registry.certificate = tmp_path / f"docker/certs.d/{registry.host}/ca.crt"
        registry.certificate.parent.mkdir(parents=True)
        registry.authority.cert_pem.write_to_path(registry.certificate)
        monkeypatch.setenv("SMOKEHOUSE_REGISTRY", f"{registry.host}/team/vllm")
        yield registry


def client():
    return Repository(parse_reference(os.environ["SMOKEHOUSE_REGISTRY"]))


def test_docker_s_authority_is_trusted_and_its_absence_is_named(strict):
    assert client().tags() == []
    strict.certificate.unlink()
    with pytest.raises(Unavailable, match=f"certs.d/{strict.host}/ca.crt"):
        client().tags()


def test_a_refusal_has_the_registry_s_own_words(strict, log_in):
    log_in("elsewhere")
    with pytest.raises(Unavailable, match="DENIED: write_package"):
        client().check_push()


def test_a_cut_push_goes_on_and_sends_nothing_twice(strict, tmp_path, monkeypatch):
    (blob := tmp_path / "layer").write_bytes(data := os.urandom(200_000))
    digest = Manifest(data, "").digest
    layer = {
        "mediaType": "application/vnd.oci.image.layer.v1.tar",
        "digest": digest,
        "size": len(data),
    }
    image = write_image(tmp_path / "layout", {}, [layer], {digest: blob})
    strict.cuts = 2
    with pytest.raises(Unavailable):
        client().push(image, "staging", lambda _: None)
    monkeypatch.setenv("UV_HTTP_RETRIES", "1")
    assert (client().push(image, "staging", lambda _: None), strict.uploads) == (len(data), 4)
    assert client().push(image, "staging", lambda _: None) == 0  # which writes no tag again


@pytest.mark.slow
def test_immutable_tags_allow_a_release_and_say_which_must_move(strict, small):
    gate = Gate(small, os.environ["SMOKEHOUSE_REGISTRY"])
    gate.build()
    gate.prove()
    assert [gate.release()[1]["status"] for _ in range(2)] == ["released", "unchanged"]
    gate.build(env={"NEW": "1"})
    gate.prove()
    assert "exempt the stack's own tag" in gate.release()[1]["reasons"][1]


def test_the_record_of_a_build_outlives_a_push_that_fails(buildable, strict, log_in):
    log_in("elsewhere")
    assert buildable.run("build", "--push").code == 3
    (record,) = (json.loads(path.read_text()) for path in buildable.results.glob("build-*"))
    assert ("repository" in record, record["digest"][:7]) == (False, "sha256:")
