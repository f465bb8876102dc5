"""Environments that connect to OpenEnv servers and to reasoning-gym. Each needs the extra of its name."""

import json
from importlib import import_module
from types import ModuleType
from typing import Any

from burnish.data.records import prompt_key
from burnish.errors import UserError


class OpenEnv:
    """One session with an OpenEnv server. Each of the model's replies is an action, and each observation an answer.

    The reply is the action's field `action_field` or, without one, the whole action as a JSON object. The model reads
    the observation's field `observation_field` or, without one, all of it as JSON. The reward is the steps' sum.
    """

    def __init__(self, url: str, action_field: str | None = None, observation_field: str | None = None) -> None:
        self._client = _library("openenv.core", "openenv").GenericEnvClient(base_url=url)
        self._action_field = action_field
        self._observation_field = observation_field
        self._is_done = False
        self.reward = 0.0

    async def reset(self, **row: Any) -> str:
        """Start an episode, and return its first observation."""
        await self._client.connect()
        return "\n" + self._text_of(await self._client.reset(seed=_seed_of(row)))

    async def user_reply(self, reply: str) -> str:
        """Take the action in the model's reply, and return the observation."""
        try:
            action = {self._action_field: reply.strip()} if self._action_field else dict(json.loads(reply))
        except (ValueError, TypeError):
            return "Error: reply with one JSON object, which is your action."
        try:
            result = await self._client.step(action)
        except RuntimeError as error:
            if "VALIDATION_ERROR" not in str(error):
                raise
            return f"Error: {error}"
        self.reward += result.reward or 0
        return self._text_of(result)

    def is_done(self) -> bool:
        """Return whether the server has ended the episode."""
        return self._is_done

    def get_reward(self) -> float:
        """Return the sum of the steps' rewards."""
        return self.reward

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    def _text_of(self, result: Any) -> str:
        self._is_done = result.done
        shown = result.observation[self._observation_field] if self._observation_field else result.observation
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


class ReasoningGym:
    """One generated problem of a reasoning-gym `task`, which the model answers once. `config` is that task's own."""

    def __init__(self, task: str, **config: Any) -> None:
        self._task = task
        self._config = config
        self.reward = 0.0

    def reset(self, **row: Any) -> str:
        """Generate the row's problem, and return its question."""
        library = _library("reasoning_gym", "reasoning-gym")
        self._problems = library.create_dataset(self._task, size=1, seed=_seed_of(row), **self._config)
        self.problem = self._problems[0]
        return "\n" + self.problem["question"]

    def user_reply(self, reply: str) -> None:
        """Score the text between `<answer>` tags or, if there are none, the whole reply. That ends the episode."""
        answer = _library("reasoning_gym.utils", "reasoning-gym").extract_answer(reply)
        self.reward = self._problems.score_answer(reply.strip() if answer is None else answer, self.problem)

    def get_reward(self) -> float:
        """Return the task's own score for the answer."""
        return self.reward


def _seed_of(row: dict[str, Any]) -> int:
    """Return a row's `seed`, or else one that follows from its prompt. All of a row's episodes start alike."""
    return prompt_key({"prompt": row["prompt"]}) % 2**31 if row.get("seed") is None else int(row["seed"])


def _library(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"The environment {extra} needs burnish's `{extra}` extra, which is not installed.") from error
