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
    """From the source itself: cached bytecode can miss an edit made within a second."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise SettingError((), f"names {shown}, which cannot be read: {error.strerror}.") from error
    name = f"burnish_user_{digest(str(path), source.hex())[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            exec(compile(source, path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise SettingError((), f"cannot be loaded: {shown} raised {located(error, shown)}.") from error
    return sys.modules[name]


def load_callable(root: Path, reference: str) -> Any:
    """What `file.py:name` names."""
    file, _, name = reference.rpartition(":")
    module = load_module(root / file, file)
    if not callable(found := getattr(module, name, None)):
        known = [name for name, value in vars(module).items() if inspect.isfunction(value) or inspect.isclass(value)]
        raise SettingError((), f"names {name}, which {file} does not define.{suggest(name, known)}")
    return found


def located(error: BaseException, file: str | None) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if file and Path(frame.filename).name == Path(file).name]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")
