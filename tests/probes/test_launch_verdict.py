"""Whose fault a hang on the virtual card is."""

import time

import pytest
from smokehouse.probes.launch.verdict import with_card_log

from smokehouse.virtual_gpu.log import Log

HUNG = {"outcome": "fail", "detail": "hung while generating with llama", "log": ""}


@pytest.mark.parametrize(
    ("launches_at_reading", "seconds_since_a_launch", "outcome", "words"),
    [
        (0, 900, "fail", "hung while generating"),
        (100, 900, "fail", "hung while generating"),
        (990, 900, "not-run", "soon after reading a number"),
        (0, -900, "not-run", "kept launching kernels"),
    ],
)
def test_a_wait_for_a_number_is_not_held_against_the_stack(
    launches_at_reading, seconds_since_a_launch, outcome, words
):
    log = Log(1000, int(time.time()) - seconds_since_a_launch, launches_at_reading, [], [], [])
    result = with_card_log(HUNG, log, {"on_virtual_card": True})
    assert (result["outcome"], words in result["detail"]) == (outcome, True)
    assert HUNG["detail"] in result["detail"]
