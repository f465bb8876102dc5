"""Plugins written against the first release run unedited."""

import pytest
from stage_runs import painting_pairs, run, store

IMPORT = "from burnish import plugins\n"
OLD_HOOKS = f"""{IMPORT}
class Halving:  # a mixin that inherits from nothing of burnish's
    def part_loss(self, model, part, share):
        self.record(alone=self.job.team.is_first and not self.job.is_smoke, is_bare=self.bare_model is self.model)
        return super().part_loss(model, part, share) / 2

@plugins.trainer("dpo")
def halved(built_in):
    class Halved(Halving, built_in):
        def why_whole(self):
            return "the plugin says so"

    return Halved
"""
OLD_ROLLOUT_HOOKS = f"""{IMPORT}
@plugins.trainer("grpo")
def short(built_in):
    class Short(built_in):
        def answer(self, prompt_ids):
            return [ids[:3] for ids in super().answer(prompt_ids)]

        def score(self, prompts, answers):
            self.record(scored=len(answers), limit=self.generation.max_new_tokens, rewards=len(self.scorer.rewards))
            return super().score(prompts=prompts, answers=answers)

    return Short
"""
REINFORCE = f"""{IMPORT}
from burnish.kinds.online import RewardedStage

@plugins.kind("reinforce")
class Reinforce(RewardedStage):
    view = "prompts"

    def method(self):
        import torch
        from transformers import TrainingArguments
        from trl.trainer.utils import pad

        from burnish.engine.positions import predictions
        from burnish.training.own import OwnTrainer
        from burnish.training.sampling import Rewarded

        class Trainer(Rewarded, OwnTrainer):
            config_class = TrainingArguments

            def collate(self, rows):
                return [self.prompts[row["row"]] for row in rows]

            def _prepare_inputs(self, prompts):
                self.check_learning()
                answers = self.answer([prompt.token_ids for prompt in prompts])
                self.record_lengths(answers)
                rows = [torch.tensor(prompt.token_ids + ids) for prompt, ids in zip(prompts, answers)]
                mask = pad([torch.ones_like(row) for row in rows], 0)
                starts = torch.tensor([[len(prompt.token_ids)] for prompt in prompts])
                return {{
                    "input_ids": pad(rows, 0),
                    "attention_mask": mask,
                    "is_answer": mask.bool() & (torch.arange(mask.shape[1]) >= starts),
                    "rewards": torch.tensor(self.totals(prompts, answers) + 1, dtype=torch.float32),
                }}

            def unit_weights(self, batch):
                return batch["is_answer"].sum(dim=1).numpy()

            def compute_loss(self, model, batch):
                is_answer = batch["is_answer"]
                log_probs = predictions(model, batch["input_ids"], batch["attention_mask"], is_answer).log_probs
                return -(log_probs * batch["rewards"][:, None].expand_as(is_answer)[is_answer]).mean()

        return Trainer
"""
ONLINE = {"rewards": ["json_fields"], "generation": {"max_new_tokens": 20}, "trainer": {"max_steps": 2}}


pytestmark = pytest.mark.usefixtures("activate")


def test_the_released_manuals_method_learns_with_its_own_weights(
    tmp_path, activate, released_examples, tiny, pairs_data
):
    activate(released_examples[0])
    settings, given = {"trainer": {"learning_rate": 1e-2}}, {"base": tiny, "data": pairs_data}
    ran = run("unlikelihood", settings, tmp_path / "whole", **given)
    assert ran.curve("loss")[-1] < ran.curve("loss")[0] - 0.3
    # The loss is a mean over tokens, so micro-batches add up to it only if `unit_weights` is honoured.
    in_parts = run("unlikelihood", settings, tmp_path / "parts", resources={"micro_batch": 1}, **given)
    assert in_parts.curve("loss")[0] == pytest.approx(ran.curve("loss")[0], rel=1e-5)


def test_overrides_of_a_trainers_old_hooks_are_called(tmp_path, activate, released_examples, tuned):
    given = {"base": tuned, "data": store(tmp_path / "data", train=painting_pairs()[:8])}
    plain = run("dpo", {}, tmp_path / "plain", **given)
    half = pytest.approx([plain.curve("grad_norm")[0] / 2], rel=1e-4)
    activate(IMPORT + released_examples[1])
    assert run("dpo", {}, tmp_path / "documented", **given).curve("grad_norm") == half
    activate(OLD_HOOKS)
    ran = run("dpo", {}, tmp_path / "hooks", **given)
    assert (ran.curve("grad_norm"), ran.curve("alone"), ran.curve("is_bare")) == (half, [1], [1])
    assert any("since the plugin says so" in note for note in ran.reporter.notes)


def test_overrides_of_sampling_and_scoring_are_called(tmp_path, activate, tuned, requests_data):
    activate(OLD_ROLLOUT_HOOKS)
    # Completions so short all score 0, so only the decay moves the weights.
    trainer = {"max_steps": 1, "num_generations": 2, "weight_decay": 10.0}
    ran = run("grpo", ONLINE | {"trainer": trainer}, tmp_path, base=tuned, data=requests_data)
    assert (ran.curve("scored"), ran.curve("limit"), ran.curve("rewards")) == ([16], [20], [1])
    assert ran.curve("completions/max_length") == [3]


def test_a_method_built_on_the_old_online_bases_trains_and_validates(tmp_path, activate, tuned, requests_data):
    activate(REINFORCE)
    ran = run("reinforce", ONLINE | {"validation": {"limit": 4}}, tmp_path, base=tuned, data=requests_data)
    assert len(ran.curve("reward")) == 2
    assert 0 <= ran.metrics["validation/reward"] <= 1
    assert (ran.out / "answers.jsonl").read_text().count("\n") == 8
