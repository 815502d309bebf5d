"""One wheel, known by its bytes and not by any address."""

from typing import Literal

from pydantic import Field

from smokehouse.matrix.pins import WHEEL_FILE
from smokehouse.stored import Frozen


class Wheel(Frozen):
    kind: Literal["wheel"] = "wheel"
    name: str = Field(pattern=r"^[a-z0-9][a-z0-9-]*$")
    version: str = Field(pattern=r"^[\w.+!]+$")
    file: str = Field(pattern=WHEEL_FILE)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int = Field(gt=0)
