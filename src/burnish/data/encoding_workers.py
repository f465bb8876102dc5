"""Encode a stream of records on every core, in order, with few of them in memory at a time."""

import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice

from burnish.data.encoding_rows import Chunk, RowMaker
from burnish.data.records import Record

CHUNK_RECORDS = 500
CHUNKS_WITHOUT_WORKERS = 8

_worker_maker: RowMaker


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def make_chunks(maker: RowMaker, records: Iterator[Record]) -> Generator[Chunk, None, None]:
    batches = iter(lambda: list(islice(records, CHUNK_RECORDS)), [])
    first = list(islice(batches, CHUNKS_WITHOUT_WORKERS + 1))
    cores = usable_cores()
    if len(first) <= CHUNKS_WITHOUT_WORKERS or cores == 1:
        yield from map(maker, chain(first, batches))
        return
    # A forked worker shares the parent's imports; a spawned one spends seconds and 100s of MB on its own.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(cores, context, _start_worker, (maker,)) as pool:
        pending: deque[Future[Chunk]] = deque()
        for batch in chain(first, batches):
            pending.append(pool.submit(_make_chunk, batch))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _start_worker(maker: RowMaker) -> None:
    global _worker_maker
    _worker_maker = maker
    # The tokenizer's threads do not survive a fork, and the other cores have workers of their own.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker whose parent was killed would wait for work forever, holding the cache's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _make_chunk(records: list[Record]) -> Chunk:
    return _worker_maker(records)
