"""Triton's cache, filled from what was baked. TRITON_CACHE_MANAGER names it.

vLLM and torch each move Triton's cache, so no folder could be filled ahead. An entry's key is a
hash of its source, its options, the compiler and the architecture.
"""

import json
import os
from pathlib import Path

from triton.runtime.cache import FileCacheManager

_GROUP = "__grp__"


class BakedFirst(FileCacheManager):  # type: ignore[misc]
    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        super().__init__(key, override=override, dump=dump)
        entry = Path(os.environ["SMOKEHOUSE_BAKED_FOLDER"], "triton", key)
        if override or dump or not entry.is_dir():
            return
        groups = list(entry.glob(f"{_GROUP}*"))
        files = (file for file in entry.iterdir() if file not in groups)
        paths = {file.name: self.put(file.read_bytes(), file.name) for file in files}
        for group in groups:  # It lists its files by their whole paths.
            names = json.loads(group.read_bytes())["child_paths"]
            own = {name: paths[name] for name in names if name in paths}
            self.put_group(group.name.removeprefix(_GROUP), own)
