"""Merge models of one architecture into one, without training."""

from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from burnish.core.settings import SaveDtype, Shorthand
from burnish.kinds.context import Context
from burnish.kinds.stage import BASE, Input, Product, Result, Stage
from burnish.system import markdown


class Ingredient(Shorthand):
    """One of the models of a merge."""

    bare_field: ClassVar[str] = "model"

    model: str = Field(min_length=1, description="The model.")
    weight: PositiveFloat = Field(1.0, description="Its weight in the merge, relative to those of the other models.")


class Merge(Stage):
    """Merge models that have the same shapes and tokenizer into one, without training."""

    revision: ClassVar[int] = 2

    models: list[Ingredient] = Field(
        min_length=2, description="The models to merge, two or more. The output gets the first one's config."
    )
    method: Literal["linear", "slerp", "ties"] = Field(
        "linear",
        description="`linear` takes the weighted mean, and `slerp` a point on the arc between two models. `ties` adds "
        "to `model` the mean of the models' largest changes that agree in sign.",
    )
    model: str = Field(BASE, min_length=1, description="For `ties`: the model from which all of `models` were trained.")
    density: float = Field(
        0.2, gt=0, le=1, description="For `ties`: the share of each model's changes that is kept, largest first."
    )
    scale: PositiveFloat = Field(1.0, description="For `ties`: the factor by which the merged change is multiplied.")
    save_dtype: SaveDtype = Field(
        "auto", description="The type of the saved weights. `auto` is the widest type among the models."
    )

    @model_validator(mode="after")
    def _check_settings_suit_method(self) -> Self:
        if self.method == "slerp" and len(self.models) != 2:
            raise ValueError("`method: slerp` takes two models")
        if self.method != "ties":
            for name in ("model", "density", "scale"):
                if getattr(self, name) != Merge.model_fields[name].default:
                    raise ValueError(f"`{name}` belongs to `method: ties`")
        return self

    def product(self) -> Product:
        return Product.model

    def inputs(self) -> list[Input]:
        inputs = [
            Input(("models", index), ingredient.model, (Product.model,)) for index, ingredient in enumerate(self.models)
        ]
        if self.method == "ties":
            inputs.append(Input(("model",), self.model, (Product.model,)))  # last, where the formula expects it
        return inputs

    def run(self, context: Context) -> Result:
        from burnish.models import merge

        names = [ingredient.model for ingredient in self.models]
        total = sum(ingredient.weight for ingredient in self.models)
        shares = [ingredient.weight / total for ingredient in self.models]
        folders = [(model.name, self._folder(context, model.name, index)) for index, model in enumerate(self.inputs())]
        formulas: dict[str, merge.Formula] = {
            "linear": lambda tensors: merge.linear(tensors, shares),
            "slerp": lambda tensors: merge.slerp(tensors[0], tensors[1], shares[1]),
            "ties": lambda tensors: merge.ties(tensors[:-1], tensors[-1], shares, self.density, self.scale),
        }
        count = merge.merge_models(
            folders, formulas[self.method], context.out / "model", context.reporter, self.save_dtype
        )
        table = markdown.table(
            ("model", "share"), ((name, f"{share:.3g}") for name, share in zip(names, shares, strict=True))
        )
        summary = f"{self.method} merge of {', '.join(names)}"
        return Result({"tensors": count}, f"A {markdown.escape(summary)}.\n\n{table}", summary)

    def _folder(self, context: Context, name: str, index: int) -> Path:
        """Return a folder with the model's weights.

        A model that the recipe did not train is saved again first. That gives it the recipe's tokens, and the names
        that the installed Transformers uses for its weights.
        """
        from burnish.models.saving import save_with_format

        if not context.is_foreign(name):
            return context.path(name)
        folder = context.scratch / str(index)
        save_with_format(context.model(name), context.chat, folder)
        return folder
