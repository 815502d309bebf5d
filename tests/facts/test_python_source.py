from smokehouse.facts.python_source import read_provider, read_user

SOURCE = '''"""Usage:
from nowhere import nothing
"""
import a.b as c, d
from . import sibling
from ..up import (  # a comment
    one as uno,
    two,
)
if TYPE_CHECKING:
    from typing_only import Hint
try:
    from maybe import Wrapper
except ImportError:
    Wrapper = None
OP = torch.ops._C.at_load.default
X, Y = 1, 2
def f():
    from late import thing
    # torch.ops._C.in_a_comment
    torch.ops._C.in_a_call(x)
'''


def test_what_a_module_uses_and_when():
    module = read_user(SOURCE.replace("\n", "\r\n"), "pkg.sub")
    assert module.imports == (
        ("a.b", (), "load"),
        ("d", (), "load"),
        ("pkg.sub", ("sibling",), "load"),
        ("pkg.up", ("one", "two"), "load"),
        ("maybe", ("Wrapper",), "try"),
    )
    assert module.ops == {"_C::at_load": "load", "_C::in_a_call": "later"}


def test_what_a_module_defines():
    module = read_provider(SOURCE)
    names = set(module.names.split())
    assert {"c", "uno", "two", "Wrapper", "OP", "X", "Y", "f"} <= names
    assert not names & {"nothing", "one"}
    assert not module.is_dynamic
    assert "Old" in read_provider('__getattr__ = renamed({"Old": New})').names.split()
