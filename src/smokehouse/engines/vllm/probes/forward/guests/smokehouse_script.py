"""Makes the model say what a request's id spells out, so that the server's parsers can be tried.

`--middleware` loads this into the server. Only the engine's tokens are replaced: what turns them
into text, and that into a reply, is the server's own.
"""

from __future__ import annotations

import importlib
import re
from collections import Counter
from typing import Any

_SCRIPT = re.compile(r"say-([\d.]+)-end")
_said: Counter[str] = Counter()


def _rewrite(output: Any) -> None:
    if not (found := _SCRIPT.search(output.request_id)):
        return
    rest = list(map(int, found[1].split(".")))[_said[output.request_id] :]
    if output.finish_reason is None:
        rest = rest[:-1][: len(output.new_token_ids)]
    else:
        output.finish_reason = type(output.finish_reason).STOP
    output.new_token_ids = rest
    _said[output.request_id] += len(rest)


class Scripted:
    def __init__(self, app: Any) -> None:
        self._app = app
        try:
            processor = importlib.import_module("vllm.v1.engine.output_processor").OutputProcessor
            process = processor.process_outputs
        except (ImportError, AttributeError):  # The reply then ends by its length, which tells.
            return

        def process_rewritten(self: Any, outputs: Any, *rest: Any, **named: Any) -> Any:
            for output in outputs:
                _rewrite(output)
            return process(self, outputs, *rest, **named)

        processor.process_outputs = process_rewritten

    async def __call__(self, *request: Any) -> None:
        await self._app(*request)
