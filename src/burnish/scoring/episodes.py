"""Play episodes: the model takes a turn, its tools or its environment answer, and so on until one of them stops.

Every kind that plays episodes does so here. A `Policy` says who takes the model's turns.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from burnish.core.settings import Resources
from burnish.core.world import World
from burnish.data.records import Message, Record
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import UserError
from burnish.sampling.generation import Generation, Memory, ResumedPrompt, SampleRequest
from burnish.scoring.agent_settings import AgentSettings
from burnish.scoring.completions import Prompt
from burnish.scoring.functions import EpisodeFacts, Rollout, describe
from burnish.scoring.isolation import IsolatedSession, WorkerPool
from burnish.scoring.responses import Response, parse_response, require_readable_calls
from burnish.scoring.tools import Observation, Outcome, Session, Toolbox, result_tokens
from burnish.system.memo import Memo
from burnish.system.storage import digest

# How many episodes are open at once, unless the recipe says. Each isolated one has a process.
_OPEN, _OPEN_ISOLATED = 256, 32
_STRAGGLER_SECONDS = 0.25  # how long a batch of turns waits for tools that are still running

# Returns each request's tokens, with their log-probabilities if the sampler gives them.
SampleTurns = Callable[[Sequence[SampleRequest], Generation], Sequence[tuple[list[int], Sequence[float] | None]]]


@dataclass
class Episode:
    """One episode while it is being played."""

    row: Record
    prompt_ids: list[int]
    seed: tuple[int, ...]
    max_tokens: int = 0  # of all that follows the prompt, with the tools' results
    ids: list[int] = field(default_factory=list)
    turns: list[Message] = field(default_factory=list)  # with the model's as it wrote them
    facts: EpisodeFacts = field(default_factory=EpisodeFacts)
    last_response: Response | None = None
    is_cut_off: bool = False
    refusal: str | None = None
    memory: Memory = field(default_factory=Memory)
    has_tools: bool = True  # without any, a reply in the form of a call is an action for the environment

    @property
    def tokens_left(self) -> int:
        """How many more tokens the episode may take."""
        return self.max_tokens - len(self.ids)

    @property
    def has_called(self) -> bool:
        """Whether the model's last turn calls tools."""
        return self.has_tools and self.last_response is not None and bool(self.last_response.calls)

    def add(self, ids: Sequence[int], from_model: bool, log_probs: Sequence[float] | None = None) -> None:
        """Append tokens. Those of the model are the ones that are trained on, and are never tokenised again."""
        self.ids += ids
        self.facts.loss_mask += [int(from_model)] * len(ids)
        self.facts.log_probs += [0.0] * len(ids) if log_probs is None else log_probs

    def add_turn(self, text: str, response: Response, is_cut_off: bool) -> None:
        """Record what the model has said."""
        self.last_response, self.is_cut_off = response, is_cut_off
        self.turns.append({"role": "assistant", "content": text})
        message: Message = {"role": "assistant", "content": response.content if self.has_called else response.reply}
        if self.has_called:
            message["tool_calls"] = response.tool_calls
        if response.reasoning:
            message["reasoning_content"] = response.reasoning
        self.facts.messages.append(message)
        self.facts.turns += 1

    def rollout(self, outcome: Outcome) -> Rollout:
        """Return the finished episode as rewards read it."""
        facts = self.facts
        facts.prompt_ids, facts.reward, facts.fault = self.prompt_ids, outcome.reward, facts.fault or outcome.fault
        text = next((turn["content"] for turn in reversed(self.turns) if turn["role"] == "assistant"), "")
        return Rollout(
            self.row, text, self.ids, self.turns, outcome.environment, self.last_response, self.refusal, facts
        )


class Policy(Protocol):
    """Takes the model's turns."""

    def begin(self, episode: Episode, has_new_prompt: bool) -> None:
        """Get ready for an episode. `has_new_prompt` says that its environment has added to its prompt."""

    def take_turns(self, episodes: Sequence[Episode]) -> None:
        """Add the model's next turn to each episode."""

    def read(self, episode: Episode, messages: list[Message]) -> bool:
        """Give the model what follows its turn. Return False if there is no room for that and another turn."""


@dataclass(frozen=True)
class TokenPolicy:
    """A model whose tokens a sampler gives: the built-in one, vLLM or llama.cpp. `memo` keeps its turns."""

    sample: SampleTurns
    encoder: Encoder
    generation: Generation
    context_length: int | None
    memo: Memo | None = None

    def begin(self, episode: Episode, has_new_prompt: bool) -> None:
        if has_new_prompt:
            episode.prompt_ids = self.encoder.prompt(episode.row)
        episode.max_tokens = self.generation.max_new_tokens
        if self.context_length:
            episode.max_tokens = min(episode.max_tokens, self.context_length - len(episode.prompt_ids))
        if episode.max_tokens < 1:
            raise UserError(f"With its environment's opening, {describe(episode.row)} fills the model's context.")

    def take_turns(self, episodes: Sequence[Episode]) -> None:
        requests = [
            SampleRequest(ResumedPrompt(one.prompt_ids + one.ids, one.memory), (*one.seed, one.facts.turns + 1))
            for one in episodes
        ]
        keys = [digest(*request, episode.tokens_left)[:32] for request, episode in zip(requests, episodes, strict=True)]
        known = self.memo.known if self.memo else {}
        turns: dict[int, Any] = {index: (known[key], None) for index, key in enumerate(keys) if key in known}
        if missing := [index for index in range(len(episodes)) if index not in turns]:
            most = max(episodes[index].tokens_left for index in missing)
            generation = self.generation.model_copy(update={"max_new_tokens": most})
            turns |= zip(missing, self.sample([requests[index] for index in missing], generation), strict=True)
        for index, episode in enumerate(episodes):
            ids, log_probs = turns[index]
            ids = list(ids[: episode.tokens_left])
            if self.memo:
                self.memo.add(keys[index], ids)
            response = parse_response(self.encoder, episode.row, episode.prompt_ids + episode.ids, ids)
            episode.add(ids, True, None if log_probs is None else log_probs[: len(ids)])
            episode.add_turn(self.encoder.answer(ids), response, ids[-1] not in self.encoder.stop_ids)

    def read(self, episode: Episode, messages: list[Message]) -> bool:
        ids = result_tokens(self.encoder, messages)
        if len(ids) >= episode.tokens_left:
            return False
        episode.add(ids, from_model=False)
        return True


class EpisodeRunner:
    """A stage's tools and environment, ready to play. Call `close` at the end, to stop any processes of theirs."""

    def __init__(self, settings: AgentSettings, root: Path, resources: Resources) -> None:
        self.toolbox = Toolbox.of(settings, root, resources.reward_timeout)
        self.settings = settings
        self.max_turns = settings.max_turns
        self._most_open = resources.concurrent_episodes or (_OPEN_ISOLATED if settings.isolation else _OPEN)
        self._pool = (
            WorkerPool(settings, root, resources.reward_timeout, self._most_open) if settings.isolation else None
        )

    def check_template(self, encoder: Encoder) -> None:
        """Check now that the chat template suits the tools. The first real call may be hours away."""
        if self.toolbox.schemas:
            result_tokens(encoder, [{"role": "tool", "name": "tool", "content": "result"}])
            require_readable_calls(encoder)
        if hasattr(self.toolbox.environment, "user_reply"):
            result_tokens(encoder, [{"role": "user", "content": "answer"}])

    def close(self) -> None:
        """End the tools' processes."""
        if self._pool:
            self._pool.close()

    def play(
        self, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], policy: Policy, world: World | None = None
    ) -> list[Rollout]:
        """Play one episode for each prompt. One whose tools are slow holds up no other.

        Every rank makes this call. The tools and the environments live in the main process, as reward functions do.
        """
        with closing(_Sessions(self.toolbox, self._pool)) as sessions:
            return self._play(prompts, seeds, policy, world or World(), sessions)

    def _play(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        policy: Policy,
        world: World,
        sessions: "_Sessions",
    ) -> list[Rollout]:
        waiting = deque(range(len(prompts)))
        episodes: dict[int, Episode] = {}  # those that are open
        rollouts: dict[int, Rollout] = {}
        ready: list[int] = []  # for the model's next turn

        while waiting or episodes:
            for index in [waiting.popleft() for _ in range(min(len(waiting), self._most_open - len(episodes)))]:
                episode = Episode(*prompts[index], tuple(seeds[index]), has_tools=bool(self.toolbox.schemas))
                episodes[index] = episode
                if opening := world.broadcast(partial(sessions.open, index, episode.row)):
                    *earlier, last = episode.row["prompt"]
                    episode.row = episode.row | {"prompt": [*earlier, last | {"content": last["content"] + opening}]}
                policy.begin(episode, bool(opening))
                ready.append(index)
            if ready:
                policy.take_turns([episodes[index] for index in ready])
            answered = {index: episodes[index] for index in ready if self._needs_answer(episodes[index])}
            ended = [index for index in ready if index not in answered]
            ready = []
            for index, observation in world.broadcast(partial(sessions.exchange, answered)).items():
                (ready if self._goes_on(episodes[index], observation, policy) else ended).append(index)
            for index in ended:
                rollouts[index] = episodes.pop(index).rollout(
                    sessions.end(index) if world.is_main_process else Outcome()
                )
        return [rollouts[index] for index in range(len(prompts))]

    def _needs_answer(self, episode: Episode) -> bool:
        """Return whether the last turn goes to the tools or the environment.

        The model cannot read the result of a call in its final turn, so that is made only if it may earn a reward.
        """
        if episode.last_response is None or episode.is_cut_off or episode.refusal:
            return False
        has_reward = hasattr(self.toolbox.environment, "get_reward")
        return not episode.has_called or episode.facts.turns < self.max_turns or has_reward

    def _goes_on(self, episode: Episode, observation: Observation, policy: Policy) -> bool:
        """Add what has followed a turn, and return whether the model gets another."""
        facts = episode.facts
        facts.tool_calls += sum(message["role"] == "tool" for message in observation.messages)
        facts.tool_errors += observation.errors
        facts.fault = observation.fault
        is_over = observation.is_done or not observation.messages or facts.turns >= self.max_turns
        facts.is_out_of_tokens = not is_over and not policy.read(episode, observation.messages)
        if is_over or facts.is_out_of_tokens:
            facts.unread = observation.messages
            return False
        episode.turns += observation.messages
        facts.messages += observation.messages
        return True


class _Sessions:
    """The sessions of the open episodes, by their indices."""

    def __init__(self, toolbox: Toolbox, pool: WorkerPool | None) -> None:
        self._new = partial(IsolatedSession, pool) if pool else partial(Session, toolbox)
        self._open: dict[int, Session | IsolatedSession] = {}
        self._acting: list[int] = []

    def open(self, index: int, row: Record) -> str | None:
        self._open[index] = self._new(row)
        return self._open[index].opening

    def exchange(self, episodes: dict[int, Episode]) -> dict[int, Observation]:
        """Start acting on their last turns. Return the observations that are ready, after waiting for at least one."""
        for index, episode in episodes.items():
            response = episode.last_response
            assert response is not None
            self._open[index].act(response.calls if episode.has_called else (), response.reply)
        self._acting += episodes
        while self._acting and not self._done():
            pending = [future for index in self._acting for future in self._open[index].pending if not future.done()]
            wait(pending, return_when=FIRST_COMPLETED)
        if self._acting:  # a moment more, so that the next batch of turns is not needlessly small
            wait([future for index in self._acting for future in self._open[index].pending], _STRAGGLER_SECONDS)
        done = self._done()
        self._acting = [index for index in self._acting if index not in done]
        return {index: self._open[index].observe() for index in done}

    def end(self, index: int) -> Outcome:
        return self._open.pop(index).close()

    def close(self) -> None:
        """Free the sessions that an error has left open. That error is the one to report, and not theirs."""
        for session in self._open.values():
            with suppress(UserError):
                session.release()

    def _done(self) -> list[int]:
        return [index for index in self._acting if all(future.done() for future in self._open[index].pending)]
