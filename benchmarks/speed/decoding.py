"""Time the built-in sampler on a GPU: with a CUDA graph, and without one with and without prompt-lookup drafts.

    python benchmarks/speed/decoding.py --data ../shared/data --device cuda

It takes the options of the speed benchmark, and answers the requests of `evaluate-snips` with the same tuned model.
"""

import time
from statistics import median
from unittest.mock import patch

import ours
from options import parse_options
from workloads import WORKLOADS

from burnish.sampling import decoder
from burnish.sampling.generation import Generation, SampleRequest
from burnish.system import markdown
from tasks import make_task

REQUESTS, RUNS = 64, 3
# Whether a graph is replayed, and how many tokens a pass has room for.
WAYS = {"no graph, no drafts": (False, 0), "no graph, drafts": (False, decoder._SPARE_TOKENS), "graph": (True, 0)}


def main() -> None:
    task = make_task(WORKLOADS["evaluate-snips"], parse_options(__doc__))
    sampler = ours.default_sampler(task.model, task.device)
    greedy = Generation(max_new_tokens=task.max_new_tokens, temperature=0)
    requests = [SampleRequest(row["prompt_ids"], (0,)) for row in task.rows[-REQUESTS:]]

    def tokens_a_second(at_once: int, replays: bool, spare_tokens: int) -> float:
        with patch.multiple(decoder, _can_replay=lambda _: replays, _SPARE_TOKENS=spare_tokens):
            started = time.perf_counter()
            answers = sampler(requests[:at_once], greedy)
            return sum(map(len, answers)) / (time.perf_counter() - started)

    tokens_a_second(REQUESTS, *WAYS["graph"])  # to warm up
    rows = [
        [str(at_once), *(f"{median(tokens_a_second(at_once, *way) for _ in range(RUNS)):.0f}" for way in WAYS.values())]
        for at_once in (1, 4, REQUESTS)
    ]
    print(markdown.table(["requests", *WAYS], rows))


if __name__ == "__main__":
    main()
