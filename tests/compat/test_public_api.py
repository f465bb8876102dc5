"""docs/api.md and the modules' `__all__` declare the same names, and the page's example runs."""

import ast
import re
from importlib import import_module

from stage_runs import ROOT, reward_file, run

PAGE = (ROOT / "docs" / "api.md").read_text()


def declared_names():
    """Yield each module and name in an `__all__`. The source is read, since burnish.compat adds old names later."""
    for folder, package in ((ROOT / "src" / "burnish", "burnish"), (ROOT / "flows", "burnish.flows")):
        for file in folder.rglob("*.py"):
            if listed := re.search(r"(?ms)^__all__ = (\[.*?\])", file.read_text()):
                module = ".".join([package, *file.relative_to(folder).with_suffix("").parts])
                yield from ((module, name) for name in ast.literal_eval(listed[1]))


def test_the_page_names_all_that_the_modules_declare():
    declared = set(declared_names())
    assert len(declared) > 30
    for module, name in declared:
        assert hasattr(import_module(module), name)
        assert module in PAGE and re.search(rf"[`.]{name}\b", PAGE), f"{module}.{name}"


def test_the_modules_declare_all_that_the_page_names():
    declared = set(declared_names())
    public = {module for module, _ in declared} | {f"{module}.{name}" for module, name in declared}
    entry_point_groups = {"burnish.kinds", "burnish.plugins"}
    assert set(re.findall(r"`(burnish\.[\w.]+)", PAGE)) - public - entry_point_groups == set()


def test_the_pages_rollout_manager_is_used(tmp_path, activate, tuned, requests_data):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    activate(example)
    reward_file(tmp_path, "def varied(completions):\n    return list(range(len(completions)))\n")
    settings = {"rewards": ["rewards.py:varied"], "generation": {"max_new_tokens": 5}}
    settings["trainer"] = {"max_steps": 1, "learning_rate": 1e-3}
    assert run("grpo", settings, tmp_path, base=tuned, data=requests_data).curve("longest") == [5]
