"""Keep bitsandbytes from fetching compiled kernels from the Hub, which no recipe pins or agrees to run.

bitsandbytes fetches a kernel when it is imported on a CPU with AVX512-BF16, and when it first quantises on a Mac. It
has no setting to prevent that, but it uses its own code if the package `kernels` is missing. So we hide that package
from the two modules concerned. It takes an import hook, because PEFT, TRL and Transformers each import bitsandbytes
at a time of their own choosing.
"""

import builtins
import logging
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_FETCHING_MODULES = ("bitsandbytes.backends.cpu.ops", "bitsandbytes.backends.mps.ops")
_REFUSAL = "burnish fetches no compiled kernels from the Hub"


def keep_bitsandbytes_off_the_hub() -> None:
    """Install the import hook. It changes nothing for any other module."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Finder:
    """An import finder that gives the two fetching modules our loader."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _FETCHING_MODULES:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin:
            spec.loader = _LoaderWithoutKernels(name, spec.origin)
        return spec


class _LoaderWithoutKernels(SourceFileLoader):
    """A loader for a module in which `import kernels` must fail."""

    def exec_module(self, module: ModuleType) -> None:
        # The module's `import` statements, those in its functions too, call the `__import__` that they find here.
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_except_kernels}
        # Hide the module's warning, which would advise the user to install `kernels`.
        logging.getLogger(module.__name__).addFilter(lambda record: _REFUSAL not in record.getMessage())
        super().exec_module(module)


def _import_except_kernels(name: str, *arguments: Any, **options: Any) -> ModuleType:
    if name.partition(".")[0] == "kernels":
        raise ImportError(_REFUSAL)
    return builtins.__import__(name, *arguments, **options)
