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
    paths = [absolute(root, file) for file in files]
    entries = [path for path in paths if is_file(path)]
    folders = list(search_path)
    for entry in entries:
        folders += _folders_above(entry, root)
    reached = list(entries)
    for file in reached:  # the list grows as it is read
        tree = _parse(file.read_bytes())
        folders = list(dict.fromkeys([*folders, *_added_to_sys_path(tree, file, root)]))
        for module in _imports(tree, file, folders, root):
            if module not in reached:
                reached.append(module)
    # Here `..` is not expanded, so only a path that the user wrote as an absolute one lies outside the workspace.
    as_written = [root / Path(file).expanduser() for file in files]
    named_absolutely = [path.parent for path in as_written if not path.is_relative_to(root)]
    return sorted(portable(path, root, named_absolutely) for path in reached[len(entries) :])


def portable(path: Path, root: Path, named_absolutely: Iterable[Path]) -> str:
    """Return a path relative to the workspace, so that it survives a move of the workspace.

    A path outside the workspace stays absolute if it lies in a place that the user named by an absolute path.
    """
    is_fixed = not path.is_relative_to(root) and any(map(path.is_relative_to, named_absolutely))
    return str(path) if is_fixed else os.path.relpath(path, root)


def module_files(name: str, folder: Path) -> Iterator[Path]:
    """Yield the files under `folder` that `import NAME` runs: the module's, and those of the packages above it."""
    for part in name.split("."):
        folder /= part
        yield from (file for file in (folder / "__init__.py", folder.with_name(f"{part}.py")) if is_file(file))


def absolute(folder: Path, path: str) -> Path:
    """Return `path` as seen from `folder`, with `~` and `..` expanded but links left as they are."""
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
    """An import hook that finds nothing itself. It only raises when tracked code imports an untracked module."""

    def __init__(self, root: Path, deps: Sequence[str]) -> None:
        self.root = root
        self.deps = [(root / path).resolve() for path in deps]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        """Raise a `UserError` for an untracked import, and otherwise leave the search to Python."""
        # The importer is the nearest caller outside the import machinery and burnish.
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
    """Return whether a module is burnish's own.

    Those are never dependencies, even when burnish's checkout is the workspace: a kind's revision stands for its code.
    """
    return module.partition(".")[0] == "burnish"


def _folders_above(file: Path, root: Path) -> list[Path]:
    """Return the file's folder, and those above it up to the workspace."""
    return [file.parent, *(folder for folder in file.parents[1:] if folder.is_relative_to(root)), root]


@lru_cache(maxsize=256)
def _parse(source: bytes) -> ast.Module:
    """Parse a file. If that fails, as it may for another version of Python, parse only its import statements."""
    with suppress(SyntaxError, ValueError):
        return ast.parse(source)
    body = []
    for statement in re.findall(rb"(?m)^[ \t]*((?:import|from) [^(\n]*(?:\([^)]*\))?)", source):
        with suppress(SyntaxError, ValueError):
            body += ast.parse(statement).body
    return ast.Module(body, [])


def _strings(node: ast.AST) -> list[str]:
    """Return the string literals under a node, in the order of the source."""
    constants = [child for child in ast.walk(node) if isinstance(child, ast.Constant)]
    constants.sort(key=lambda constant: (constant.lineno, constant.col_offset))
    return [constant.value for constant in constants if isinstance(constant.value, str)]


def _added_to_sys_path(tree: ast.Module, file: Path, root: Path) -> Iterator[Path]:
    """Yield the folders that a call such as `sys.path.insert(0, str(HERE / "lib"))` may name."""
    for node in ast.walk(tree):
        is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        if is_call and ast.unparse(node).startswith("sys.path."):
            added = str(Path(*_strings(node)))
            yield from (absolute(folder, added) for folder in _folders_above(file, root))


def _imports(tree: ast.Module, file: Path, folders: list[Path], root: Path) -> Iterator[Path]:
    """Yield the user's files that one file may import or run. Absolute imports are looked for in `folders`."""
    for name, level in _imported_names(tree):
        if level:
            package = absolute(file, "../" * level)
            yield from module_files(f"{package.name}.{name}", package.parent)
        elif not _is_ours(name):
            for folder in (*folders, *_importable_from(name.partition(".")[0], root)):
                yield from (module for module in module_files(name, folder) if not is_installed(module))
    # Files that a string names, as for runpy, `spec_from_file_location` or a subprocess.
    for text in _strings(tree):
        if text.endswith(".py"):
            yield from filter(is_file, (absolute(file.parent, text), absolute(root, text)))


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
    places = list(spec.submodule_search_locations or ())
    if not places and spec.origin and spec.has_location:
        places = [spec.origin]
    folders = [absolute(root, place).parent for place in places]
    return [folder for folder in folders if folder.is_relative_to(root)]
