"""Each way of reaching an index must serve both uv's resolution and our own downloads."""

import shutil
import ssl

import pytest
import trustme

from fixtures.project import fetched
from fixtures.wheels import make_wheel


@pytest.fixture
def mirror(project, publish, new_index, monkeypatch):
    """An index that has vLLM, and that no setting names yet."""
    server = new_index()
    publish("vllm", "1.0", on=server)
    project.write()
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    return server


def locks_and_downloads(project):
    run = project.ok("lock")
    shutil.rmtree(project.folder.parent / "cache")
    assert all(path.is_file() for path in fetched(project))
    assert b"hunter2" not in project.everything_written() + (run.out + run.err).encode()
    return project.versions == {"vllm": "1.0"}


@pytest.mark.parametrize("variable", ["PIP_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX"])
def test_a_mirror_with_its_password_in_a_variable(project, mirror, monkeypatch, variable):
    mirror.login = "me:hunter2@"
    monkeypatch.setenv(variable, mirror.url.replace("://", "://me:hunter2%40@"))
    assert locks_and_downloads(project)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("project/uv.toml", '[[index]]\nurl = "{}"\ndefault = true'),
        ("pyproject.toml", '[tool.uv]\nindex-url = "{}"'),
        ("config/uv/uv.toml", '[pip]\nindex-url = "{}"'),
    ],
)
def test_a_mirror_in_uvs_settings_with_netrc(project, mirror, tmp_path, file, text):
    mirror.login = "me:hunter2"
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password hunter2")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(text.format(mirror.url))
    assert locks_and_downloads(project)


def test_a_named_indexs_password_goes_to_that_index_alone(project, mirror, index, monkeypatch):
    mirror.login = "me:hunter2"
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
    project.write(indexes={"our-wheels": {"url": mirror.url, "packages": ["vllm"]}})
    run = project.run("lock")
    assert (run.code, "credentials" in run.err) == (3, True)
    monkeypatch.setenv("UV_INDEX_OUR_WHEELS_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_OUR_WHEELS_PASSWORD", "hunter2")
    assert locks_and_downloads(project)
    assert not any(login for _, login in index.requests)


@pytest.mark.parametrize("settings", [{}, {"as_of": "none"}])
def test_a_wrong_password_is_not_printed(project, mirror, monkeypatch, settings):
    mirror.login = "me:other"
    monkeypatch.setenv("PIP_INDEX_URL", mirror.url.replace("://", "://me:hunter2@"))
    project.write(**settings)
    run = project.run("lock", "--json")
    assert run.code == 3
    assert "hunter2" not in run.out + run.err


def test_a_private_authority(project, publish, new_index, monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    server = new_index(tls=tls)
    publish("vllm", "1.0", on=server)
    project.write()
    monkeypatch.setenv("UV_DEFAULT_INDEX", server.url)
    run = project.run("lock")
    assert (run.code, "PIP_CERT" in run.err) == (3, True)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("PIP_CERT", str(tmp_path / "ca.pem"))
    assert locks_and_downloads(project)

    (tmp_path / "ca.pem").write_text("not a certificate")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.delenv("UV_SYSTEM_CERTS", raising=False)
    run = project.run("check", "vllm==1.0", "--target=t4")
    assert (run.code, "no certificate could be read" in run.err) == (2, True)


def test_a_folder_of_wheels_with_no_index(project, index, monkeypatch, tmp_path):
    make_wheel(tmp_path / "wheels", "vllm", "1.0")
    monkeypatch.setenv("PIP_FIND_LINKS", f"{tmp_path / 'absent'} {tmp_path / 'wheels'}")
    monkeypatch.setenv("UV_OFFLINE", "1")
    project.write()
    assert locks_and_downloads(project)
    assert not index.requests


def test_a_password_with_a_slash_is_not_printed(project, index, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url.replace("://", "://me:hun/ter2@"))
    project.write()
    run = project.run("lock", "--verbose")
    assert (run.code, "ter2" in run.out + run.err) == (2, False)
