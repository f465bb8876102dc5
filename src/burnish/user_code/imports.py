"""Find the user's own modules that their Python files import, so that an edit of one makes a stage stale.

The source is parsed and never run, since `status` must not import torch. What parsing cannot see is refused
when the stage imports it.
"""

import ast
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from burnish.errors import UserError


def imported_by(root: Path, paths: Iterable[str]) -> list[str]:
    """Return the modules that the `.py` files among these paths import."""
    return imported_files(root, [path for path in paths if path.endswith(".py")])


def imported_files(root: Path, files: Sequence[str], search_path: Iterable[Path] = ()) -> list[str]:
    """Return the modules that these Python files import, directly or not.

    A name may lead to several files, since the order of `sys.path` is not known here. All of them count.
    """
    entries = [path for file in files if is_file(path := absolute(root, file))]
    folders = [*search_path, *(folder for entry in entries for folder in _folders_above(entry, root))]
    found = list(entries)
    for file in found:
        tree = _parse(file.read_bytes())
        folders = list(dict.fromkeys([*folders, *_added_to_sys_path(tree, file, root)]))
        found += [one for one in dict.fromkeys(_imports(tree, file, folders, root)) if one not in found]
    elsewhere = [path.parent for file in files if not (path := root / Path(file).expanduser()).is_relative_to(root)]
    return sorted(portable(path, root, elsewhere) for path in found[len(entries) :])


def portable(path: Path, root: Path, named_absolutely: Iterable[Path]) -> str:
    """Return a path from the workspace, unless it lies outside, in a place that the user named by its absolute path."""
    is_fixed = not path.is_relative_to(root) and any(map(path.is_relative_to, named_absolutely))
    return str(path) if is_fixed else os.path.relpath(path, root)


def module_files(name: str, folder: Path) -> Iterator[Path]:
    """Yield the files under `folder` that `import NAME` runs: the module's, and those of the packages above it."""
    for part in name.split("."):
        folder /= part
        yield from (file for file in (folder / "__init__.py", folder.with_name(f"{part}.py")) if is_file(file))


def absolute(folder: Path, path: str) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(path)))  # noqa: PTH111


def is_file(path: Path) -> bool:
    """Return whether `path` is a file. Unlike `Path.is_file`, it takes text that is too long to be a name."""
    return os.path.isfile(path)  # noqa: PTH113


def is_installed(path: Path) -> bool:
    """Return whether a file belongs to a Python environment, which may lie inside the workspace."""
    is_library = bool({"site-packages", "dist-packages"} & set(path.parts))
    return is_library or any(path.is_relative_to(sysconfig.get_path(name)) for name in ("stdlib", "scripts"))


def refuse_untracked_imports(root: Path, deps: Sequence[str]) -> None:
    """Make the user's code fail in this process when it imports a workspace module that is not among `deps`."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _ImportGuard(root, deps))


class _ImportGuard:
    def __init__(self, root: Path, deps: Sequence[str]) -> None:
        self.root, self.deps = root, [(root / path).resolve() for path in deps]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("importlib", "burnish"):
            frame = frame.f_back
        importer = Path(frame.f_code.co_filename) if frame else None
        if _is_ours(name) or importer is None or is_installed(importer) or not self._is_tracked(importer):
            return
        spec = PathFinder.find_spec(name, path)
        file = absolute(self.root, spec.origin) if spec and spec.origin else None
        if file and file.is_relative_to(self.root) and not is_installed(file) and not self._is_tracked(file):
            raise UserError(
                f"{importer.name} imports {file.relative_to(self.root)} in a way that cannot be seen in its source, "
                "so an edit of that file would not rerun this stage. List it in the stage's `deps`"
            )

    def _is_tracked(self, file: Path) -> bool:
        return any(map(file.resolve().is_relative_to, self.deps))


def _is_ours(module: str) -> bool:
    """burnish's own checkout is a workspace too. A kind's revision stands for its code."""
    return module.partition(".")[0] == "burnish"


def _folders_above(file: Path, root: Path) -> list[Path]:
    return [file.parent, *(folder for folder in file.parents[1:] if folder.is_relative_to(root)), root]


@lru_cache(maxsize=256)
def _parse(source: bytes) -> ast.Module:
    """A script for another version of Python may not parse, and then only its lines of imports are read."""
    with suppress(SyntaxError, ValueError):
        return ast.parse(source)
    body = []
    for statement in re.findall(rb"(?m)^[ \t]*((?:import|from) [^(\n]*(?:\([^)]*\))?)", source):
        with suppress(SyntaxError, ValueError):
            body += ast.parse(statement).body
    return ast.Module(body, [])


def _strings(node: ast.AST) -> list[str]:
    found = (one for one in ast.walk(node) if isinstance(one, ast.Constant) and isinstance(one.value, str))
    return [str(one.value) for one in sorted(found, key=lambda one: (one.lineno, one.col_offset))]


def _added_to_sys_path(tree: ast.Module, file: Path, root: Path) -> Iterator[Path]:
    """Yield the folders that a call such as `sys.path.insert(0, str(HERE / "lib"))` may name."""
    for node in ast.walk(tree):
        is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        if is_call and ast.unparse(node).startswith("sys.path."):
            yield from (absolute(folder, str(Path(*_strings(node)))) for folder in _folders_above(file, root))


def _imports(tree: ast.Module, file: Path, folders: list[Path], root: Path) -> Iterator[Path]:
    for name, level in _imported_names(tree):
        if level:
            package = absolute(file, "../" * level)
            yield from module_files(f"{package.name}.{name}", package.parent)
        elif not _is_ours(name):
            searched = [*folders, *_importable_from(name.partition(".")[0], root)]
            yield from (one for folder in searched for one in module_files(name, folder) if not is_installed(one))
    # Such as those for runpy, `spec_from_file_location` or a subprocess.
    for name in (name for name in _strings(tree) if name.endswith(".py")):
        yield from (one for folder in (file.parent, root) if is_file(one := absolute(folder, name)))


def _imported_names(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """Yield each dotted name that may be a module, with its number of leading dots."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from ((alias.name, 0) for alias in names)
            case ast.ImportFrom(module, names, level):
                yield from ((f"{module}.{alias.name}" if module else alias.name, level) for alias in names)
            case ast.Call(ast.Name("import_module") | ast.Attribute(attr="import_module"), [ast.Constant(str(name))]):
                if all(part.isidentifier() for part in name.split(".")):
                    yield name, 0


def _importable_from(package: str, root: Path) -> list[Path]:
    """Return the workspace's folders in which Python finds a package through PYTHONPATH or an editable install."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a module that was made in memory, such as __main__
        return []
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else [])
    return [folder for place in places if (folder := absolute(root, place).parent).is_relative_to(root)]
