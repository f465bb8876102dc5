"""Merge models of one architecture into one, without training."""

from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from burnish.core.settings import SaveDtype, Shorthand
from burnish.kinds.context import Context
from burnish.kinds.stage import BASE, Input, Product, Result, Stage
from burnish.system import markdown


class Ingredient(Shorthand):
    bare_field: ClassVar[str] = "model"

    model: str = Field(min_length=1)
    weight: PositiveFloat = 1.0


class Merge(Stage):
    models: list[Ingredient] = Field(min_length=2)
    method: Literal["linear", "slerp", "ties"] = "linear"
    # For TIES: the model from which all were trained, the share of each one's changes that stays, and their factor.
    model: str = Field(BASE, min_length=1)
    density: float = Field(0.2, gt=0, le=1)
    scale: PositiveFloat = 1.0
    save_dtype: SaveDtype = "auto"  # by default, the widest of the models'

    @model_validator(mode="after")
    def _suits_the_method(self) -> Self:
        if self.method == "slerp" and len(self.models) != 2:
            raise ValueError("`method: slerp` takes two models")
        for name in ("model", "density", "scale") if self.method != "ties" else ():
            if getattr(self, name) != Merge.model_fields[name].default:
                raise ValueError(f"`{name}` belongs to `method: ties`")
        return self

    def product(self) -> Product:
        return Product.model

    def inputs(self) -> list[Input]:
        merged = [Input(("models", index), one.model, (Product.model,)) for index, one in enumerate(self.models)]
        return merged + [Input(("model",), self.model, (Product.model,))] * (self.method == "ties")

    def run(self, context: Context) -> Result:
        from burnish.models import merge

        total = sum(one.weight for one in self.models)
        shares = [one.weight / total for one in self.models]
        folders = [(one.name, self._folder(context, one.name, index)) for index, one in enumerate(self.inputs())]
        formulas: dict[str, merge.Formula] = {
            "linear": lambda tensors: merge.linear(tensors, shares),
            "slerp": lambda tensors: merge.slerp(tensors[0], tensors[1], shares[1]),
            "ties": lambda tensors: merge.ties(tensors[:-1], tensors[-1], shares, self.density, self.scale),
        }
        count = merge.merge_models(
            folders, formulas[self.method], context.out / "model", context.reporter, self.save_dtype
        )
        table = markdown.table(("model", "share"), ((one.model, f"{one.weight / total:.3g}") for one in self.models))
        summary = f"{self.method} merge of {', '.join(one.model for one in self.models)}"
        return Result({"tensors": count}, f"A {markdown.escape(summary)}.\n\n{table}", summary)

    def _folder(self, context: Context, name: str, index: int) -> Path:
        """A model from elsewhere is saved anew, which gives it the recipe's tokens and today's names for weights."""
        from burnish.models.saving import save_with_format

        if not context.is_foreign(name):
            return context.path(name)
        save_with_format(context.model(name), context.chat, folder := context.scratch / str(index))
        return folder
