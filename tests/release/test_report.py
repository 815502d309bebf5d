"""The report in each of its forms, and the page in a real browser."""

import os
import shutil
from xml.etree import ElementTree

import pytest

from smokehouse.results.cells import Memory, Numbers

from fixtures.evidence import add_build, add_result, stack_of

DIGEST = "sha256:" + "ab" * 32
HOSTILE = "\x1b[31m<img src=x onerror=alert(1)> | [a](b) @someone \x00 & done"


@pytest.fixture
def mixed(small):
    small.locked(targets=["sm75", "sm80", "sm86", "sm90"], require={"sm86": "compile"})
    stack = stack_of(small)
    add_build(stack, DIGEST)
    add_result(stack, "sm75", DIGEST)
    add_result(stack, "sm80", DIGEST, {"serving": "fail"}, HOSTILE)
    for target in ("sm86", "sm90"):
        add_result(stack, target, DIGEST, {"forward": "not-run"}, "needs a GPU.", hardware=None)
    return small


def test_every_form_gives_the_rung_the_backend_the_driver_and_the_cause(
    mixed, tmp_path, monkeypatch
):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    run = mixed.run(
        "report", "--junit", tmp_path / "junit.xml", "--markdown", tmp_path / "report.md"
    )
    assert run.code == 1
    said = " ".join(run.out.split())
    assert said.startswith(
        "Live: 0 of 1 stacks. Waiting: 0 ready to release, 1 held back. small is blocked by a fault."
    )
    assert "T4 sm75 A100 sm80 A10 sm86 H100 sm90 small ✓✓✓·✓ to forward ✓✓✓·✗ failed" in said
    assert "✓✓✓·· to compile ✓✓✓·○ to compile abababababab xformers" in said
    assert (
        "driver 525+" in run.out,
        "sm80: serving failed on gpu-1" in run.out,
        "\x1b" in run.out,
    ) == (True, True, False)

    cases = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase")
    assert [[child.tag for child in case] for case in cases] == [[], ["failure"], [], ["skipped"]]
    summary = (tmp_path / "summary").read_text()
    assert summary == (tmp_path / "report.md").read_text()
    assert "| ✓✓✓·✓ **to forward**<br>xformers<br>driver 525+ |" in summary
    assert not any(live in summary for live in ("<img", "[a](b)", "@someone"))
    (row,) = mixed.run("report", "sm75", "sm90", "--json").json["stacks"]
    assert [(c["outcome"], c["proven"]) for c in row["cells"]] == [
        ("pass", "forward"),
        ("not-run", "compile"),
    ]


def test_a_virtual_environment_is_shown_and_proves_nothing(small):
    small.locked()
    assert "not run" in small.ok("report").out
    small.ok("smoke", "--runner=venv", "--up-to=import", "sm75")
    cell, _ = small.ok("report", "--json").json["stacks"][0]["cells"]
    assert (cell["outcome"], cell["proven"]) == ("not-run", None)
    assert "import pass in a virtual environment" in cell["aside"]


def test_a_cell_opens_to_its_checks_and_logs_in_a_browser(mixed, browser, tmp_path):
    mixed.run("report", "--html", tmp_path / "report.html")
    alone = shutil.move(tmp_path / "report.html", tmp_path / "elsewhere.html")
    page, fetched = browser.new_page(viewport={"width": 400, "height": 800}), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(alone.as_uri())
    assert page.locator("section:visible").count() == 0
    assert page.locator("h1").inner_text().startswith("Live: 0 of 1 stacks.")
    steps = page.locator(".cell", has_text="H100").get_by_role("listitem").all_inner_texts()
    assert steps == ["✓ audit", "✓ import", "✓ compile", "· launch", "○ forward\nneeded, not run"]
    assert "smokehouse smoke small" in page.locator(".verdict code").all_inner_texts()
    page.locator(".cell", has_text="failed").click()
    opened = page.locator("section:visible")
    assert opened.get_by_role("heading").inner_text() == "small on A100 (sm80)"
    log = opened.locator("pre").first
    assert not log.is_visible()
    opened.get_by_text("Log", exact=True).first.click()
    assert log.inner_text() == "serving: <img src=x onerror=alert(1)> | [a](b) @someone  & done"
    assert (page.locator("img").count(), fetched) == (0, [alone.as_uri()])
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_virtual_evidence_is_told_from_real_and_a_reason_is_said_once(small):
    small.locked(targets=["t4", "a100", "h100"], models={"ours": {"path": "absent"}})
    stack = stack_of(small)
    add_build(stack, DIGEST)
    add_result(stack, "sm75", DIGEST)
    for target, card in (("sm80", "A100"), ("sm90", "H100")):
        text = f"needs a GPU of {target}, such as the {card}, and there is none."
        add_result(stack, target, DIGEST, {"forward": "not-run"}, text, virtual=True)
    (row,) = small.ok("report", "--json").json["stacks"]
    places = [[step["place"] for step in cell["steps"][3:]] for cell in row["cells"]]
    assert places[:2] == [["", "real Card"], ["virtual NVIDIA A100-SXM4-40GB", ""]]
    assert small.ok("report").out.count("needs a GPU") == 1
    assert list(row["models"]) == ["ours (absent)"]


def test_a_model_shows_its_memory_and_its_numbers_on_each_card(small, browser, tmp_path):
    small.locked(targets=["t4", "a100"], models={"ours": {"path": "absent"}})
    add_build(stack := stack_of(small), DIGEST)
    memory = Memory(weights=10 * 2**30, cache=20 * 2**30, card=40 * 2**30)
    numbers = Numbers(outcome="right", error=0.054, allowed=0.3)
    fields = {"launch-model-ours": {"memory": memory, "numbers": numbers}}
    add_result(stack, "sm80", DIGEST, {"forward": "not-run"}, fields=fields, virtual=True)
    add_result(stack, "sm75", DIGEST)
    small.ok("report", "--html", tmp_path / "page.html", "--markdown", tmp_path / "summary")
    page = browser.new_page()
    page.goto((tmp_path / "page.html").as_uri())
    whole, weights, cache = (e.bounding_box()["width"] for e in page.locator(".bar, .bar i").all())
    assert (round(weights / whole, 2), round(cache / whole, 2)) == (0.25, 0.5)
    for said in (page.inner_text("body"), (tmp_path / "summary").read_text()):
        assert "weights 10.0, cache 20.0 of 40 GiB" in said
        assert "off by 0.054, of 0.3 allowed" in said
        assert "never run on a real A100." in said


def test_a_report_goes_through_a_link_and_into_a_pipe(small, tmp_path):
    small.locked()
    link, pipe = tmp_path / "link.html", tmp_path / "pipe"
    link.symlink_to(tmp_path / "real.html")
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        small.run("report", f"--html={link}", f"--junit={pipe}")
        assert reader.read().startswith(b"<?xml")
    assert (link.is_symlink(), pipe.is_fifo(), "<html" in link.read_text()) == (True, True, True)
