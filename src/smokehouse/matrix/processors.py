"""An entry's settings as they apply to one processor.

An entry with cards of both x86-64 and Arm hosts stands for two images. A setting that names a
product, such as gh200, is then for that product's image alone. One that names an architecture,
such as sm90, is for each image that has it.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from smokehouse.hardware.targets import arches_of, find_target, host_of
from smokehouse.matrix.schema import Settings


def arches_in(settings: Settings) -> list[str]:
    """x86-64 comes first."""
    return [settings.arch] if settings.arch else sorted(arches_of(settings.targets), reverse=True)


def _architectures(names: Iterable[str]) -> list[str]:
    return [str(find_target(name)) for name in names]


def for_processor(settings: Settings, arch: str, whole: Settings) -> Settings:
    """`settings` are the defaults or the entry's own, and `whole` is both together.

    Outside `targets`, each name becomes that of its architecture.
    """
    is_split = len(arches_in(whole)) > 1
    written = [name for name in whole.targets if not is_split or arches_of([name]) == {arch}]
    here, anywhere = _architectures(written), _architectures(whole.targets)

    def applies(name: str) -> bool:
        if is_split and (host := host_of(name)):
            return host == arch
        return str(find_target(name)) in here or str(find_target(name)) not in anywhere

    def applies_to_runner(name: str) -> bool:
        """A machine has one processor, so a bare architecture is that of its x86-64 cards."""
        named_so = [each for each in whole.targets if find_target(each) == find_target(name)]
        is_shared = len(arches_of(named_so)) > 1
        return applies(name) and not (is_split and is_shared and arches_of([name]) != {arch})

    def listed(names: Iterable[str]) -> list[str]:
        return _architectures(filter(applies, names))

    def by_target(values: str | Mapping[str, Any], is_kept: Callable[[str], bool] = applies) -> Any:
        if isinstance(values, str):
            return values
        closest_last = sorted(values, key=lambda name: {arch: 2, None: 1}.get(host_of(name), 0))
        return {str(find_target(name)): values[name] for name in filter(is_kept, closest_last)}

    def narrowed(section: Any) -> Any:
        """None for a model or a waiver whose targets are all the other image's."""
        if section.targets and not listed(section.targets):
            return None
        return section.model_copy(update={"targets": listed(section.targets)})

    models = {name: narrowed(model) for name, model in settings.models.items()}
    changes = {
        "targets": written,
        "backends": {backend: listed(names) for backend, names in settings.backends.items()},
        "driver": by_target(settings.driver),
        "require": by_target(settings.require),
        "runners": by_target(settings.runners, applies_to_runner),
        "models": {name: model for name, model in models.items() if model},
        "waive": list(filter(None, map(narrowed, settings.waive))),
        "waive_failures": list(filter(None, map(narrowed, settings.waive_failures))),
    }
    return settings.model_copy(
        update={key: changes[key] for key in changes.keys() & settings.model_fields_set}
    )
