"""Every public name of the first release still leads somewhere. Its source comes from git's history."""

import ast
import dataclasses
import importlib
import inspect
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from launch_jobs import probe_spec
from stage_runs import context, stage

from burnish.compat.moved import ARGUMENTS
from burnish.core.world import World
from burnish.models.source import ModelSource

# These run a program when imported, or import vLLM.
NOT_IMPORTABLE = {"burnish.__main__", "burnish.engine.vllm_loader"}
# The classes that the released manual names, and those whose instances they hand to a plugin.
OFFERED = {
    "api": ["Pipeline", "Output"],
    "data.encoder": ["Encoder"],
    "errors": ["BurnishError", "UserError", "SettingError"],
    "kinds.context": ["Context", "Location"],
    "kinds.online": ["OnlineStage", "RewardedStage"],
    "kinds.stage": ["Stage", "Input", "Result", "Survey"],
    "kinds.training": ["TrainingStage", "OfflineStage", "PairStage"],
    "reporting": ["Reporter"],
    "scoring.scorer": ["Scorer"],
    "team": ["Team"],
    "training.adapter": ["Adapter"],
    "training.job": ["Job"],
    "training.own": ["OwnTrainer"],
    "training.placed": ["Placed"],
    "training.reference": ["WithReference", "LiveReference"],
    "training.sampling": ["Sampling", "Rewarded"],
}


def released_modules(released_code):
    for file in sorted(released_code.glob("burnish/**/*.py")):
        name = ".".join(file.relative_to(released_code).with_suffix("").parts).removesuffix(".__init__")
        if name not in NOT_IMPORTABLE:
            yield name, ast.parse(file.read_text())


def public_names(body):
    names = []
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            assigned = [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]
            names += ast.literal_eval(node.value) if assigned == ["__all__"] else assigned
    return [name for name in names if not name.startswith("_")]


def test_every_module_and_public_name_can_be_imported(released_code):
    missing, count = [], 0
    for name, tree in released_modules(released_code):
        module = importlib.import_module(name)
        for public in public_names(tree.body):
            count += 1
            if not hasattr(module, public):
                missing.append(f"{name}.{public}")
    assert missing == []
    assert count > 700


def test_the_offered_classes_keep_their_members_and_arguments(released_code):
    trees, missing = dict(released_modules(released_code)), []
    for module, class_names in OFFERED.items():
        for class_name in class_names:
            (old,) = (node for node in trees[f"burnish.{module}"].body if getattr(node, "name", "") == class_name)
            new = getattr(importlib.import_module(f"burnish.{module}"), class_name)
            declared = {name for base in new.__mro__ for name in [*vars(base), *inspect.get_annotations(base)]}
            missing += [f"{class_name}.{name}" for name in public_names(old.body) if name not in declared]
            for method in old.body:
                if isinstance(method, ast.FunctionDef) and method.name in public_names(old.body):
                    missing += lost_arguments(new, method)
    assert missing == []


def lost_arguments(cls, old_method):
    method = getattr(cls, old_method.name, None)
    if not callable(method):
        return []
    parameters = inspect.signature(method).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return []
    renamed = ARGUMENTS.get(f"{method.__module__.removeprefix('burnish.')}:{method.__qualname__}", {})
    names = [argument.arg for argument in [*old_method.args.args[1:], *old_method.args.kwonlyargs]]
    return [f"{cls.__name__}.{old_method.name}({name})" for name in names if renamed.get(name, name) not in parameters]


def test_an_old_name_is_the_same_object_however_it_is_imported():
    program = (
        "from burnish.training.sampling import Rewarded, Sampling\n"
        "from burnish.training.adapter import *\n"
        "from burnish.kinds.stage import *\n"
        "from burnish import team\n"
        "assert Survey is Estimate\n"
        "import burnish.training.own, burnish.training.trainer as new\n"
        "assert Adapter is new.BaseTrainer and burnish.training.own.OwnTrainer is new.CustomTrainer\n"
        "assert issubclass(Rewarded, Sampling) and Rewarded.headline == 'reward' and team.Team().is_first\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_renamed_field_can_be_read_and_replaced(tmp_path):
    given, other = context(tmp_path), World()
    assert given.team is given.world
    assert dataclasses.replace(given, team=other).world is other


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(ImportError, match="Adaptor"):
        from burnish.training.adapter import Adaptor  # noqa: F401


def test_the_old_functions_for_sizing_give_what_the_stage_gives(tiny):
    from burnish.kinds.sizing import trainer_config, training_workload, with_answers
    from burnish.training.workload import Rows

    grpo, source = stage("grpo", {"rewards": ["json_fields"], "batch_size": 4}), ModelSource(str(tiny), None)
    new_tokens = grpo.generation.max_new_tokens
    alone = training_workload(grpo, source, Rows(10 + new_tokens, 20 + new_tokens))
    assert alone.answers is None
    assert with_answers(alone, grpo, new_tokens) == grpo.workload(source, Rows(10, 20 + new_tokens))
    assert trainer_config(grpo).num_generations == grpo.trainer_config().num_generations


def test_a_rank_process_runs_its_stage_and_ends_when_closed(tmp_path):
    from burnish.runner.rank import Meeting
    from burnish.runner.ranks import RankProcess, order_for, supervise

    given = context(tmp_path)
    order = dataclasses.replace(order_for(probe_spec(tmp_path), given), meeting=Meeting(tmp_path / "meeting"))
    with closing(RankProcess(order, {"CUDA_VISIBLE_DEVICES": "GPU-b"})) as process:
        (seen,) = supervise(process.exchange, given).metrics["ranks"]
    assert (process.rank, seen["gpus"]) == (0, ["GPU-b"])
    assert not psutil.pid_exists(seen["pid"])
