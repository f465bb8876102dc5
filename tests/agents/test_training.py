from pathlib import Path
from statistics import fmean

import fake_vllm
import pytest
import torch
import trl
from games import CHATML, GAME, SETTINGS
from stage_runs import reward_file, run, stage, store, turn
from transformers import AutoModelForCausalLM, AutoTokenizer
from worlds import SGD, gap, run_ranks

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import UserError
from burnish.scoring.tools import result_tokens
from burnish.training.methods.grpo import GrpoTrainer
from burnish.training.methods.rloo import RlooTrainer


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
    seen, set_up = [], GrpoTrainer.set_up

    def with_script(self, job, undo):
        set_up(self, job, undo)
        turns, tokens = iter(texts), job.encoder.tokenizer.encode
        self.rollouts.sampler = lambda *_: [tokens(text) + job.encoder.stop_ids[:1] for text in next(turns)]

    def watching(self, batch):
        seen.append((self, batch, AutoModelForCausalLM.from_config(self.unwrapped_model.config)))
        seen[-1][2].load_state_dict(self.unwrapped_model.state_dict())
        return batch

    monkeypatch.setattr(GrpoTrainer, "set_up", with_script)
    monkeypatch.setattr(GrpoTrainer, "prepare_full_batch", watching)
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
    toolbox = stage("grpo", {"tools": ["game.py:fails"], "rewards": ["json_valid"]}).toolbox(tmp_path / "bug")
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


@pytest.mark.parametrize("kind", ["grpo", "rloo", "ppo", "online_dpo", "xpo", "nash_md", "distill"])
def test_every_online_kind_plays_episodes_and_masks_the_tools_results(tmp_path, painter, asks, kind, monkeypatch):
    reward_file(tmp_path, GAME, "game.py")
    settings = SETTINGS | {"batch_size": 2, "rewards": ["game.py:varied"], "trainer": SGD | {"max_steps": 1}}
    given = {"chat": CHATML, "base": painter, "data": asks}
    if kind == "distill":
        settings = {name: value for name, value in settings.items() if name != "rewards"} | {"teacher": "teacher"}
        sft = {"trainer": {"learning_rate": 1e-2, "max_steps": 2}}
        rows = store(tmp_path / "rows", train=[{"messages": [turn("user", "Paint."), turn("assistant", "no")]}])
        given["teacher"] = run("sft", sft, tmp_path / "teacher", chat=CHATML, base=painter, data=rows).out / "model"
    batches, trainer_class = [], stage(kind, settings).method()
    prepare = trainer_class.prepare_full_batch
    monkeypatch.setattr(trainer_class, "prepare_full_batch", lambda self, x: batches.append(x) or prepare(self, x))
    ran = run(kind, settings, tmp_path, **given)

    batch, tokenizer = batches[0], AutoTokenizer.from_pretrained(painter)
    if "completion_ids" in batch:
        ids, mask = batch["completion_ids"], batch["completion_mask"] * batch["tool_mask"]
    else:
        ids = batch["input_ids"]
        mask = next(batch[name] for name in ("is_supervised_turn", "is_target", "completion_mask") if name in batch)
    assert any("<|im_start|>tool" in text for text in tokenizer.batch_decode(ids))
    assert not any("<|im_start|>" in tokenizer.decode(row[own.bool()]) for row, own in zip(ids, mask, strict=True))
    assert ran.curve("turns")[0] > 1 and ran.curve("grad_norm")[0] > 0


def test_rloos_gradient_is_that_of_the_models_own_tokens(tmp_path, painter, asks, monkeypatch):
    reward_file(tmp_path, GAME, "game.py")
    batches = []
    monkeypatch.setattr(RlooTrainer, "prepare_full_batch", lambda _, batch: batches.append(batch) or batch)
    options = {"max_steps": 1, "beta": 0, "max_grad_norm": 0, "learning_rate": 1e-3, "num_generations": 4}
    settings = SETTINGS | {"batch_size": 1, "rewards": ["game.py:varied"], "trainer": options}
    ran = run("rloo", settings, tmp_path, chat=CHATML, base=painter, data=asks)
    model, (batch,), total = AutoModelForCausalLM.from_pretrained(painter), batches, 0
    masks = batch["completion_mask"] * batch["tool_mask"]
    for prompt, ids, mask, advantage in zip(
        batch["prompt_ids"], batch["completion_ids"], masks, batch["advantages"], strict=True
    ):
        logits = model(torch.cat([prompt, ids])[None]).logits[0, len(prompt) - 1 : -1]
        total -= advantage * (logits.log_softmax(dim=1).gather(1, ids[:, None])[:, 0] * mask).sum() / 4
    total.backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    assert ran.curve("grad_norm") == pytest.approx([float(norm)], rel=1e-3)


def test_episodes_on_vllm_get_importance_weights(tmp_path, painter, asks, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    fake_vllm.install(monkeypatch.setitem)
    reward_file(tmp_path, GAME, "game.py")
    settings = SETTINGS | {
        "batch_size": 1,
        "rewards": ["game.py:varied"],
        "trainer": SGD | {"max_steps": 1, "num_generations": 4},
    }
    ran = run("grpo", settings, tmp_path, resources={"sampler": "vllm"}, chat=CHATML, base=painter, data=asks)
    assert ran.curve("turns")[0] > 1 and ran.curve("sampling/sampling_logp_difference/max")[0] < 1e-3
