"""Apply a function to a stream on every core, in order, with little of the stream in memory at a time.

The pool is the standard library's. `Executor.map` and joblib do not suit: both read the stream ahead without
limit, and joblib's workers would each import Transformers again.
"""

import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

from burnish.system.cores import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# Up to this many items are quicker to do in this process than to start workers for.
ITEMS_WITHOUT_WORKERS = 8

_worker_function: Callable[[Any], Any]


def map_on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item, in order, computed in worker processes unless there are few items.

    `function` is sent to each worker only once, so it may carry large state such as a tokenizer.
    """
    items = iter(items)
    first = list(islice(items, ITEMS_WITHOUT_WORKERS + 1))
    if len(first) <= ITEMS_WITHOUT_WORKERS or (cores := usable_cores()) == 1:
        yield from map(function, chain(first, items))
        return
    # A forked worker shares the parent's imports; a spawned one spends seconds and 100s of MB on its own.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(cores, context, initializer=_start_worker, initargs=(function,)) as pool:
        pending: deque[Future[Result]] = deque()
        for item in chain(first, items):
            pending.append(pool.submit(_apply, item))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    # A tokenizer's threads do not survive a fork, and the other cores have workers of their own.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Exit when the parent dies. A worker whose parent was killed would otherwise wait for work forever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _apply(item: Any) -> Any:
    return _worker_function(item)
