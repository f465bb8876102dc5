"""The recipe's settings for variants of training that both a kind and its trainer read."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from burnish.core.settings import Settings


class DynamicSampling(Settings):
    """DAPO's dynamic sampling, which replaces groups whose rewards tie, since those teach nothing."""

    refills: NonNegativeInt = Field(
        3, description="How many times in one batch tied groups are replaced by those of other prompts."
    )
    skip_after: PositiveInt | None = Field(
        None,
        description="Leave a prompt out once this many of its groups in a row have tied, as when it is always or "
        "never solved. If unset, none is left out.",
    )


class GroupFilter(Settings):
    """GFPO, which samples a larger group and trains on its most concise completions."""

    sample: PositiveInt = Field(
        description="How many completions to sample for each prompt, of which `trainer.num_generations` are kept."
    )
    by: Literal["length", "reward_per_token"] = Field(
        "length", description="Whether to keep the shortest completions, or those with the most reward for each token."
    )


class Bema(Settings):
    """A bias-corrected moving average of the weights (BEMA), with the paper's defaults."""

    target: Literal["weights", "reference"] = Field(
        "weights",
        description="`weights` saves the average as the trained model. `reference` makes it the synced reference, "
        "and needs `trainer.sync_ref_model`.",
    )
    every: PositiveInt = Field(1, description="After how many steps the average is updated.")
    ema_power: NonNegativeFloat = Field(0.5, description="Step t's weights get the share (lag + t)^-ema_power.")
    bias_power: NonNegativeFloat = Field(
        0.2, description="(lag + t)^-bias_power times the weights' change since the start is added to the average."
    )
    lag: PositiveInt = Field(10, description="The steps that are added to t in both powers.")
