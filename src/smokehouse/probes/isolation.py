"""What a container would give the probes, for a virtual environment: no privileges, no network,
and no sight of the host's CUDA toolkit. It takes Linux's user namespaces, which a host may forbid.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

from smokehouse.run.protocol import Isolation

_NEW_USERS, _NEW_NETWORK, _NEW_MOUNTS = 0x10000000, 0x40000000, 0x20000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE = 0x1, 0x20, 0x1000, 0x4000
_TOOLKIT = ("/usr/local/cuda", "/usr/bin/nvcc")
_SET_FLAGS, _UP = 0x8914, 0x1


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _hide(path: str) -> None:
    if Path(path).is_dir():
        _call("mount", b"none", os.fsencode(path), b"tmpfs", 0, None)
    elif Path(path).exists():
        _call("mount", os.fsencode(os.devnull), os.fsencode(path), None, _BIND, None)


def _protect(folder: str) -> None:
    """A namespace may not drop the flags that a mount came with."""
    inherited = os.statvfs(folder).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    place = os.fsencode(folder)
    _call("mount", place, place, None, _BIND | _RECURSIVE, None)
    _call("mount", None, place, None, _BIND | _REMOUNT | _READ_ONLY | inherited, None)


def _enter_namespaces(wanted: Isolation) -> None:
    outside = {"uid_map": os.getuid(), "gid_map": os.getgid()}
    _call("unshare", _NEW_USERS | _NEW_NETWORK | _NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    for name, number in outside.items():
        Path("/proc/self", name).write_text(f"{wanted.uid} {number} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    for folder in wanted.read_only:
        _protect(folder)
    for path in (*wanted.hidden, *_TOOLKIT):
        _hide(path)


def isolate(wanted: Isolation) -> str | None:
    """Returns why it cannot be done. A child tries first, since half of it cannot be undone."""
    if not (pid := os.fork()):
        try:
            _enter_namespaces(wanted)
        except OSError:
            os._exit(1)
        os._exit(0)
    if os.waitpid(pid, 0)[1]:
        return "this machine allows no user namespaces"
    _enter_namespaces(wanted)
    return None
