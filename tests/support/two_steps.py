"""Take two steps with a trainer, and compare the losses and the gradients with another's."""

import pytest
import torch
from transformers import TrainerCallback, set_seed

from burnish.models.loading import fit_to_tokenizer, load_model

# The second step starts from changed weights, so LoRA's A matrices and the log-ratios are in play too.
TWO_STEPS = {
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.02,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
}
PLAIN = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "report_to": "none",
    "save_strategy": "no",
}
PLAIN |= {"logging_steps": 1, "disable_tqdm": True, "seed": 0, "gradient_accumulation_steps": 2}


class Steps(TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))


def trained(trainer):
    trainer.add_callback(steps := Steps())
    trainer.train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log], steps.gradients


def assert_same(ours, theirs):
    assert len(ours[1]) == len(theirs[1]) == 2
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5, abs=1e-6), (ours[0], theirs[0])
    for our_gradient, their_gradient in zip(ours[1], theirs[1], strict=True):
        assert their_gradient.norm() > 1e-3
        assert (our_gradient - their_gradient).norm() / their_gradient.norm() <= 1e-5, (
            our_gradient.norm(),
            their_gradient.norm(),
        )


def fresh_model(job, head):
    set_seed(0)
    model = load_model(job.source, head, torch.float32, torch.device("cpu"))
    fit_to_tokenizer(model, job.encoder)
    return model
