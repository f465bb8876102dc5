"""The decorators with which a plugin adds kinds, rewards, shapes, callbacks and trainers, and their registry.

A plugin is a module whose classes and functions carry these decorators. An installed package names its module in
the entry point group `burnish.plugins`, and a recipe lists its own files under `plugins:`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeVar

from burnish.errors import SettingError, UserError, under
from burnish.system.storage import digest
from burnish.user_code.imports import is_installed
from burnish.user_code.loading import load_module, located

# The public API. The other functions are how burnish itself finds what plugins have added.
__all__ = ["callback", "kind", "reward", "shape", "trainer"]

Role = Literal["kind", "reward", "shape", "callback", "trainer"]
# A role and a name, such as ("reward", "is_short").
Use = tuple[Role, str]
T = TypeVar("T")
# The attribute in which a decorated class or function lists its uses.
_MARKS = "_burnish_uses"


def kind(name: str) -> Callable[[T], T]:
    """Register a subclass of `Stage`, which a recipe can then use as `kind: NAME`."""
    return lambda stage_class: _mark(stage_class, "kind", name)


def trainer(kind: str) -> Callable[[T], T]:
    """Register a function that takes the trainer class of a kind, and returns the class to use in its place."""
    return lambda function: _mark(function, "trainer", kind)


def reward(function: T) -> T:
    """Register a reward function, which a recipe can then use as `rewards: [NAME]`."""
    return _mark(function, "reward")


def shape(function: T) -> T:
    """Register a function that turns a row's columns into columns that burnish reads, for a source's `shape: NAME`."""
    return _mark(function, "shape")


def callback(make: T) -> T:
    """Register a `TrainerCallback` class, or a function that makes one, for a training stage's `callbacks: [NAME]`."""
    return _mark(make, "callback")


def _mark(target: Any, role: Role, name: str | None = None) -> Any:
    # Read through `vars`, so that a subclass does not inherit the uses of its base.
    uses = vars(target).get(_MARKS, ())
    setattr(target, _MARKS, [*uses, (role, name or target.__name__)])
    return target


class _Addition(NamedTuple):
    """A class or function that a plugin adds, and where it comes from."""

    value: Any
    origin: str  # a recipe's file, or an installed package
    version: str | None  # None for a recipe's file
    file: Path


# A process works on one recipe at a time, so the active plugins are global.
_active: dict[Use, _Addition] | None = None


def activate(root: Path, files: Sequence[str]) -> None:
    """Load the installed plugins and those in `files`, in place of any that were active before."""
    global _active
    additions = list(_installed())
    for index, file in enumerate(files):
        with under("plugins", index):
            in_file = list(_additions_in(load_module(root / file, file), file, None))
            if not in_file:
                raise SettingError((), f"is {file}, in which nothing has a decorator of `burnish.plugins`.")
        additions += in_file
    by_use: dict[Use, _Addition] = {}
    for use, addition in additions:
        first = by_use.setdefault(use, addition)
        if first.value is not addition.value:
            role, name = use
            raise UserError(f"Both {first.origin} and {addition.origin} add the {role} {name}. Rename one.")
    _active = by_use


def added(role: Role) -> dict[str, Any]:
    """Return what the active plugins add in this role, by name."""
    return {name: addition.value for (its_role, name), addition in _additions().items() if its_role == role}


def with_built_in(role: Role, built_in: dict[str, Any]) -> dict[str, Any]:
    """Return `built_in` together with what plugins add in this role. A plugin may not take a built-in's name."""
    from_plugins = added(role)
    for name in from_plugins:
        if name in built_in:
            origin = _additions()[role, name].origin
            raise UserError(f"{origin} adds the {role} {name}, which exists already. Rename it.")
    return built_in | from_plugins


def origins(uses: Iterable[Use]) -> dict[str, str | None]:
    """Return the plugins behind these uses, for a stage's identity: packages with their version, files with None."""
    return {addition.origin: addition.version for addition in _additions_for(uses)}


def source_files(uses: Iterable[Use], root: Path) -> list[str]:
    """Return the user's own files behind these uses: a recipe's plugins, and packages installed from the workspace."""
    return [
        str(addition.file)
        for addition in _additions_for(uses)
        if (addition.version is None or addition.file.is_relative_to(root)) and not is_installed(addition.file)
    ]


def _additions_for(uses: Iterable[Use]) -> list[_Addition]:
    """Return the additions behind those of the uses that come from a plugin, and are not built in."""
    return [_additions()[use] for use in uses if use in _additions()]


def _additions() -> dict[Use, _Addition]:
    if _active is None:
        activate(Path(), ())
    return _active or {}


@cache
def _installed() -> list[tuple[Use, _Addition]]:
    additions: list[tuple[Use, _Addition]] = []
    for point in entry_points(group="burnish.plugins"):
        try:
            module = point.load()
        except Exception as error:
            raise UserError(f"The installed plugin {point.name} cannot be loaded: {located(error, None)}") from error
        # An editable install changes without a new version.
        source_hash = digest(Path(module.__file__).read_bytes().hex())[:12]
        version = f"{point.dist and point.dist.version}+{source_hash}"
        additions += _additions_in(module, point.name, version)
    return additions


def _additions_in(module: ModuleType, origin: str, version: str | None) -> Iterator[tuple[Use, _Addition]]:
    for value in vars(module).values():
        if version is None and getattr(value, "__module__", None) != module.__name__:
            continue  # a file does not add what it imports from another
        for use in getattr(value, "__dict__", {}).get(_MARKS, ()):
            yield use, _Addition(value, origin, version, Path(str(module.__file__)))
