"""The splice beside a plain Dockerfile. Both compile bytecode and write a gzip OCI layout.

The wheels are downloaded, and the system stage built, before any clock starts. Run it on a quiet
machine with an engine, SMOKEHOUSE_REGISTRY and 50 GB of free disk. It empties the engine's cache of
its own plain builds, and no other. Each command runs once. With the argument `patch` it times the
plain Dockerfile and the edit of a patch alone.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml
from measuring import measure

from smokehouse.facts.archive import inflated, members_of
from smokehouse.files import scratch_folder
from smokehouse.image.context import context_of
from smokehouse.image.dockerfile import stages_of
from smokehouse.image.request import BuildJob, Options, request_for
from smokehouse.image.splice.assemble import Splice, wheel_layers
from smokehouse.image.splice.layers import make_layers
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.read import read_matrix
from smokehouse.oci.engine import Engine
from smokehouse.oci.layout import Image
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources
from smokehouse.wheels.store import fetch_all, stored_path

STACK = "vllm0.35-cu130"
OPTIONS = Options(
    *map(os.environ.get, ("SMOKEHOUSE_BASE", "SMOKEHOUSE_APT_MIRROR", "SMOKEHOUSE_BUILD_NETWORK"))
)
PLAIN = """
FROM system
RUN --mount=from=wheels,target=/plain-wheels --mount=from=installer,target=/mnt/uv \\
    python -m zipfile --extract /mnt/uv/*.whl /tmp/uv \\
 && install /tmp/uv/*.data/scripts/uv /tmp/uv/run \\
 && /tmp/uv/run pip install --python /opt/venv --no-cache --offline --no-deps --compile-bytecode \\
      /plain-wheels/*.whl && rm -r /tmp/uv
"""


class Project:
    """A copy of the shipped stack, whose vLLM can be replaced."""

    def __init__(self, folder):
        self.folder, self.matrix = folder, yaml.safe_load(Path("matrix.yaml").read_text())
        self.matrix["stacks"] = {STACK: self.matrix["stacks"][STACK]}
        shutil.copytree(Path("images", STACK), folder / "images" / STACK)
        self.prepare()

    def command(self, *arguments):
        return [
            sys.executable,
            "-m",
            "smokehouse",
            *arguments,
            f"--matrix={self.folder}/matrix.yaml",
        ]

    def prepare(self):
        (self.folder / "matrix.yaml").write_text(yaml.safe_dump(self.matrix))
        measure(*self.command("lock"))
        (stack,) = read_matrix(self.folder / "matrix.yaml").stacks
        self.lock, self.catalog = current_lock(stack), Catalog(stack, read_sources(Path()))
        fetch_all((*self.lock.wheels, self.lock.installer), self.catalog, Progress())
        measure(*self.command("audit"))
        context_of(stack, self.lock).write()
        self.job = BuildJob(stack, self.lock, self.catalog, Engine(), OPTIONS)
        self.splice = Splice(self.job)
        self.splice.system(Progress())

    def replace_vllm(self):
        wheel = self.lock.package("vllm")
        shutil.copyfile(stored_path(wheel), self.folder / wheel.file)
        with zipfile.ZipFile(self.folder / wheel.file, "a") as archive:
            archive.writestr("vllm/fork.py", "")
        self.matrix["stacks"][STACK]["vllm"] = wheel.file
        self.prepare()

    def patch_and_run(self, word):
        """From an edit of a patch to a container that has run the patched vLLM."""
        diff = f"--- /dev/null\n+++ b/vllm/patched.py\n@@ -0,0 +1 @@\n+print({word!r})\n"
        (self.folder / "a.patch").write_text(diff)
        self.matrix["stacks"][STACK]["patches"] = {"vllm": "a.patch"}
        (self.folder / "matrix.yaml").write_text(yaml.safe_dump(self.matrix))
        measure(*self.command("lock"))
        measure(*self.command("build"))
        run = ["docker", "run", "--rm", "--network=none", "--entrypoint=python"]
        file = f"/opt/venv/lib/python{self.lock.python}/site-packages/vllm/patched.py"
        said = subprocess.check_output([*run, f"smokehouse/vllm:{STACK}", file], text=True)
        assert said.strip() == word

    def push(self):
        answer = subprocess.check_output(self.command("build", "--push", "--json"))
        return json.loads(answer)["images"][0]


def forget(layers):
    for layer in layers:
        shutil.rmtree(layer.entry, ignore_errors=True)


def timed(work):
    os.sync()
    started = time.monotonic()
    work()
    return time.monotonic() - started


def inflate_and_hash(wheel):
    with stored_path(wheel).open("rb") as stream:
        digest = hashlib.sha256()
        for member in members_of(stream, wheel.size):
            for piece in inflated(stream, member):
                digest.update(piece)


def plain_build(project):
    """Its seconds, and those of them that uv spent on bytecode."""
    with scratch_folder() as work:
        stages = {"wheels": project.lock.wheels, "installer": [project.lock.installer]}
        request = request_for(work, project.job, **stages)
        system = stages_of(project.job.context.texts["Dockerfile"]).system
        (request.context / "Dockerfile").write_text(
            f"ARG BASE={project.lock.base}\n{system}{PLAIN}"
        )
        command = ["docker", "buildx", "build", "--progress=plain", "--provenance=false"]
        command += [
            f"--build-context={name}={path}" for name, path in request.named_contexts.items()
        ]
        command += [f"--build-arg={name}={value}" for name, value in request.arguments.items()]
        command += [f"--secret=id={name},src={path}" for name, path in request.secrets.items()]
        command += [f"--network={request.network or 'default'}", request.context]
        with (work / "log").open("w") as log:
            measure(
                *command,
                "--target=system",
                f"--output=type=oci,tar=false,dest={work}/system",
                errors=log,
            )
            cost = measure(*command, f"--output=type=oci,tar=false,dest={work}/layout", errors=log)
        minutes, seconds = re.search(
            r"Bytecode compiled \d+ files in (?:(\d+)m )?([\d.]+)s", (work / "log").read_text()
        ).groups()
    records = subprocess.check_output(["docker", "buildx", "du", "--verbose"], text=True)
    for record in records.split("\n\n"):
        if re.search("plain-wheels|local source for wheels", record):
            prune = ["docker", "buildx", "prune", "--force", f"--filter=id={record.split()[1]}"]
            subprocess.run(prune, check=True, stdout=subprocess.DEVNULL)
    return cost.seconds, 60 * int(minutes or 0) + float(seconds)


def report(name, seconds, peer=None, memory=None):
    ratio = f"{peer / seconds:6.1f}x" if peer else ""
    print(
        f"{name:44}{seconds:7.1f} s{ratio}{f'{memory / 1e6:6.0f} MB' if memory else ''}", flush=True
    )


def layers_in_engine():
    inspect = ["docker", "inspect", "--format={{json .RootFS.Layers}}", f"smokehouse/vllm:{STACK}"]
    return set(json.loads(subprocess.check_output(inspect)))


def time_a_patch(project, plain):
    project.patch_and_run("first")
    before = layers_in_engine()
    seconds = timed(lambda: project.patch_and_run("second"))
    report("from a patch's edit to a running container", seconds, plain)
    print(f"  it changes {len(layers_in_engine() - before)} of {len(before)} layers")
    del project.matrix["stacks"][STACK]["patches"]


def main(work):
    project, cores = Project(work), os.cpu_count()
    plain, bytecode = plain_build(project)
    report("plain Dockerfile", plain)
    report("  less its bytecode", plain - bytecode)

    if sys.argv[1:] == ["patch"]:
        time_a_patch(project, plain)
        return

    largest_first = sorted(project.lock.wheels, key=lambda wheel: -wheel.size)
    with ThreadPoolExecutor(cores) as pool:
        floor = timed(lambda: list(pool.map(inflate_and_hash, largest_first)))
    report("inflating and hashing the wheels", floor)
    bare = wheel_layers(project.lock, None, None)
    seconds = timed(lambda: make_layers(bare, project.catalog, None, cores, True, Progress()))
    forget(bare)
    report("wheel layers, with no bytecode", seconds, plain - bytecode)
    print(f"  {seconds / floor:.1f} times as long as inflating and hashing")

    forget(project.splice.layers)
    whole = measure(*project.command("build", f"--oci={work}/layout"))
    report("the whole image", whole.seconds, plain, whole.memory)
    image = Image.only_in(work / "layout")
    report(
        "loading it", timed(lambda: Engine().load(image, "smokehouse/bench:image", lambda _: None))
    )
    subprocess.run(
        ["docker", "rmi", "smokehouse/bench:image"], check=True, stdout=subprocess.DEVNULL
    )
    project.push()

    time_a_patch(project, plain)

    project.replace_vllm()
    forget(project.splice.layers[-1:])
    plain, _ = plain_build(project)
    report("plain Dockerfile, with vLLM replaced", plain)
    again = measure(*project.command("build", f"--oci={work}/layout"))
    report("the image, with vLLM replaced", again.seconds, plain, again.memory)
    pushed = project.push()
    sent = pushed["pushed_bytes"]
    print(f"  pushes {sent / 1e6:.0f} MB, {sent / pushed['size']:.1%} of it")
    forget(project.splice.layers[-1:])


with scratch_folder() as folder:
    main(folder)
