import json
import os
import shutil
import subprocess
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings
from playwright.sync_api import sync_playwright

from smokehouse.files import cache_folder
from smokehouse.lock.lockfile import current_lock
from smokehouse.lock.resolve import INSTALLERS
from smokehouse.matrix.read import read_matrix
from smokehouse.oci.engine import Engine, NoEngine
from smokehouse.run.plan import plan_for
from smokehouse.tools import program
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources
from smokehouse.wheels.store import fetch

from fixtures import cpu_stack, gpu_stack, small_stack
from fixtures.channel import Channel
from fixtures.engines import second_engines, small_base
from fixtures.gate import Gate
from fixtures.hub import Hub
from fixtures.index import LocalIndex
from fixtures.project import Project
from fixtures.registry import GuardedRegistry
from fixtures.token_registry import LOGIN, TokenRegistry
from fixtures.wheels import make_wheel

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
collect_ignore = ["fixtures"]


def pytest_addoption(parser):
    parser.addoption("--real-stacks", action="store_true", help="run the multi-gigabyte tests")
    parser.addoption("--slow", action="store_true", help="run the slow tests alone")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "real" and not config.getoption("--real-stacks")) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items, config):
    wants_slow = config.getoption("--slow")
    items[:] = [item for item in items if bool(item.get_closest_marker("slow")) == wants_slow]
    for item in items:
        if {"engine", "guarded_registry"} & set(item.fixturenames):
            item.add_marker("engine")
    # The longest tests start first, so that the workers finish together.
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def lacking(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def compiler():
    if not shutil.which("g++"):
        lacking("g++")


@pytest.fixture(scope="session")
def emulator():
    if not shutil.which("qemu-x86_64"):
        lacking("qemu-user")


@pytest.fixture(scope="session")
def cross_compiler(compiler, emulator):
    return shutil.which("aarch64-linux-gnu-gcc") or lacking("gcc-aarch64-linux-gnu")


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory, worker_id):
    """One for all the workers of a run."""
    own = tmp_path_factory.getbasetemp()
    return own if worker_id == "master" else own.parent


@pytest.fixture(scope="session")
def engine(request, common_folder):
    try:
        engine = (
            Engine() if {"SMOKEHOUSE_REGISTRY", "SMOKEHOUSE_BASE"} <= os.environ.keys() else None
        )
    except NoEngine:
        engine = None
    if not engine:
        lacking('an engine: eval "$(scripts/local-engine start)"')
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--real-stacks"):
            patch.setenv("SMOKEHOUSE_BASE", small_base(common_folder))
        yield engine


@pytest.fixture(scope="session")
def docker(engine):
    def run(*arguments, check=True, **options):
        command = ["docker", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def other_engines(engine, tmp_path_factory):
    """Docker on overlay2, and podman: each a function that runs a command and gives its output."""
    if not (shutil.which("podman") and os.getuid() == 0):
        lacking("podman, and root")
    with second_engines(tmp_path_factory.mktemp("engines")) as commands:
        yield commands


@pytest.fixture(scope="session")
def guarded_registry(tmp_path_factory):
    if not (shutil.which("docker-registry") and shutil.which("htpasswd")):
        lacking("docker-registry and htpasswd")
    with closing(GuardedRegistry(tmp_path_factory.mktemp("registry"))) as registry:
        yield registry


@pytest.fixture(scope="session")
def fetched_tools(common_folder):
    with pytest.MonkeyPatch.context() as patch, FileLock(common_folder / "tools.lock"):
        patch.setenv("SMOKEHOUSE_CACHE", str(common_folder / "tools"))
        return [str(Path(program(name)).parent) for name in ("cosign", "grype")]


@pytest.fixture
def tools(fetched_tools, project, tmp_path, monkeypatch):
    """The real cosign and Grype. They are given no way to reach their makers' servers."""
    monkeypatch.setenv("PATH", os.pathsep.join([*fetched_tools, os.environ["PATH"]]))
    monkeypatch.setenv("GRYPE_DB_CACHE_DIR", str(tmp_path / "grype"))
    monkeypatch.setenv("GRYPE_DB_AUTO_UPDATE", "false")
    monkeypatch.setenv("GRYPE_CHECK_FOR_APP_UPDATE", "false")


@pytest.fixture
def new_key(tools, tmp_path, monkeypatch):
    """Makes a pair, sets its private half, and gives the path of the public one."""
    monkeypatch.setenv("COSIGN_PASSWORD", "a-password-7")

    def make(name="cosign"):
        command = ["cosign", "generate-key-pair", f"--output-key-prefix={name}"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        monkeypatch.setenv("SMOKEHOUSE_SIGNING_KEY", (tmp_path / f"{name}.key").read_text())
        return tmp_path / f"{name}.pub"

    return make


@pytest.fixture
def token_registry():
    with closing(TokenRegistry()) as registry:
        yield registry


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    """As `docker login` would, in a configuration of the test's own."""
    config = tmp_path / "docker"
    config.mkdir()
    if usual := os.environ.get("DOCKER_CONFIG"):
        (config / "cli-plugins").symlink_to(f"{usual}/cli-plugins")
    (config / "config.json").write_text('{"auths": {}}')
    monkeypatch.setenv("DOCKER_CONFIG", str(config))

    def save(host, **entry):
        auths = {host: entry or {"auth": LOGIN}}
        (config / "config.json").write_text(json.dumps({"auths": auths}))

    return save


@pytest.fixture
def browser():
    if not (chromium := shutil.which("chromium")):
        lacking("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="session")
def installer(request, tmp_path_factory):
    """The real uv wheel that locks name, from this machine's usual index."""
    root = request.config.rootpath
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMOKEHOUSE_CACHE", str(tmp_path_factory.mktemp("installer")))
        stack = read_matrix(root / "matrix.yaml").stacks[0]
        return fetch(INSTALLERS["x86_64"], Catalog(stack, read_sources(root)))


@pytest.fixture(scope="session")
def real_wheels(request, tmp_path_factory):
    """NumPy and setuptools as the shipped CPU stack locks them, from this machine's usual index."""
    root = request.config.rootpath
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMOKEHOUSE_CACHE", str(tmp_path_factory.mktemp("real-wheels")))
        stack = next(s for s in read_matrix(root / "matrix.yaml").stacks if not s.is_gpu)
        catalog, lock = Catalog(stack, read_sources(root)), current_lock(stack)
        return [fetch(lock.package(name), catalog) for name in ("numpy", "setuptools")]


@pytest.fixture(scope="session")
def cuda_runtime(request, tmp_path_factory):
    """NVIDIA's own wheel of it, as the first shipped stack locks it."""
    root = request.config.rootpath
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMOKEHOUSE_CACHE", str(tmp_path_factory.mktemp("cuda-runtime")))
        stack = read_matrix(root / "matrix.yaml").stacks[0]
        wheel = current_lock(stack).package("nvidia-cuda-runtime")
        return fetch(wheel, Catalog(stack, read_sources(root)))


@pytest.fixture
def new_index(request):
    def start(**options):
        index = LocalIndex(**options)
        request.addfinalizer(index.close)
        return index

    return start


@pytest.fixture
def index(new_index):
    return new_index()


@pytest.fixture
def project(request, tmp_path, monkeypatch, capfd, index, worker_id):
    """An empty folder, on a machine whose only index is `index` and whose cache is empty."""
    for name in list(os.environ):
        if name.startswith(("UV_", "PIP_", "GITHUB_", "RUNNER_")) and name != "UV_SYSTEM_CERTS":
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "system"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("SMOKEHOUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    (tmp_path / "project").mkdir()
    if "engine" in request.fixturenames:  # The workers share it, and a stack names its image.
        return Project(tmp_path / "project", capfd, f"small-{worker_id}")
    return Project(tmp_path / "project", capfd)


@pytest.fixture
def hub(project, tmp_path, monkeypatch):
    """The hub's library reads its variables once, so commands that use it run as children."""
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        yield server
        server.shutdown()


@pytest.fixture
def compat_channel(project, tmp_path, monkeypatch):
    """conda-forge's forward-compatible libraries, as stubs that the virtual card must replace."""
    with closing(Channel(tmp_path / "channel")) as channel:
        for version in ("590.48.01", "595.45.04"):
            library = {"cuda-compat/libcuda.so.1": version.encode()}
            channel.newest = channel.add("cuda-compat-impl", version, library)
        monkeypatch.setenv("SMOKEHOUSE_CONDA_CHANNEL", channel.url)
        yield channel


@pytest.fixture
def publish(index, tmp_path):
    """Put a plain Python wheel on an index."""

    def add(name, version, *requires, day="2025-01-01", on=index, **options):
        wheel = make_wheel(tmp_path / "made", name, version, requires=requires, **options)
        on.add(wheel, day=day)
        return wheel

    return add


@pytest.fixture
def small(compiler, project, index, tmp_path):
    """The project, with the sound small stack on its index."""
    index.add(*small_stack.sound_wheels(tmp_path / "sound"))
    return project


@pytest.fixture
def shared_layers(project, tmp_path, common_folder):
    """Most of a small build is its system stage, which tests need not each build again."""
    shared = common_folder / "layers"
    shared.mkdir(exist_ok=True)
    (cache_folder() / "layers").symlink_to(shared)
    return shared


@pytest.fixture
def buildable(engine, installer, small, index, shared_layers):
    """The small stack, locked for the engine's base."""
    index.add(installer)
    small.locked(python="3.11")
    return small


@pytest.fixture
def on_cpu(compiler, real_wheels, project, index, tmp_path):
    """The project, with the small CPU stack on its index. `lock_cpu` locks it."""
    folder = tmp_path / "cpu"
    index.add(*real_wheels, cpu_stack.torch_wheel(folder), cpu_stack.vllm_wheel(folder))

    def lock_cpu(**settings):
        own = {"python": "3.11", "vllm": "1.0+cpu", "targets": cpu_stack.TARGETS}
        env = {"OPENBLAS_NUM_THREADS": "1", **settings.pop("env", {})}  # Its threads spin.
        return project.locked(**own | settings, env=env)

    project.lock_cpu = lock_cpu
    return project


@pytest.fixture
def servable(compiler, real_wheels, cuda_runtime, project, index, tmp_path):
    """The project, with the small CUDA stack on its index."""
    index.add(*real_wheels, cuda_runtime, *gpu_stack.wheels(tmp_path / "gpu"))
    return project


@pytest.fixture
def launchable(compiler, real_wheels, cuda_runtime, project, index, tmp_path):
    """Locks the small CUDA stack, broken in the ways that are named, and gives the project."""

    def lock(*faults, architectures=(75, 80), **settings):
        index.add(*real_wheels, cuda_runtime, *gpu_stack.wheels(tmp_path / "gpu", architectures))
        env = {
            "FAULTS": " ".join(faults),
            "OPENBLAS_NUM_THREADS": "1",
            "SMOKEHOUSE_FALLBACK": "off",
            **settings.pop("env", {}),
        }
        project.locked(cuda="13.0", env=env, **settings)
        return project

    return lock


@pytest.fixture
def guarded_gate(small, guarded_registry, log_in, monkeypatch):
    log_in(guarded_registry.door)
    repository = f"{guarded_registry.door}/team/{os.urandom(4).hex()}"
    monkeypatch.setenv("SMOKEHOUSE_REGISTRY", repository)
    guarded_registry.requests_left = guarded_registry.hidden = guarded_registry.refused = None
    return Gate(small, repository)


@pytest.fixture
def only_probes(monkeypatch):
    """Leaves all other probes out of each smoke, since every probe starts a Python."""

    def keep(*patterns):
        def shorter_plan(*arguments):
            plan = plan_for(*arguments)
            probes = (p for p in plan.probes if any(fnmatch(p.name, each) for each in patterns))
            return replace(plan, probes=tuple(probes))

        monkeypatch.setattr("smokehouse.smoke.stack_test.plan_for", shorter_plan)

    return keep
