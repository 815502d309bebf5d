"""What the gate lets through. No engine is needed."""

import pytest

from smokehouse.hardware.targets import Target
from smokehouse.models import launched_files
from smokehouse.portable.model_files import checksum, checksum_of_launched
from smokehouse.results.cells import Hardware, ImageUnderTest, Numbers, rungs_needed

from fixtures.evidence import add_build, add_result, stack_of
from fixtures.gate import OTHER, Gate
from fixtures.own_models import write_checkpoint
from fixtures.serving import write_model

GEMMA = "gemma2-default-bfloat16"


@pytest.fixture
def gate(small, token_registry, log_in, monkeypatch):
    log_in(token_registry.host)
    monkeypatch.setenv("SMOKEHOUSE_REGISTRY", f"{token_registry.host}/team/vllm")
    gate = Gate(small, f"{token_registry.host}/team/vllm")
    gate.build()
    return gate


def test_evidence_that_is_not_for_this_image_and_this_matrix_does_not_count(gate):
    gate.prove("sm75")
    gate.refuses("sm80: forward is required, and audit is proven")
    for changes, words in (
        ({"digest": OTHER}, "for another digest"),
        ({"runner": "venv"}, "from a virtual environment"),
        ({"image": ImageUnderTest(reference="x", id=gate.digest)}, "of unknown digest"),
        ({"asked": None}, "from before the matrix"),
        ({"stack": "another"}, "audit is proven"),
        ({"checks": ()}, "audit is proven"),
        ({"outcomes": {"import": None}}, "audit is proven"),  # Higher rungs do not stand in for it.
    ):
        if "stack" in changes:
            add_result(stack_of(gate.project), "sm80", gate.digest)
            path = max(
                gate.project.folder.glob("results/small/sm80-*"), key=lambda p: p.stat().st_mtime_ns
            )
            path.write_text(path.read_text().replace('"stack": "small"', '"stack": "another"'))
        else:
            gate.prove("sm80", **changes)
        gate.refuses(words)
        for path in gate.project.folder.glob("results/small/sm80-*"):
            path.unlink()
    for changes, words in (
        ({"outcomes": {"forward": "not-run"}}, "compile is proven"),
        ({"hardware": None}, "compile is proven"),
        ({"outcomes": {"serving": None}}, "serving:"),
    ):
        gate.prove("sm80", **changes)
        gate.refuses(words)
    gate.prove(
        "sm80", outcomes={"import": "not-run", "compile": "not-run"}
    )  # Together they are whole.
    assert gate.release("--dry-run")[0] == 0

    for asks_more in (
        {"features": ["soft-capping"]},
        {"models": {"own": {"path": "x"}}},
        {"driver": "550"},
    ):
        gate.project.locked(python="3.11", **asks_more)
        gate.refuses("from before the matrix")
    gate.project.locked(python="3.11", env={"NEW": "1"})
    gate.refuses("no image has been built from today's matrix")


def test_a_failure_blocks_until_it_is_waived_and_a_waiver_is_no_pass(gate):
    gate.prove("sm75")
    gate.prove("sm80", outcomes={"serving": "fail"}, text="the card fell off the bus.")
    waiver = {"digest": gate.digest[7:19], "check": "serving", "reason": "a bad riser"}
    gate.project.write(python="3.11", waive_failures=[waiver])
    gate.refuses("it has failed, and never passed")
    gate.prove("sm80")
    for settings in (
        {},
        {"require": {"sm80": "import"}},
        {"waive_failures": [waiver | {"digest": OTHER}]},
        {"waive_failures": [waiver | {"check": "selector"}]},
        {"waive_failures": [waiver | {"targets": ["sm75"]}]},
    ):
        gate.project.write(python="3.11", **settings)
        gate.refuses("sm80: serving failed on gpu-1", code=1)
    gate.project.write(python="3.11", waive_failures=[waiver])
    code, release = gate.release()
    assert (code, "sm80: a failure of serving is waived: a bad riser" in release["notes"]) == (
        0,
        True,
    )

    gate.prove("sm75", outcomes={"toolchain": "fail"})
    gate.refuses("toolchain failed", code=1)
    run = gate.project.run("report")
    assert (run.code, f"The released image {gate.digest[:19]} now fails on sm75" in run.out) == (
        1,
        True,
    )
    (gate.project.folder / "results/small/sm75-cut.json").write_text('{"format": 1, "sta')
    assert "restore the file" in gate.project.run("release").err


def test_a_lowered_requirement_is_named(gate):
    gate.prove("sm75")
    gate.prove("sm80", outcomes={"forward": "not-run"}, hardware=None)
    gate.project.write(python="3.11", require={"A100": "Compile"})
    code, release = gate.release()
    assert (code, "sm80: the matrix requires only compile" in release["notes"][-1]) == (0, True)


def test_what_is_forced_or_left_out_is_named(gate):
    gate.build(torch="2.0", overrides=["torch"], omit={"pictures": "we serve text"})
    gate.prove()
    code, release = gate.release()
    assert code == 0
    assert "pictures is left out: we serve text" in release["notes"]
    assert any(n.startswith("torch") and "is forced" in n for n in release["notes"])


def fail_in(gate, **image):
    image = ImageUnderTest(reference="mirror/vllm:new", **image)
    gate.prove("sm80", outcomes={"serving": "fail"}, image=image)


@pytest.mark.parametrize("known_by", ["manifest", "configuration", "another compression"])
def test_a_failure_is_found_by_any_digest_of_its_image(gate, known_by):
    gate.prove()
    images = {
        "manifest": {"id": gate.digest},
        "configuration": {"id": gate.config_digest},
        "another compression": {"id": OTHER, "digest": OTHER, "config_digest": gate.config_digest},
    }
    fail_in(gate, **images[known_by])
    gate.refuses("sm80: serving failed on gpu-1", code=1)


def test_a_failure_of_an_image_of_unknown_digest_holds_the_stack_until_it_is_placed(gate):
    gate.prove()
    fail_in(gate, id=OTHER)
    gate.refuses("mirror/vllm:new, whose digest is unknown")
    (cell,) = gate.project.ok("report", "sm80", "--json").json["stacks"][0]["cells"]
    assert (cell["outcome"], "digest is unknown" in cell["causes"][0]) == ("not-run", True)

    waiver = {"digest": OTHER[7:19], "check": "serving", "reason": "an experiment"}
    gate.project.write(python="3.11", waive_failures=[waiver])
    assert "serving is waived: an experiment" in gate.would_release()

    gate.project.write(python="3.11")
    add_build(stack_of(gate.project), "sha256:" + "d" * 64, OTHER, context="another rendering")
    assert "serving" not in gate.would_release()


def test_each_unplaced_failure_is_carried_to_the_next_night(gate):
    for image_id in (OTHER, "sha256:" + "d" * 64):
        fail_in(gate, id=image_id)
    gate.project.ok("nightly", "carry")
    for path in gate.project.results.glob("sm*"):
        path.unlink()
    assert " ".join(gate.release()[1]["reasons"]).count("whose digest is unknown") == 2


def test_an_audit_counts_only_if_it_read_verified_wheels(gate):
    gate.build(verified=False, env={"NEW": "1"})
    gate.prove(wheels_verified=False)
    gate.refuses("whose hashes cannot be checked")
    gate.prove("sm75")
    gate.refuses("sm80: forward is required, and nothing is proven")
    gate.build(env={"NEW": "1"})
    assert gate.would_release() == ""


@pytest.mark.parametrize(
    ("name", "earlier", "counts"),
    [
        (GEMMA, {"revision": 2}, True),
        (GEMMA, {"revision": 2, "limit": "it may have been any crash"}, False),
        ("serving", {"revision": 2}, False),
        ("selector", {"revision": None, "detail": "vLLM takes flash-attn."}, False),
        ("selector", {"revision": None, "detail": "vLLM takes xformers."}, True),
        ("server", {"revision": None}, True),
    ],
)
def test_a_pass_does_not_outlive_a_probe_that_was_made_stricter(gate, name, earlier, counts):
    gate.prove("sm75")
    gate.prove("sm80", fields={name: earlier})
    if not counts:
        gate.refuses(f"{name}: its probe has been made stricter")
        gate.prove("sm80")
    assert "stricter" not in gate.would_release()


@pytest.fixture
def model(gate):
    folder = gate.project.folder / "weights"
    folder.mkdir()
    (folder / "model.safetensors").write_text("one")
    gate.project.write(python="3.11", models={"own": {"path": "weights"}})
    return folder


def prove_with(gate, folder):
    gate.prove(fields={"model-own": {"model": {"path": folder.name, "contents": checksum(folder)}}})


def test_a_pass_does_not_outlive_its_model(gate, model):
    prove_with(gate, model)
    (model / ".cache").write_text("a download tool's own")
    assert "model" not in gate.would_release()
    (model / "model.safetensors").unlink()
    (model / "model.safetensors").write_text("two")
    gate.refuses("model-own: its pass was for other files than weights holds now")
    prove_with(gate, model)
    assert "model" not in gate.would_release()


def test_where_launch_is_required_so_is_each_model_as_it_is_configured_today(gate, model):
    weights = write_model(model) / "model.safetensors"
    write_checkpoint(weights, {"w": [2**30]})
    gate.project.write(python="3.11", require="launch", models={"own": {"path": "weights"}})
    gate.prove(virtual=True, outcomes={"forward": "not-run", "launch-model-own": None})
    gate.refuses("launch-model-own")
    files = {"path": "weights", "contents": checksum_of_launched(launched_files(model))}
    own = {"model": files, "numbers": Numbers(outcome="unchecked", reason="it is large")}
    gate.prove(virtual=True, outcomes={"forward": "not-run"}, fields={"launch-model-own": own})
    with weights.open("r+b") as file:  # Of large weights, that rung reads only the header.
        file.seek(2**20)
        file.write(b"two")
    assert "the numbers of own are unchecked, since it is large." in gate.would_release()
    write_checkpoint(weights, {"renamed": [2**30]})
    gate.refuses("launch-model-own: its pass was for other files")
    write_checkpoint(weights, {"w": [2**30]})
    write_model(model, layers=3)
    gate.refuses("launch-model-own: its pass was for other files")


def test_right_numbers_of_a_model_get_no_note(gate, model):
    write_model(model)
    gate.project.write(python="3.11", require="launch", models={"own": {"path": "weights"}})
    files = {"path": "weights", "contents": checksum_of_launched(launched_files(model))}
    own = {"model": files, "numbers": Numbers(outcome="right")}
    gate.prove(virtual=True, outcomes={"forward": "not-run"}, fields={"launch-model-own": own})
    assert "numbers of own" not in gate.would_release()


def test_a_model_that_the_gate_cannot_see_goes_by_its_path_and_says_so(gate, model):
    prove_with(gate, model)
    model.rename(model.with_name("elsewhere"))
    assert "weights is not on this machine" in gate.would_release()
    gate.project.write(python="3.11", models={"own": {"path": "other"}})
    gate.refuses("its pass was for other files than other holds now")


def test_a_first_release_s_pass_with_a_model_counts_and_says_what_it_lacks(gate, model):
    gate.prove()
    assert "does not say which files it was for" in gate.would_release()


def test_a_virtual_card_earns_launch_and_never_forward(gate):
    gate.prove(virtual=True)
    gate.refuses("forward is required, and launch is proven")
    gate.build(require="launch")
    assert "its numbers were right on a virtual card" in gate.would_release()


def test_launch_takes_every_check_on_todays_card_or_a_real_one(gate):
    gate.build(require="launch")
    gate.prove("sm75")
    gate.prove("sm80", virtual=True, outcomes={"launch-serving": None})
    gate.refuses("sm80: launch is required, and compile is proven. launch-serving")
    gate.prove("sm80", virtual=True)
    assert "sm75" not in gate.would_release()
    gate.build(require="launch", targets=["t4", "a100-80gb"])
    gate.refuses("not on a virtual NVIDIA A100-SXM4-80GB")


def test_a_launch_failure_blocks_until_a_real_card_with_no_newer_driver_passes(gate):
    gate.prove("sm75")
    gate.prove("sm80", virtual=True, outcomes={"launch-serving": "fail"})
    gate.prove("sm80", hardware=Hardware(name="A100", driver="580.82.07"))
    gate.prove("sm80", hardware=Hardware(name="A100"))
    gate.prove("sm80", fields={"serving": {"revision": 1}})  # That made fewer requests.
    gate.refuses("launch-serving failed", code=1)
    gate.prove("sm80")
    assert "the virtual card and a real one disagree: launch-serving" in gate.would_release()
    assert "disagree" in gate.project.ok("report", "--json").out


def test_a_cpu_has_no_virtual_card_so_launch_means_forward():
    assert rungs_needed(Target("cpu-avx2"), "launch", "not-run") == ["audit", "import", "forward"]
