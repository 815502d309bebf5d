"""The Python interface, for platforms that give no terminal."""

from collections.abc import Iterable
from datetime import date

from smokehouse.adhoc import check as adhoc
from smokehouse.adhoc.request import make_request
from smokehouse.audit.findings import Report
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
) -> Report:
    """`smokehouse check`, for pins such as "vllm==0.11.2" or the text of a pasted report.

    The result has `verdict` and `findings`, and prints as text. Bad input raises `SmokehouseError`.
    """
    request = make_request(
        pins,
        report,
        target=target,
        backend=backend,
        dtype=dtype,
        as_of=as_of,
        python=python,
        driver=driver,
        glibc=glibc,
        arch=arch,
        compat=compat,
    )
    return adhoc.check(request, Progress())
