"""How long work reports to whoever is watching. This one is silent; the command has its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

SYMBOLS = {"pass": "✓", "fail": "✗", "not-run": "-"}


class Progress:
    def note(self, text: str) -> None:
        """Something that the user should read."""

    def stage(self, subject: str, words: str | None) -> None:
        """What one part of the current step is doing. None says that it has ended."""

    @contextmanager
    def step(self, title: str, total_bytes: int = 0) -> Iterator[Callable[[int], None]]:
        """A stretch of work. Call what it yields with each number of bytes done."""
        yield lambda _count: None


def human_size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
