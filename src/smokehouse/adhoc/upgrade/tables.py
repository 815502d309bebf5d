"""An upgrade's answer as titled tables, for a terminal and for Markdown."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from smokehouse.errors import first_few
from smokehouse.progress import human_size
from smokehouse.release.formats import markdown_text


class Table(NamedTuple):
    title: str
    rows: list[tuple[str, ...]]  # the first has the headings


def _served(side: dict[str, Any] | None) -> str:
    if not side:
        return ""
    if not (run := side["run"]):
        return str(side["verdict"])
    numbers = run["numbers"] or {"outcome": "unchecked"}
    error = f" to {numbers['error']:.1e}" if numbers["outcome"] == "right" else ""
    parts = [
        side["verdict"],
        run["backend"],
        run["weights_bytes"] and f"{run['weights_bytes'] / 2**30:.2f} GiB of weights",
        run["kv_cache_bytes"] and f"{run['kv_cache_bytes'] / 2**30:.1f} GiB of cache",
        run["max_model_len"] and f"up to {run['max_model_len']:,} tokens",
        f"numbers {numbers['outcome']}{error}",
    ]
    return ", ".join(filter(None, parts))


def _audited(cell: dict[str, Any]) -> str:
    driver = cell["oldest_driver"] and f"driver {cell['oldest_driver']} or later"
    return ", ".join(filter(None, (cell["verdict"], cell["backend"], driver)))


def _all_tables(answer: dict[str, Any]) -> Iterator[Table]:
    before, after = answer["before"], answer["after"]
    sides = (f"vLLM {before['vllm']}", f"vLLM {after['vllm']}")
    if before["vllm"] == after["vllm"]:
        sides = ("before", "after")
    packages = [
        (each["name"], each["before"] or "", each["after"] or "", first_few(each["asked_by"]))
        for each in answer["packages"]
    ]
    yield Table("Packages", [("package", *sides, "asked for by"), *packages])
    defaults = [(each["name"], each["before"], each["after"]) for each in answer["defaults"]]
    yield Table("Defaults that changed", [("setting", *sides), *defaults])
    old, new = ({c["target"]: _audited(c) for c in side["cells"]} for side in (before, after))
    cells = [(target, old.get(target, ""), new.get(target, "")) for target in new | old]
    yield Table("The audit", [("target", *sides), *cells])
    models = [
        (f"{each['model']} on {each['target']}", _served(each["before"]), _served(each["after"]))
        for each in answer["models"]
    ]
    yield Table("Models", [("model", *sides), *models])


def tables_of(answer: dict[str, Any]) -> list[Table]:
    return [table for table in _all_tables(answer) if table.rows[1:]]


def remarks_of(answer: dict[str, Any]) -> Iterator[str]:
    part, whole = human_size(answer["download_bytes"]), human_size(answer["after"]["bytes"])
    yield f"A node that has the old image pulls about {part}, of {whole} in all."
    for each in answer["findings"]:
        kind = f"A new {each['severity']}" if each["is_new"] else f"As before, {each['severity']}"
        yield f"{kind} on {', '.join(each['targets'])}: {each['message']} Fix: {each['fix']}"
    for each in answer["models"]:
        if cause := each["after"]["cause"]:
            yield f"{each['model']} on {each['target']}: {cause}"
    if not answer["models"]:
        yield "No model was served, so the verdict is the audit's alone."


def headline_of(answer: dict[str, Any]) -> str:
    before, after = answer["before"], answer["after"]
    if before["vllm"] == after["vllm"]:
        return f"{answer['stack']} is {answer['verdict']}. Before, it was {before['verdict']}."
    return (
        f"{answer['stack']} is {answer['verdict']} with vLLM {after['vllm']}. "
        f"With {before['vllm']} it is {before['verdict']}."
    )


def as_markdown(answer: dict[str, Any]) -> str:
    lines = [f"## {markdown_text(headline_of(answer))}", ""]
    lines += [f"- {markdown_text(remark[:1000])}" for remark in remarks_of(answer)]
    for title, (headings, *rows) in tables_of(answer):
        lines += ["", f"### {title}", ""]
        for row in (headings, ["---"] * len(headings), *rows):
            lines.append(f"| {' | '.join(map(markdown_text, row))} |")
    return "\n".join([*lines, ""])
