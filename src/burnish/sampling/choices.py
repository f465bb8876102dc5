"""Complete a prompt with one of `generation.choices`, by scoring them all. Each choice gets a probability."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from os.path import commonprefix
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import softmax

from burnish.errors import BurnishError, SettingError, UserError
from burnish.sampling.generation import Completion, Finished, Generation, SampleRequest

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from burnish.data.tokenization.encoder import Encoder
    from burnish.engine.shared_prefix import SharedPrefix

# Takes the tokens of prompts and of choices. Yields, for each prompt, the log-probability of each choice after it.
ScoreChoices = Callable[[Sequence[list[int]], list[list[int]]], Iterable[Sequence[float]]]
# The logits of this many positions are held at once.
_POSITIONS = 256


def answer_ids(encoder: "Encoder", text: str) -> list[int]:
    """Return the tokens with which a model would give `text` as its whole answer, up to its stop token."""
    row = {"prompt": [{"role": "user", "content": "Which?"}]}
    return encoder.completion(row, [{"role": "assistant", "content": text}])[1]


def choose(
    requests: Sequence[SampleRequest],
    generation: Generation,
    encoder: "Encoder",
    score: ScoreChoices,
    finished: Finished,
) -> list[list[int]]:
    """Return each request's likeliest choice or, at a temperature above 0, a sampled one."""
    assert isinstance(generation.choices, list), "the labels have not been read"
    choices = [answer_ids(encoder, choice) for choice in generation.choices]
    if len(set(map(tuple, choices))) < len(choices):
        raise SettingError(("generation", "choices"), "has two choices that the model's tokenizer cannot tell apart.")
    # In sorted order, prompts that start alike are scored together.
    by_prompt: dict[tuple[int, ...], list[int]] = {}
    for index in sorted(range(len(requests)), key=lambda index: list(requests[index].prompt)):
        by_prompt.setdefault(tuple(requests[index].prompt), []).append(index)

    completions: dict[int, list[int]] = {}
    for indices, scores in zip(by_prompt.values(), score(list(map(list, by_prompt)), choices), strict=True):
        log_probs = np.array(scores)
        if not np.isfinite(log_probs).all():
            raise BurnishError("The model's logits are not finite, so nothing can be sampled from it.")
        probabilities = softmax(log_probs).tolist()
        by_choice = dict(zip(generation.choices, probabilities, strict=True))
        for index in indices:
            picked = int(log_probs.argmax())
            if generation.temperature:
                random = np.random.default_rng(list(requests[index].seed))
                picked = random.choice(len(choices), p=softmax(log_probs / generation.temperature))
            completions[index] = Completion(choices[picked], probabilities[picked], by_choice)
            finished(index, completions[index])
    return [completions[index] for index in range(len(requests))]


def choice_log_probs(
    model: "PreTrainedModel",
    engine: "SharedPrefix | None",
    batch_tokens: int,
    prompts: Sequence[list[int]],
    choices: list[list[int]],
) -> Iterator[list[float]]:
    """Score the choices with a model in this process. On the engine, a prompt is computed once for all of them."""
    from burnish.models.loading import context_length

    longest = max(map(len, prompts))
    if longest + max(map(len, choices)) - 1 > (limit := context_length(model.config) or np.inf):
        raise UserError(
            f"A prompt of {longest} tokens leaves no room for the longest choice in the model's context of {limit}. "
            "Set `max_length` on the prepare stage to drop such rows."
        )
    if engine is None:
        yield from (_one_by_one(model, prompt, choices) for prompt in prompts)
        return
    shared = len(commonprefix(list(prompts)))  # noqa: RUF071
    size = max(1, batch_tokens // (longest - shared + sum(map(len, choices))))
    for start in range(0, len(prompts), size):
        yield from _on_engine(engine, prompts[start : start + size], choices)


def _on_engine(engine: "SharedPrefix", prompts: Sequence[list[int]], choices: list[list[int]]) -> list[list[float]]:
    import torch

    # A choice's last token is only predicted, so it need not go in.
    shape = len(prompts) * len(choices), max(map(len, prompts)) + max(map(len, choices)) - 1
    input_ids, mask = np.zeros(shape, dtype=np.int64), np.zeros(shape, dtype=np.int64)
    predicts = np.zeros(shape, dtype=bool)
    for row, (prompt, choice) in enumerate((prompt, choice) for prompt in prompts for choice in choices):
        end = len(prompt) + len(choice) - 1
        input_ids[row, :end] = prompt + choice[:-1]
        mask[row, :end] = 1
        predicts[row, len(prompt) - 1 : end] = True
    tree = engine.run_batch(torch.from_numpy(input_ids), torch.from_numpy(mask), read=predicts)

    # Choices that start alike share nodes, and the head runs once for each node.
    device = tree.hidden.device
    nodes, node_of_target = tree.nodes[torch.from_numpy(predicts).to(device)].unique(return_inverse=True)
    targets = torch.tensor([token for choice in choices for token in choice] * len(prompts), device=device)
    tokens, token_of_target = targets.unique(return_inverse=True)
    log_probs = torch.cat(
        [engine.logits(tree.hidden[chunk]).float().log_softmax(dim=1)[:, tokens] for chunk in nodes.split(_POSITIONS)]
    )
    by_prompt = log_probs[node_of_target, token_of_target].view(len(prompts), -1)
    return torch.stack([part.sum(dim=1) for part in by_prompt.split(list(map(len, choices)), dim=1)], dim=1).tolist()


def _one_by_one(model: "PreTrainedModel", prompt: list[int], choices: list[list[int]]) -> list[float]:
    import torch

    totals = []
    for choice in choices:
        input_ids = torch.tensor([prompt + choice[:-1]], device=model.device)
        logits = model(input_ids=input_ids, use_cache=False).logits[0, -len(choice) :]
        totals.append(float(logits.float().log_softmax(dim=1)[range(len(choice)), choice].sum()))
    return totals
