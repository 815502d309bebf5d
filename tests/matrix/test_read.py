import contextlib
import json
from datetime import date

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from smokehouse.errors import BadInput
from smokehouse.hardware.targets import Target
from smokehouse.matrix.read import read_matrix
from smokehouse.matrix.schema import json_schema

SMALLEST = """\
format: 1
stacks:
  one:
    python: 3.10
    vllm: 0.11.2
    targets: [t4, sm80]
"""
EVERYTHING = """\
format: 1
registry: registry.example.com/team/vllm
defaults:
  python: 3.12
  apt: [git]
  env: {A: one, B: two}
  backends: {flash-attn: [sm80, sm90]}
stacks:
  all:
    cuda: 12.10
    vllm: wheels/vllm-0.11.2+fork-cp38-abi3-linux_x86_64.whl
    torch: 2.9.0
    flashinfer: https://example.com/flashinfer_python-0.5.2%2Bcu128-py3-none-any.whl
    as-of: 2025-11-21
    targets: [t4, a100]
    driver: {t4: 550.54}
    packages: ["vllm[audio]", Some_Thing>=1]
    overrides: [torch, numpy<2]
    omit: {pyairports: gone from the index}
    apt: [libgl1]
    env: {B: true, VLLM_ATTENTION_BACKEND: XFORMERS}
    indexes: {pytorch: {url: "https://example.com/whl/cu128", packages: [torch]}}
    template: own.j2
"""


@pytest.fixture
def read(tmp_path):
    def stacks(text):
        (tmp_path / "matrix.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_matrix(tmp_path / "matrix.yaml").stacks

    return stacks


def test_every_key(read, tmp_path):
    (stack,) = read(EVERYTHING)
    t4, a100 = Target("sm75"), Target("sm80")
    assert (stack.python, stack.cuda, stack.as_of) == ("3.12", "12.10", date(2025, 11, 21))
    assert stack.base == "python:3.12-slim-trixie"
    assert stack.pin("vllm").path == tmp_path / "wheels" / stack.pin("vllm").file
    assert stack.pin("flashinfer-python").version == "0.5.2+cu128"
    assert str(stack.pin("some-thing")) == "some-thing>=1"
    assert list(map(str, stack.overrides)) == ["torch==2.9.0", "numpy<2"]
    assert stack.promises == {"flash-attn": (a100,), "xformers": (t4, a100)}
    assert stack.drivers == {t4: "550.54"}
    assert stack.apt == ("git", "libgl1")
    assert stack.env == {"A": "one", "B": "true", "VLLM_ATTENTION_BACKEND": "XFORMERS"}
    assert stack.index_of("torch") == "pytorch"
    assert stack.template == tmp_path / "own.j2"


@pytest.mark.parametrize(
    "saved",
    [
        SMALLEST.replace("\n", "\r\n"),
        SMALLEST.encode("utf-8-sig"),
        SMALLEST.encode("utf-16"),
        SMALLEST.replace("targets: [t4, sm80]", "Targets: [T4, SM_80]").replace("vllm:", "vLLM:"),
        SMALLEST.replace("3.10", '"3.10"').replace("0.11.2", "v0.11.2"),
        SMALLEST + "    apt:\n---\n",
    ],
)
def test_as_people_save_it(read, saved):
    (clean,), (other,) = read(SMALLEST), read(saved)
    assert clean.python == other.python == "3.10"
    assert (clean.pins, clean.targets) == (other.pins, other.targets)


def test_lists_multiply_and_exclude_drops(read):
    stacks = read("""
format: 1
stacks:
  vllm{vllm}-py{python}:
    python: [3.10, 3.12]
    vllm: [0.11.2, vllm-1.0+fork-py3-none-any.whl]
    base: python:{python}-slim-bookworm
    targets: t4
    exclude: [{vllm: 0.11.2, python: 3.10}]
""")
    names = ["vllm1.0-fork-py3.10", "vllm0.11.2-py3.12", "vllm1.0-fork-py3.12"]
    assert [stack.name for stack in stacks] == names
    assert stacks[0].base == "python:3.10-slim-bookworm"


@pytest.mark.parametrize(
    ("default", "own", "rungs"),
    [
        ("{}", "Launch", ["launch", "launch"]),
        ("launch", "{t4: forward}", ["forward", "launch"]),
        ("{t4: compile}", "launch", ["launch", "launch"]),
        ("{t4: compile}", "{a100: launch}", ["compile", "launch"]),
    ],
)
def test_one_rung_may_be_required_of_every_target(read, default, own, rungs):
    (stack,) = read(f"{SMALLEST}    require: {own}\ndefaults:\n  require: {default}\n")
    assert stack.required == dict(zip(("sm75", "sm80"), rungs, strict=True))


def test_a_default_driver_holds_for_the_targets_that_a_stack_does_not_name(read):
    (stack,) = read(f"{SMALLEST}    driver: {{t4: 535}}\ndefaults:\n  driver: 580\n")
    assert list(stack.drivers.values()) == ["535", "580"]


def test_anchors_and_merges(read):
    _, two = read(
        SMALLEST.replace("one:", "one: &one") + "  two:\n    <<: *one\n    vllm: 0.19.1\n"
    )
    assert (two.python, two.pin("vllm").version) == ("3.10", "0.19.1")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("xformer: 1.0", "unknown key `xformer`.\nFix: did you mean `xformers`?"),
        ("vllm: 0.19.1", "`vllm` is repeated; it is also on line 5"),
        ("backends: {flash-attn: [sm8]}", "unknown target `sm8`.\nFix: name its architecture"),
        ("backends: {flashinfre: [sm80]}", "did you mean `flashinfer`?"),
        ("backends: {triton: [h100]}", "sm90, which is not among this stack's targets"),
        ("driver: {t4: 550, sm75: 560}", "`sm75` repeats `t4`"),
        ("driver: {t5: 550}", "unknown target `t5`"),
        ("features: [softcaping]", "did you mean `soft-capping`?"),
        ("models: {a: {path: a, arg: b}}", "did you mean `args`?"),
        ("models: {a: {path: a, gpus: two}}", "is not a count"),
        ("models: {a: {path: a, hub: org/a}}", "needs `path` or `hub`"),
        ("models: {a: {hub: 'https://example.com/a'}}", "not a name on the hub"),
        ("models: {../a: {path: a}}", "not a name for a model"),
        ("source: {patch: a}", "did you mean `patches`?"),
        ("require: {t4: compiled}", "did you mean `compile`?"),
        ("require: {h100: import}", "sm90, which is not among this stack's targets"),
        ("runners: {t4: []}", "at least one entry"),
        ("waive-failures: [{digest: 3f9a, check: a, reason: b}]", "12 digits of one"),
        ("waive-failures: [{digest: 123456789012, check: a, reson: b}]", "did you mean `reason`?"),
        ("driver: new", "not a driver version"),
        ("indexes: {a: {url: 'https://x/s', pakages: [b]}}", "did you mean `packages`?"),
        ("torch: [2.8.0, 2.9.0]", "name the stack `one-{torch}`"),
        ("torch: latest", "`latest` is not a version"),
        ("torch: dist/vllm-1.0-py3-none-any.whl", "a wheel of vllm, not of torch"),
        ("packages: ['x @ git+https://example.com/x']", "must end in a commit"),
        ("packages: ['--index-url=x']", "not a requirement"),
        ("overrides: [vllm==0.9]", "contradicts this stack's own pin"),
        ("omit: {vllm: why not}", "both asked for and omitted"),
        ("omit: [ray]", "`omit` needs a mapping"),
        ("as-of: 01/02/2025", "write year-month-day"),
        ("apt: ['git; id']", "not a Debian package"),
        ('env: {A: "x\\nRUN id"}', "line break"),
        ("env: {VLLM_ATTENTION_BACKEND: MAGIC}", "no probe can test"),
        ("base: Not An Image", "not an image's name"),
        ("exclude: [{pyton: 3.10}]", "did you mean `python`?"),
        ("\tcuda: 12.8", "indent with spaces"),
    ],
)
def test_refusals_name_the_line(read, line, words):
    with pytest.raises(BadInput) as refusal:
        read(f"{SMALLEST}    {line}\n")
    assert "matrix.yaml:7: " in str(refusal.value)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    "line",
    [
        "env: {HF_TOKEN: hf_hunter2}",
        "source: {env: {HF_TOKEN: hf_hunter2}}",
        "models: {a: {path: a, args: [--api-key=hunter2]}}",
        "env: {HTTPS_PROXY: 'http://me:hunter2@proxy'}",
        "torch: https://me:hunter2@example.com/torch-2-py3-none-any.whl",
        "torch: https://example.com/torch-2-py3-none-any.whl?token=hunter2",
        "indexes: {a: {url: 'https://me:hunter2@x/s', packages: [b]}}",
    ],
)
def test_credentials_are_refused_and_not_repeated(read, line):
    with pytest.raises(BadInput, match=r"credential") as refusal:
        read(f"{SMALLEST}    {line}\n")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        (f"```yaml\n{SMALLEST}```", "Markdown fence"),
        (SMALLEST.replace("vllm: ", "vllm:\xa0"), "non-breaking space"),
        (SMALLEST.replace("format: 1", "format: 2") + "new: key", "unknown format `2`"),
        (SMALLEST.replace("format: 1", ""), "add `format: 1`"),
        (SMALLEST.replace("sm80", "avx2"), "for GPUs or for CPUs"),
        (SMALLEST.replace("one:", "../up:"), "cannot be a folder's name"),
        (SMALLEST + SMALLEST.partition("stacks:")[2].replace("one", "ONE"), "two stacks are named"),
        (SMALLEST + "    VLLM: 1.0", "`VLLM` repeats `vllm`"),
        (SMALLEST.encode() + b"# caf\xe9\n", "save the file as UTF-8"),
        ("#" * 2**21, "larger than 1 MiB"),
        ("[" * 100_000, "nested deeper"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "more than",
        ),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_whole_file_refusals(read, text, words):
    with pytest.raises(BadInput, match=words):
        read(text)


def test_damage_never_gives_a_traceback(read):
    pieces = [
        "",
        "[",
        "{",
        ": ",
        "- ",
        "\n",
        "null",
        "*x",
        "@",
        "\0",
        "é",
        "http://[",
        "~x/",
        "{a: b}",
    ]

    @given(st.integers(0, len(EVERYTHING)), st.integers(0, 30), st.sampled_from(pieces))
    def damage(at, length, piece):
        with contextlib.suppress(BadInput):
            assert read(EVERYTHING[:at] + piece + EVERYTHING[at + length :])[0].pins

    damage()


def test_the_committed_schema_is_current_and_takes_real_matrices(request):
    root = request.config.rootpath
    schema = json.loads((root / "matrix.schema.json").read_text())
    assert schema == json_schema()
    for text in (SMALLEST, EVERYTHING, (root / "matrix.yaml").read_text()):
        jsonschema.validate(json.loads(json.dumps(yaml.safe_load(text), default=str)), schema)
    with pytest.raises(jsonschema.ValidationError, match="xformer"):
        jsonschema.validate(yaml.safe_load(SMALLEST + "    xformer: 1.0"), schema)
