"""Find the evaluation that measures a model, so that the model is later used as it was measured."""

import re
from collections.abc import Mapping

from burnish.evaluation.stages import EvaluationStage
from burnish.kinds.stage import Stage


def evaluation_of(model: str, stages: Mapping[str, Stage]) -> EvaluationStage | None:
    """Return the evaluation that generates with `model`, one that a gate reads if there are several.

    `model` may also be a gate, a kept step or a past run's model.
    """
    gated = {name: getattr(stage, "evaluation", None) for name, stage in stages.items() if stage.needs_registry()}
    names = {model, re.sub(r"/step-\d+$|@\d+$", "", model)}
    found = [
        (name not in gated.values(), stage)
        for name, stage in stages.items()
        if isinstance(stage, EvaluationStage)
        and (name == gated.get(model) or names.intersection(map(str, getattr(stage, "models", ()))))
        and stage.data
    ]
    return min(found, key=lambda item: (not item[1].needs_completions(), item[0]))[1] if found else None
