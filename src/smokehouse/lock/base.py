"""Read what a base image has from its registry: its glibc, libraries, Pythons and programs."""

import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator, Mapping

from smokehouse.errors import BadInput, Unavailable
from smokehouse.files import scratch_folder
from smokehouse.hardware.systems import PROGRAMS, Base, numbers
from smokehouse.matrix.stack import Stack
from smokehouse.oci.file_tree import FileTree
from smokehouse.oci.registry import Repository
from smokehouse.reference import parse_reference

KEPT_FILES = re.compile(r"os-release|.*\.conf|libc(\.so\.6|-2\.\d+\.so)|libstdc\+\+\.so\.6.*")
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # Docker's default
_LIBRARY_FOLDERS = (
    *("/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu"),
    *("/lib64", "/usr/lib64", "/lib", "/usr/lib"),
)
_CERTIFICATES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)


def read_base(stack: Stack, by_digest: str) -> Base:
    reference = parse_reference(by_digest)
    repository = Repository(reference)
    if not (image := repository.image_at(reference.digest or "")):
        message = f"the registry has no x86-64 image {by_digest}."
        raise Unavailable(message, "correct the base's name.", stack.where("base"))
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


def base_in(files: FileTree, variables: Mapping[str, str]) -> Base | None:
    libraries = _by_name(files, list(_library_folders(files, variables)))
    programs = _by_name(files, variables.get("PATH", _USUAL_PATH).split(":"))
    glibc = re.search(rb"release version (2\.\d+)", files.read(libraries.get("libc.so.6", "")))
    if not glibc:
        return None
    glibcxx = re.findall(rb"GLIBCXX_([\d.]+)", files.read(libraries.get("libstdc++.so.6", "")))
    os_release = files.read("/etc/os-release") or files.read("/usr/lib/os-release")
    names = dict(re.findall(r'(?m)^(\w+)="?([\w.-]+)', os_release.decode(errors="replace")))
    return Base(
        distribution=names.get("ID", "linux"),
        release=names.get("VERSION_ID", ""),
        glibc=glibc[1].decode(),
        glibcxx=max((version.decode() for version in glibcxx), key=numbers, default=None),
        pythons=tuple(sorted(_whole_pythons(files, programs))),
        programs=tuple(name for name in PROGRAMS if name in programs),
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
