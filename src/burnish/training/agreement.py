"""A callback that stops training on one rank stops it on all."""

from typing import Any

from transformers import TrainerCallback, TrainerControl

from burnish.team import Team


class Agreement(TrainerCallback):
    """It comes after the others."""

    def __init__(self, team: Team) -> None:
        self.team = team

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        wishes = self.team.gather((control.should_training_stop, control.should_epoch_stop))
        control.should_training_stop, control.should_epoch_stop = map(any, zip(*wishes, strict=True))

    on_log = on_epoch_end = on_step_end
