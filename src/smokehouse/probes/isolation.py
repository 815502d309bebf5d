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

_NEW_USERS, _NEW_NETWORK, _NEW_MOUNTS = 0x10000000, 0x40000000, 0x20000
_BIND = 0x1000
_SET_FLAGS, _UP = 0x8914, 0x1


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _enter_namespaces(uid: int) -> None:
    outside = {"uid_map": os.getuid(), "gid_map": os.getgid()}
    _call("unshare", _NEW_USERS | _NEW_NETWORK | _NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    for name, number in outside.items():
        Path("/proc/self", name).write_text(f"{uid} {number} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    if Path("/usr/local/cuda").is_dir():
        _call("mount", b"none", b"/usr/local/cuda", b"tmpfs", 0, None)
    if Path("/usr/bin/nvcc").exists():
        _call("mount", os.devnull.encode(), b"/usr/bin/nvcc", None, _BIND, None)


def isolate(uid: int) -> str | None:
    """Returns why it cannot be done. A child tries first, since half of it cannot be undone."""
    if not (pid := os.fork()):
        try:
            _enter_namespaces(uid)
        except OSError:
            os._exit(1)
        os._exit(0)
    if os.waitpid(pid, 0)[1]:
        return "this machine allows no user namespaces"
    _enter_namespaces(uid)
    return None
