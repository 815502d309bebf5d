import argparse
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import get_args

from smokehouse.cli.findings import show_report
from smokehouse.cli.options import image_name
from smokehouse.cli.selection import add_selection, selected
from smokehouse.cli.terminal import MARKS, Terminal, worst
from smokehouse.errors import SmokehouseError
from smokehouse.image.build import NotClear, build_if_clear, local_name, staging_tag
from smokehouse.image.context import current_context
from smokehouse.image.request import Builder, BuildJob, Options
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.stack import Matrix, Stack
from smokehouse.oci.engine import Engine
from smokehouse.oci.layout import check_destination
from smokehouse.progress import human_size
from smokehouse.results.builds import Build
from smokehouse.results.signatures import check_signing
from smokehouse.smoke.baking import bake_target
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources


def _mirror(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s,]+(,https?://[^\s,]+)?", text):
        raise argparse.ArgumentTypeError("give one web address, or two with a comma between")
    return text


def _workers(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d?", text):
        raise argparse.ArgumentTypeError("give a number from 1 to 99")
    return int(text)


def add_system_options(parser: argparse._ActionsContainer) -> None:
    for flag, kind, metavar, variable, text in (
        ("--base", image_name, "REF", "SMOKEHOUSE_BASE", "another base than the locked one"),
        ("--apt-mirror", _mirror, "URL", "SMOKEHOUSE_APT_MIRROR", "in place of Debian's snapshot"),
        ("--network", str, "MODE", "SMOKEHOUSE_BUILD_NETWORK", "the network that apt uses"),
    ):
        default = os.environ.get(variable) or None
        described = f"{text} (${variable})"
        parser.add_argument(flag, type=kind, default=default, metavar=metavar, help=described)


def add_build_options(parser: argparse.ArgumentParser) -> None:
    add_system_options(parser)
    parser.add_argument("--builder", choices=get_args(Builder), help="default: splice, if it can")
    parser.add_argument("--workers", type=_workers, metavar="N", help="default: the cores, up to 8")
    parser.add_argument("--no-disk-check", action="store_true", help="try however little is free")


def build_options(options: argparse.Namespace, matrix: Matrix) -> Options:
    return Options(
        options.base,
        options.apt_mirror,
        options.network,
        check_disk=not options.no_disk_check,
        builder=options.builder,
        workers=options.workers,
        registry=matrix.chosen_registry,
    )


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    add_build_options(parser)
    parser.add_argument("--oci", type=Path, metavar="DIR", help="keep the images in an OCI layout")
    parser.add_argument("--push", action="store_true", help="push under a staging tag")
    parser.add_argument("--no-cache", action="store_true", help="run every step again")


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, selection = selected(options)
    locked = [(stack, current_lock(stack)) for stack, _ in selection]
    for stack, lock in locked:
        current_context(stack, lock)
    if options.oci:
        check_destination(options.oci)
    repository = matrix.repository() if options.push else None
    settings = replace(
        build_options(options, matrix),
        no_cache=options.no_cache,
        layout=options.oci,
        repository=repository,
    )
    check_signing(matrix.sign, terminal)
    sources, engine = read_sources(matrix.file.parent), Engine()
    exit_codes = []
    terminal.answer["images"] = []
    for stack, lock in locked:
        job = BuildJob(stack, lock, Catalog(stack, sources), engine, settings)
        try:
            _show(stack, build_if_clear(job, bake_target, terminal), settings, terminal)
        except SmokehouseError as error:
            if isinstance(error, NotClear):
                show_report(stack.name, error.report, terminal)
                audit = {"stack": stack.name, **error.report.to_json()}
                terminal.answer.setdefault("audits", []).append(audit)
            exit_codes.append(terminal.error(error))
    return worst(exit_codes)


def _show(stack: Stack, build: Build, settings: Options, terminal: Terminal) -> None:
    place = local_name(stack)
    if settings.repository:
        place = f"{settings.repository}:{staging_tag(stack, build.digest)}"
    elif settings.layout:
        place = f"oci:{settings.layout}:{stack.name}"
    fields = {"stack", "digest", "config_digest", "size", "overrides", "builder", "pushed_bytes"}
    terminal.answer["images"].append(build.model_dump(include=fields) | {"reference": place})
    terminal.say(MARKS["pass"], f" {place}  {human_size(build.size)}\n  {build.digest}")
    for target, baked in (build.baked or {}).items():
        terminal.say(
            f"  baked for {target}: {len(baked.flashinfer)} of FlashInfer's modules and "
            f"{baked.triton} of Triton's, {human_size(baked.size)}"
        )
    if build.pushed_bytes is not None:
        terminal.say(f"  pushed {human_size(build.pushed_bytes)} that the registry lacked")
    for name, value in build.overrides.items():
        terminal.say(f"  {name} overridden: {value}")
