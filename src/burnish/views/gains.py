"""Compare each trained model of an evaluation with the model that its stage started from."""

from collections.abc import Mapping

from burnish.metrics.measurement import Series
from burnish.metrics.tables import as_change, overall
from burnish.tracking.history import Run


def input_models(run: Run) -> dict[str, str]:
    """Return the input model of each stage that trained a model in this run."""
    trained = [stage for stage in run.stages("model", "reward_model") if "curves.json" in run.record.jobs[stage].outs]
    return {stage: run.record.settings.get(f"{stage}.model", "base") for stage in trained}


def changes_from_input(
    models: Mapping[str, Mapping[str, Series]], inputs: Mapping[str, str]
) -> tuple[list[str], list[list[str]]]:
    """Return the header and rows of a table of each model's paired difference from its input, where both are measured.

    `models` has each model's scores on one split. A kept step, `STAGE/step-N`, has the input of its stage.
    """
    metrics = list(dict.fromkeys(metric for series in models.values() for metric in overall(series)))
    rows = []
    for model, series in models.items():
        source = inputs.get(model.partition("/")[0], "")
        if source in models and series.keys() & models[source].keys():
            before = models[source]
            cells = [
                as_change(series[metric].minus(before[metric])) if metric in series and metric in before else ""
                for metric in metrics
            ]
            rows.append([model, source, *cells])
    return ["change in", "from its input", *metrics], rows
