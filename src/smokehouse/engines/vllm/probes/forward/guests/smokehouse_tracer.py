"""Saves what each block of each layer gives for one prompt, to find where two models part.

`--worker-extension-cls` loads this into the workers of a server that runs eagerly.
"""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

import numpy as np

torch = importlib.import_module("torch")
_outputs: dict[int, Any] = {}  # by the id of a module


def _after_forward(module: Any, _: object, output: Any) -> None:
    folder = Path(os.environ["SMOKEHOUSE_TRACE"])
    if not (folder / "tokens").exists():
        return
    tokens = int((folder / "tokens").read_text())
    if isinstance(output, torch.Tensor) and output.shape[:-1] == (tokens,):
        _outputs[id(module)] = output.float().cpu().numpy()
    if hasattr(module, "compute_logits") and _outputs:  # It is the whole model.
        named = {name: _outputs[id(m)] for name, m in module.named_modules() if id(m) in _outputs}
        np.savez(folder / f"{os.getpid()}.npz", **named)


class Tracer:
    """It adds nothing to a worker. To be imported is enough."""


torch.nn.modules.module.register_module_forward_hook(_after_forward)
