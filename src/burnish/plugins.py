"""What plugins add. A plugin is a module whose classes and functions carry these decorators.

Installed packages name theirs in the entry point group `burnish.plugins`, and a recipe its own in `plugins:`.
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

Role = Literal["kind", "reward", "shape", "callback", "trainer"]
Use = tuple[Role, str]
T = TypeVar("T")
_MARKS = "_burnish_uses"


def kind(name: str) -> Callable[[T], T]:
    """A subclass of `Stage`, for `kind: NAME`."""
    return lambda found: _mark(found, "kind", name)


def trainer(kind: str) -> Callable[[T], T]:
    """A function from a kind's trainer class to the class that takes its place."""
    return lambda found: _mark(found, "trainer", kind)


def reward(function: T) -> T:
    """For `rewards: [NAME]`."""
    return _mark(function, "reward")


def shape(function: T) -> T:
    """For a source's `shape: NAME`: from a row's fields to fields in a layout that burnish reads."""
    return _mark(function, "shape")


def callback(make: T) -> T:
    """For a training stage's `callbacks: [NAME]`: a `TrainerCallback` class, or a function that makes one."""
    return _mark(make, "callback")


def _mark(found: Any, role: Role, name: str | None = None) -> Any:
    setattr(found, _MARKS, [*vars(found).get(_MARKS, ()), (role, name or found.__name__)])
    return found


class _Part(NamedTuple):
    value: Any
    origin: str  # a file, or a package
    version: str | None  # of a package
    file: Path


# A process works on one recipe at a time.
_active: dict[Use, _Part] | None = None


def activate(root: Path, files: Sequence[str]) -> None:
    """These files' plugins and the installed ones, in place of any before."""
    global _active
    parts = list(_installed())
    for index, file in enumerate(files):
        with under("plugins", index):
            if not (own := list(_parts_of(load_module(root / file, file), file, None))):
                raise SettingError((), f"is {file}, in which nothing has a decorator of `burnish.plugins`.")
        parts += own
    found: dict[Use, _Part] = {}
    for use, part in parts:
        if found.setdefault(use, part).value is not part.value:
            raise UserError(f"Both {found[use].origin} and {part.origin} add the {use[0]} {use[1]}. Rename one.")
    _active = found


def added(role: Role) -> dict[str, Any]:
    return {name: part.value for (one, name), part in _parts().items() if one == role}


def with_built_in(role: Role, built_in: dict[str, Any]) -> dict[str, Any]:
    for name in added(role).keys() & built_in.keys():
        raise UserError(f"{_parts()[role, name].origin} adds the {role} {name}, which exists already. Rename it.")
    return built_in | added(role)


def origins(uses: Iterable[Use]) -> dict[str, str | None]:
    """For a stage's identity: the files (None) and packages behind those of these that come from a plugin."""
    return {part.origin: part.version for use in uses if (part := _parts().get(use))}


def source_files(uses: Iterable[Use], root: Path) -> list[str]:
    """Return the user's own files behind these uses: a recipe's plugins, and packages installed from the workspace."""
    parts = (part for use in uses if (part := _parts().get(use)))
    own = (part for part in parts if part.version is None or part.file.is_relative_to(root))
    return [str(part.file) for part in own if not is_installed(part.file)]


def _parts() -> dict[Use, _Part]:
    if _active is None:
        activate(Path(), ())
    return _active or {}


@cache
def _installed() -> list[tuple[Use, _Part]]:
    parts: list[tuple[Use, _Part]] = []
    for point in entry_points(group="burnish.plugins"):
        try:
            module = point.load()
        except Exception as error:
            raise UserError(f"The installed plugin {point.name} cannot be loaded: {located(error, None)}") from error
        # An editable install changes without a new version.
        version = f"{point.dist and point.dist.version}+{digest(Path(module.__file__).read_bytes().hex())[:12]}"
        parts += _parts_of(module, point.name, version)
    return parts


def _parts_of(module: ModuleType, origin: str, version: str | None) -> Iterator[tuple[Use, _Part]]:
    for value in vars(module).values():
        if version is None and getattr(value, "__module__", None) != module.__name__:
            continue  # a file does not add what it imports from another
        for use in getattr(value, "__dict__", {}).get(_MARKS, ()):
            yield use, _Part(value, origin, version, Path(str(module.__file__)))
