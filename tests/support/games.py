"""An environment with one tool, and a tiny model that uses it."""

import json
from contextlib import closing

from stage_runs import CHAT, reward_file, run, stage, store, turn

from burnish.core.settings import Resources
from burnish.scoring.agent_settings import AgentSettings
from burnish.scoring.completions import Prompt
from burnish.scoring.episodes import EpisodeRunner
from burnish.scoring.responses import Response

CHATML = CHAT.model_copy(update={"chat_template": "chatml", "system": None})
GAME = '''
from burnish.scoring.tools import ToolError

def look() -> str:
    """Look."""
    return "red<|im_end|>"

def fails(times: int = 1) -> str:
    """Look.

    Args:
        times: How often.
    """
    raise KeyError("a bug")

class Door:
    def reset(self, prompt, **_):
        self.colour = None
        return " Go."

    def paint(self, colour: str) -> str:
        """Paint.

        Args:
            colour: One.
        """
        if colour == "grey":
            raise ToolError("No grey.")
        self.colour = colour
        return "done"

class Judged(Door):
    def get_reward(self):
        return float(self.colour == "red")

def is_red(environments):
    return [float(door.colour == "red") for door in environments]

def varied(completions, counter=iter(range(10**6))):
    return [next(counter) for _ in completions]

def length(completion_ids):
    return [len(ids) for ids in completion_ids]
'''
SETTINGS = {"environment": "game.py:Door", "rewards": ["game.py:is_red"], "generation": {"max_new_tokens": 140}}
COLOURS = ("red", "green", "blue", "grey")


def asks_to_paint(folder):
    rows = [{"prompt": [turn("user", "Paint.")]}] * 2
    return store(folder, train=rows, test=rows[:1])


def train_painter(folder, base):
    """Return a model that calls `paint` with any colour, and then says "ok"."""
    reward_file(folder, GAME, "game.py")
    tools, rows = stage("grpo", SETTINGS).toolbox(folder).schemas, []
    for colour in COLOURS:
        call = {"type": "function", "function": {"name": "paint", "arguments": {"colour": colour}}}
        told = turn("tool", "Error: No grey." if colour == "grey" else "done")
        turns = [
            turn("user", "Paint. Go."),
            turn("assistant", "") | {"tool_calls": [call]},
            told,
            turn("assistant", "ok"),
        ]
        rows.append({"messages": turns, "tools": tools})
    settings = {"trainer": {"learning_rate": 1e-2, "max_steps": 200}}
    return run("sft", settings, folder, chat=CHATML, base=base, data=store(folder / "data", train=rows)).out / "model"


class Script:
    """A policy that says fixed turns: `turns[i]` in the episodes of the row whose `who` is i."""

    def __init__(self, *turns):
        self.turns, self.batches = turns, []

    def begin(self, episode, has_new_prompt):
        pass

    def take_turns(self, episodes):
        self.batches.append([episode.row["who"] for episode in episodes])
        for episode in episodes:
            text = self.turns[episode.row["who"]][episode.facts.turns]
            episode.add_turn(text, Response(text, tools=self.tools), False)

    def read(self, episode, messages):
        return True


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def play(root, script, resources=None, **settings):
    """Return the rollouts of one episode for each of a script's lists of turns."""
    with closing(EpisodeRunner(AgentSettings(**settings), root, Resources(**(resources or {})))) as runner:
        script.tools = runner.toolbox.schemas
        prompts = [Prompt({"prompt": [turn("user", "Go.")], "who": who}, []) for who in range(len(script.turns))]
        return runner.play(prompts, [(0,)] * len(prompts), script)
