"""Our trainers override methods of Transformers and TRL, many of them private.

If a library renames one or stops calling it, our version silently stops running, and with it a guard such as the
check for non-finite gradients. These tests read the installed libraries, so they fail on the upgrade that does that.
"""

import ast
import importlib
import inspect
import pkgutil
import textwrap
from functools import cache

import pytest
from transformers import Trainer
from trl import DistillationTrainer, DPOTrainer, GRPOTrainer, KTOTrainer, RewardTrainer, RLOOTrainer, SFTTrainer

from burnish.training import methods
from burnish.training.methods.grpo import GrpoTrainer
from burnish.training.methods.sft import SftTrainer
from burnish.training.rl.weight_sync import _link_class
from burnish.training.trainer import BaseTrainer

GENERATING = (GRPOTrainer, RLOOTrainer, DistillationTrainer)
# Our base classes define these for all of their subclasses, and only some of TRL's trainers have them.
ONLY_IN = {
    "_prepare_dataset": (SFTTrainer, DPOTrainer, KTOTrainer, RewardTrainer),
    "_precompute_ref_logps": (DPOTrainer, KTOTrainer),
    "_generate_and_score_completions": GENERATING,
    "_tokenize_prompts": GENERATING,
    "_generate_single_turn": GENERATING,
}
# Attributes that we set on a trainer for TRL to read. After a rename, setting one would do nothing.
SET_FOR_TRL = {
    DPOTrainer: ["precompute_ref_logps", "ref_model"],
    GRPOTrainer: [
        "beta",
        "eos_token_ids",
        "ref_model",
        "reward_func_names",
        "importance_sampling_level",
        "use_vllm",
        "vllm_importance_sampling_mode",
    ],
    RLOOTrainer: ["beta", "eos_token_ids", "ref_model", "reward_func_names"],
}


def public_trainers():
    trainers = []
    for module_info in pkgutil.iter_modules(methods.__path__, f"{methods.__name__}."):
        module = importlib.import_module(module_info.name)
        for name, cls in inspect.getmembers(module, inspect.isclass):
            if issubclass(cls, BaseTrainer) and cls.__module__ == module.__name__ and not name.startswith("_"):
                trainers.append(cls)
    return trainers


def is_ours(cls):
    return cls.__module__.startswith("burnish.")


def library_bases(cls):
    return [base for base in cls.__mro__ if not is_ours(base) and base is not object]


@cache
def parsed(class_or_function):
    return ast.parse(textwrap.dedent(inspect.getsource(class_or_function)))


@cache
def attributes_read(class_or_function, owner):
    """Return every `name` for which the source reads `owner.name`. The owner is `self` or `super()`."""
    return {
        node.attr
        for node in ast.walk(parsed(class_or_function))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load) and ast.unparse(node.value) == owner
    }


def our_methods(cls):
    """Yield the name and the function of each method that one of our classes gives `cls`."""
    for base in filter(is_ours, cls.__mro__):
        for name, value in vars(base).items():
            if inspect.isfunction(value) and not name.startswith("__"):
                yield name, value


def hidden_by(cls, name):
    """Return the library class whose method comes before ours and does not call `super()`, if there is one."""
    for base in cls.__mro__:
        if name not in vars(base):
            continue
        if is_ours(base):
            return None
        if name not in attributes_read(vars(base)[name], "super()"):
            return base
    return None


def broken_overrides(cls):
    """Return a sentence for each method of `cls` whose `@override` mark, or lack of one, is wrong."""
    libraries = library_bases(cls)
    problems = set()
    for name, function in our_methods(cls):
        is_in_library = any(name in vars(base) for base in libraries)
        if not getattr(function, "__override__", False):
            if is_in_library:
                problems.add(f"{function.__qualname__} overrides a library's method, and has no @override")
        elif not is_in_library:
            if issubclass(cls, ONLY_IN.get(name, object)):
                problems.add(f"{function.__qualname__} overrides nothing")
        elif not any(name in attributes_read(base, "self") for base in libraries):
            problems.add(f"{function.__qualname__} is not called by the library")
        elif base := hidden_by(cls, name):
            problems.add(f"{function.__qualname__} is hidden by {base.__name__}")
    return sorted(problems)


@pytest.mark.parametrize("cls", [*public_trainers(), _link_class(weights=None)], ids=lambda cls: cls.__name__)
def test_each_override_replaces_a_method_that_the_library_calls(cls):
    assert any(getattr(function, "__override__", False) for _, function in our_methods(cls))
    assert broken_overrides(cls) == []


@pytest.mark.parametrize("cls", SET_FOR_TRL, ids=lambda cls: cls.__name__)
def test_trl_reads_the_attributes_that_we_set_for_it(cls):
    assert set(SET_FOR_TRL[cls]) - attributes_read(cls, "self") == set()


@pytest.mark.parametrize(
    ("library", "name", "problem"),
    [
        (Trainer, "_get_grad_norm", "BaseTrainer._get_grad_norm overrides nothing"),
        (GRPOTrainer, "_tokenize_prompts", "OnlineTrainer._tokenize_prompts overrides nothing"),
    ],
)
def test_a_renamed_method_is_noticed(monkeypatch, library, name, problem):
    monkeypatch.delattr(library, name)
    assert broken_overrides(GrpoTrainer) == [problem]


def test_a_method_that_trl_starts_to_hide_is_noticed(monkeypatch):
    def _get_grad_norm(self, model, grad_norm=None):
        return grad_norm

    monkeypatch.setattr(SFTTrainer, "_get_grad_norm", _get_grad_norm, raising=False)
    assert broken_overrides(SftTrainer) == ["BaseTrainer._get_grad_norm is hidden by SFTTrainer"]


def test_a_method_that_is_no_longer_called_is_noticed():
    class Library:
        def _get_grad_norm(self):
            """Nothing calls this."""

    ours = type("Ours", (Library,), {"__module__": "burnish.ours", "_get_grad_norm": BaseTrainer._get_grad_norm})
    assert broken_overrides(ours) == ["BaseTrainer._get_grad_norm is not called by the library"]
