"""Train a small LoRA update, and measure how much of its gain each way into bfloat16 keeps.

    python benchmarks/rounding.py PATH/TO/gsm8k [--model HUB_ID]

The gain is the fall in held-out loss. Every loss is computed in float32, so only the weights differ.
"""

import argparse
import tempfile
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from memory import Silent

from burnish.core.settings import Resources
from burnish.data.store import write_splits
from burnish.engine.likelihood import LikelihoodScorer, count_targets
from burnish.kinds.context import Context, Location
from burnish.kinds.registry import load_kind
from burnish.models.loading import load_encoder, load_model
from burnish.models.rounding import round_stochastically
from burnish.system.storage import read_lines

STEPS, BATCH, HELD_OUT = 50, 4, 40
SMALL_UPDATE = {"lora": {"r": 64, "lora_alpha": 128}, "trainer": {"learning_rate": 5e-6, "max_steps": STEPS}}
NO_UPDATE = {"trainer": {"learning_rate": 1e-9, "max_steps": 1}}


def conversations(file, count):
    for row in islice(read_lines(file), count):
        yield {
            "messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        }


def train(context, name, start, settings, precision="auto"):
    """Run an SFT stage from the model `start`, and return its folder."""
    (out := context.root / name).mkdir()
    inputs = {"base": start, "data": Location(path="data")}
    own = replace(context, out=out, scratch=out / "scratch", inputs=inputs, resources=Resources(precision=precision))
    load_kind("sft").model_validate({"data": "data", "batch_size": BATCH, **settings}).run(own)
    return out


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root, base = Path(folder), Location(hub=options.model, content="base")
        write_splits(root / "data", {"train": list(conversations(options.data / "train.jsonl", STEPS * BATCH))})
        context = Context("rounding", root, root, root / "scratch", root / "cache", Silent(), is_smoke=True)

        def load(location, dtype=torch.float32):
            source = replace(context, inputs={"model": location}).model("model")
            return load_model(source, "language", dtype, torch.device("cpu"))

        def in_float32(model):
            """Only the weights are taken, since a load in bfloat16 may round some constants too."""
            (plain := load(base)).load_state_dict(model.state_dict())
            return plain

        exact = Location(path=str(train(context, "exact", base, SMALL_UPDATE | {"save_dtype": "float32"}) / "model"))
        saved = train(context, "saved", base, SMALL_UPDATE)
        adapter = train(context, "adapter", base, SMALL_UPDATE | {"save": "adapter"})
        following = train(context, "next", exact, NO_UPDATE | {"save_dtype": "bfloat16"}, "bfloat16")

        def as_sent_to_vllm():
            for name, weight in (model := load(exact)).named_parameters():
                weight.data = round_stochastically(weight.data, torch.bfloat16, name)
            return model

        models = {
            "base": lambda: load(base),
            "trained, in float32": lambda: load(exact),
            "rounded to the nearest": lambda: load(exact).bfloat16(),
            "as saved": lambda: load(Location(path=str(saved / "model"))),
            "an adapter, merged on load": lambda: load(Location(path=str(adapter / "adapter"), base=base)),
            "float32 files, loaded in bfloat16": lambda: load(exact, torch.bfloat16),
            "after a next stage in bfloat16": lambda: load(Location(path=str(following / "model"))),
            "rounded as for vLLM": as_sent_to_vllm,
        }
        encoder = load_encoder(replace(context, inputs={"base": base}).model("base"), context.chat)
        rows = [encoder.demonstration(row)[0] for row in conversations(options.data / "test.jsonl", HELD_OUT)]
        losses = {
            name: sum(LikelihoodScorer(in_float32(make()), None, 1).losses(rows)) / sum(map(count_targets, rows))
            for name, make in models.items()
        }
    gain = losses["base"] - losses["trained, in float32"]
    print("| weights | held-out loss | gain kept |\n|---|---|---|")
    for name, loss in losses.items():
        print(f"| {name} | {loss:.4f} | {(losses['base'] - loss) / gain:.0%} |")


if __name__ == "__main__":
    main()
