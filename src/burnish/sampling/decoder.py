"""Decoding on the engine, with each distinct prefix computed once: of the prompts, and of the answers so far."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import count, groupby
from os.path import commonprefix

import numpy as np
import torch

from burnish.engine.attention import Attend, Kernel, Rule, TreeLayout, allowed, to_device
from burnish.engine.prefix_tree import PrefixTree
from burnish.engine.shared_prefix import SharedPrefix
from burnish.sampling.generation import Generation
from burnish.sampling.prompt_lookup import PromptLookup
from burnish.sampling.token_sampling import ActiveRequest, sample_next_tokens

States = tuple[torch.Tensor, ...]  # a layer's keys and values
# The answers that have the same prompt and the same tokens so far. They share a row of the cache until they part.
Thread = list[ActiveRequest]
# A pass over this many tokens takes hardly longer than over one, since reading the weights sets its pace.
_SPARE_TOKENS, _LONGEST_DRAFT = 16, 4


def trunk_length(answers: Sequence[ActiveRequest]) -> int:
    """How many tokens start every prompt. Each prompt keeps one of its own, from which its answer starts."""
    return len(commonprefix([list(answer.prompt[:-1]) for answer in answers]))  # noqa: RUF071


class Decoder:
    """Finished answers leave the batch, and waiting ones take their place."""

    def __init__(
        self, engine: SharedPrefix, generation: Generation, stop_ids: Collection[int], rows: int, trunk: int
    ) -> None:
        self.engine, self.generation, self.stop_ids = engine, generation, stop_ids
        self.cache = _Cache(rows, trunk, engine.model.device)
        self.threads: list[Thread] = []  # thread i owns row i of the cache
        self.drafts = PromptLookup()

    def steps(self, answers: list[ActiveRequest]) -> Iterator[None]:
        waiting = deque(sorted(answers, key=lambda answer: list(answer.prompt)))
        while waiting or self.threads:
            # Each answer has a row kept for it, since each may go its own way.
            free = self.cache.rows - sum(map(len, self.threads))
            # Waiting for a few free rows keeps prefills large enough to be efficient.
            if waiting and 4 * free >= self.cache.rows:
                self._prefill([waiting.popleft() for _ in range(min(len(waiting), free))])
            else:
                self._decode()
            self._regroup()
            yield

    def _prefill(self, answers: list[ActiveRequest]) -> None:
        threads = [list(same) for _, same in groupby(answers, lambda answer: list(answer.prompt))]
        tree = PrefixTree.of([np.array(thread[0].prompt) for thread in threads])
        layout = _Prompts(self.cache, tree, len(self.threads))
        ends = to_device(np.array([path[-1] - layout.known for path in tree.paths]), self.cache.device)
        output = self.engine.run(tree.tokens[layout.known :], tree.positions[layout.known :], layout, read=ends)
        self._extend(threads, self.engine.logits(output.last_hidden_state[0, ends]))
        self.threads += threads

    def _decode(self) -> None:
        """A guessed token counts only if it is the one picked anyway, so guessing changes no answer."""
        leads = [thread[0] for thread in self.threads]
        tokens = self._with_drafts(leads)
        positions = np.array([[len(one.prompt) + len(one.tokens) - 1] for one in leads]) + np.arange(tokens.shape[1])
        output = self.engine.run(tokens.ravel(), positions.ravel(), _NextTokens(self.cache, positions))
        logits = self.engine.logits(output.last_hidden_state[0]).unflatten(0, tokens.shape)
        self._extend(self.threads, logits[:, 0])
        rows = list(range(len(leads)))
        for column in range(1, tokens.shape[1]):
            if rows := [row for row in rows if _all_picked(self.threads[row], tokens[row, column])]:
                self._extend([self.threads[row] for row in rows], logits[rows, column])

    def _with_drafts(self, leads: list[ActiveRequest]) -> np.ndarray:
        """[threads, width]: each one's last token, and guesses at the next where the pass has room for them."""
        room = min(_LONGEST_DRAFT, _SPARE_TOKENS // len(leads) - 1, *(one.budget - len(one.tokens) for one in leads))
        drafts = [self.drafts.after([*one.prompt, *one.tokens], room) if room > 0 else [] for one in leads]
        width = max(map(len, drafts))
        return np.array(
            [[one.tokens[-1], *draft, *[0] * (width - len(draft))] for one, draft in zip(leads, drafts, strict=True)]
        )

    def _extend(self, threads: list[Thread], logits: torch.Tensor) -> None:
        answers = [answer for thread in threads for answer in thread]
        if len(answers) > len(threads):
            logits = logits[[row for row, thread in enumerate(threads) for _ in thread]]
        sample_next_tokens(answers, logits, self.generation, self.stop_ids)

    def _regroup(self) -> None:
        """Split threads whose answers have parted and drop finished ones, moving as few rows as can be."""
        parted: dict[tuple[int, int], Thread] = {}
        for row, thread in enumerate(self.threads):
            for answer in thread:
                if answer.done:
                    self.drafts.remember(answer.tokens)
                else:
                    parted.setdefault((row, answer.tokens[-1]), []).append(answer)
        staying = {key[0]: key for key in parted if key[0] < len(parted)}
        moving = (key for key in parted if staying.get(key[0]) != key)
        keys = [staying.get(row) or next(moving) for row in range(len(parted))]
        self.cache.copy_rows({row: key[0] for row, key in enumerate(keys) if key[0] != row})
        self.threads = [parted[key] for key in keys]


def _all_picked(thread: Thread, token: int) -> bool:
    return all(answer.tokens[-1] == token and not answer.done for answer in thread)


class _Cache:
    """The trunk's keys and values once, and each row's own from there on.

    Keys are held in float32. In half precision their products would be off by enough to change what is sampled, and
    converting them at each step would cost more than the attention itself.
    """

    def __init__(self, rows: int, trunk_length: int, device: torch.device) -> None:
        self.rows, self.trunk_length, self.device = rows, trunk_length, device
        self.trunk: list[States] = []  # [1, heads, trunk_length, width]
        self.own: list[States] = []  # [rows, heads, columns, width]

    def own_states(self, layer: int, like: States, rows: int, columns: int) -> States:
        """It grows as it fills, since most answers are far shorter than their limit."""
        if layer == len(self.own):
            self.own.append(tuple(x.new_zeros(0, x.shape[1], 0, x.shape[3]) for x in like))
        held = self.own[layer]
        if held[0].shape[0] < rows or held[0].shape[2] < columns:
            width = held[0].shape[2] if held[0].shape[2] >= columns else columns + max(8, columns // 8)
            self.own[layer] = tuple(x.new_zeros(rows, x.shape[1], width, x.shape[3]) for x in held)
            for new, old in zip(self.own[layer], held, strict=True):
                new[: len(old), :, : old.shape[2]] = old[:rows]
        return self.own[layer]

    def copy_rows(self, sources: dict[int, int]) -> None:
        if not sources:
            return
        to, of = (torch.tensor(list(rows), device=self.device) for rows in (sources, sources.values()))
        for layer, held in enumerate(self.own):
            moved = [x.index_select(0, of) for x in held]
            # Room for all at once, since answers that part do so one after another.
            rows = self.rows if max(sources) >= len(held[0]) else len(held[0])
            for x, rows_of_x in zip(self.own_states(layer, held, rows, 0), moved, strict=True):
                x.index_copy_(0, to, rows_of_x)


class _Prompts:
    """The layout of a prefill: a tree's nodes, less the trunk's once that is `known`."""

    def __init__(self, cache: _Cache, tree: PrefixTree, first_row: int) -> None:
        self.cache, self.tree, self.layers = cache, TreeLayout(tree, cache.device), count()
        self.known = cache.trunk_length if cache.trunk else 0
        paths = [path[cache.trunk_length :] for path in tree.paths]
        self.size = first_row + len(paths), max(map(len, paths))
        rows, nodes = np.repeat(first_row + np.arange(len(paths)), list(map(len, paths))), np.concatenate(paths)
        self.cells = [to_device(x, cache.device) for x in (rows, tree.positions[nodes] - cache.trunk_length, nodes)]

    def under(self, rule: Rule) -> Attend:
        in_tree, (row, column, node), cache = self.tree.under(rule), self.cells, self.cache

        def attend(kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            if (layer := next(self.layers)) == len(cache.trunk):
                cache.trunk.append(tuple(x[:, :, : cache.trunk_length].contiguous() for x in (key.float(), value)))
            if self.known:
                trunk_key, trunk_value = cache.trunk[layer]
                key, value = torch.cat([trunk_key.to(key.dtype), key], dim=2), torch.cat([trunk_value, value], dim=2)
                query = torch.nn.functional.pad(query, (0, 0, self.known, 0))
            states = key.float(), value
            for held, new in zip(cache.own_states(layer, states, *self.size), states, strict=True):
                held[row, :, column] = new[0].transpose(0, 1)[node]
            return in_tree(kernel, query, key, value)[:, self.known :]

        return attend


class _NextTokens:
    """The layout of a decoding step: `positions` is [rows, width], and row i continues row i of the cache."""

    def __init__(self, cache: _Cache, positions: np.ndarray) -> None:
        self.cache, self.layers = cache, count()
        self.positions = to_device(positions, cache.device)
        self.size = len(positions), int(positions.max()) + 1 - cache.trunk_length

    def under(self, rule: Rule) -> Attend:
        cache, (rows, columns), trunk = self.cache, self.size, self.cache.trunk_length
        row, column = torch.arange(rows, device=cache.device)[:, None], self.positions - trunk
        sees = allowed(rule, self.positions[..., None], torch.arange(trunk + columns, device=cache.device))
        width = self.positions.shape[1]

        def by_trunk(x: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
            """[rows, heads, group, a] times [heads, a, b], as one product a head instead of one a row."""
            return (x.transpose(0, 1).flatten(1, 2) @ states).unflatten(1, (rows, -1)).transpose(0, 1)

        def attend(kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            query, key = query.float(), key.float()
            own = cache.own_states(layer := next(self.layers), (key, value), rows, columns)
            for held, new in zip(own, (key, value), strict=True):
                held[row, :, column] = new[0].transpose(0, 1).unflatten(0, (rows, width))
            keys, values = (held[:rows, :, :columns] for held in own)
            trunk_keys, trunk_values = (held[0] for held in cache.trunk[layer])
            # The query heads that share a key head pose as its tokens.
            grouped = query[0].unflatten(1, (rows, width)).transpose(0, 1).reshape(rows, key.shape[1], -1, key.shape[3])
            with torch.autocast(cache.device.type, enabled=False):
                products = torch.cat([by_trunk(grouped, trunk_keys.mT), grouped @ keys.mT], dim=3)
            weights = kernel.weights(products.unflatten(2, (-1, width)), key.shape[3], sees[:, None, None])
            weights = weights.flatten(2, 3).to(values.dtype)
            output = by_trunk(weights[..., :trunk], trunk_values) + weights[..., trunk:] @ values
            return output.reshape(rows, query.shape[1], width, -1).transpose(1, 2).flatten(0, 1)[None]

        return attend
