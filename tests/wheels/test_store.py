import pytest

from smokehouse.errors import Broken, Unavailable
from smokehouse.files import cache_folder

from fixtures.project import fetched


@pytest.fixture
def wheel(project, publish, monkeypatch):
    made = publish("vllm", "1.0")
    project.locked()
    monkeypatch.setenv("UV_HTTP_RETRIES", "2")
    return made


def stored_files():
    return [path for path in (cache_folder() / "wheels").rglob("*") if path.is_file()]


def test_errors_and_broken_connections_are_retried(project, wheel, index):
    index.errors, index.drops = 1, 2
    assert fetched(project)[0].read_bytes() == wheel.read_bytes()


def test_retries_end_and_leave_nothing_behind(project, wheel, index):
    index.drops = 100
    with pytest.raises(Unavailable, match="cannot download"):
        fetched(project)
    assert not stored_files()


def test_other_bytes_never_enter_the_store(project, wheel, index):
    index.swapped[wheel.name] = wheel.read_bytes()[::-1]
    with pytest.raises(Broken, match="is not the locked"):
        fetched(project)
    assert not stored_files()


def test_a_damaged_entry_is_fetched_again(project, wheel):
    (path,) = fetched(project)
    path.write_bytes(bytes(path.stat().st_size))
    assert fetched(project)[0].read_bytes() == wheel.read_bytes()


def test_a_full_store_needs_no_network(project, wheel, index):
    paths = fetched(project)
    index.requests.clear()
    assert fetched(project) == paths
    assert not index.requests


def test_the_same_lock_downloads_from_another_mirror(project, wheel, new_index, monkeypatch):
    other = new_index()
    monkeypatch.setenv("UV_DEFAULT_INDEX", other.url)
    with pytest.raises(Unavailable, match="no index and no folder has"):
        fetched(project)
    other.add(wheel)
    other.dated = False
    assert fetched(project)[0].read_bytes() == wheel.read_bytes()


def test_an_index_that_answers_403_for_what_it_lacks_is_passed_over(
    project, publish, new_index, monkeypatch
):
    publish("vllm", "1.0")
    project.locked()
    other = new_index()
    other.absent = 403
    monkeypatch.setenv("UV_INDEX", other.url)
    assert [path.name for path in fetched(project)] == ["vllm-1.0-py3-none-any.whl"]
    assert other.requests
