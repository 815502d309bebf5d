"""Lock what lies under the wheels: the base, and what conda-forge adds to it."""

import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator, Mapping

from smokehouse.errors import BadInput, Unavailable
from smokehouse.files import scratch_folder
from smokehouse.hardware import compat, cuda, systems
from smokehouse.hardware.targets import OCI_ARCHES
from smokehouse.lock.lockfile import Lock
from smokehouse.lock.resolve import KNOWN
from smokehouse.matrix.stack import Stack
from smokehouse.oci.file_tree import FileTree
from smokehouse.oci.registry import Identity, Repository
from smokehouse.reference import parse_reference
from smokehouse.wheels import conda
from smokehouse.wheels.wheel import CondaPackage

KEPT_FILES = re.compile(r"os-release|.*\.conf|libc(\.so\.6|-2\.\d+\.so)|libstdc\+\+\.so\.6.*")
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # Docker's default
_LIBRARY_FOLDERS = (
    *(f"{top}/{arch}-linux-gnu" for arch in OCI_ARCHES for top in ("/lib", "/usr/lib")),
    *("/lib64", "/usr/lib64", "/lib", "/usr/lib"),
)
_CERTIFICATES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)
_ON_DOCKER_HUB = re.compile(r"(docker\.io/)?(library/)?python:")


def base_image(stack: Stack, name: str) -> Identity:
    """The one for the stack's processor. BuildKit would only warn of any other."""
    reference = parse_reference(name)
    repository, wanted = Repository(reference), OCI_ARCHES[stack.arch]
    if not repository.digest_at(reference.version):
        message = f"the registry has no image {name}."
        raise Unavailable(message, "correct the base's name.", stack.where("base"))
    if not (image := repository.images_at(reference.version).get(stack.arch)):
        fix = "name one that has. A list of images serves both processors, by the list's digest."
        raise BadInput(
            f"the base {name} has no image for linux/{wanted}.", fix, stack.where("base")
        )
    return image


def read_base(stack: Stack, by_digest: str) -> systems.Base:
    repository, image = Repository(parse_reference(by_digest)), base_image(stack, by_digest)
    files = FileTree(KEPT_FILES)
    for digest in repository.layers_of(image.digest):
        with scratch_folder() as work:
            repository.download_blob(digest, work / "layer")
            try:
                files.add_layer(work / "layer")
            except (tarfile.TarError, EOFError, zlib.error):
                message = f"the base's layer {digest} is not a tar file, plain or in gzip."
                raise Unavailable(message, "push it with gzip.", stack.where("base")) from None
    settings = repository.config_of(image.digest).get("config") or {}
    variables = dict(entry.partition("=")[::2] for entry in settings.get("Env") or ())
    if not (base := base_in(files, variables)):
        fix = "name a base such as Debian, Ubuntu or UBI. No wheel of vLLM runs on musl."
        raise BadInput(f"the base {stack.base} has no glibc.", fix, stack.where("base"))
    return base


def base_in(files: FileTree, variables: Mapping[str, str]) -> systems.Base | None:
    libraries = _by_name(files, list(_library_folders(files, variables)))
    programs = _by_name(files, variables.get("PATH", _USUAL_PATH).split(":"))
    glibc = re.search(rb"release version (2\.\d+)", files.read(libraries.get("libc.so.6", "")))
    if not glibc:
        return None
    glibcxx = re.findall(rb"GLIBCXX_([\d.]+)", files.read(libraries.get("libstdc++.so.6", "")))
    os_release = files.read("/etc/os-release") or files.read("/usr/lib/os-release")
    names = dict(re.findall(r'(?m)^(\w+)="?([\w.-]+)', os_release.decode(errors="replace")))
    return systems.Base(
        distribution=names.get("ID", "linux"),
        release=names.get("VERSION_ID", ""),
        glibc=glibc[1].decode(),
        glibcxx=max((version.decode() for version in glibcxx), key=systems.numbers, default=None),
        pythons=tuple(sorted(_whole_pythons(files, programs))),
        programs=tuple(name for name in systems.PROGRAMS if name in programs),
        certificates=next(filter(files.has, _CERTIFICATES), None),
        libraries=tuple(sorted(name for name in libraries if _is_asked_for(name))),
    )


def _is_asked_for(library: str) -> bool:
    """A file such as libz.so.1.3.1 is only ever loaded through a link with a shorter name."""
    return bool(re.fullmatch(r"lib[\w.+-]+\.so(\.\d+){0,2}", library))


def _by_name(files: FileTree, folders: list[str]) -> dict[str, str]:
    """The first path of each name."""
    paths = (path for folder in reversed(folders) if folder for path in files.paths_in(folder))
    return {posixpath.basename(path): path for path in paths}


def _library_folders(files: FileTree, variables: Mapping[str, str]) -> Iterator[str]:
    yield from variables.get("LD_LIBRARY_PATH", "").split(":")
    for path in ("/etc/ld.so.conf", *sorted(files.paths_in("/etc/ld.so.conf.d"))):
        yield from re.findall(r"(?m)^/\S+", files.read(path).decode(errors="replace"))
    yield from _LIBRARY_FOLDERS


def _whole_pythons(files: FileTree, programs: Mapping[str, str]) -> Iterator[str]:
    """Distributions split the headers, which Triton needs, and pip from their Python."""
    for name, path in programs.items():
        if not re.fullmatch(r"python3\.\d+", name):
            continue
        prefix = posixpath.dirname(posixpath.dirname(files.real_path(path)))
        has_pip = any(files.has(f"{prefix}/{lib}/{name}/ensurepip") for lib in ("lib", "lib64"))
        if has_pip and files.has(f"{prefix}/include/{name}/Python.h"):
            yield name.removeprefix("python")


def base_by_digest(stack: Stack, default: str | None) -> str:
    name = stack.base if stack.names_base else default or stack.base
    reference = parse_reference(name)
    if reference.digest:
        return name
    try:
        return f"{name}@{Repository(reference).digest_of(reference.version)}"
    except Unavailable as error:
        fix = f"{error.fix} A base that is written with its digest needs no registry."
        raise Unavailable(error.message, fix, stack.where("base")) from None


def is_known_by_name(stack: Stack) -> bool:
    """Whether the audit can do without reading the base."""
    obstacle = systems.why_unbuildable(stack.base, stack.python)
    return bool(systems.release_of(stack.base)) and not obstacle


def facts_of_base(stack: Stack, by_digest: str, old: Lock | None) -> systems.Base | None:
    """None for one that is written with its digest, and is Docker's own or is out of reach."""
    if old and old.base == by_digest and (old.system or is_known_by_name(stack)):
        return old.system
    if by_digest != stack.base:
        return read_base(stack, by_digest)
    if _ON_DOCKER_HUB.match(stack.base) and systems.is_official(stack.base):
        return None
    try:
        return read_base(stack, by_digest)
    except Unavailable:
        return None  # `lock` says so, and the audit goes by the name.


def python_for(stack: Stack, base: systems.Base | None, held: Lock | None) -> list[CondaPackage]:
    if not base or stack.python in base.pythons:
        return []
    if held and (held.python, held.system) == (stack.python, base):
        return held.conda_part("python")
    return conda.solve("python", [f"python {stack.python}.* *_cp*"], base.glibc, stack.arch)


def compat_for(stack: Stack, glibc: str, held: Lock | None) -> list[CondaPackage]:
    if not stack.compat:
        return []
    if held and held.compat:
        return held.conda_part("compat")
    name, version = KNOWN["conda"]["compat"], compat.version_for(stack.drivers.values())
    found = conda.solve("compat", [f"{name} =={version}"], glibc, stack.arch)
    return [package for package in found if package.name == name]


def toolkit_for(
    stack: Stack, versions: Mapping[str, str], glibc: str, held: Lock | None
) -> list[CondaPackage]:
    if not stack.toolkit or cuda.NVCC in versions:
        return []
    if not (release := cuda.runtime_release(versions)):
        message = f"`toolkit` matches the CUDA runtime of the wheels, and {stack.name} has none."
        raise BadInput(message, "remove it, or pin a torch for CUDA.", stack.where("toolkit"))
    if held and held.toolkit == release:
        return held.conda_part("toolkit")
    return solve_toolkit(release, glibc, stack.arch)


def solve_toolkit(release: str, glibc: str, arch: str) -> list[CondaPackage]:
    names = [name.format(subdir=conda.SUBDIRS[arch]) for name in KNOWN["conda"]["toolkit"]]
    found = conda.solve("toolkit", [f"{name} {release}.*" for name in names], glibc, arch)
    return [package for package in found if package.name in names]
