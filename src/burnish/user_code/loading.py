"""Load one of the user's Python files, and say where its faults are."""

import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from burnish.errors import SettingError, suggest
from burnish.system.storage import digest


def load_module(path: Path, shown: str) -> ModuleType:
    """Run a user's Python file as a module, once for each content. `shown` is what messages call the file.

    It is compiled from its source, since cached bytecode can miss an edit made within a second.
    """
    try:
        source = path.read_bytes()
    except OSError as error:
        raise SettingError((), f"names {shown}, which cannot be read: {error.strerror}.") from error
    name = f"burnish_user_{digest(str(path), source.hex())[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.modules[name] = module
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            exec(compile(source, path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise SettingError((), f"cannot be loaded: {shown} raised {located(error, shown)}.") from error
    return sys.modules[name]


def load_callable(root: Path, reference: str) -> Any:
    """Return the function or class that `file.py:name` refers to."""
    file, _, name = reference.rpartition(":")
    module = load_module(root / file, file)
    target = getattr(module, name, None)
    if not callable(target):
        known = [name for name, value in vars(module).items() if inspect.isfunction(value) or inspect.isclass(value)]
        raise SettingError((), f"names {name}, which {file} does not define.{suggest(name, known)}")
    return target


def located(error: BaseException, file: str | None) -> str:
    """Describe an exception, with the last line of `file` that its traceback passes through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if file and Path(frame.filename).name == Path(file).name]
    description = f"{type(error).__name__}: {error}"
    return f"{description} (line {lines[-1]})" if lines else description
