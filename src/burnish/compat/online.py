"""Keep the members of the first release's `Sampling` and `Rewarded` trainers, whose work `RolloutManager` now does.

A plugin that calls one of them reaches `trainer.rollouts`. A plugin that overrides one is called by `trainer.rollouts`.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from burnish.compat.aliases import with_old_keywords
from burnish.scoring.scorer import Scorer
from burnish.training.rl.rollouts import Generated
from burnish.training.rl.trainer import OnlineTrainer

# The trainer's old name -> the rollout manager's name.
_ATTRIBUTES = {
    "prompts": "prompts",
    "generation": "generation",
    "vllm": "vllm",
    "scorer": "scorer",
    "sampler": "sampler",
    "following": "weight_sync",
}
_METHODS = {
    "sample": "sample",
    "attempts": "decode",
    "greedy_attempts": "greedy_rollouts",
    "score": "score",
    "totals": "total_rewards",
    "record_lengths": "record_lengths",
    "check_learning": "check_learning",
}


def _forwarded_attribute(name: str) -> property:
    def write(trainer: Any, value: Any) -> None:
        if "rollouts" in vars(trainer):
            setattr(trainer.rollouts, name, value)
        else:  # a subclass's constructor, before it has called ours
            vars(trainer).setdefault("_set_early", {})[name] = value

    def read(trainer: Any) -> Any:
        early = vars(trainer).get("_set_early", {})
        return early[name] if name in early else getattr(trainer.rollouts, name)

    return property(read, write)


def _forwarded_method(name: str) -> Callable[..., Any]:
    def call(trainer: OnlineTrainer, *arguments: Any, **keywords: Any) -> Any:
        # From the class, since on the instance a plugin's override may stand in its place, and be the caller.
        return getattr(type(trainer.rollouts), name)(trainer.rollouts, *arguments, **keywords)

    return with_old_keywords(call, {"answers": "completions"})


def _answer(trainer: Any, prompt_ids: Sequence[list[int]]) -> list[list[int]]:
    completions, trainer._log_probs_of_sampler = type(trainer.rollouts).generate(trainer.rollouts, prompt_ids)
    return completions


_init = OnlineTrainer.__init__


@wraps(_init)
def _init_with_overrides(trainer: Any, *arguments: Any, **keywords: Any) -> None:
    _init(trainer, *arguments, **keywords)
    for name, value in vars(trainer).pop("_set_early", {}).items():
        if getattr(trainer.rollouts, name, None) is None:
            setattr(trainer.rollouts, name, value)
    for old, new in _METHODS.items():
        if getattr(type(trainer), old) is not getattr(OnlineTrainer, old):
            setattr(trainer.rollouts, new, getattr(trainer, old))
    if type(trainer).answer is not _answer:
        trainer._log_probs_of_sampler = None
        trainer.rollouts.generate = lambda ids: Generated(trainer.answer(ids), trainer._log_probs_of_sampler)


_MEMBERS: dict[str, Any] = {"__init__": _init_with_overrides, "answer": _answer}
_MEMBERS |= {old: _forwarded_attribute(new) for old, new in _ATTRIBUTES.items()}
_MEMBERS |= {old: _forwarded_method(new) for old, new in _METHODS.items()}
for _name, _member in _MEMBERS.items():
    setattr(OnlineTrainer, _name, _member)


class Rewarded(OnlineTrainer):
    """An online trainer that must be given rewards."""

    primary_metric = "reward"

    def __init__(self, scorer: Scorer, **arguments: Any) -> None:
        super().__init__(scorer=scorer, **arguments)
