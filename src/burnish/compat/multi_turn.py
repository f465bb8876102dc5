"""Keep the first release's `MultiTurnGrpoTrainer`. Today every online trainer plays episodes, given a `runner`."""

from pathlib import Path
from typing import Any

from burnish.core.settings import Resources
from burnish.scoring.agent_settings import AgentSettings
from burnish.scoring.episodes import EpisodeRunner
from burnish.scoring.tools import Toolbox
from burnish.training.methods.grpo import GrpoTrainer


class MultiTurnGrpoTrainer(GrpoTrainer):
    """GRPO on episodes with the tools of `toolbox`."""

    def __init__(self, toolbox: Toolbox | None = None, max_turns: int = 4, **arguments: Any) -> None:
        if toolbox:
            runner = arguments["runner"] = EpisodeRunner(AgentSettings(), Path(), Resources())
            runner.toolbox, runner.max_turns = toolbox, max_turns
            runner.settings = AgentSettings.model_construct(environment=toolbox.environment)
        super().__init__(**arguments)
        self.toolbox, self.max_turns = arguments["runner"].toolbox, arguments["runner"].max_turns
