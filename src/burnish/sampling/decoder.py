"""Decode on the engine, computing each distinct prefix once: of the prompts, and of the completions so far.

The trunk is the prefix that all prompts share, such as a system prompt. Its keys and values are cached once.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import count, groupby
from math import ceil
from os.path import commonprefix

import numpy as np
import torch

from burnish.engine.attention import Attend, Kernel, Rule, TreeLayout, allowed, to_device
from burnish.engine.prefix_tree import PrefixTree
from burnish.engine.recurrence import State, Step, TreeRecurrence
from burnish.engine.shared_prefix import SharedPrefix
from burnish.sampling.cuda_graph import NotReplayable, RecordedPass
from burnish.sampling.generation import Generation, Memory, ResumedPrompt
from burnish.sampling.prompt_lookup import PromptLookup
from burnish.sampling.token_sampling import ActiveRequest, sample_next_tokens

States = tuple[torch.Tensor, ...]  # a layer's keys and values
# Requests with the same prompt and the same tokens so far. They share a row of the cache until they diverge.
Thread = list[ActiveRequest]
# A pass over this many tokens takes hardly longer than over one, since reading the weights sets its pace.
_SPARE_TOKENS = 16
_LONGEST_DRAFT = 4
# A CUDA graph is recorded again each time that the longest row has grown by this many tokens.
_GRAPH_COLUMNS = 128


def trunk_length(answers: Sequence[ActiveRequest]) -> int:
    """Return how many tokens start every prompt. Each prompt keeps at least its last token out of the trunk."""
    return len(commonprefix([list(request.prompt[:-1]) for request in answers]))  # noqa: RUF071


def _can_replay(engine: SharedPrefix) -> bool:
    """Return whether to decode with a CUDA graph, which cannot replace recurrent states or run hooks such as FSDP's."""
    if engine.model.device.type != "cuda" or engine.recurrent_layers:
        return False
    return not any(module._forward_pre_hooks for module in engine.model.modules())


class Decoder:
    """Decode with continuous batching: finished completions leave the batch, and waiting requests take their place."""

    def __init__(
        self,
        engine: SharedPrefix,
        generation: Generation,
        stop_ids: Collection[int],
        rows: int,
        trunk: int,
        may_keep: Callable[[Memory, int], bool] = lambda *_: False,
    ) -> None:
        """`may_keep` says whether there is room to keep that many tokens of an episode for its next turn."""
        self.may_keep = may_keep
        self.engine = engine
        self.generation = generation
        self.stop_ids = stop_ids
        self.cache = _Cache(rows, trunk, engine.model.device)
        self.threads: list[Thread] = []  # thread i owns row i of the cache
        self.drafts = PromptLookup()
        self.replays = _can_replay(engine)
        self.graph: RecordedPass | None = None
        self.graph_columns = self.most_columns = 0

    def steps(self, answers: list[ActiveRequest]) -> Iterator[None]:
        """Complete the requests in place, yielding after each forward pass."""
        waiting = deque(sorted(answers, key=lambda request: list(request.prompt)))
        self.most_columns = max(len(request.prompt) + request.budget for request in answers) - self.cache.trunk_length
        while waiting or self.threads:
            # A row is reserved for each request, since any of them may diverge from its thread.
            free = self.cache.rows - sum(map(len, self.threads))
            # Waiting for a few free rows keeps prefills large enough to be efficient.
            if waiting and 4 * free >= self.cache.rows:
                self._prefill([waiting.popleft() for _ in range(min(len(waiting), free))])
            else:
                self._decode()
            self._regroup()
            yield

    def _prefill(self, requests: list[ActiveRequest]) -> None:
        """Run the requests' prompts, fill their rows of the cache, and sample each one's first token."""
        threads = [list(same) for _, same in groupby(requests, lambda request: list(request.prompt))]
        tree = PrefixTree.of([np.array(thread[0].prompt) for thread in threads])
        memories = [getattr(thread[0].prompt, "memory", None) for thread in threads]
        layout = _Prompts(self.cache, tree, len(self.threads), memories)
        ends = to_device(layout.new.searchsorted([path[-1] for path in tree.paths]), self.cache.device)
        recurrence = None
        if self.engine.recurrent_layers:
            recurrence = TreeRecurrence(tree, self.cache.device, partial(self.cache.put_state, len(self.threads)))
        output = self.engine.run(tree.tokens[layout.new], tree.positions[layout.new], layout, ends, recurrence)
        self._extend(threads, self.engine.logits(output.last_hidden_state[0, ends]))
        self.threads += threads
        # Recording has grown the cache to all its rows and the graph's columns, so only a longer prompt can move it.
        if layout.size[1] > self.graph_columns:
            self.graph = None

    def _decode(self) -> None:
        """Sample each thread's next token, and further ones where its draft was right.

        A drafted token counts only if it is the one that is sampled anyway, so drafts change no completion.
        """
        leads = [thread[0] for thread in self.threads]
        tokens = self._with_drafts(leads)
        last_positions = np.array([[len(lead.prompt) + len(lead.tokens) - 1] for lead in leads])
        positions = last_positions + np.arange(tokens.shape[1])
        logits = self._logits(tokens, positions)
        self._extend(self.threads, logits[:, 0])
        rows = list(range(len(leads)))
        for column in range(1, tokens.shape[1]):
            rows = [row for row in rows if _all_picked(self.threads[row], tokens[row, column])]
            if rows:
                self._extend([self.threads[row] for row in rows], logits[rows, column])

    def _logits(self, tokens: np.ndarray, positions: np.ndarray) -> torch.Tensor:
        """Return [threads, width, vocabulary], from a CUDA graph if the model allows one."""
        columns = int(positions.max()) + 1 - self.cache.trunk_length
        if self.replays:
            try:
                return self._replay(columns, tokens, positions)
            except NotReplayable as reason:
                self.replays = False
                self.engine.remark(f"Sampling is slower, since a CUDA graph cannot record this model ({reason}).")
        return self._pass(columns, to_device(tokens, self.cache.device), to_device(positions, self.cache.device))

    def _replay(self, columns: int, tokens: np.ndarray, positions: np.ndarray) -> torch.Tensor:
        """Run a pass as a graph. Its shapes are fixed, so the unused rows get a token too, which nothing reads."""
        unused = ((0, self.cache.rows - len(tokens)), (0, 0))
        inputs = [torch.from_numpy(np.pad(x, unused, mode="edge")) for x in (tokens, positions)]
        if self.graph is None or columns > self.graph_columns:
            self.graph_columns = min(ceil(columns / _GRAPH_COLUMNS) * _GRAPH_COLUMNS, self.most_columns)
            on_device = (x.to(self.cache.device) for x in inputs)
            self.graph = RecordedPass(partial(self._pass, self.graph_columns), *on_device)
        return self.graph(*inputs)[: len(tokens)]

    def _pass(self, columns: int, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        layout = _NextTokens(self.cache, positions, columns)
        output = self.engine.run(tokens.flatten(), positions.flatten(), layout, recurrence=self.cache.step_rows)
        return self.engine.logits(output.last_hidden_state[0]).unflatten(0, tokens.shape)

    def _with_drafts(self, leads: list[ActiveRequest]) -> np.ndarray:
        """Return [threads, width]: each thread's last token, then a draft of its next ones if the pass has room."""
        tokens_left = min(lead.budget - len(lead.tokens) for lead in leads)
        room = min(_LONGEST_DRAFT, _SPARE_TOKENS // len(leads) - 1, tokens_left)
        if self.engine.recurrent_layers:
            room = 0  # their state cannot be rolled back after a wrong guess
        if self.replays:
            room = 0  # a graph has one width
        drafts = [self.drafts.after([*lead.prompt, *lead.tokens], room) if room > 0 else [] for lead in leads]
        width = max(map(len, drafts))
        rows = []
        for lead, draft in zip(leads, drafts, strict=True):
            padding = [0] * (width - len(draft))
            rows.append([lead.tokens[-1], *draft, *padding])
        return np.array(rows)

    def _extend(self, threads: list[Thread], logits: torch.Tensor) -> None:
        """Sample one token for each request, from its thread's row of `logits`."""
        requests = [request for thread in threads for request in thread]
        if len(requests) > len(threads):
            logits = logits[[row for row, thread in enumerate(threads) for _ in thread]]
        sample_next_tokens(requests, logits, self.generation, self.stop_ids)

    def _regroup(self) -> None:
        """Split threads whose requests have diverged and drop finished ones, moving as few cache rows as possible."""
        new_threads: dict[tuple[int, int], Thread] = {}  # by their present row and their last token
        for row, thread in enumerate(self.threads):
            for request in thread:
                if request.done:
                    self.drafts.remember(request.tokens)
                    self._keep_for_next_turn(request, row)
                else:
                    new_threads.setdefault((row, request.tokens[-1]), []).append(request)
        # One thread of each row stays there, if that row is still in use. The others move to the free rows.
        staying = {key[0]: key for key in new_threads if key[0] < len(new_threads)}
        moving = (key for key in new_threads if staying.get(key[0]) != key)
        keys = [staying.get(row) or next(moving) for row in range(len(new_threads))]
        self.cache.copy_rows({row: key[0] for row, key in enumerate(keys) if key[0] != row})
        self.cache.keep_states([row for row, _ in keys])
        self.threads = [new_threads[key] for key in keys]

    def _keep_for_next_turn(self, request: ActiveRequest, row: int) -> None:
        """Copy a finished turn's keys and values to its episode. A recurrent layer's state is not kept."""
        length = len(request.prompt) + len(request.tokens) - 1  # the last token has not been run
        if isinstance(request.prompt, ResumedPrompt) and not self.engine.recurrent_layers:
            memory = request.prompt.memory
            if self.may_keep(memory, length):
                memory.length, memory.layers = length, self.cache.whole_row(row, length)


def _all_picked(thread: Thread, token: int) -> bool:
    return all(request.tokens[-1] == token and not request.done for request in thread)


class _Cache:
    """The key-value cache. It holds the trunk's keys and values once, and each row's own from there on.

    Keys are held in float32. In half precision their products would be off by enough to change what is sampled, and
    converting them at each step would cost more than the attention itself.
    """

    def __init__(self, rows: int, trunk_length: int, device: torch.device) -> None:
        self.rows = rows
        self.trunk_length = trunk_length
        self.device = device
        self.trunk: list[States] = []  # [1, heads, trunk_length, width]
        self.own: list[States] = []  # [rows, heads, columns, width]
        self.recurrent: dict[torch.nn.Module, State] = {}  # of a hybrid model's recurrent layers

    def whole_row(self, row: int, length: int) -> list[States]:
        """Return, for each layer, a copy of a row's first keys and values, with those of the trunk."""
        columns = length - self.trunk_length
        return [
            tuple(torch.cat([start[0], rest[row, :, :columns]], dim=1) for start, rest in zip(trunk, own, strict=True))
            for trunk, own in zip(self.trunk, self.own, strict=True)
        ]

    def put_state(self, first_row: int, layer: torch.nn.Module, state: State) -> None:
        """Keep a recurrent layer's state for the rows from `first_row` on."""
        held = self.recurrent.setdefault(layer, State()).tensors
        for key, new in state.tensors.items():
            held[key] = torch.cat([held[key][:first_row], new]) if first_row else new

    def step_rows(self, layer: torch.nn.Module, step: Step, hidden: torch.Tensor) -> torch.Tensor:
        """Run a recurrent layer on one more token of each row."""
        return step(hidden.transpose(0, 1), self.recurrent[layer]).transpose(0, 1)

    def keep_states(self, rows: list[int]) -> None:
        """Make the recurrent layers' states those of these rows, in this order."""
        for state in self.recurrent.values():
            state.tensors = {key: x if rows == list(range(len(x))) else x[rows] for key, x in state.tensors.items()}

    def own_states(self, layer: int, like: States, rows: int, columns: int) -> States:
        """Return a layer's cache, grown to at least that size.

        It grows on demand, since most completions are far shorter than their limit.
        """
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
        """Copy rows in every layer. `sources` maps each target row to the row that it is copied from."""
        if not sources:
            return
        target_rows = torch.tensor(list(sources), device=self.device)
        source_rows = torch.tensor(list(sources.values()), device=self.device)
        for layer, held in enumerate(self.own):
            moved = [x.index_select(0, source_rows) for x in held]
            # Grow to the full number of rows at once, since threads tend to diverge one after another.
            rows = self.rows if max(sources) >= len(held[0]) else len(held[0])
            for x, moved_rows in zip(self.own_states(layer, held, rows, 0), moved, strict=True):
                x.index_copy_(0, target_rows, moved_rows)


class _Prompts:
    """The attention layout of a prefill: the prompts' prefix tree, of which only the `new` nodes are run.

    The others' keys and values come from a cached trunk, or from the memories of episodes' earlier turns.
    """

    def __init__(self, cache: _Cache, tree: PrefixTree, first_row: int, memories: Sequence[Memory | None]) -> None:
        self.cache = cache
        self.tree = TreeLayout(tree, cache.device)
        self.layers = count()
        self.known = cache.trunk_length if cache.trunk else 0
        self.nodes = len(tree.tokens)
        self.remembered = []
        is_new = np.arange(self.nodes) >= self.known
        for path, memory in zip(tree.paths, memories, strict=True):
            if memory and memory.length:
                is_new[path[: memory.length]] = False
                self.remembered.append((to_device(path[: memory.length], cache.device), memory.layers))
        is_new[[path[-1] for path in tree.paths]] = True  # their logits are needed
        self.new = np.flatnonzero(is_new)
        paths = [path[cache.trunk_length :] for path in tree.paths]
        self.size = first_row + len(paths), max(map(len, paths))
        # For each token past the trunk: its row and column in the cache, and its node in the tree.
        rows = np.repeat(first_row + np.arange(len(paths)), [len(path) for path in paths])
        nodes = np.concatenate(paths)
        columns = tree.positions[nodes] - cache.trunk_length
        self.cells = [to_device(x, cache.device) for x in (rows, columns, nodes)]

    def under(self, rule: Rule) -> Attend:
        in_tree = self.tree.under(rule)
        row, column, node = self.cells
        cache = self.cache
        new = to_device(self.new, cache.device)

        def whole(x: torch.Tensor, layer: int, part: int | None) -> torch.Tensor:
            """Add the other nodes to the new ones' keys (`part` 0), values (1) or queries, which are left as 0."""
            full = x.new_zeros(1, x.shape[1], self.nodes, x.shape[3])
            if part is not None:
                if self.known:
                    full[:, :, : self.known] = cache.trunk[layer][part]
                for nodes, layers in self.remembered:
                    full[0, :, nodes] = layers[layer][part].to(x.dtype)
            return full.index_copy_(2, new, x)

        def attend(kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            layer = next(self.layers)
            if len(new) < self.nodes:
                query, key, value = whole(query, layer, None), whole(key, layer, 0), whole(value, layer, 1)
            if layer == len(cache.trunk):
                cache.trunk.append(tuple(x[:, :, : cache.trunk_length].contiguous() for x in (key.float(), value)))
            states = key.float(), value
            for held, state in zip(cache.own_states(layer, states, *self.size), states, strict=True):
                held[row, :, column] = state[0].transpose(0, 1)[node]
            return in_tree(kernel, query, key, value).index_select(1, new)

        return attend


class _NextTokens:
    """The attention layout of a decoding pass. `positions` is [rows, width], and row i continues the cache's row i.

    It reads the first `columns` of each row past the trunk.
    """

    def __init__(self, cache: _Cache, positions: torch.Tensor, columns: int) -> None:
        self.cache = cache
        self.layers = count()
        self.positions = positions
        self.size = len(positions), columns

    def under(self, rule: Rule) -> Attend:
        cache = self.cache
        rows, columns = self.size
        trunk = cache.trunk_length
        row = torch.arange(rows, device=cache.device)[:, None]
        column = self.positions - trunk
        sees = allowed(rule, self.positions[..., None], torch.arange(trunk + columns, device=cache.device))
        width = self.positions.shape[1]

        def by_trunk(x: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
            """Multiply [rows, heads, group, a] by [heads, a, b], with one product for each head and not each row."""
            return (x.transpose(0, 1).flatten(1, 2) @ states).unflatten(1, (rows, -1)).transpose(0, 1)

        def attend(kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            query, key = query.float(), key.float()
            layer = next(self.layers)
            row_states = cache.own_states(layer, (key, value), rows, columns)
            for held, new in zip(row_states, (key, value), strict=True):
                held[row, :, column] = new[0].transpose(0, 1).unflatten(0, (rows, width))
            keys, values = (held[:rows, :, :columns] for held in row_states)
            trunk_keys, trunk_values = (held[0] for held in cache.trunk[layer])
            # The query heads that share a key head are treated as further tokens of that head.
            grouped = query[0].unflatten(1, (rows, width)).transpose(0, 1).reshape(rows, key.shape[1], -1, key.shape[3])
            with torch.autocast(cache.device.type, enabled=False):
                products = torch.cat([by_trunk(grouped, trunk_keys.mT), grouped @ keys.mT], dim=3)
            weights = kernel.weights(products.unflatten(2, (-1, width)), key.shape[3], sees[:, None, None])
            weights = weights.flatten(2, 3).to(values.dtype)
            output = by_trunk(weights[..., :trunk], trunk_values) + weights[..., trunk:] @ values
            return output.reshape(rows, query.shape[1], width, -1).transpose(1, 2).flatten(0, 1)[None]

        return attend
