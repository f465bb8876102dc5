"""The adapters, against a real OpenEnv server on loopback and the real reasoning-gym: `make test-adapters`."""

import subprocess
import sys
import threading
from contextlib import closing

import pytest
import uvicorn
from games import Script, call, play
from stage_runs import ROOT, turn
from workspaces import wait_until

from burnish.core.settings import Resources
from burnish.recipe.document import parse_yaml
from burnish.scoring.agent_settings import AgentSettings
from burnish.scoring.completions import Prompt
from burnish.scoring.episodes import EpisodeRunner
from burnish.system.servers import free_port
from burnish.system.storage import read_lines

pytestmark = pytest.mark.adapters


@pytest.fixture(scope="module")
def url():
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Guess(Action):
        number: int

    class Hint(Observation):
        hint: str

    class Game(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed=None, **_):
            return Hint(hint="Guess a number.")

        def step(self, action, **_):
            is_right = action.number == 5
            return Hint(hint="higher" if action.number < 5 else "lower", done=is_right, reward=1 if is_right else -0.25)

    port = free_port()
    app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=4)
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port, log_level="error"))
    threading.Thread(target=server.run, daemon=True).start()
    wait_until(lambda: server.started, 60)
    yield f"http://127.0.0.1:{port}"
    server.should_exit = True


def test_openenv_gives_observations_rewards_and_the_end(tmp_path, url):
    arguments = {"url": url, "action_field": "number", "observation_field": "hint"}
    # More episodes than the server has sessions, so each must close its own.
    script = Script(*[["2", "5"], ["many", "9", "5"]] * 4)
    rollouts = play(tmp_path, script, {"concurrent_episodes": 2}, environment="openenv", environment_args=arguments)
    assert {(one.episode.reward, one.episode.turns) for one in rollouts} == {(0.75, 2), (0.75, 3)}
    assert rollouts[0].row["prompt"][0]["content"] == "Go.\nGuess a number."
    assert rollouts[0].turns[1] == {"role": "user", "content": "higher"}
    assert rollouts[1].turns[1]["content"].startswith("Error")


def test_reasoning_gym_poses_a_rows_problem_and_scores_the_answer(tmp_path):
    settings = {"environment": "reasoning-gym", "environment_args": {"task": "chain_sum", "max_terms": 2}}
    (wrong,) = play(tmp_path, Script(["no idea"]), **settings)
    problem = wrong.environment.problem
    (right,) = play(tmp_path, Script([f"So <answer>{problem['answer']}</answer>"]), **settings)
    assert right.row["prompt"][0]["content"] == f"Go.\n{problem['question']}"
    assert (wrong.episode.reward, right.episode.reward) == (0, 1)


def test_the_calculator_recipes_demonstrations_agree_with_its_environment_and_its_tool(tmp_path):
    subprocess.run([sys.executable, "-B", ROOT / "params/calculator/generate.py", "--out", tmp_path], check=True)
    question, calling, result, answer = next(iter(read_lines(tmp_path / "demonstrations.jsonl")))["messages"]
    recipe = parse_yaml((ROOT / "params/calculator.yaml").read_text())["stages"]["grpo"]
    settings = AgentSettings(**{name: recipe[name] for name in ("environment", "environment_args", "tools")})
    script = Script([call("calculate", **calling["tool_calls"][0]["function"]["arguments"]), answer["content"]])
    row = {"prompt": [turn("user", "Problem 0.")], "seed": 0, "who": 0}
    with closing(EpisodeRunner(settings, ROOT, Resources())) as runner:
        script.tools = runner.toolbox.schemas
        (rollout,) = runner.play([Prompt(row, [])], [(0,)], script)
    assert (rollout.row["prompt"], rollout.turns[1], rollout.episode.reward) == ([question], result, 1)
