"""The episode runner, with a policy that follows a script."""

import psutil
import pytest
from games import Script, call, play
from stage_runs import reward_file

from burnish.errors import UserError

WORLD = '''
import asyncio, datetime, os, time

SEEN = []

async def wait_for_others() -> str:
    """Wait."""
    while len(SEEN) < 3:
        await asyncio.sleep(0.01)
    return "at last"

def count() -> int:
    """Count."""
    SEEN.append(1)
    return len(SEEN)

def misbehave(how: str) -> str:
    """Misbehave.

    Args:
        how: How.
    """
    ways = {"hang": lambda: time.sleep(600), "die": lambda: os._exit(3), "eat": lambda: bytearray(2**31)}
    ways.get(how, {}.popitem)()

class Guess:
    def __init__(self, secret):
        self.secret, self.last = secret, None

    def reset(self, who, **_):
        return f" You are {who}."

    def user_reply(self, reply):
        self.last = int(reply)
        return "higher" if self.last < self.secret else "lower"

    def is_done(self):
        return self.last == self.secret

    def get_reward(self):
        return float(self.is_done())

class Echo:
    def user_reply(self, reply):
        return reply if "arguments" in reply else None

class Holder:
    def hold(self, fails: bool):
        """Hold.

        Args:
            fails: Whether it does.
        """
        return {}[0] if fails else datetime.date(2020, 1, 2)

    def __exit__(self, *_):
        with open(os.path.join(os.path.dirname(__file__), "freed"), "a") as file:
            file.write("x")

class AsInTrl:
    def reset(self, **kwargs):
        self.counter = 0

    def increment(self, step: int) -> int:
        """Increment the counter.

        Args:
            step: By how much.
        """
        self.counter += step
        return self.counter

class Rewarded(AsInTrl):
    def get_reward(self):
        return self.counter
'''


@pytest.fixture
def root(tmp_path):
    return reward_file(tmp_path, WORLD, "world.py").parent


def told(rollout):
    return [turn["content"] for turn in rollout.turns if turn["role"] != "assistant"]


@pytest.mark.parametrize("isolation", [False, True])
def test_an_environment_answers_as_the_user_ends_the_episode_and_gives_the_reward(root, isolation):
    settings = {"environment": "world.py:Guess", "environment_args": {"secret": 5}, "max_turns": 3}
    right, wrong = play(root, Script(["2", "5", "never"], ["9", "1", "4"]), isolation=isolation, **settings)
    assert right.row["prompt"][0]["content"] == "Go. You are 0."
    assert (told(right), right.episode.reward, right.episode.turns, right.environment.last) == (["higher"], 1, 2, 5)
    assert (told(wrong), wrong.episode.reward, wrong.text) == (["lower", "higher"], 0, "4")


def test_a_class_for_trls_environment_factory_runs_unchanged(root):
    script = Script([call("increment", step=2), call("increment", step="3"), call("nothing"), "Done."])
    (rollout,) = play(root, script, environment="world.py:AsInTrl")
    assert (told(rollout)[:2], rollout.environment.counter) == (["2", "5"], 5)
    assert (rollout.episode.tool_calls, rollout.episode.tool_errors) == (3, 1)


@pytest.mark.parametrize(("environment", "counted"), [("AsInTrl", 1), ("Rewarded", 2)])
def test_a_call_in_the_last_turn_is_made_if_it_may_earn_a_reward(root, environment, counted):
    (rollout,) = play(root, Script([call("increment", step=1)] * 2), environment=f"world.py:{environment}", max_turns=2)
    assert rollout.environment.counter == rollout.episode.tool_calls == counted


def test_without_tools_a_reply_in_the_form_of_a_call_goes_to_the_environment(root):
    action = call("echo", text="hello")
    (rollout,) = play(root, Script([action, "Done."]), environment="world.py:Echo")
    assert [message["content"] for message in rollout.episode.messages] == [action, action, "Done."]


def test_a_result_that_json_cannot_hold_is_told_as_text(root):
    (rollout,) = play(root, Script([call("hold", fails=False), "Done."]), environment="world.py:Holder")
    assert "2020-01-02" in told(rollout)[0]


def test_an_error_frees_every_open_environment(root):
    with pytest.raises(UserError, match="KeyError"):
        play(root, Script([call("hold", fails=False)], [call("hold", fails=True)]), environment="world.py:Holder")
    assert (root / "freed").read_text() == "xx"


def test_an_episode_whose_result_does_not_fit_has_not_stopped(root):
    script = Script([call("count")], ["Done."])
    script.read = lambda *_: False
    script.begin = lambda episode, _: episode.add([7], from_model=True)
    cut_off, whole = play(root, script, tools=["world.py:count"])
    assert (cut_off.has_stopped([7]), whole.has_stopped([7])) == (False, True)


def test_a_slow_tool_holds_up_no_other_episode(root):
    """The first episode's tool returns only once the second episode has taken three more turns."""
    script = Script([call("wait_for_others"), "Done."], [call("count")] * 3 + ["Done."])
    slow, quick = play(root, script, {"reward_timeout": 20}, tools=["world.py:wait_for_others", "world.py:count"])
    assert (told(slow), told(quick)) == (["at last"], ["1", "2", "3"])
    assert script.batches[:3] == [[0, 1], [1], [1]]


def test_an_async_tool_that_hangs_stops_the_stage(root):
    with pytest.raises(UserError, match=r"wait_for_others.*no result within resources.reward_timeout"):
        play(root, Script([call("wait_for_others")]), {"reward_timeout": 0.2}, tools=["world.py:wait_for_others"])


def test_a_tools_error_can_be_told_to_the_model(root):
    script = Script([call("misbehave", how="raise"), "Sorry."])
    (rollout,) = play(root, script, tools=["world.py:misbehave"], tool_errors="tell")
    assert "dictionary is empty" in told(rollout)[0] and rollout.episode.tool_errors == 1


def test_an_isolated_tool_that_hangs_dies_or_eats_memory_ends_only_its_episode(root):
    before = set(psutil.Process().children())
    script = Script(*([call("misbehave", how=how)] for how in ("hang", "die", "eat")), [call("count"), "Done."])
    tools = ["world.py:misbehave", "world.py:count"]
    hung, dead, greedy, sound = play(root, script, tools=tools, isolation={"seconds": 5, "memory_mb": 256})
    assert "no result within 5 s" in hung.fault and "status 3" in dead.fault and "MemoryError" in greedy.fault
    assert (sound.fault, told(sound)) == (None, ["1"])
    assert set(psutil.Process().children()) <= before
