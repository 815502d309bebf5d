"""The Python interface, for platforms that give no terminal."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import date
from pathlib import Path

from smokehouse.adhoc import FIX_SECONDS
from smokehouse.adhoc import check as adhoc
from smokehouse.adhoc.request import make_request
from smokehouse.adhoc.run.question import make_question
from smokehouse.audit.findings import Report
from smokehouse.engines.vllm.serve_arguments import parse_serve_arguments
from smokehouse.progress import Progress


def check(
    *pins: str,
    report: str | None = None,
    target: str | Iterable[str] = (),
    python: str | None = None,
    driver: str | None = None,
    glibc: str | None = None,
    backend: str | Iterable[str] = (),
    dtype: str | None = None,
    as_of: date | str | None = None,
    arch: str | None = None,
    compat: bool = False,
    variables: Mapping[str, object] | None = None,
    run: bool = False,
    model: str | Path | None = None,
    serve_args: str | Iterable[str] = "",
    gpus: int | None = None,
    requests: str | Path | None = None,
    fix_time: float = FIX_SECONDS,
) -> Report:
    """`smokehouse check`, for pins such as "vllm==0.11.2" or the text of a pasted report.

    The result has `verdict`, `findings` and `cells`, and prints as text. After a run each cell has
    a `run`. Bad input raises `SmokehouseError`.
    """
    text = serve_args if isinstance(serve_args, str) else shlex.join(map(str, serve_args))
    arguments = parse_serve_arguments(text)
    request = make_request(
        pins,
        report,
        target=target,
        backend=backend,
        dtype=dtype,
        arguments=arguments,
        as_of=as_of,
        python=python,
        driver=driver,
        glibc=glibc,
        arch=arch,
        compat=compat,
        variables=[f"{name}={value}" for name, value in (variables or {}).items()],
    )
    if not (run or model or text or requests or gpus is not None):
        return adhoc.check(request, Progress())
    named, file = str(model) if model else None, Path(requests) if requests else None
    question = make_question(request, named, gpus, fix_time, Progress(), file)
    return adhoc.check(replace(request, will_run=True), Progress(), question)
