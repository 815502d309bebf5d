"""Whose fault a failed run is: the stack's (1), or the machine's or the virtual card's (3)."""

import pytest

from smokehouse.files import cache_folder

from fixtures.serving import check, findings_of, plugin_wheel, run_of, write_model


def with_faults(project, faults, *more):
    return check(project, f"--serve-args=--fault {faults}", "--no-fixes", *more)


@pytest.mark.parametrize(
    ("faults", "code", "named"),
    [
        ("no-grammar", 1, "GrammarCompiler"),
        ("grammar-rejects", 1, "500"),
        ("lacks-a-reference grammar-rejects", 3, "only launched attend"),
        ("miscounts", 1, "num_output_placeholders"),
        ("lacks-a-reference calls-wrongly", 1, "rotary_embedding"),
        ("is-cut-short asserts", 1, "out of bounds"),
        ("lacks-a-reference asserts", 3, "out of bounds"),
        ("steers-by-a-number", 1, "cannot reshape"),
        ("lacks-a-reference steers-by-a-number", 3, "cannot reshape"),
    ],
)
@pytest.mark.slow
def test_a_failure_is_shown_and_never_a_pass(servable, faults, code, named):
    run = with_faults(servable, faults)
    assert (run.code, named in findings_of(run)[0]["message"]) == (code, True)


@pytest.mark.parametrize("fault", ["runs-out-of-files", "is-killed"])
def test_a_fault_of_the_machine_is_no_verdict_and_is_not_kept(servable, fault):
    run = with_faults(servable, fault)
    assert (run.code, run_of(run)["outcome"]) == (3, "not-run")
    assert [path.name for path in cache_folder().glob("runs/*/*")] == ["server.log"]


@pytest.mark.slow
def test_a_plugin_that_vllm_passes_over_fails_and_hides_no_other_cause(servable, tmp_path):
    plugin = plugin_wheel(tmp_path, "1 / 0")
    run = check(servable, plugin, "--run")
    (finding,) = findings_of(run)
    assert (run.code, finding["package"]) == (1, "plugin")
    assert "ZeroDivisionError" in finding["message"]

    run = check(servable, plugin, f"--model={write_model(tmp_path / 'model', 20)}", "--no-fixes")
    (finding,) = findings_of(run)
    assert finding["message"].index("out of memory") < finding["message"].index("ZeroDivisionError")


@pytest.mark.slow
def test_a_damaged_cache_is_made_again(servable, publish):
    assert check(servable, "--run").code == 0
    for kept in cache_folder().glob("runs/*/*.json"):
        kept.write_bytes(b"")
    for shared in cache_folder().glob("unpacked/**/vllm/plugins.py"):
        shared.write_text("damaged by the disk")
    assert check(servable, "--run").code == 0
    publish("other", "1")  # Its environment takes the shared files too.
    assert check(servable, "other==1", "--run").code == 0
