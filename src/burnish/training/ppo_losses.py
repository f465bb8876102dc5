"""The arithmetic of PPO, with generalised advantages."""

import torch


def token_rewards(scores: torch.Tensor, kl: torch.Tensor, is_answer: torch.Tensor, kl_coef: float) -> torch.Tensor:
    """A penalty at every token of an answer, and its score at the last."""
    is_last = is_answer & (is_answer.cumsum(dim=1) == is_answer.sum(dim=1, keepdim=True))
    return scores[:, None] * is_last - kl_coef * kl * is_answer


def advantages_of(
    rewards: torch.Tensor, values: torch.Tensor, is_answer: torch.Tensor, gamma: float, lam: float
) -> torch.Tensor:
    """All are [answers, columns]. After an answer's last token the value is 0."""
    values = values * is_answer
    surprises = (rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values) * is_answer
    advantages, later = torch.zeros_like(surprises), torch.zeros_like(surprises[:, 0])
    for column in reversed(is_answer.any(dim=0).nonzero().flatten().tolist()):
        advantages[:, column] = later = surprises[:, column] + gamma * lam * later
    return advantages * is_answer


def whitened(values: torch.Tensor, is_answer: torch.Tensor, keep_mean: bool = False) -> torch.Tensor:
    variance, mean = torch.var_mean(values[is_answer], correction=0)
    return ((values - mean) / (variance + 1e-8).sqrt() + mean * keep_mean) * is_answer


def policy_losses(log_probs: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor, clip: float) -> torch.Tensor:
    ratio = (log_probs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_losses(values: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, clip: float) -> torch.Tensor:
    near = old + (values - old).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (near - returns).square()) / 2
