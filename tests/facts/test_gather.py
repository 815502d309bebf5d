"""Facts by range request, from servers good and bad."""

import random

import pytest

from smokehouse.files import cache_folder

from fixtures import small_stack
from fixtures.project import fetched


@pytest.fixture(params=["threads", "processes"])
def large(small, index, tmp_path, monkeypatch, request):
    """vLLM is mostly bytes that no rule needs, and its FlashAttention is for another torch."""
    changes = {
        "vllm/a.bin": random.Random(0).randbytes(6_000_000),
        small_stack.FA2: small_stack.fa2(torch=3),
    }
    index.add(small_stack.vllm_wheel(tmp_path, changes))
    small.locked()
    monkeypatch.setenv("UV_HTTP_RETRIES", "2")
    if request.param == "processes":
        monkeypatch.setattr("smokehouse.facts.gather._WORTH_PROCESSES", 0)
    index.bytes_sent = 0
    return small


def audit(project):
    run = project.run("audit", "--json")
    (stack,) = run.json["stacks"]
    return run.code, stack["verdict"], stack["verified"]


def test_ranges_spare_the_rest_and_are_unverified_until_the_wheel_is_here(large, index):
    assert audit(large) == (1, "broken", False)
    assert index.bytes_sent < 1_000_000
    index.requests.clear()
    assert audit(large) == (1, "broken", False)
    assert not index.requests
    fetched(large)
    assert audit(large) == (1, "broken", True)


def test_a_server_without_ranges_gives_the_same_answer(large, index):
    index.ranges = False
    assert audit(large) == (1, "broken", True)


def test_dropped_connections_give_the_same_answer_or_unknown(large, index):
    index.drops = 1000
    assert audit(large)[:2] == (3, "unknown")
    index.drops = 2
    assert audit(large)[:2] == (1, "broken")


def test_a_wheel_that_is_not_the_locked_one_is_unknown(large, index):
    name = next(name for name in index.files if name.startswith("vllm"))
    index.swapped[name] = index.files[name][0][:-5000]
    assert audit(large)[:2] == (3, "unknown")


def test_a_damaged_cache_entry_is_read_again(large):
    audit(large)
    for entry in (cache_folder() / "facts").rglob("*.facts"):
        entry.write_text("{")
    assert audit(large)[:2] == (1, "broken")
