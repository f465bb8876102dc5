"""What TRL's GRPO and RLOO trainers need to run on our prompts, sampler and rewards."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from burnish.sampling.generation import Generation
from burnish.sampling.vllm.start import VllmLauncher
from burnish.scoring.completions import Prompt
from burnish.scoring.scorer import Scorer
from burnish.training.batching import Batch, Example, rollout_examples, examples_of
from burnish.training.config import checked_options
from burnish.training.reference import LiveReference
from burnish.training.rl.rollouts import AskedByRow, Rewarded


class Groups(AskedByRow, Rewarded, LiveReference):
    def __init__(
        self,
        args: Any,
        prompts: Sequence[Prompt],
        generation: Generation,
        scorer: Scorer,
        vllm: VllmLauncher | None = None,
        **arguments: Any,
    ) -> None:
        args.temperature, args.max_completion_length = generation.temperature, generation.max_new_tokens
        args.reward_weights = [reward.weight for reward in scorer.rewards]
        # With a beta, TRL would load a reference of its own.
        beta, args.beta = args.beta, 0.0
        arguments |= {"prompts": prompts, "generation": generation, "scorer": scorer, "vllm": vllm}
        super().__init__(args=args, reward_funcs=[scorer] * len(scorer.rewards), is_read=bool(beta), **arguments)
        self.beta = args.beta = beta
        self.reward_func_names = [reward.metric for reward in scorer.rewards]

    @classmethod
    def config_overrides(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        answers = checked_options(options, cls.config_class).get("num_generations", cls.config_class.num_generations)
        return {"per_device_train_batch_size": batch_size * max(1, answers)}

    def prompts_at_once(self) -> int:
        return self.args.generation_batch_size // self.num_generations

    def steps_per_rollout(self) -> int:
        return self.args.steps_per_generation * self.num_iterations

    def examples(self, batch: Batch) -> list[Example]:
        return rollout_examples(batch)

    def example_weights(self, batch: Batch) -> np.ndarray:
        return np.ones(len(batch["completion_ids"]))

    def examples_with_gradient(self, batch: Batch, count: int) -> Sequence[int]:
        if self.aux_loss_enabled:
            return range(count)
        # One answer at least, so that the optimiser gets zeros and its momentum moves as under TRL.
        return batch["advantages"].nonzero().flatten().tolist() or [0]

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        self.check_learning()
        return super()._generate_and_score_completions(inputs)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, kept: int, *size: int, **options: Any
    ) -> Any:
        whole = super()._get_per_token_logps_and_entropies
        if torch.is_grad_enabled():
            return whole(model, input_ids, attention_mask, kept, *size, **options)
        # The reference's and the old policy's passes, which TRL would make on the whole batch at once.
        examples = examples_of(input_ids, attention_mask, self.sides)
        found = self.in_micro_batches(examples, lambda part: whole(model, input_ids[part], attention_mask[part], kept)[0])
        return found, None, None

    def _calculate_rewards(self, inputs: Any, prompts: Any, texts: Any, answers: list[list[int]]) -> torch.Tensor:
        # TRL leaves an answer out of its group's baseline only when all of its rewards are NaN.
        table = [
            [np.nan if score.total is None else score.parts.get(name, np.nan) for name in self.reward_func_names]
            for score in self.score(self._asked, answers)
        ]
        return torch.tensor(table, dtype=torch.float32, device=self.args.device)
