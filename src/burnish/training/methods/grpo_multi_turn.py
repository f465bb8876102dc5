"""GRPO on rollouts in which the model calls tools. The model reads what the tools return, and is not trained on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from burnish.data.records import Message, Record
from burnish.models.loading import context_length
from burnish.sampling.generation import Generation, SampleRequest
from burnish.scoring.completions import Prompt
from burnish.scoring.functions import Rollout
from burnish.scoring.responses import Response, parse_response
from burnish.scoring.tools import Toolbox, result_tokens
from burnish.training.methods.grpo import GrpoTrainer
from burnish.training.rl.rollouts import RolloutManager


@dataclass
class Episode:
    """One rollout while it is being played: the model's turns and the tools' results so far."""

    row: Record
    prompt_ids: list[int]
    environment: Any
    max_tokens: int  # of the whole completion, with the tools' results
    ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)  # 1 for the model's tokens, 0 for a tool's
    turns: list[Message] = field(default_factory=list)
    call_failed: list[bool] = field(default_factory=list)  # one entry for each tool call
    last_response: Response | None = None

    @property
    def tokens_left(self) -> int:
        """How many more tokens the completion may take."""
        return self.max_tokens - len(self.ids)

    def add(self, ids: list[int], from_model: bool) -> None:
        """Append tokens to the completion."""
        self.ids += ids
        self.loss_mask += [int(from_model)] * len(ids)

    def rollout(self) -> Rollout:
        """Return the episode as rewards read it."""
        return Rollout(self.row, self.turns[-1]["content"], self.ids, self.turns, self.environment, self.last_response)


class MultiTurnRollouts(RolloutManager):
    """Alternate between the model and the tools, until the model calls none or runs out of turns or tokens."""

    def __init__(self, *arguments: Any, toolbox: Toolbox, max_turns: int) -> None:
        super().__init__(*arguments)
        self.toolbox = toolbox
        self.max_turns = max_turns
        self.episodes: list[Episode] = []

    def generate_episodes(self, prompts: Sequence[Prompt]) -> list[Episode]:
        """Play one episode for each prompt, and keep them for `decode`."""
        seed, step = self.trainer.args.seed, self.trainer.state.global_step
        self.episodes = self._play(prompts, self.generation, lambda index, turn: (seed, step, index, turn))
        failed = [has_failed for episode in self.episodes for has_failed in episode.call_failed]
        self._log_metric("tools/calls", len(failed) / len(self.episodes))
        self._log_metric("tools/failures", sum(failed) / len(self.episodes))
        return self.episodes

    def decode(self, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> list[Rollout]:
        """Return the episodes just played. Their turns and environments cannot be read back from the tokens."""
        return [episode.rollout() for episode in self.episodes]

    def greedy_rollouts(self, prompts: Sequence[Prompt], greedy: Generation) -> list[Rollout]:
        return [episode.rollout() for episode in self._play(prompts, greedy, lambda *_: (0,))]

    def _play(
        self, prompts: Sequence[Prompt], generation: Generation, seed: Callable[[int, int], tuple[int, ...]]
    ) -> list[Episode]:
        episodes = [self._begin(prompt) for prompt in prompts]
        active = dict(enumerate(episodes))
        for turn in range(1, self.max_turns + 1):
            if not active:
                break
            requests = [
                SampleRequest(episode.prompt_ids + episode.ids, seed(index, turn)) for index, episode in active.items()
            ]
            max_new_tokens = max(episode.tokens_left for episode in active.values())
            completions = self.sample(requests, generation.model_copy(update={"max_new_tokens": max_new_tokens}))
            for index, ids in zip(list(active), completions, strict=True):
                if not self._take_turn(active[index], ids, is_last_turn=turn == self.max_turns):
                    del active[index]
        return episodes

    def _begin(self, prompt: Prompt) -> Episode:
        """Open the prompt's environment, and add what it says first to the prompt."""
        job = self.trainer.job
        row, ids = prompt.row, prompt.token_ids
        # Environments live in the main process, where the reward functions read them.
        environment, opening = self.toolbox.open(row) if job.world.is_main_process else (None, None)
        opening = job.world.gather(opening)[0]
        if opening:
            *earlier, last = row["prompt"]
            row = row | {"prompt": [*earlier, last | {"content": last["content"] + opening}]}
            ids = job.encoder.prompt(row)
        max_tokens = self.generation.max_new_tokens
        if limit := context_length(self.trainer.unwrapped_model.config):
            max_tokens = min(max_tokens, limit - len(ids))
        return Episode(row, ids, environment, max_tokens)

    def _take_turn(self, episode: Episode, ids: list[int], is_last_turn: bool) -> bool:
        """Add the model's turn and the results of its tool calls. Return whether the episode goes on."""
        job = self.trainer.job
        ids = ids[: episode.tokens_left]
        text = job.encoder.answer(ids)
        episode.last_response = parse_response(job.encoder, episode.row, episode.prompt_ids + episode.ids, ids)
        episode.add(ids, from_model=True)
        episode.turns.append({"role": "assistant", "content": text})
        if is_last_turn or ids[-1] not in self.stop_ids:
            return False
        calls = episode.last_response.calls
        if not calls:
            return False
        results = []
        for name, arguments in calls:
            call = partial(self.toolbox.call, episode.row, episode.environment, name, arguments)
            content, has_failed = job.world.broadcast(call)
            results.append({"role": "tool", "name": name, "content": content})
            episode.call_failed.append(has_failed)
        result_ids = result_tokens(job.encoder, results)
        if len(result_ids) >= episode.tokens_left:
            return False
        episode.add(result_ids, from_model=False)
        episode.turns += results
        return True


class MultiTurnGrpoTrainer(GrpoTrainer):
    """Train with GRPO on episodes, which reach TRL through its `rollout_func`."""

    rollouts: MultiTurnRollouts

    def __init__(self, toolbox: Toolbox, max_turns: int, **arguments: Any) -> None:
        self.toolbox = toolbox
        self.max_turns = max_turns
        super().__init__(**arguments)
        self.rollout_func = self._rollout_func

    def create_rollouts(self, *arguments: Any) -> MultiTurnRollouts:
        return MultiTurnRollouts(self, *arguments, toolbox=self.toolbox, max_turns=self.max_turns)

    def _rollout_func(self, row_numbers: list[str], _trainer: Any) -> dict[str, Any]:
        episodes = self.rollouts.generate_episodes([self.rollouts.prompts[int(row)] for row in row_numbers])
        return {
            "prompt_ids": [episode.prompt_ids for episode in episodes],
            "completion_ids": [episode.ids for episode in episodes],
            "env_mask": [episode.loss_mask for episode in episodes],
            "logprobs": None,
        }
