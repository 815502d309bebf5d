"""`check` and `suggest` on compiled wheels from a local index."""

import os
import time

import pytest
import yaml

import smokehouse
from smokehouse.files import cache_folder

from fixtures import cpu_stack
from fixtures import small_stack as stack
from fixtures.wheels import make_wheel


def check(project, *arguments):
    run = project.run("check", *arguments, "--json")
    return run.code, [(f["severity"], f["rule"], f["package"]) for f in run.json["findings"]]


def test_a_sound_stack_is_clear(small):
    answer = small.ok("check", "vllm==1.0", "--target", "a100", "--json").json
    assert (answer["understood"]["python"], answer["understood"]["as-of"]) == ("3.12", "today")
    assert [(c["verdict"], c["backend"]) for c in answer["cells"]] == [("clear", "flash-attn")]


def test_pins_are_judged_as_they_would_install_today(small, publish):
    publish("lib", "1", files={"lib/__init__.py": "Thing = 1"})
    publish("user", "1", "lib", files={"user/__init__.py": "from lib import Thing"})
    publish("lib", "2", day="2025-06-01")
    run = small.run("check", "user==1", "--target=a100", "--json")
    assert (run.code, "lib==1" in run.json["findings"][0]["fix"]) == (1, True)
    assert check(small, "user==1", "--target=a100", "--as-of=release") == (0, [])
    assert smokehouse.check(report="[pip3] user==1", target="a100").verdict == "clear"


@pytest.mark.parametrize("others", [1, 25])
@pytest.mark.slow
def test_a_verdict_does_not_hang_on_the_number_of_pins(small, publish, others):
    publish("lib", "1")
    publish("user", "1", "lib>1")
    pins = ["vllm==1.0", "user==1", "lib==1"]
    pins += [publish(f"p{number}", "1").name.partition("-")[0] + "==1" for number in range(others)]
    assert smokehouse.check(report="\n".join(pins), target="a100").verdict == "broken"


@pytest.mark.parametrize("status", [403, 200])
def test_a_proxys_answer_for_one_project_does_not_mean_that_it_has_no_wheel(
    small, index, publish, status
):
    publish("lib", "1")
    publish("user", "1", "lib")
    index.barred["lib"] = status
    assert check(small, "user==1", "--target=a100")[0] == 3


def test_pins_are_forced_and_the_other_rules_go_on(small, index, tmp_path):
    index.add(stack.torch_wheel(tmp_path, "3.0"))
    code, findings = check(small, "vllm==1.0", "torch==3.0", "--target=sm80")
    assert code == 1
    assert {("error", "symbol", "vllm"), ("error", "requirement", "torch")} <= set(findings)


def test_a_dispute_between_two_pins_dependencies_goes_vllms_way(small, index, publish, tmp_path):
    index.add(stack.torch_wheel(tmp_path, "3.0"))
    publish("plugin", "1", "torch==3.0")
    assert check(small, "vllm==1.0", "plugin==1", "--target=sm80") == (
        1,
        [("error", "requirement", "torch")],
    )


def test_a_pin_keeps_the_extras_that_another_package_asks_of_it(small, publish):
    publish("loop", "1")
    publish("web", "1", "loop; extra == 'standard'")
    publish("plugin", "1", "web[standard]")
    run = small.run("check", "plugin==1", "web==1", "--target=sm80", "--json")
    assert {"name": "loop", "version": "1", "pinned": False} in run.json["packages"]


def test_a_dependency_that_is_gone_only_warns(small, publish):
    publish("plugin", "1", "gone")
    assert check(small, "plugin==1", "--target=sm80") == (0, [("warning", "requirement", "gone")])


def test_a_named_package_that_cannot_be_read_is_unknown(small, index):
    assert check(small, "vllm==1.0", "torch==2.0+cu999", "--target=sm80")[0] == 3
    assert check(small, "vllm==9", "--target=sm80") == (3, [("warning", "unread", "vllm")])
    index.errors = 100
    assert check(small, "vllm==1.0", "--target=sm80")[0] == 3
    assert check(small, "vllm==1.0", "--target=sm75", "--dtype=bf16")[0] == 1


def test_a_requirements_files_markers_choose_the_pins(small):
    lines = ["vllm==1.0", "pywin32==1; os_name == 'nt'"]
    lines += ["torch==9; python_version < '3.12'", "torch==2.0; python_version >= '3.12'"]
    report = smokehouse.check(report="\n".join(lines), target="a100", python="3.12")
    assert report.verdict == "clear"
    assert "torch==2.0" in report.understood["packages"]
    assert "passed over" not in report.understood


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-e /workspace/plugin", "plugin comes from /workspace/plugin"),
        ("git+https://me:hunter2@example.com/plugin.git", "https://example.com/plugin.git"),
        ("plugin @ https://example.com/plugin.zip?token=hunter2", "plugin comes from"),
        ("plugin=1.0", "no wheel of plugin==1.0"),
    ],
)
def test_a_pasted_package_that_was_not_read_makes_it_unknown(small, line, words):
    report = smokehouse.check(report=f"vllm==1.0\n{line}", target="a100")
    assert (report.verdict, words in str(report), "hunter2" in str(report)) == (
        "unknown",
        True,
        False,
    )


def test_a_pasted_index_is_never_contacted_and_leaves_no_finding_certain(
    small, index, new_index, tmp_path
):
    theirs = new_index()
    index.add(stack.torch_wheel(tmp_path, "3.0"))
    for pins in ("vllm==1.0", "vllm==1.0\ntorch==3.0"):
        report = smokehouse.check(report=f"--extra-index-url={theirs.url}\n{pins}", target="a100")
        assert (report.verdict, theirs.url in str(report), theirs.requests) == ("unknown", True, [])
    assert smokehouse.check(report=f"-i {index.url}/\nvllm==1.0", target="a100").verdict == "clear"


def test_pins_that_disagree_under_their_markers_are_both_named(small):
    with pytest.raises(smokehouse.SmokehouseError, match=r"torch==2\.0 and torch==3\.0"):
        smokehouse.check(report="torch==2.0\ntorch==3.0; os_name == 'posix'", target="t4")


@pytest.mark.parametrize(("tag", "python"), [("cp38-abi3", "3.12"), ("cp310-cp310", "3.10")])
def test_a_wheel_file_gets_a_python_that_its_tag_allows(small, tag, python):
    wheel = make_wheel(small.folder, "plugin", "1", tag=f"{tag}-linux_x86_64")
    assert f"python {python};" in small.ok("check", "vllm==1.0", wheel, "--target=a100").out


def test_a_bare_name_follows_the_pins_even_where_others_must_be_forced(
    small, index, publish, tmp_path
):
    index.add(stack.torch_wheel(tmp_path, "3.0"))
    publish("audio", "2", "torch==2.0")
    publish("audio", "3", "torch==3.0")
    publish("lib", "1")
    publish("plugin", "1", "lib>1")
    for more in ([], ["plugin==1", "lib==1"]):
        run = small.run("check", "torch==2.0", "audio", *more, "--target=t4", "--json")
        assert {"name": "audio", "version": "2", "pinned": True} in run.json["packages"]
        assert [f["package"] for f in run.json["findings"]] == (["lib"] if more else [])


def test_the_python_is_one_that_the_dependencies_of_an_abi3_wheel_support(small, publish):
    publish("plugin", "1", "native", tag="cp38-abi3-manylinux_2_17_x86_64")
    publish("native", "1", tag="cp310-cp310-manylinux_2_17_x86_64")
    run = small.ok("check", "plugin==1", "--target=t4", "--json")
    assert (run.json["understood"]["python"], run.json["findings"]) == ("3.10", [])


def test_a_pin_is_called_a_fix_only_if_its_audit_clears_the_finding(
    small, index, publish, tmp_path
):
    def fixes(*pins):
        return {
            f["fix"] for f in small.run("check", *pins, "--target=a100", "--json").json["findings"]
        }

    index.add(stack.torch_wheel(tmp_path, "3.0"))
    assert fixes("vllm==1.0", "torch==3.0") == {
        "pin torch==2.0, which vllm 1.0 declares. With it the audit is clear."
    }
    publish(
        "user", "1", "lib", files={"user/__init__.py": "from lib import Thing"}, day="2025-02-01"
    )
    publish("lib", "1", files={"lib/__init__.py": "Thing = 1"})
    publish("lib", "2", day="2025-03-01")
    assert fixes("user==1", "lib==2") == {
        "pin lib==1 as it was when user 1 came out. With it the audit is clear."
    }
    publish(
        "user", "2", "lib", files={"user/__init__.py": "from lib import Never"}, day="2025-02-01"
    )
    assert fixes("user==2", "lib==2") == {
        "try lib as it was when user 2 came out. That is a guess."
    }


def test_a_report_is_kept_until_anything_that_it_rests_on_changes(small, index, monkeypatch):
    def asks_the_index(*more):
        index.requests.clear()
        assert small.ok("check", "vllm==1.0", "--target=a100", *more).out.count("sm80: clear") == 1
        return bool(index.requests)

    monkeypatch.setattr("smokehouse.audit.findings.SMALLEST_KEPT", 1)
    monkeypatch.setenv("PIP_FIND_LINKS", str(small.folder))
    assert [asks_the_index(), asks_the_index(), asks_the_index("--driver=580")] == [
        True,
        False,
        True,
    ]
    make_wheel(small.folder, "other", "1")
    assert [asks_the_index(), asks_the_index()] == [True, False]
    for entry in cache_folder().glob("reports/*"):
        os.utime(entry, (0, time.time() - 601))
    assert asks_the_index()


def test_the_python_call(small):
    report = smokehouse.check(report="[pip3] vllm==1.0\nGPU 0: Tesla T4", backend="flash-attn")
    assert report.verdict == "broken"
    assert report.findings[0].rule == "backend"
    assert "cannot run on sm75" in str(report)
    with pytest.raises(smokehouse.SmokehouseError, match="as text"):
        smokehouse.check("vllm==1.0", target="t4", python=3.10)


def test_suggest_passes_over_newer_releases_and_prints_an_entry_that_locks(
    small, index, publish, tmp_path
):
    publish("nvidia-cuda-runtime", "13.0")
    publish("vllm", "3.0", "nvidia-cuda-runtime")
    index.add(
        make_wheel(
            tmp_path,
            "vllm",
            "2.0",
            {stack.CORE: stack.extension("_C", "_C::x", torch=3)},
            ["torch==2.0"],
        )
    )
    run = small.ok("suggest", "--target", "t4", "--target", "h100", "--driver=550", "--no-compat")
    assert "# Not 3.0. Its CUDA 13 needs driver 580" in run.out
    assert "# Not 2.0. On sm75, sm90: vllm/_C.abi3.so (vllm 2.0) needs a symbol" in run.out
    assert yaml.safe_load(run.out)["stacks"]["vllm1.0-cu128"]["targets"] == ["sm75", "sm90"]
    defaults = "format: 1\ndefaults: {base: 'python:3.12-slim-trixie@sha256:" + "0" * 64 + "'}\n"
    (small.folder / "matrix.yaml").write_text(defaults + run.out)
    small.ok("lock")
    small.ok("audit")
    assert small.run("suggest", "--target", "t4", "--backend", "flash-attn").code == 1


def test_suggest_reads_no_more_of_a_release_than_it_takes_to_rule_it_out(small, index, publish):
    publish("heavy", "1")
    publish("torch", "4.0", "nvidia-cuda-runtime==13.0")
    publish("vllm", "4.0", "torch==4.0", "heavy")
    publish("torch", "3.0")  # It has no CUDA.
    publish("vllm", "3.0", "torch==3.0", "heavy")
    run = small.ok("suggest", "--target=t4", "--driver=550", "--no-compat")
    assert "# Not 4.0. Its CUDA 13 needs driver 580" in run.out
    assert "# Not 3.0. On sm75: torch 3.0 links no CUDA library" in run.out
    assert "vllm 3.0: On sm75" in run.err
    assert not any("heavy" in path for path, _ in index.requests)
    assert "Its CUDA 13 cannot compile for sm70" in small.run("suggest", "--target=v100").out


def test_suggest_gives_the_newest_sdist_for_cpus_and_no_verdict(on_cpu, index, tmp_path):
    del index.files[next(name for name in index.files if name.startswith("vllm"))]
    index.add(cpu_stack.sdist(tmp_path))
    run = on_cpu.run("suggest", "--target=cpu-avx2", "--json")
    entry = run.json["stacks"]["vllm1.0-cpu"]
    assert (run.code, run.json["verdict"], entry["torch"]) == (3, "unknown", "2.0+cpu")
