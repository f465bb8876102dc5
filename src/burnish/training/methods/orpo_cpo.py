"""ORPO and CPO, with TRL's trainers on our tokens. Neither has a reference, and both add a likelihood term."""

import os
from abc import abstractmethod
from typing import Any

import torch
from datasets import Dataset
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.utils import add_fused_lm_head
from typing_extensions import override

from burnish.data.tokenization.encoder import IGNORED
from burnish.engine.head import HeadOutputs
from burnish.training.batching import Batch
from burnish.training.trainer import BaseTrainer

os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")

# Only this file imports `trl.experimental`, whose names may move in any release.
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer


class _WithoutReference(BaseTrainer):
    """What ORPO and CPO have in common: our forward pass in place of TRL's, with the fused head."""

    sides = 2

    def __init__(self, train_dataset: Dataset, **arguments: Any) -> None:
        # TRL tokenises in its constructor, with no method to override, so it is given a dataset of one row.
        stand_in = Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
        collator = DataCollatorForPreference(arguments["processing_class"].pad_token_id)
        super().__init__(train_dataset=stand_in, data_collator=collator, **arguments)
        self.train_dataset = train_dataset
        self._metrics = self._stored_metrics
        add_fused_lm_head(self.unwrapped_model, outputs=("log_probs", "mean_logits"))

    @abstractmethod
    def likelihood_mask(self, batch: Batch) -> torch.Tensor:
        """Return the mask of the chosen sequences' tokens that the likelihood term covers."""

    def averages_over_tokens(self) -> bool:
        """Return whether a completion's log-probability is the mean over its tokens, and not the sum."""
        return True

    def head(self) -> HeadOutputs:
        return HeadOutputs(("mean_logits",))

    def prepare_full_batch(self, batch: Batch) -> Batch:
        return batch | {"chosen_tokens": self.likelihood_mask(batch)[:, 1:].sum()}

    def micro_batch_loss(self, model: torch.nn.Module, part: Batch, share: float) -> torch.Tensor:
        # The likelihood term is a mean over the whole batch's tokens, while the preference term is one over pairs.
        return super().micro_batch_loss(model, part | {"chosen_tokens": part["chosen_tokens"] * share}, share)

    @override
    def concatenated_forward(self, model: torch.nn.Module, batch: Batch) -> tuple[torch.Tensor, ...]:
        """Return what TRL reads: both sides' log-probabilities and mean logits, the NLL and the routers' loss."""
        input_ids = batch["input_ids"]
        mask = batch["attention_mask"]
        is_completion = batch["completion_mask"]
        is_target = torch.cat([self.likelihood_mask(batch), is_completion.chunk(2)[1]])
        labels = input_ids.masked_fill(is_target == 0, IGNORED)
        routed = {"output_router_logits": True} if self.aux_loss_enabled else {}
        output = model(input_ids=input_ids, attention_mask=mask, labels=labels, fused_lm_head=True, **routed)
        log_probs, logits = ((x * is_completion[:, 1:]).sum(1) for x in (output.log_probs, output.mean_logits))
        if self.averages_over_tokens():
            log_probs = log_probs / is_completion.sum(1)
        likelihood = -output.log_probs.chunk(2)[0].sum() / batch["chosen_tokens"]
        return *log_probs.chunk(2), *(logits / is_completion.sum(1)).chunk(2), likelihood, output.aux_loss

    @override
    def store_metrics(self, metrics: dict[str, float], train_eval: str = "train") -> None:
        self.record(**metrics)


class OrpoTrainer(_WithoutReference, ORPOTrainer, BaseTrainer):
    """Odds-ratio preference optimisation."""

    config_class = ORPOConfig

    def likelihood_mask(self, batch: Batch) -> torch.Tensor:
        """Cover the prompt as well as the completion, as TRL does."""
        return batch["attention_mask"].chunk(2)[0]


class CpoTrainer(_WithoutReference, CPOTrainer, BaseTrainer):
    """Contrastive preference optimisation, and its variants such as SimPO."""

    config_class = CPOConfig

    def likelihood_mask(self, batch: Batch) -> torch.Tensor:
        return batch["completion_mask"].chunk(2)[0]

    def averages_over_tokens(self) -> bool:
        return self.loss_type in ("ipo", "simpo")
