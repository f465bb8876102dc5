"""Play episodes in a stage that trains nothing, with a local model or an endpoint. Importing this imports torch."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from burnish.data.records import Message
from burnish.data.tokenization.encoder import Encoder
from burnish.kinds.context import Context
from burnish.kinds.endpoints import chat_requests, client_for, rollout_of_reply
from burnish.sampling.endpoint import Endpoint
from burnish.sampling.generation import Generation, Sampler, SampleRequest
from burnish.scoring.agent_settings import AgentSettings
from burnish.scoring.completions import Prompt, sample_requests
from burnish.scoring.episodes import Episode, EpisodeRunner, Policy, TokenPolicy
from burnish.scoring.functions import Rollout
from burnish.system.memo import Memo

_EPISODES_AT_ONCE = 256  # between two reports of progress


@dataclass(frozen=True)
class EndpointPolicy:
    """A model behind an endpoint. `generation.max_new_tokens` limits each of its turns, and not their sum."""

    context: Context
    model: Endpoint
    generation: Generation
    encoder: Encoder

    def begin(self, episode: Episode, has_new_prompt: bool) -> None:
        """Do nothing: the endpoint has its own tokens."""

    def take_turns(self, episodes: Sequence[Episode]) -> None:
        """Ask for each episode's next turn."""
        rows = [episode.row | {"prompt": episode.row["prompt"] + episode.facts.messages} for episode in episodes]
        requests = chat_requests(self.context, self.model, rows, self.generation, [one.seed for one in episodes])
        replies = self.context.world.broadcast(partial(client_for(self.context, self.model).ask, requests))
        for episode, row, reply in zip(episodes, rows, replies, strict=True):
            turn = rollout_of_reply(row, reply, self.generation, self.encoder)
            episode.refusal = turn.refusal
            if not turn.refusal:
                episode.add(turn.token_ids, from_model=True)
                episode.add_turn(turn.text, turn.response, reply.is_cut_off)

    def read(self, episode: Episode, messages: list[Message]) -> bool:
        """Return True: the next request holds the messages."""
        return True


def local_policy(
    context: Context, sampler: Sampler, encoder: Encoder, generation: Generation, limit: int | None, kept: Path
) -> TokenPolicy:
    """Return the policy of a model in this job. Its turns are cached in `kept`, while tools always run again."""

    def sample(requests: Sequence[SampleRequest], settings: Generation) -> list[Any]:
        return [(ids, None) for ids in context.world.share(requests, lambda own: sampler(own, settings))]

    # Ranks could see a shared cache at different moments, and would then disagree on what is left to sample.
    memo = Memo(kept / "turns.jsonl") if context.world.size == 1 else None
    return TokenPolicy(sample, encoder, generation, limit, memo)


def played_episodes(
    context: Context, settings: AgentSettings, policy: Policy, prompts: Sequence[Prompt], n: int
) -> Iterator[list[Rollout]]:
    """Yield `n` episodes for each prompt, in order, a chunk of whole prompts at a time."""
    repeated = [prompt for prompt in prompts for _ in range(n)]
    seeds = [request.seed for request in sample_requests(repeated, context.seed)]
    size = max(1, _EPISODES_AT_ONCE // n) * n
    with closing(EpisodeRunner(settings, context.root, context.resources)) as runner:
        if isinstance(policy, TokenPolicy):
            runner.check_template(policy.encoder)
        for start in range(0, len(repeated), size):
            rollouts = runner.play(repeated[start : start + size], seeds[start : start + size], policy, context.world)
            context.watch.check_inputs()
            context.reporter.progress(start + len(rollouts), len(repeated), "episodes")
            yield rollouts
