"""A wheel on a server, as a file that fetches only the parts that are read."""

import io
import re

import requests

from smokehouse.wheels.session import IndexSession, retries, unreachable

_FIRST_BLOCK, _LARGEST_BLOCK = 2**18, 2**23


class NoRanges(Exception):
    """The server does not honour range requests."""


class RemoteFile(io.RawIOBase):
    def __init__(self, session: IndexSession, url: str, size: int) -> None:
        self._session, self._url, self._size = session, url, size
        self._position = 0
        self._block_at, self._block = 0, b""
        self._fetch(max(0, size - _FIRST_BLOCK // 2), size)  # A zip's directory is at its end.

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        end = self._size if size is None or size < 0 else min(start + size, self._size)
        if end <= start:
            return b""
        block_end = self._block_at + len(self._block)
        have = b""
        if self._block_at <= start <= block_end:
            have = self._block[start - self._block_at : end - self._block_at]
        if missing := end - start - len(have):
            # Blocks grow while reading goes straight on, and start small again after a jump.
            goes_on = self._block_at <= start <= block_end + _FIRST_BLOCK // 4
            length = min(len(self._block) * 3 // 2, _LARGEST_BLOCK) if goes_on else 0
            self._fetch(end - missing, end - missing + max(missing, length, _FIRST_BLOCK))
            have += self._block[:missing]
        self._position = end
        return have

    def _fetch(self, start: int, end: int) -> None:
        end = min(end, self._size)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        trouble: Exception = requests.ConnectionError("the answer was cut short")
        for _ in range(retries() + 1):
            try:
                response = self._session.get(self._url, headers=headers, stream=True)
            except requests.RequestException as error:
                raise unreachable(f"read {self._url}", error) from None
            with response:
                answered = re.findall(r"\d+", response.headers.get("Content-Range", ""))
                if response.status_code != 206 or answered[:2] != [str(start), str(end - 1)]:
                    raise NoRanges
                try:
                    block = b"".join(response.iter_content(2**20))
                except requests.RequestException as error:
                    trouble = error
                    continue
            if len(block) == end - start:
                self._block_at, self._block = start, block
                return
        raise unreachable(f"read {self._url}", trouble)
