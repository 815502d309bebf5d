"""What a base image's name says of its system."""

from smokehouse.hardware import table

_SYSTEMS = table("systems")


def glibc_of(base: str) -> str:
    known = (glibc for release, glibc in _SYSTEMS["glibc"].items() if release in base)
    return str(next(known, _SYSTEMS["assumed"]))
