"""The forward rung in a real container, on an engine that can be broken in several ways."""

import json

import pytest

from smokehouse.portable import machine
from smokehouse.portable.model_files import checksum

from fixtures import cpu_stack

HERE = machine.cpu_target()
(ELSEWHERE,) = set(cpu_stack.TARGETS) - {HERE}
MODELS = [f"llama-default-{d}" for d in ("bfloat16", "float16", "float32")]
GEMMAS = [f"gemma2-default-{d}" for d in ("bfloat16", "float32")]


@pytest.fixture
def smoke(engine, shared_layers, on_cpu):
    def run(*arguments, fault=None, **settings):
        on_cpu.lock_cpu(env={"FAULTS": fault} if fault else {}, **settings)
        return on_cpu.run("smoke", "--json", *(arguments or [HERE]))

    return run


@pytest.mark.long
def test_this_cpu_proves_its_own_target_and_no_other(smoke, on_cpu):
    (on_cpu.folder / "sound").mkdir()
    (on_cpu.folder / "sound/says.txt").write_text("Paris")
    run = smoke(
        HERE, ELSEWHERE, "--require=forward", models={"own": {"path": "sound", "expect": "Paris"}}
    )
    here, elsewhere = (run.json["cells"][run.cell(target)] for target in (HERE, ELSEWHERE))
    assert here["rungs"] == {"audit": "pass", "import": "pass", "forward": "pass"}
    forward = [check["name"] for check in here["checks"] if check["rung"] == "forward"]
    assert forward == ["hardware", "kernel-cpu", *MODELS, *GEMMAS, "serving", "model-own"]
    assert (here["hardware"]["library"] == "_C_AVX2") == (HERE == "cpu-avx2")
    assert (run.code, elsewhere["rungs"]) == (
        3,
        {"audit": "pass", "import": "pass", "forward": "not-run"},
    )
    assert "needs a CPU with" in run.check("hardware", run.cell(ELSEWHERE))["detail"]
    assert elsewhere["hardware"] is None
    files = {"path": "sound", "contents": checksum(on_cpu.folder / "sound")}
    assert run.check("model-own", run.cell(HERE))["model"] == files
    assert run.check(GEMMAS[0], run.cell(HERE))["revision"] == 3


@pytest.mark.slow
def test_an_unpromised_refusal_is_a_limit_and_own_models_are_judged(smoke, on_cpu, only_probes):
    only_probes("hardware", GEMMAS[0], "model-*")
    (on_cpu.folder / "odd").mkdir()
    (on_cpu.folder / "odd/says.txt").write_text("Lyon")
    models = {"odd": {"path": "odd", "expect": "Paris"}, "absent": {"path": "absent"}}
    run = smoke(models=models, fault="refuses-cap")
    assert run.failures(rung="forward") == ["model-odd"]
    assert run.check("model-absent")["outcome"] == "not-run"
    assert "vLLM refuses soft-capping" in run.check(GEMMAS[0])["limit"]


@pytest.mark.long
@pytest.mark.slow
def test_each_fault_fails_its_own_checks(smoke):
    run = smoke(fault="drops-cap ignores-page-table stops-badly")
    assert (run.code, run.failures(rung="forward")) == (1, ["kernel-cpu", *GEMMAS, "serving"])
    assert all("is off by" in run.check(name)["detail"] for name in ("kernel-cpu", *GEMMAS))
    assert "after SIGTERM the server exited with status 3" in run.check("serving")["detail"]

    run = smoke(fault="other-backend refuses-cap writes-to-root", features=["Soft_Capping"])
    assert run.failures(rung="forward") == [*MODELS, *GEMMAS, "serving"]
    assert "but vLLM ran FLEX" in run.check(MODELS[0])["detail"]
    assert "refuses soft-capping" in run.check(GEMMAS[0])["detail"]
    assert "Read-only file system" in run.check("serving")["detail"]


@pytest.mark.long
@pytest.mark.slow
def test_a_hang_is_killed_and_shown_with_its_python_stack(smoke, on_cpu, only_probes):
    only_probes("hardware", "llama-default-float16", "gemma2-*", "serving")
    run = smoke(HERE, "--deadline=8", fault="hangs-in-float16 crashes-on-cap")
    assert run.failures(rung="forward") == ["llama-default-float16", *GEMMAS, "serving"]
    assert "unexpected keyword argument 'soft_cap'" in run.check(GEMMAS[0])["detail"]
    assert "hung while generating" in run.check("llama-default-float16")["detail"]
    assert "in wait_for_a_kernel" in run.check("llama-default-float16")["detail"]
    (saved,) = on_cpu.results.glob(f"{HERE}-*")
    (serving,) = (c for c in json.loads(saved.read_text())["checks"] if c["name"] == "serving")
    assert "waiting for a completion" in serving["detail"]
    assert "in wait_for_a_kernel" in serving["log"]  # the server's own stack


def test_a_library_for_a_better_cpu_must_link_even_where_it_cannot_load(on_cpu, only_probes):
    only_probes("extensions")
    unmet = cpu_stack.library("-mavx512f", "-DUNMET=lost_function", "-Wl,-z,now")
    on_cpu.lock_cpu(vllm=cpu_stack.vllm_wheel(on_cpu.folder, {"vllm/_C.abi3.so": unmet}).name)
    run = on_cpu.run("smoke", "--runner=venv", "--json", "cpu-avx512")
    assert run.failures() == ["extensions"]
    assert "lost_function" in run.check("extensions")["detail"]
