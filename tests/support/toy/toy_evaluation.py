"""An evaluation without torch, for the real `promote`. A toy model is right on the share `beta` of the rows."""

from pydantic import model_validator

from burnish.metrics.measurement import Measurement
from burnish.tasks.evaluate import Evaluate, EvaluateModel, _report


class _Toy:
    def metric_names(self):
        return ["accuracy"]

    def filled_splits(self, context, splits):
        return ["test"]


class ToyEvaluateModel(_Toy, EvaluateModel):
    rows: int = 200

    @model_validator(mode="after")
    def _can_be_measured(self):
        return self

    def measure(self, context):
        weights = context.path(self.model) / "weights.txt"
        share = float(weights.read_text().rpartition("=")[2]) if weights.exists() else 0
        found = Measurement()
        for row in range(self.rows):
            found.series("test", "accuracy").add(str(row), row, row < round(share * self.rows))
        return found


class ToyEvaluate(_Toy, Evaluate):
    """It measures all its models in one step, which is quicker."""

    rows: int = 200

    @model_validator(mode="after")
    def _can_be_measured(self):
        return self

    def part(self, model, **changed):
        return ToyEvaluateModel(model=model, rows=self.rows)

    def parts(self):
        return {}

    def run(self, context):
        return _report(self, context, {name: self.part(name).measure(context) for name in self.models})
