import pytest

from smokehouse.probes.contents import differences


@pytest.mark.parametrize(
    ("locked", "installed"),
    [("2024.7.4", "2024.07.04"), ("1.0rc1", "1.0.0-RC1"), ("2.1+cu12.8", "2.1+cu12_8")],
)
def test_spellings_of_one_version_are_equal(locked, installed):
    assert differences({"a": locked}, {"a": [installed]}) == []


def test_each_kind_of_difference():
    locked = {"gone": "1", "local": "2.0+cu128", "ten": "1.10", "twice": "1"}
    installed = {"extra": ["1"], "local": ["2.0+cpu"], "ten": ["1.1"], "twice": ["1", "2"]}
    assert differences(locked, installed) == [
        "extra 1 is installed but not locked",
        "gone 1 is locked but not installed",
        "local is 2.0+cpu, not 2.0+cu128",
        "ten is 1.1, not 1.10",
        "twice is 1 and 2, not 1",
    ]
