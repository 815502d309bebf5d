"""The registry client's Bearer login, and its reading of a list of images. No engine is needed."""

import base64
import json
from contextlib import closing

import pytest

from smokehouse.errors import Unavailable
from smokehouse.oci.layout import MANIFEST_TYPE
from smokehouse.oci.registry import Manifest, Repository
from smokehouse.reference import parse_reference
from smokehouse.smoke.record import image_under_test

from fixtures.evidence import stack_of
from fixtures.token_registry import REFRESH_TOKEN, TokenRegistry

CONFIG = "sha256:" + "c" * 64
IMAGE = Manifest(json.dumps({"config": {"digest": CONFIG}}).encode(), MANIFEST_TYPE)


@pytest.fixture
def client(token_registry, log_in):
    return lambda: Repository(parse_reference(f"{token_registry.host}/team/vllm"))


@pytest.mark.parametrize("token_key", ["token", "access_token"])
@pytest.mark.parametrize(
    "login", [{}, {"identitytoken": REFRESH_TOKEN}], ids=["password", "identity token"]
)
def test_it_logs_in_once_for_each_scope(token_registry, client, log_in, login, token_key):
    log_in(token_registry.host, **login)
    token_registry.token_key = token_key
    repository = client()
    assert repository.manifest("new") is None
    repository.put_manifest("new", IMAGE)
    assert (repository.digest_of("new"), repository.tags()) == (IMAGE.digest, ["new"])
    assert token_registry.logins == ["repository:team/vllm:pull", "repository:team/vllm:pull,push"]


def test_a_token_that_has_expired_is_renewed(token_registry, client, log_in):
    log_in(token_registry.host)
    repository = client()
    repository.put_manifest("new", IMAGE)
    token_registry.tokens.clear()
    assert repository.digest_of("new") == IMAGE.digest


def test_with_no_login_it_can_read_and_is_told_how_to_write(token_registry, client):
    assert client().tags() == []
    with pytest.raises(Unavailable, match=f"docker login {token_registry.host}"):
        client().put_manifest("new", IMAGE)


def test_a_wrong_password_is_tried_once_and_not_repeated(token_registry, client, log_in):
    log_in(token_registry.host, auth=base64.b64encode(b"me:hunter2").decode())
    with pytest.raises(Unavailable, match="docker login") as refusal:
        client().tags()
    assert ("hunter2" in str(refusal.value), len(token_registry.logins)) == (False, 1)


def test_the_token_does_not_follow_an_upload_to_another_server(token_registry, client, log_in):
    log_in(token_registry.host)
    with closing(TokenRegistry()) as storage:
        token_registry.uploads_to = f"http://{storage.host}"
        assert client().put_blob(CONFIG, b"{}")
    assert storage.requests == [("/upload", None)]


def test_the_registry_gives_the_digest_that_an_engine_does_not_know(
    project, token_registry, client, log_in
):
    log_in(token_registry.host)
    entries = [
        {"digest": "sha256:" + "a" * 64, "platform": {"architecture": "arm64"}},
        {"digest": IMAGE.digest, "platform": {"architecture": "amd64"}},
    ]
    listing = Manifest(
        json.dumps({"manifests": entries}).encode(), "application/vnd.oci.image.index.v1+json"
    )
    client().put_manifest("alone", IMAGE)
    client().put_manifest("listed", listing)
    project.write()

    def digest_of(name, image_id):
        return image_under_test(
            stack_of(project), f"{token_registry.host}/team/vllm{name}", image_id
        ).digest

    assert digest_of(":alone", CONFIG) == digest_of(":listed", CONFIG) == IMAGE.digest
    assert digest_of(f"@{listing.digest}", listing.digest) == IMAGE.digest
    assert digest_of(":alone", "sha256:" + "0" * 64) is None  # The tag has moved since the pull.


def test_asking_where_a_tag_points_is_not_counted_as_a_pull(token_registry, client, log_in):
    log_in(token_registry.host)
    for _ in range(2):
        client().put_tag("new", IMAGE)
    assert (client().digest_of("new"), token_registry.pulls) == (IMAGE.digest, 0)


def test_a_limit_of_rate_is_waited_out_unless_it_is_long(token_registry, client, monkeypatch):
    monkeypatch.delenv("UV_HTTP_RETRIES", raising=False)
    monkeypatch.setattr("smokehouse.oci.registry.time.sleep", (pauses := []).append)
    token_registry.limits = [40, "no number"]
    assert (client().tags(), pauses) == ([], [40, 4])
    token_registry.limits = [3600]
    with pytest.raises(Unavailable, match="Try again in 60 minutes"):
        client().tags()


def test_a_registry_out_of_reach_is_reported_in_the_system_s_words(project, client, token_registry):
    token_registry.close()
    with pytest.raises(Unavailable, match=r"failed: \[Errno \d+\] Connection refused\n"):
        client().tags()
