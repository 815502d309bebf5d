"""Files as teams keep them: included requirements, projects, Dockerfiles and commands."""

import contextlib

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from smokehouse.adhoc.request import make_request
from smokehouse.errors import BadInput
from smokehouse.files import write_text

from fixtures.project import BASE
from fixtures.wheels import make_wheel

HASH = "ab" * 32
DOCKERFILE = r"""# syntax=docker/dockerfile:1
ARG PYTHON=3.11
FROM python:${PYTHON}-slim AS base
ARG VLLM=1.0
WORKDIR /app
COPY deploy/base.txt ./requirements.txt

FROM base AS compiler
RUN pip install cmake==3

from base as environment
RUN --mount=type=cache,target=/root/.cache \
    # a comment inside the command
    python -m venv /opt/venv && /opt/venv/bin/pip install -r requirements.txt "vllm==${VLLM}"

FROM base
COPY --from=compiler /build/tool /bin/
COPY --from=environment /opt/venv /opt/venv
ENV VLLM_LOGGING_LEVEL=DEBUG
RUN <<EOF
cd /
uv pip install --system --no-deps \
  plugin==2
EOF
ENTRYPOINT ["vllm", "serve", "org/model"]
CMD ["--max-model-len", "8192"]
"""
POETRY = """
[tool.poetry]
name = "service"
[tool.poetry.dependencies]
python = "~3.11"
vllm = "1.0"
lib = {version = "^1.2", extras = ["fast"]}
colorama = {version = "*", platform = "win32"}
audio = {version = "1", optional = true}
[tool.poetry.group.dev.dependencies]
pytest = "*"
"""
POETRY_LOCK = f"""
[[package]]
name = "vllm"
version = "1.0"
groups = ["main"]
files = [{{file = "vllm-1.0-py3-none-any.whl", hash = "sha256:{HASH}"}}]
[package.dependencies]
colorama = {{version = "*", markers = "sys_platform == 'win32'"}}

[[package]]
name = "colorama"
version = "1"
groups = ["main"]
markers = "sys_platform == 'win32'"

[[package]]
name = "pytest"
version = "9"
groups = ["dev"]

[metadata]
lock-version = "2.1"
python-versions = ">=3.10,<3.12"
"""


def written(folder, files):
    """The first is the one that is given."""
    for name, text in files.items():
        write_text(folder / name, text)
    return folder / next(iter(files))


@pytest.fixture
def read(tmp_path):
    def request_for(files):
        path = written(tmp_path, files)
        return make_request([], path.read_text(), str(path), target="t4")

    return request_for


def texts(pins):
    return sorted(map(str, pins))


def test_included_files_give_pins_bounds_and_hashes(read):
    request = read({
        "requirements.txt": "-r deploy/base.txt\nlib\n",
        "deploy/base.txt": f"\ufeff-c../limits.txt\r\nvllm==1.0 \\\r\n  --hash=sha256:{HASH}\r\n",
        "limits.txt": "lib==2\ndjango<5  # not used\n",
    })  # fmt: skip
    assert (texts(request.pins), request.hashes) == (["lib==2", "vllm==1.0"], {"vllm": {HASH}})
    assert texts(request.constraints) == ["django<5", "lib==2"]


def test_a_project_is_its_dependencies_with_uv_s_tables(read):
    request = read({"pyproject.toml": """
[build-system]
requires = ["cmake==3"]
[project]
requires-python = ">=3.13"
dependencies = ["lib>=1", "fork",
  "torch==2.0"]
optional-dependencies = {serve = ["vllm==1.0"], docs = ["sphinx"]}
[tool.uv]
constraint-dependencies = ["numpy<2"]
override-dependencies = ["xformers==0.3"]
sources.fork = {git = "https://example.com/fork"}
sources.torch = {index = "own"}
index = [{name = "own", url = "https://me:hunter2@example.com/simple", explicit = true}]
"""})  # fmt: skip
    assert texts(request.pins) == ["lib>=1", "torch==2.0", "vllm==1.0"]
    assert (texts(request.constraints), texts(request.overrides)) == (
        ["numpy<2"],
        ["xformers==0.3"],
    )
    assert ([each.name for each in request.unreadable], request.remarks) == (
        ["fork"],
        ("the extra docs",),
    )
    assert (request.pythons, len(request.indexes)) == (("3.13", "3.14"), 1)
    assert "hunter2" not in repr(request)


def test_poetry_s_tables(read):
    request = read({"pyproject.toml": POETRY})
    assert texts(request.pins) == [
        'colorama ; sys_platform == "win32"',
        "lib[fast]<2.0,>=1.2",
        "vllm==1.0",
    ]
    assert (request.pythons, request.remarks) == (("3.11",), ("the extra audio", "the group dev"))


@pytest.mark.parametrize(
    "text",
    [
        POETRY_LOCK,
        POETRY_LOCK.replace('groups = ["main"]\n', "").replace(
            'groups = ["dev"]', 'category = "dev"'
        ),
    ],
    ids=["with groups", "older"],
)
def test_poetry_s_lock_gives_its_main_group_on_linux(read, text):
    request = read({"poetry.lock": text})
    assert (texts(request.pins), request.hashes) == (["vllm==1.0"], {"vllm": {HASH}})
    assert (request.is_whole, request.pythons) == (True, ("3.11", "3.10"))


@pytest.mark.parametrize("space", [" ", "\xa0", " \x1b[0m"])
def test_a_dockerfile_gives_what_its_last_stage_has_and_starts(read, space):
    request = read({"Dockerfile": DOCKERFILE.replace(" ", space), "deploy/base.txt": "torch==2.0"})
    installs = [(texts(each.pins), each.has_dependencies) for each in request.installs]
    assert installs == [(["torch==2.0", "vllm==1.0"], True), (["plugin==2"], False)]
    assert (request.python, request.remarks) == ("3.11", ("the stage on line 8",))
    assert (request.model, str(request.arguments)) == ("org/model", "--max-model-len 8192")
    assert request.variables == {"VLLM_LOGGING_LEVEL": "DEBUG"}


@pytest.mark.parametrize(
    "step", ["FROM registry.example.com/ours:1", "FROM ubuntu\nRUN conda install pytorch"]
)
def test_a_dockerfile_with_packages_from_elsewhere_is_not_taken_to_be_whole(read, step):
    assert len(read({"Dockerfile": f"{step}\nRUN pip install lib==1"}).unreadable) == 1


@pytest.mark.parametrize(
    "command",
    [
        "pip install vllm==1.0\nexport A=1\nHF_TOKEN=hf_secret vllm serve org/model --config c.yaml -tp 2 > log 2>&1 &",
        "$ sudo docker run --rm -it --gpus all -p 8000:8000 -e A=1 --env=HF_TOKEN=hf_secret \\\n"
        "  vllm/vllm-openai:v1.0 --model org/model --dtype half -tp 2",
    ],
)
def test_a_server_s_command_gives_its_model_flags_and_variables(read, command):
    request = read({"start.sh": command, "c.yaml": "dtype: half"})
    assert (texts(request.pins), request.model, request.dtype) == (
        ["vllm==1.0"],
        "org/model",
        "float16",
    )
    assert (request.arguments.cards, list(request.variables)) == (2, ["A", "HF_TOKEN"])
    assert "hf_secret" not in repr(request)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.txt": "lib\n-r b.txt"}, r"a.txt:2: there is no file \S*b.txt"),
        ({"a.txt": "-r a.txt"}, "includes itself"),
        ({"a.txt": "-r b.txt", "b.txt": "lib\nand so on, please"}, "b.txt:2: this is not a requirement"),
        ({"a.txt": "lib==1\n-c b.txt", "b.txt": "lib>1"}, r"on line 1 and line 1 of \S*b.txt"),
        ({"Dockerfile": "FROM python\nRUN pip install vllm==$V"}, "Dockerfile:2: `vllm==.V` cannot"),
        ({"Dockerfile": "FROM python\nRUN uv sync"}, "give --from that lock"),
        ({"Dockerfile": "FROM python\nRUN if x; then pip install a==1; fi"}, "under a condition"),
        ({"pyproject.toml": "[project]\ndependencies = ['a==1', 'b c d']"}, "toml:2: `b c d` is not"),
        ({"pyproject.toml": "[project]\ndynamic = ['dependencies']"}, "are dynamic"),
    ],
)  # fmt: skip
def test_what_cannot_be_followed_is_refused_with_its_place(read, files, words):
    with pytest.raises(BadInput, match=words):
        read(files)


@given(
    st.sampled_from([DOCKERFILE.replace("-r requirements.txt", ""), POETRY, POETRY_LOCK]),
    st.integers(0, 600),
    st.integers(0, 40),
    st.text("=[]{}\"'$\\ \n<-1a", max_size=6),
)
def test_damage_never_gives_a_traceback(text, at, length, piece):
    with contextlib.suppress(BadInput):
        assert make_request([], text[:at] + piece + text[at + length :], target="t4").targets


def installed_by(project, files):
    path = written(project.folder / "theirs", files)
    answer = project.run("check", "--from", path, "--target=a100", "--json").json
    assert "errors" not in answer
    return answer["verdict"], {each["name"]: each["version"] for each in answer["packages"]}


@pytest.fixture
def with_a_plugin(small, publish):
    for version in "123":
        publish("lib", version)
    publish("plugin", "1", "lib>=2")
    return small


@pytest.mark.parametrize(
    ("script", "versions"),
    [
        ("pip install lib==1 && pip install plugin", {"lib": "3", "plugin": "1"}),
        ("pip install lib==2\npip install plugin", {"lib": "2", "plugin": "1"}),
        ("pip install lib==2; pip install -U lib", {"lib": "3"}),
        ("pip install --no-deps plugin", {"plugin": "1"}),
        ("pip install plugin && pip uninstall -y lib", {"plugin": "1"}),
    ],
)
def test_several_installs_end_as_pip_would_leave_them(with_a_plugin, script, versions):
    assert installed_by(with_a_plugin, {"setup.sh": script})[1] == versions


def test_a_constraint_bounds_a_dependency_installs_nothing_and_is_read_anew(with_a_plugin):
    files = {"requirements.txt": "-c limits.txt\nplugin", "limits.txt": "lib<3\nvllm==1.0"}
    assert installed_by(with_a_plugin, files) == ("clear", {"lib": "2", "plugin": "1"})
    files["limits.txt"] = "lib<2"
    assert installed_by(with_a_plugin, files) == ("broken", {"lib": "1", "plugin": "1"})


def test_init_keeps_constraints_relative_wheels_and_the_server_but_no_secret(with_a_plugin):
    project = with_a_plugin
    wheel = make_wheel(project.folder / "wheels", "own", "1", requires=["plugin"])
    path = written(project.folder, {
        "start.sh": "pip install -r requirements.txt\nHF_TOKEN=hf_x A=1 vllm serve ./chat --api-key k -tp 2 --port 1",
        "requirements.txt": f"-c limits.txt\nvllm==1.0\n./wheels/{wheel.name}",
        "limits.txt": "lib<3",
    })  # fmt: skip
    with contextlib.chdir(project.folder):
        assert "secrets are left out" in project.ok("init", "--from", path, "--target=a100").err
    matrix = yaml.safe_load((project.folder / "matrix.yaml").read_text())
    ((name, entry),) = matrix["stacks"].items()
    assert (entry["packages"], entry["constraints"]) == ([f"wheels/{wheel.name}"], ["lib<3"])
    assert entry["env"] == {"A": "1"}
    assert entry["models"] == {"chat": {"path": "chat", "args": ["-tp", "2"], "gpus": 2}}
    entry["base"], project.images = BASE, project.folder / "images" / name
    (project.folder / "matrix.yaml").write_text(yaml.safe_dump(matrix))
    project.ok("lock")
    assert project.versions["lib"] == "2"
    project.ok("check", "--from", project.images / "lock.json", "--target=a100")


def test_a_matrix_s_constraint_stales_its_lock_and_must_be_a_bound(with_a_plugin):
    project = with_a_plugin
    assert project.locked(packages=["plugin"])["lib"] == "3"
    project.write(packages=["plugin"], constraints=["lib<3", "absent<1"])
    assert "older than its constraints" in project.run("render").err
    project.ok("lock")
    assert (project.versions["lib"], "absent" in project.versions) == ("2", False)
    project.write(constraints=["lib"])
    assert "is no bound on a version" in project.run("lock").err
