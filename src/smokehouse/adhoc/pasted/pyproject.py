"""What a project installs by default, from its pyproject.toml with uv's or Poetry's tables."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from packaging.specifiers import SpecifierSet

from smokehouse.adhoc.pasted import poetry
from smokehouse.adhoc.pasted.entries import Kind, at_address, read_entry
from smokehouse.adhoc.pasted.lines import read_included
from smokehouse.adhoc.pasted.mention import Mention, Pasted, package_name, pythons_in
from smokehouse.adhoc.pasted.source import Source
from smokehouse.credentials import redact
from smokehouse.matrix.pins import PYTHONS, marker_holds

IS_A_PROJECT = re.compile(r"(?m)^\[(project|tool\.poetry)(\.[\w.-]+)?\]")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Project:
    def __init__(self, tables: dict[str, Any], text: str, source: Source) -> None:
        self._tables, self._text, self._source = tables, text, source
        self._project, self._tools = tables.get("project", {}), tables.get("tool", {})
        self._uv, self._poetry = self._tools.get("uv", {}), self._tools.get("poetry", {})
        self._indexes: list[str] = []
        self._constraints = list(self._read(self._uv.get("constraint-dependencies", [])))

    def _line_of(self, pattern: str) -> int:
        """tomllib keeps no places."""
        found = re.search(pattern, self._text)
        return self._text.count("\n", 0, found.start()) + 1 if found else 0

    def _read(self, requirements: Iterable[str]) -> Iterator[Mention]:
        if isinstance(requirements, str):
            raise TypeError("a list of requirements is written as one text")
        for text in requirements:
            line = self._line_of(rf"[\"']{re.escape(re.split('[;@]', text)[0])}")
            entry = read_entry(text.strip(), line, self._source)
            if entry.kind is Kind.TALK or len(entry.mentions) != 1:
                message = f"`{redact(text)[:80]}` is not a requirement."
                raise self._source.refuse(line, message, "write it as `name==1.2`.")
            yield entry.mentions[0]

    def _from_files(self) -> Iterator[Mention]:
        dynamic = self._tools.get("setuptools", {}).get("dynamic", {})
        if not (files := dynamic.get("dependencies", {}).get("file")):
            fix = "give --from the file that they come from, or a lock."
            raise self._source.refuse(
                self._line_of("dynamic"), "its dependencies are dynamic.", fix
            )
        for file in _listed(files):
            included = read_included(file, self._line_of(re.escape(file)), self._source)
            self._indexes += included.indexes
            self._constraints += included.constraints
            yield from included.mentions

    def _of_poetry(self, optional: bool) -> Iterator[Mention]:
        indexes = {each["name"].lower(): each.get("url") for each in self._poetry.get("source", [])}
        for name, written in self._poetry.get("dependencies", {}).items():
            tables = [each for each in _listed(written) if isinstance(each, dict)]
            if name == "python" or optional != any(each.get("optional") for each in tables):
                continue
            named = (indexes.get(each.get("source", "").lower()) for each in tables)
            self._indexes += [] if optional else list(filter(None, named))
            line = self._line_of(rf"(?m)^[\"']?{re.escape(name)}[\"']? *=")
            yield from poetry.dependencies_of(name, written, line, self._source)

    def _with_its_source(self, mention: Mention) -> Mention:
        sources = {package_name(name): own for name, own in self._uv.get("sources", {}).items()}
        indexes = {each.get("name"): each["url"] for each in self._uv.get("index", [])}
        for each in _listed(sources.get(mention.name, [])):
            if each.keys() & {"extra", "group"} or not marker_holds(
                each.get("marker", ""), PYTHONS[0]
            ):
                continue
            if "index" in each:
                self._indexes.append(indexes[each["index"]])
            else:
                place = each.get("git") or each.get("url") or each.get("path") or "its workspace"
                return at_address(mention.name, place, mention.line, self._source)
        return mention

    def _pythons(self) -> list[str]:
        if written := self._poetry.get("dependencies", {}).get("python"):
            return poetry.pythons_of(written)
        return pythons_in(SpecifierSet(self._project.get("requires-python", "")))

    def _searched_indexes(self) -> Iterator[str]:
        yield from (each["url"] for each in self._uv.get("index", []) if not each.get("explicit"))
        for key in ("index-url", "extra-index-url", "find-links"):
            yield from _listed(self._uv.get(key, []))
        for each in self._poetry.get("source", []):
            if each.get("url") and each.get("priority") != "explicit":
                yield each["url"]

    def as_pasted(self) -> Pasted:
        """Of its extras, only one that alone brings vLLM counts."""
        packages = [*self._read(self._project.get("dependencies", [])), *self._of_poetry(False)]
        if "dependencies" in self._project.get("dynamic", ()) and not packages:
            packages += self._from_files()
        written = self._project.get("optional-dependencies", {})
        extras = {name: list(self._read(own)) for name, own in written.items()}
        extras |= {each.name: [each] for each in self._of_poetry(True)}
        with_vllm = [name for name, own in extras.items() if any(m.name == "vllm" for m in own)]
        if with_vllm and not any(each.name == "vllm" for each in packages):
            if with_vllm[1:]:
                fix = "export the one that you install: `uv export --extra NAME`."
                raise self._source.refuse(0, f"the extras {', '.join(with_vllm)} name vLLM.", fix)
            packages += extras.pop(with_vllm[0])
        groups = [*self._tables.get("dependency-groups", ()), *self._poetry.get("group", ())]
        remarks = [*(f"the extra {name}" for name in extras), *(f"the group {g}" for g in groups)]
        as_of = re.match(r"\d{4}-\d\d-\d\d", str(self._uv.get("exclude-newer", "")))
        packages = list(map(self._with_its_source, packages))
        overrides = list(
            map(self._with_its_source, self._read(self._uv.get("override-dependencies", [])))
        )
        pasted = Pasted(packages, pythons=self._pythons() or PYTHONS, remarks=remarks)
        return replace(
            pasted,
            constraints=self._constraints,
            overrides=overrides,
            excluded=list(map(package_name, self._uv.get("exclude-dependencies", []))),
            indexes=[redact(url) for url in (*self._indexes, *self._searched_indexes())],
            as_of=as_of[0] if as_of else None,
        )
