"""Whether a package has what another imports from it."""

import re
from collections import defaultdict
from functools import cache

from smokehouse.audit.package import POLICY, Package
from smokehouse.audit.python.modules import Module, Modules
from smokehouse.audit.python.source import Source

_MOST_STARS = 6
_MAKES_NAMES = re.compile(r"globals\(\)|locals\(\)|vars\(\)|__dict__|exec\(|sys\.modules|setattr\(")
_MAKES_MODULES = re.compile(
    r"sys\.modules(\[(?!__name__\])[^\n]*\] *=[^=]|\.(setdefault|update))|meta_path|__path__ *[=+.]"
)
_DEFINED = re.compile(r"\n(?:class|def) (\w+)")


def _is_lazy(source: Source) -> bool:
    """It imports each name when that is asked for, and tells type checkers from where."""
    is_dynamic = "__getattr__" in source.names or "sys.modules[__name__]" in source.outline
    own = source.package.partition(".")[0]
    origins = (each.module.partition(".")[0] for each in source.imported_for_typing.values())
    return is_dynamic and own in origins


def _may_make(source: Source, name: str) -> bool:
    """Whether code that is not at the top of the module may give it the name."""
    if re.search(rf"global .*\b{name}\b", source.text):
        return True
    if "__getattr__" in source.names:
        if re.search(rf"\b{name}\b", source.text):
            return True
        body = re.search(r"(?s)\ndef __getattr__.*?(?=\n\w|\Z)", source.text)
        if not body or re.search(r"getattr\(|import_module|__import__", body[0]):
            return True  # It may hand on whatever another module has.
    return bool(_MAKES_NAMES.search(source.text))


class Names:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self.lacks_name = cache(self._lacks_name)
        self.lacks_module = cache(self._lacks_module)
        self.lazy_origin = cache(self._lazy_origin)
        self._texts = cache(self._texts_of)
        self._definitions = cache(self._definitions_of)
        self._module_makers = cache(self._module_makers_of)

    def _texts_of(self, package: Package) -> dict[Module, str]:
        own = (each for each in self._modules.of_package(package) if each.path in package.python)
        return {module: package.text_of(module.path) for module in own}

    def _definitions_of(self, package: Package) -> dict[str, list[Module]]:
        definitions = defaultdict(list)
        for module, text in self._texts(package).items():
            for name in _DEFINED.findall(f"\n{text}"):
                definitions[name].append(module)
        return definitions

    def _module_makers_of(self, package: Package) -> str:
        own = self._texts(package).values()
        texts = (text for text in own if "sys.m" in text or "__path__" in text)
        return "".join(text for text in texts if _MAKES_MODULES.search(text))

    def _mentions(self, package: Package, name: str, pattern: str) -> bool:
        texts = (text for text in self._texts(package).values() if name in text)
        return any(re.search(pattern, text) for text in texts)

    def _lazy_origin(self, module: Module, name: str) -> str | None:
        """The module that asking for a name loads."""
        source = module.source
        if not (source and module.is_folder) or name in source.names or not _is_lazy(source):
            return None
        if told := source.imported_for_typing.get(name):
            return told.module
        definers = [
            each.name
            for each in self._definitions(module.package).get(name, [])
            if each.name.startswith(f"{module.name}.")
            if not re.search(POLICY["stand-in-modules"], each.name)
        ]
        return definers[0] if len(definers) == 1 else None

    def _lacks_module(self, name: str) -> bool:
        """Of one within a package that is installed."""
        nearest = self._modules.nearest(name)
        if not nearest or nearest.name == name or not nearest.is_folder:
            return False  # A plain or compiled module may register any below it, as `os` does.
        if not nearest.path and self._modules.some_unread:
            return False  # Those may add to a namespace.
        word = name.removeprefix(f"{nearest.name}.").partition(".")[0]
        folder = f"{nearest}/{word}/"
        if any(path.startswith(folder) for path in nearest.package.files):
            return False  # A folder of data is a namespace too.
        if self._may_be_an_alias(word, nearest):
            return False
        if nearest.source and _MAKES_MODULES.search(nearest.source.text):
            if "__path__" in nearest.source.text:
                return False
            if word in self._modules_named(nearest.package):
                return False
        return not re.search(rf"""["'.]{word}["'.]""", self._module_makers(nearest.package))

    def _may_be_an_alias(self, name: str, module: Module) -> bool:
        top = self._modules.find(module.name.partition(".")[0])
        is_former = re.search(POLICY["former-names"], name)
        return bool(is_former and top and top.source and _MAKES_MODULES.search(top.source.text))

    def _modules_named(self, package: Package) -> set[str]:
        return {module.name.rpartition(".")[2] for module in self._modules.of_package(package)}

    def _lacks_name(self, module: Module, name: str, user: Package) -> bool:
        if name == "*" or name.startswith("__") or self._modules.find(f"{module.name}.{name}"):
            return False
        if not module.path:
            return self.lacks_module(f"{module.name}.{name}")
        if self._may_have(module, name, _MOST_STARS):
            return False
        if module.is_folder and not self.lacks_module(f"{module.name}.{name}"):
            return False
        patches = rf"""\.{name} *=[^=]|setattr\([^()]*["']{name}["']"""
        return not any(self._mentions(each, name, patches) for each in (module.package, user))

    def _may_have(self, module: Module, name: str, stars_left: int) -> bool:
        source = module.source
        if not (source and stars_left) or name in source.names:
            return True
        for starred in source.star_imports:
            other = self._modules.find(starred)
            if not other or self._modules.find(f"{starred}.{name}"):
                return True
            if self._may_have(other, name, stars_left - 1):
                return True
        if not (module.is_folder and _is_lazy(source)):
            return _may_make(source, name)
        if name in source.imported_for_typing or name in self._definitions(module.package):
            return True
        if self._may_be_an_alias(name, module):
            return True
        return self._mentions(module.package, name, rf"""["']{name}["']|\n *{name} *[:=]""")
