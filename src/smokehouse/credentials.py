"""Recognising credentials, so that none reaches a message, a log or a result."""

import re

_HOST = r"(?:[\w-]+\.)+[a-z]{2,}|\d+(?:\.\d+){3}|localhost|[\w-]+:\d{1,5}"
# A password may hold a slash. `feed@Local/` and `repo.git@v1.0` are told from one by what follows.
_USERINFO = re.compile(
    rf"(?<=://)(?:\S{{0,4096}}@(?=(?:{_HOST})(?![\w.-]))|[^/\s:]+:(?!\d+/)\S{{0,4096}}@|[^/\s]*@)",
    re.I,
)
_QUERY = re.compile(r"(?<=[\w/])\?[\w%.~-]+=[^\s'\"<>)`]*")
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:token|secret|pass(?:word|wd|phrase)?|pwd|credentials?|auth(?:orization)?"
    r"|(?:api|access|account|private|secret)_?keys?)$"
)
_OF_A_TOKENIZER = re.compile(
    r"(?:bos|eos|pad|unk|sep|cls|mask|image|video|audio|start|end|stop|per|first|next)_token$"
)
# NAME=value, "name": "value" and --name value
_SETTING = re.compile(
    r"""(?<![\w.-])(?P<head>(?P<name>[\w.-]{1,200})(?:=|["']: *(?=["'])|(?<=[a-z]) (?!-))["']?)"""
    r"""(?P<value>(?<=")[^"\n]+|(?<=')[^'\n]+|[^\s"'`$]+)"""
)


def is_secret(name: str) -> bool:
    """By the name of a variable, a flag or a key, in any spelling."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _OF_A_TOKENIZER.search(words)


def userinfo_in(text: str) -> str:
    """The user and the password of the first address that has any."""
    found = _USERINFO.search(text)
    return found[0][:-1] if found else ""


def redact(text: str) -> str:
    """Drop the user part and the query of addresses, and the value of any secret setting."""
    text = _QUERY.sub("", _USERINFO.sub("", text))
    pieces, kept_until, position = [], 0, 0
    while found := _SETTING.search(text, position):
        position = found.end("name")  # A harmless setting's value may hold a secret one.
        is_plain_word = found["head"].rstrip("\"'").endswith(" ") and ":" not in found["head"]
        if is_secret(found["name"]) and (found["name"].startswith("--") or not is_plain_word):
            pieces += [text[kept_until : found.start("value")], "***"]
            kept_until = position = found.end()
    return "".join([*pieces, text[kept_until:]])
