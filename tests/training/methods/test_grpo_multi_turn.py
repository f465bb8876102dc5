from pathlib import Path
from statistics import fmean

import pytest
import torch
import trl
from stage_runs import CHAT, context, reward_file, run, stage, store, turn
from transformers import AutoModelForCausalLM, AutoTokenizer
from worlds import SGD, gap, run_ranks

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import UserError
from burnish.scoring.tools import result_tokens
from burnish.training.methods.grpo_multi_turn import MultiTurnGrpoTrainer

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

def is_red(environments):
    return [float(door.colour == "red") for door in environments]

def length(completion_ids):
    return [len(ids) for ids in completion_ids]
'''
SETTINGS = {"environment": "game.py:Door", "rewards": ["game.py:is_red"], "generation": {"max_new_tokens": 140}}
COLOURS = ("red", "green", "blue", "grey")


@pytest.fixture(scope="module")
def asks(tmp_path_factory):
    return store(tmp_path_factory.mktemp("asks"), train=[{"prompt": [turn("user", "Paint.")]}] * 2)


@pytest.fixture(scope="module")
def painter(tmp_path_factory, tiny):
    """It calls `paint` with any colour, and then says "ok"."""
    folder = tmp_path_factory.mktemp("painter")
    reward_file(folder, GAME, "game.py")
    tools, rows = stage("grpo", SETTINGS)._toolbox(context(folder)).schemas, []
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
    return run("sft", settings, folder, chat=CHATML, base=tiny, data=store(folder / "data", train=rows)).out / "model"


def test_the_model_learns_to_act_in_its_environment(tmp_path, painter, asks):
    reward_file(tmp_path, GAME, "game.py")
    options = {"optim": "sgd", "learning_rate": 0.25, "max_steps": 10, "num_generations": 12, "temperature": 0.6}
    settings = SETTINGS | {"batch_size": 2, "trainer": options}
    ran = run("grpo", settings, tmp_path, chat=CHATML, base=painter, data=asks)
    assert fmean(ran.curve("reward")[-3:]) > fmean(ran.curve("reward")[:3]) + 0.2
    assert ran.curve("tools/failures")[0] > 0
    best = max(ran.answers, key=lambda answer: answer["reward"])
    assert best["prompt"] == [turn("user", "Paint. Go.")]
    assert [(one["role"], one["content"]) for one in best["turns"][1:]] == [("tool", "done"), ("assistant", "ok")]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_play_the_games_of_one_process(tmp_path, painter, asks, strategy):
    reward_file(tmp_path, GAME, "game.py")
    (tmp_path / "alone").mkdir()
    reward_file(tmp_path / "alone", GAME, "game.py")
    settings = SETTINGS | {"batch_size": 2, "trainer": SGD | {"num_generations": 5, "temperature": 0.6}}
    given = {"chat": CHATML, "base": painter, "data": asks}
    alone = run("grpo", settings, tmp_path / "alone", **given)
    together = run_ranks("grpo", settings, tmp_path, resources={"devices": 2, "strategy": strategy}, **given)
    assert together.curve("reward") == pytest.approx(alone.curve("reward"))
    assert gap(together.out / "model", alone.out / "model") < 1e-5 < gap(alone.out / "model", painter)


def scripted(tmp_path, tiny, asks, monkeypatch, tool, texts):
    """One step in which the model says `texts`, a list a turn. Gives the trainer and the batch of its loss."""
    reward_file(tmp_path, GAME, "game.py")
    seen, set_up = [], MultiTurnGrpoTrainer.set_up

    def with_script(self, job, undo):
        set_up(self, job, undo)
        turns, tokens = iter(texts), job.encoder.tokenizer.encode
        self.rollouts.sampler = lambda *_: [tokens(text) + job.encoder.stop_ids[:1] for text in next(turns)]

    def watching(self, batch):
        seen.append((self, batch, AutoModelForCausalLM.from_config(self.unwrapped_model.config)))
        seen[-1][2].load_state_dict(self.unwrapped_model.state_dict())
        return batch

    monkeypatch.setattr(MultiTurnGrpoTrainer, "set_up", with_script)
    monkeypatch.setattr(MultiTurnGrpoTrainer, "prepare_full_batch", watching)
    options = {"learning_rate": 1e-2, "max_steps": 1, "num_generations": 2, "max_grad_norm": 0}
    settings = {"tools": [f"game.py:{tool}"], "rewards": ["game.py:length"], "batch_size": 1, "trainer": options}
    given = {"chat": CHATML, "base": tiny, "data": asks, "resources": {"micro_batch": 1, "shared_prefix": False}}
    return run("grpo", settings | {"generation": {"max_new_tokens": 100}}, tmp_path, **given), *seen[0]


def test_what_a_tool_says_is_read_and_not_learned(tmp_path, tiny, asks, monkeypatch):
    call = '{"name": "look", "arguments": {}}'
    ran, trainer, batch, model = scripted(tmp_path, tiny, asks, monkeypatch, "look", [[call, "no"], ["red"]])
    decode, row = trainer.job.encoder.decode, int(batch["advantages"].argmax())
    ids, is_own = batch["completion_ids"][row], batch["tool_mask"][row].bool()
    assert decode(ids[is_own].tolist()) == f"{call}<|im_end|>red<|im_end|>"
    assert decode(ids[~is_own].tolist()) == "\n<|im_start|>tool\nred<|im_end|><|im_end|>\n<|im_start|>assistant\n"
    assert ids[~is_own].tolist().count(trainer.eos_token_ids[0]) == 1

    learned, total = batch["completion_mask"] * batch["tool_mask"], 0
    for prompt, answer, mask, advantage in zip(
        batch["prompt_ids"], batch["completion_ids"], learned, batch["advantages"], strict=True
    ):
        logits = model(torch.cat([prompt, answer])[None]).logits[0, len(prompt) - 1 : -1]
        total -= advantage * (logits.log_softmax(dim=1).gather(1, answer[:, None])[:, 0] * mask).sum() / learned.sum()
    total.backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    assert ran.curve("grad_norm") == pytest.approx([float(norm)], rel=1e-4)


def test_a_bad_call_is_told_to_the_model_and_a_tools_bug_stops_the_stage(tmp_path, tiny, asks, monkeypatch):
    with pytest.raises(UserError, match=r"fails\(\{\}\) raised KeyError: 'a bug'"):
        scripted(tmp_path / "bug", tiny, asks, monkeypatch, "fails", [['{"name": "fails", "arguments": {}}'] * 2])
    toolbox = stage("grpo", {"tools": ["game.py:fails"], "rewards": ["json_valid"]})._toolbox(context(tmp_path / "bug"))
    assert toolbox.call({}, None, "fail", {}) == ("Error: there is no tool fail. Did you mean fails?", True)
    assert "unexpected keyword argument 'x'" in toolbox.call({}, None, "fails", {"x": 1})[0]
    assert "times: Input should be a valid integer" in toolbox.call({}, None, "fails", {"times": None})[0]


def test_a_template_that_rewrites_a_call_still_gives_its_result(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    tokenizer.save_pretrained(tmp_path)
    encoder = Encoder.load(str(tmp_path), ChatFormat())
    told = encoder.decode(result_tokens(encoder, [turn("tool", "42") | {"name": "f"}]))
    assert told == "\n<|im_start|>user\n<tool_response>\n42\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
