"""The manual's links lead somewhere, and it names what exists."""

import re
from pathlib import Path

from smokehouse.cli.main import COMMANDS
from smokehouse.matrix.fields import RULE_NAMES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


def test_every_link_leads_to_a_page_and_a_heading():
    assert {page.name: links for page in PAGES if (links := broken_links(page))} == {}


def test_a_wrong_page_or_heading_is_seen(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# Your `own` steps\n[a](#your-own-steps) [b](a.md#other) [c](gone.md)")
    assert broken_links(page) == ["a.md#other", "gone.md"]


def test_every_page_command_and_rule_is_in_the_manual():
    readme, commands, rules = (
        (ROOT / f).read_text() for f in ("README.md", "docs/commands.md", "docs/rules.md")
    )
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in readme] == []
    assert [name for name in COMMANDS if f"`{name}" not in commands] == []
    assert [name for name in RULE_NAMES if f"`{name}`" not in rules] == []
