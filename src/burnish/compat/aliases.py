"""Make the old names in `moved.py` work, without a trace of them in the rest of the source.

An import hook answers for modules that have moved. After a module with renamed contents has loaded, the same hook
adds the old names to it and to its classes.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from functools import partial, wraps
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

from burnish.compat.moved import ARGUMENTS, EXTENDED, MEMBERS, MODULES, NAMES

_PREFIX = "burnish."
_PATCHED = {*NAMES, *EXTENDED, *(key.partition(":")[0] for key in (*MEMBERS, *ARGUMENTS))}


def install() -> None:
    """Add the import hook. It must come before the first import of a module that the table names."""
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        if name.removeprefix(_PREFIX) in MODULES:
            return ModuleSpec(name, _MovedModuleLoader())
        if name.removeprefix(_PREFIX) not in _PATCHED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


class _MovedModuleLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        """Leave the module empty, and look its names up where they are now."""
        vars(module)["__getattr__"] = partial(_look_up, module.__name__.removeprefix(_PREFIX))


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """Run the module as usual, and then add its old names."""
        super().exec_module(module)
        name = module.__name__.removeprefix(_PREFIX)
        vars(module)["__getattr__"] = partial(_look_up, name)
        if "__all__" in vars(module):  # for `import *`
            vars(module)["__all__"].extend(NAMES.get(name, {}))
        for path, renamed in _entries_of(name, ARGUMENTS):
            class_name, _, function = path.rpartition(".")
            owner = getattr(module, class_name) if class_name else module
            setattr(owner, function, with_old_keywords(getattr(owner, function), renamed))
        for class_name, renamed in _entries_of(name, MEMBERS):
            _alias_members(getattr(module, class_name), renamed)
        if name in EXTENDED:
            import_module(_PREFIX + EXTENDED[name])


def _entries_of(module: str, table: dict[str, dict[str, str]]) -> list[tuple[str, dict[str, str]]]:
    return [(key.partition(":")[2], renamed) for key, renamed in table.items() if key.startswith(f"{module}:")]


def _look_up(module: str, name: str) -> Any:
    """Return what `name` of the first release's `module` is now."""
    home, renamed = MODULES.get(module, module), NAMES.get(module, {})
    if name in renamed:
        other_home, _, new_name = renamed[name].rpartition(":")
        return getattr(import_module(_PREFIX + (other_home or home)), new_name)
    if home != module and name == "__all__":  # for `import *`
        return [*renamed, *(own for own in vars(import_module(_PREFIX + home)) if not own.startswith("_"))]
    if home != module and not name.startswith("__"):
        return getattr(import_module(_PREFIX + home), name)
    raise AttributeError(f"module '{_PREFIX}{module}' has no attribute '{name}'")


def with_old_keywords(function: Callable[..., Any], renamed: dict[str, str]) -> Callable[..., Any]:
    """Wrap a function so that it also takes its keyword arguments' old names."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        # An old name wins: `dataclasses.replace` passes the new one too, with the value that is being replaced.
        for old in renamed.keys() & keywords.keys():
            keywords[renamed[old]] = keywords.pop(old)
        return function(*arguments, **keywords)

    return call


class _RenamedAttribute:
    """Read and write another attribute of the same object or class."""

    def __init__(self, new_name: str) -> None:
        self.new_name = new_name

    def __get__(self, instance: Any, owner: type) -> Any:
        return getattr(owner if instance is None else instance, self.new_name)

    def __set__(self, instance: Any, value: Any) -> None:
        setattr(instance, self.new_name, value)


def _alias_members(root: Any, renamed: dict[str, str]) -> None:
    """Give a class its members' old names, and let subclasses override either name."""
    _link_names(root, renamed)
    for old, new in renamed.items():
        if old not in vars(root):
            setattr(root, old, _RenamedAttribute(new))
        # Otherwise Pydantic would take a subclass's `view = ...` for a field.
        if new in getattr(root, "__class_vars__", ()):
            root.__class_vars__.add(old)
    if is_dataclass(root):
        type.__setattr__(root, "__init__", with_old_keywords(root.__init__, renamed))  # type: ignore[misc]

    def link_subclass(subclass: type, **options: Any) -> None:
        super(root, subclass).__init_subclass__(**options)
        # All of its bases, since a mixin that overrides an old name need not inherit from `root`.
        for base in subclass.__mro__:
            _link_names(base, renamed)

    root.__init_subclass__ = classmethod(link_subclass)
    for subclass in root.__subclasses__():  # those that its own module defines
        link_subclass(subclass)


def _link_names(cls: type, renamed: dict[str, str]) -> None:
    """Where a class defines a member under one name, define it under the other too.

    A method is copied and not forwarded to, so that `super().old_name()` reaches the base's version.
    """
    own = vars(cls)
    for old, new in renamed.items():
        if old in own and new not in own and not isinstance(own[old], _RenamedAttribute):
            setattr(cls, new, own[old])
        elif old not in own and isinstance(own.get(new), FunctionType | classmethod | property):
            setattr(cls, old, own[new])
