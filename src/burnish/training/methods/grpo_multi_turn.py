"""GRPO on answers in which the model calls tools. What the tools say is read, and never learned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from burnish.data.records import Message, Record
from burnish.models.loading import context_length
from burnish.sampling.generation import Generation, SampleRequest
from burnish.scoring.completions import Prompt
from burnish.scoring.functions import Rollout
from burnish.scoring.tool_calls import calls_in
from burnish.scoring.tools import Toolbox, result_tokens
from burnish.training.methods.grpo import GrpoTrainer


@dataclass
class _Episode:
    row: Record
    prompt_ids: list[int]
    environment: Any
    room: int  # the most tokens of its answer, the tools' included
    ids: list[int] = field(default_factory=list)
    is_own: list[int] = field(default_factory=list)
    turns: list[Message] = field(default_factory=list)
    failures: list[bool] = field(default_factory=list)

    def add(self, ids: list[int], is_own: bool) -> None:
        self.ids += ids
        self.is_own += [int(is_own)] * len(ids)

    def rollout(self) -> Rollout:
        return Rollout(self.row, self.turns[-1]["content"], self.ids, self.turns, self.environment)


class MultiTurnGrpoTrainer(GrpoTrainer):
    def __init__(self, toolbox: Toolbox, max_turns: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.toolbox, self.max_turns, self.rollout_func = toolbox, max_turns, self._rollouts
        self._episodes: list[_Episode] = []

    def attempts(self, prompts: Sequence[Prompt], answers: Sequence[list[int]]) -> list[Rollout]:
        return [episode.rollout() for episode in self._episodes]

    def greedy_attempts(self, prompts: Sequence[Prompt], greedy: Generation) -> list[Rollout]:
        return [episode.rollout() for episode in self._play(prompts, greedy, lambda *_: (0,))]

    def _rollouts(self, *_: Any) -> dict[str, Any]:
        start = self.args.seed, self.state.global_step
        episodes = self._episodes = self._play(self._asked, self.generation, lambda index, turn: (*start, index, turn))
        calls = [failed for episode in episodes for failed in episode.failures]
        self.record(**{"tools/calls": len(calls) / len(episodes), "tools/failures": sum(calls) / len(episodes)})
        return {
            "prompt_ids": [episode.prompt_ids for episode in episodes],
            "completion_ids": [episode.ids for episode in episodes],
            "env_mask": [episode.is_own for episode in episodes],
            "logprobs": None,
        }

    def _play(
        self, prompts: Sequence[Prompt], generation: Generation, seed: Callable[[int, int], tuple[int, ...]]
    ) -> list[_Episode]:
        episodes = [self._begin(prompt) for prompt in prompts]
        going = dict(enumerate(episodes))
        for turn in range(1, self.max_turns + 1):
            if not going:
                break
            requests = [SampleRequest(one.prompt_ids + one.ids, seed(index, turn)) for index, one in going.items()]
            most = max(one.room - len(one.ids) for one in going.values())
            answers = self.sample(requests, generation.model_copy(update={"max_new_tokens": most}))
            said = zip(going.items(), answers, strict=True)
            going = {index: one for (index, one), ids in said if self._goes_on(one, ids, turn == self.max_turns)}
        return episodes

    def _begin(self, prompt: Prompt) -> _Episode:
        row, ids = prompt.row, prompt.token_ids
        # Environments live in the first rank, where the reward functions read them.
        environment, opening = self.toolbox.open(row) if self.job.world.is_main_process else (None, None)
        if opening := self.job.world.gather(opening)[0]:
            *earlier, last = row["prompt"]
            row = row | {"prompt": [*earlier, last | {"content": last["content"] + opening}]}
            ids = self.job.encoder.prompt(row)
        most, limit = self.generation.max_new_tokens, context_length(self.unwrapped_model.config)
        return _Episode(row, ids, environment, min(most, limit - len(ids)) if limit else most)

    def _goes_on(self, episode: _Episode, ids: list[int], is_last_turn: bool) -> bool:
        episode.add(ids := ids[: episode.room - len(episode.ids)], is_own=True)
        episode.turns.append({"role": "assistant", "content": (text := self.job.encoder.answer(ids))})
        if is_last_turn or ids[-1] not in self.eos_token_ids or not (calls := calls_in(text)):
            return False
        results = []
        for name, arguments in calls:
            call = partial(self.toolbox.call, episode.row, episode.environment, name, arguments)
            content, has_failed = self.job.world.broadcast(call)
            results.append({"role": "tool", "name": name, "content": content})
            episode.failures.append(has_failed)
        told = result_tokens(self.job.encoder, results)
        if len(episode.ids) + len(told) >= episode.room:
            return False
        episode.add(told, is_own=False)
        episode.turns += results
        return True
