"""What PPO's shared trunk saves: the same steps with it, and with the reference and the value as separate copies.

python benchmarks/hydra.py [--model MODEL] [--layers K]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from burnish.system.storage import read_lines

ROWS = Path(__file__).parents[1] / "params" / "quickstart" / "requests.jsonl"
PROMPTS, TOKENS, PAIRS = 16, 24, 3


class Quiet:
    def __getattr__(self, name):
        return lambda *_: None


def one_run(location: str, layers: int, is_shared: bool) -> tuple[float, float]:
    """The seconds of one batch of answers with its two steps, and the peak memory in GB."""
    import torch
    from transformers import set_seed

    from burnish.data.store import write_splits
    from burnish.kinds.context import Context, Location
    from burnish.kinds.registry import load_kind
    from burnish.models.hardware import keep_freed_memory
    from burnish.models.loading import fit_to_tokenizer, load_model
    from burnish.training.methods.ppo_reference import SharedTrunkReference
    from burnish.training.rl.rollouts import prompt_dataset
    from burnish.training.train import build_trainer

    set_seed(0)
    keep_freed_memory()
    with ExitStack() as undo:
        root = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in read_lines(ROWS)][:PROMPTS]
        write_splits(root / "data", {"train": rows})
        inputs = {"base": Location(hub=location), "data": Location(path="data")}
        context = Context("hydra", root, root, root, root, Quiet(), inputs=inputs)
        rewards, generation = [{"name": "regex", "args": {"pattern": "the"}}], {"max_new_tokens": TOKENS}
        stage = load_kind("ppo")(
            data="data", batch_size=PROMPTS, train_layers=layers, rewards=rewards, generation=generation
        )
        job = stage.job(context)
        prompts = stage.prompts(context, "base", job.encoder)
        arguments = stage.trainer_arguments(context, job, prompts)
        model = load_model(job.source, "language", torch.float32, job.hardware.device)
        fit_to_tokenizer(model, job.encoder)
        if not is_shared:
            SharedTrunkReference.why_wrong = lambda *_: "the benchmark wants one"
            arguments["value_model"] = load_model(job.source, "new_score", torch.float32, job.hardware.device)
            fit_to_tokenizer(arguments["value_model"], job.encoder)
        trainer = build_trainer(job, stage.method(), model, prompt_dataset(prompts), **arguments)
        trainer.set_up(job, undo)
        started = time.perf_counter()
        trainer.train()
        return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=2)
    arguments = parser.parse_args()
    context, found = multiprocessing.get_context("forkserver"), {True: [], False: []}
    context.set_forkserver_preload(["burnish.training.methods.ppo", "burnish.training.train"])
    for is_shared in [True, False] * PAIRS:
        with ProcessPoolExecutor(1, context) as pool:
            found[is_shared].append(pool.submit(one_run, arguments.model, arguments.layers, is_shared).result())
    for is_shared, runs in found.items():
        seconds, memory = map(median, zip(*runs, strict=True))
        print(f"{'shared trunk' if is_shared else 'separate copies'}: {seconds:.1f} s, {memory:.2f} GB, of {runs}")


if __name__ == "__main__":
    main()
