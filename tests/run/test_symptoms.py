"""Each pattern of symptoms.toml, on its own line of a real log or of vLLM's source."""

import re

import pytest

from smokehouse.engines.vllm.remedies import CHANGES
from smokehouse.engines.vllm.symptoms import TABLE, symptom_of

WITH_WORDS = [symptom for symptom in TABLE.symptom if symptom.pattern]


@pytest.mark.parametrize("name", TABLE.figures)
def test_a_figure_is_found_in_its_line(name):
    assert re.search(TABLE.figures[name].pattern, TABLE.figures[name].line)


@pytest.mark.parametrize("symptom", WITH_WORDS, ids=range(len(WITH_WORDS)))
def test_a_line_gets_its_own_advice_and_no_earlier_one(symptom):
    assert symptom_of(symptom.line) is symptom


def test_every_change_that_is_named_exists_and_is_used():
    assert {name for symptom in TABLE.symptom for name in symptom.tries} == CHANGES.keys()
