"""TRL's GRPO trainer on our prompts, sampler and rewards."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import RepeatSampler, add_fused_lm_head

from burnish.engine.generation import Generation, Request
from burnish.engine.head import Head
from burnish.engine.repacking import repacked
from burnish.engine.sampler import BuiltinSampler
from burnish.engine.vllm_base import VllmSampler
from burnish.engine.vllm_choice import VllmPlan
from burnish.errors import BurnishError, SettingError
from burnish.models.outputs import WITNESS_TOKENS
from burnish.scoring.answers import Prompt, answer_row
from burnish.scoring.functions import Attempt
from burnish.scoring.scorer import Scorer
from burnish.storage import write_lines
from burnish.training.adapter import Adapter
from burnish.training.following import Following
from burnish.training.job import Job
from burnish.training.micro_batches import Batch, Unit, units_of
from burnish.training.options import checked_options

# The losses that are a mean over the batch's tokens. The others are a mean over its answers.
_TOKEN_MEANS = ("bnpo", "dapo", "cispo", "vespo")
# How many steps in a row may teach nothing.
PATIENCE = 20


def prompt_dataset(prompts: Sequence[Prompt]) -> Dataset:
    """TRL gets row numbers only. In Arrow, users' columns would gain each other's keys."""
    return Dataset.from_dict({"prompt": [""] * len(prompts), "row": list(range(len(prompts)))})


class GrpoTrainer(GRPOTrainer, Adapter):
    config_class = GRPOConfig
    headline = "reward"

    def __init__(
        self,
        args: GRPOConfig,
        prompts: Sequence[Prompt],
        generation: Generation,
        scorer: Scorer,
        vllm: VllmPlan | None = None,
        **arguments: Any,
    ) -> None:
        self.prompts, self.generation, self.scorer, self.vllm = prompts, generation, scorer, vllm
        self.following: Following | None = None
        needed = args.generation_batch_size // args.num_generations
        if len(prompts) < needed:
            raise SettingError(("batch_size",), f"needs {needed} prompts, and the data has {len(prompts)}.")
        args.temperature, args.max_completion_length = generation.temperature, generation.max_new_tokens
        args.reward_weights = [reward.weight for reward in scorer.rewards]
        # With a beta, TRL would load the reference again by name, without its pinned commit or new tokens.
        beta, args.beta = args.beta, 0.0
        copied = copy.deepcopy(arguments["model"]) if beta and arguments["peft_config"] is None else None
        super().__init__(args=args, reward_funcs=[scorer] * len(scorer.rewards), **arguments)
        self.beta = args.beta = beta
        self.ref_model = copied
        self.reward_func_names = [reward.metric for reward in scorer.rewards]
        self._asked: list[Prompt] = []
        self._last_answers: list[dict[str, Any]] = []

    @classmethod
    def own_fields(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        answers = checked_options(options, GRPOConfig).get("num_generations", GRPOConfig.num_generations)
        return {"per_device_train_batch_size": batch_size * max(1, answers)}

    def head(self) -> Head:
        return Head(("entropy",), ("entropy",) if self._entropy_bonus_enabled else (), self.temperature)

    def set_up(self, job: Job, undo: ExitStack) -> None:
        super().set_up(job, undo)
        self.eos_token_ids = list(job.encoder.stop_ids)
        self.sampler = BuiltinSampler(self.bare_model, self.engine, self.eos_token_ids, job.hardware.cached_tokens)
        longest = max(len(prompt.token_ids) for prompt in self.prompts) + self.generation.max_new_tokens
        if self.vllm and (sampler := self.vllm.start(longest, self._lead)):
            undo.callback(self._let_go, sampler)
            self._correct_for_vllm()
        if self.ref_model is not None:
            add_fused_lm_head(self.ref_model.eval().requires_grad_(False), temperature=self.temperature)
            self.attach_engine(self.ref_model, undo)
        if spare := len(self.prompts) % (self.args.generation_batch_size // self.num_generations):
            job.reporter.note(f"{spare} prompts sit out each epoch, since they do not fill a batch.")

    def _lead(self, sampler: VllmSampler) -> None:
        witness = self.prompts[0].token_ids[-WITNESS_TOKENS:]
        self.following = Following(self, sampler, witness, self.job.checkpoints.parent)

    def _let_go(self, sampler: VllmSampler) -> None:
        self.following = None
        sampler.close()

    def _correct_for_vllm(self) -> None:
        """Switch on TRL's importance weights, which make up for the gap between the sampler and the trainer."""
        if not self.args.vllm_importance_sampling_correction:
            return
        if self.generation != Generation(**self.generation.model_dump(include={"max_new_tokens", "temperature"})):
            self.job.reporter.note(
                "Answers get no importance weights, since with `top_p`, `top_k`, `min_p` or `repetition_penalty` "
                "vLLM's log-probabilities are not the model's."
            )
            return
        self.use_vllm = True
        if self.loss_type == "vespo":  # it takes only weights for each token
            self.vllm_importance_sampling_mode = self.args.vllm_importance_sampling_mode.replace("sequence", "token")

    def finish(self) -> dict[str, float]:
        write_lines(self.job.out / "answers.jsonl", self._last_answers)
        self.scorer.report(self.job.reporter)
        # From the history, which also has the steps before a resume.
        counts = ("unscored", "verifier_timeouts")
        return {name: sum(step.get(name, 0) for step in self.state.log_history) for name in counts}

    def prepare_validation(self, held_out: tuple[Sequence[Prompt], Scorer]) -> None:
        self.held_out = held_out

    def validate(self) -> float:
        """The mean reward of one greedy answer to each prompt."""
        prompts, scorer = self.held_out
        requests = [Request(prompt.token_ids, (0,)) for prompt in prompts]
        greedy = self.generation.model_copy(update={"temperature": 0})
        if self.following:
            self.following.update()
        with self.accelerator.autocast():
            answers = (self.following.sampler if self.following else self.sampler)(requests, greedy)
        scorer.extras["trainer_state"] = self.state
        scores = scorer(
            [Attempt(one.row, self.job.encoder.answer(ids), ids) for one, ids in zip(prompts, answers, strict=True)]
        )
        if not (totals := [score.total for score in scores if score.total is not None]):
            raise BurnishError(f"The rewards scored none of the {len(scores)} answers on validation.")
        return float(np.mean(totals))

    def can_resume_here(self) -> bool:
        """TRL would sample anew in the middle of a generation's steps."""
        return self.state.global_step % (self.args.steps_per_generation * self.num_iterations) == 0

    def units(self, batch: Batch) -> list[Unit]:
        ids, mask = (torch.cat([batch[f"prompt_{x}"], batch[f"completion_{x}"]], dim=1) for x in ("ids", "mask"))
        return units_of(ids, mask, self.sides)

    def unit_weights(self, batch: Batch) -> np.ndarray:
        tokens = batch["completion_mask"].sum(dim=1).cpu().numpy()
        return tokens if self.loss_type in _TOKEN_MEANS else np.ones(len(tokens))

    def units_with_gradient(self, batch: Batch, count: int) -> Sequence[int]:
        if self.beta or self.aux_loss_enabled:
            return range(count)
        # One answer at least, so that the optimiser gets zeros and its momentum moves as under TRL.
        return batch["advantages"].nonzero().flatten().tolist() or [0]

    def part_loss(self, model: torch.nn.Module, part: Batch, share: float) -> torch.Tensor:
        # Some losses divide by the whole batch's tokens. This makes them means over the part, like the rest.
        return super().part_loss(model, part | {"num_items_in_batch": part["num_items_in_batch"] * share}, share)

    def why_whole(self) -> str | None:
        if self.top_entropy_quantile < 1 or self._entropy_bonus_enabled:
            return "its entropy settings read the whole batch"
        return None

    def _get_train_sampler(self, dataset: Dataset | None = None) -> RepeatSampler:
        trainer, plain = self, super()._get_train_sampler(dataset)

        class SeededByEpoch(RepeatSampler):
            """TRL's generator runs on through the epochs, so a resumed run would get the first one's order."""

            def __iter__(self) -> Iterator[int]:
                if self.shuffle:
                    epoch = trainer.state.global_step // (len(self) // trainer.args.generation_batch_size)
                    self.generator.manual_seed(self.seed + epoch)
                return super().__iter__()

        return SeededByEpoch(
            plain.data_source,
            plain.mini_repeat_count,
            plain.batch_size,
            plain.repeat_count,
            plain.shuffle,
            plain.seed,
        )

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        self._check_learning()
        self._asked = [self.prompts[row["row"]] for row in inputs]
        return super()._generate_and_score_completions(inputs)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, kept: int, **options: Any
    ) -> Any:
        whole = super()._get_per_token_logps_and_entropies
        if torch.is_grad_enabled():
            return whole(model, input_ids, attention_mask, kept, **options)
        # The reference's and the old policy's passes, which TRL would make on the whole batch at once.
        units = units_of(input_ids, attention_mask, self.sides)
        return (
            self.in_parts(units, lambda part: whole(model, input_ids[part], attention_mask[part], kept)[0]),
            None,
            None,
        )

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [prompt.token_ids for prompt in self._asked], None, {}

    def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any) -> tuple[list[list[int]], Any, None]:
        requests = [Request(ids, (self.args.seed, self.state.global_step, i)) for i, ids in enumerate(prompt_ids)]
        if self.following is None:
            # The copies of the weights take the room that the gradients have just left.
            with self.accelerator.autocast(), repacked(self.bare_model):
                return self.sampler(requests, self.generation), None, None
        self._metrics["train"]["sampler_gap"].append(self.following.update())
        answers, log_probs = zip(*self.following.sampler.rollouts(requests, self.generation), strict=True)
        return list(answers), list(log_probs) if self.use_vllm else None, None

    def _calculate_rewards(self, inputs: Any, prompts: Any, texts: Any, answers: list[list[int]]) -> torch.Tensor:
        attempts = [
            Attempt(prompt.row, self.job.encoder.answer(ids), ids)
            for prompt, ids in zip(self._asked, answers, strict=True)
        ]
        self.scorer.extras |= {"trainer_state": self.state, "log_metric": self._log_metric}
        timeouts = self.scorer.timeouts
        scores = self.scorer(attempts)
        # A reward may have read one of the stage's `deps` just now.
        self.job.watch.check_inputs()
        self._last_answers = [answer_row(*scored) for scored in zip(attempts, scores, strict=True)]
        self._metrics["train"]["unscored"].append(sum(score.total is None for score in scores))
        self._metrics["train"]["verifier_timeouts"].append(self.scorer.timeouts - timeouts)
        # TRL leaves an answer out of its group's baseline only when all of its rewards are NaN.
        table = [
            [np.nan if score.total is None else score.parts.get(name, np.nan) for name in self.reward_func_names]
            for score in scores
        ]
        return torch.tensor(table, dtype=torch.float32, device=self.args.device)

    def _check_learning(self) -> None:
        recent = [step for step in self.state.log_history if "completions/clipped_ratio" in step][-PATIENCE:]
        if len(recent) < PATIENCE:
            return
        if all(step["completions/clipped_ratio"] == 1 for step in recent):
            raise BurnishError(
                f"For {PATIENCE} generations every answer was cut off at {self.generation.max_new_tokens} tokens. "
                "Raise `generation.max_new_tokens`, or teach the model to stop with an `sft` stage first."
            )
        if all(step["frac_reward_zero_std"] == 1 or step["reward"] is None for step in recent):
            raise BurnishError(
                f"For {PATIENCE} generations no prompt had answers with different rewards, so there is nothing to "
                "learn from. Use a reward with partial credit, more `trainer.num_generations`, a higher "
                "`generation.temperature`, or prompts that the model sometimes gets right and sometimes wrong."
            )
