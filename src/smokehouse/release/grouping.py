"""Say a thing once, for all the targets that it is said of."""

import re
from collections.abc import Iterable

_NEEDS_A_CARD = re.compile(r"a GPU of sm\d+(, such as the [\w-]+)?")


def once(said: Iterable[tuple[str, str]]) -> list[tuple[list[str], str]]:
    """From pairs of a target and a text. Texts that differ only in naming their target are one."""
    groups: dict[str, dict[str, str]] = {}
    for target, text in said:
        general = _NEEDS_A_CARD.sub("a GPU of the target", text)
        general = re.sub(rf"\b{re.escape(target)}\b(?=[]:])", "TARGET", general)
        general = re.sub(rf"\b{re.escape(target)}\b", "the target", general)
        groups.setdefault(general, {})[target] = text
    return [
        (list(texts), general if len(set(texts.values())) > 1 else next(iter(texts.values())))
        for general, texts in groups.items()
    ]


def by_targets(said: Iterable[tuple[str, str]]) -> list[str]:
    return [f"{', '.join(targets)}: {text}" for targets, text in once(said)]
