"""A file of the user's own requests: one JSON object on each line."""

import json
import re
from pathlib import Path
from typing import Any

from smokehouse.errors import BadInput
from smokehouse.run.protocol import Request

MOST_BYTES, MOST_REQUESTS = 32 * 2**20, 1000
# The first key that a body has tells where it goes.
_PATHS = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "query": "/rerank",
    "text_1": "/score",
    "max_output_tokens": "/v1/responses",
    "instructions": "/v1/responses",
    "input": "/v1/embeddings",
}
_FORM = 'write a request\'s body, or {"url": "/v1/...", "body": {...}}, on each line.'


def _request(entry: Any, line: int, place: str) -> Request:
    if not isinstance(entry, dict):
        raise BadInput("this is no JSON object.", _FORM, place)
    if "body" not in entry:
        if not (path := next((path for key, path in _PATHS.items() if key in entry), None)):
            raise BadInput(f"it has none of {', '.join(_PATHS)}.", _FORM, place)
        return Request(line, path, json.dumps(entry))
    path, body = entry.get("url"), entry["body"]  # as in OpenAI's batch files
    is_a_path = isinstance(path, str) and path.startswith("/") and path.isascii()
    if not (is_a_path and str(path).isprintable() and " " not in str(path)):
        raise BadInput("its `url` is no path, such as /v1/completions.", _FORM, place)
    if not isinstance(body, dict) or str(entry.get("method", "POST")).upper() != "POST":
        raise BadInput("it does not POST a JSON object.", _FORM, place)
    return Request(line, str(path), json.dumps(body))


def read_requests(path: Path) -> tuple[Request, ...]:
    try:
        with path.open("rb") as stream:
            data = stream.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            message = f"it has more than {MOST_BYTES >> 20} MiB."
            raise BadInput(message, "keep one request of each kind.", path)
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise BadInput(f"it cannot be read: {error.strerror}.", "correct the path.", path) from None
    except UnicodeError:
        raise BadInput("it is not text.", "save it as UTF-8.", path) from None
    requests = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            raise BadInput("this line is no whole JSON value.", _FORM, f"{path}:{number}") from None
        requests.append(_request(entry, number, f"{path}:{number}"))
    if not 0 < len(requests) <= MOST_REQUESTS:
        message = f"it has {len(requests):,} requests."
        raise BadInput(message, f"give it 1 to {MOST_REQUESTS:,}.", path)
    return tuple(requests)
