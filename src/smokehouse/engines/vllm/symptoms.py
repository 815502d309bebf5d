"""symptoms.toml, read once."""

import re

from smokehouse.files import own_table
from smokehouse.run.protocol import Raised
from smokehouse.stored import Frozen

_OWN_CODE = ("vllm/", "transformers/")


class _Place(Frozen):
    kinds: frozenset[str] = frozenset()
    raised: str = ""
    through: str = ""
    reads: str = ""

    def fits(self, error: Raised) -> bool:
        places = [f"{frame.file}:{frame.function}" for frame in error.frames]
        innermost = next((place for place in reversed(places) if place.startswith(_OWN_CODE)), "")
        if self.kinds and self.kinds.isdisjoint(error.kinds):
            return False
        if self.reads not in error.code:
            return False
        is_on_the_way = not self.through or any(re.search(self.through, each) for each in places)
        return is_on_the_way and bool(re.search(self.raised, innermost))


class Words(Frozen):
    pattern: str = ""
    line: str = ""


class Symptom(Words):
    advice: str
    rule: str = ""
    cause: str = ""
    tries: tuple[str, ...] = ()


class _Table(Frozen):
    causes: dict[str, list[_Place]]
    figures: dict[str, Words]
    stages: dict[str, Words]
    symptom: list[Symptom]


TABLE = _Table(**own_table("engines/vllm/symptoms.toml"))
FIGURES = {name: words.pattern for name, words in TABLE.figures.items()}
STAGES = {words.pattern: name for name, words in TABLE.stages.items()}


def is_caused_by(cause: str, error: Raised | None) -> bool:
    return bool(error and any(place.fits(error) for place in TABLE.causes[cause]))


def symptom_of(text: str, rule: str = "", error: Raised | None = None) -> Symptom | None:
    for symptom in TABLE.symptom:
        if rule and rule in symptom.rule.split("|"):
            return symptom
    for symptom in TABLE.symptom:
        if symptom.pattern and re.search(symptom.pattern, text):
            return symptom
        if symptom.cause and is_caused_by(symptom.cause, error):
            return symptom
    return None
