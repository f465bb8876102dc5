"""Run params/sentiment.yaml, and plot each method's reward against its KL divergence.

    python benchmarks/sentiment.py run DATA WORKSPACE [STAGE ...] [--seed 1]    # add results to sentiment.jsonl
    python benchmarks/sentiment.py show                                         # print them, and draw the plot

DATA holds imdb. Without a STAGE, every method runs.
"""

import argparse
import shutil
import subprocess
import sys
from collections import defaultdict
from math import exp
from pathlib import Path
from statistics import fmean

import yaml
from matplotlib import colormaps
from matplotlib.figure import Figure

from burnish import api
from burnish.metrics.measurement import ANSWERS, SCORES, read_measurements
from burnish.metrics.tables import as_change
from burnish.system import markdown
from burnish.system.storage import read_lines, write_lines

RESULTS = Path(__file__).with_suffix(".jsonl")
PLOT = Path(__file__).parents[1] / "docs" / "sentiment.png"
RECIPE = yaml.safe_load((Path(__file__).parents[1] / "params" / "sentiment.yaml").read_text())["stages"]
MODELS = RECIPE["eval"]["models"]
COLOURS = colormaps["tab20"].colors[::2] + colormaps["tab20"].colors[1::2]  # the strong ones first


def run(data, workspace, stages, seed, precision):
    recipe = workspace / "params" / "sentiment.yaml"
    if not recipe.exists():
        subprocess.run([sys.executable, "-m", "burnish", "init", workspace, "--recipe", "sentiment"], check=True)
        shutil.copytree(data / "imdb", workspace / "data" / "imdb")
    settings = {"seed": seed, "resources.precision": precision, "eval.models": ["base", *stages] if stages else MODELS}
    outputs = api.load(recipe).run("eval" if stages else None, settings=settings)

    folder = outputs["eval"].folder
    models = {name: one.scores["test"] for name, one in read_measurements(folder / SCORES, folder / ANSWERS).items()}
    lines = [
        {"model": name, "seed": seed, "gain": scores["positive"].minus(models["base"]["positive"])}
        | {metric: series.summary() for metric, series in scores.items()}
        for name, scores in models.items()
    ]
    latest = {(MODELS.index(line["model"]), line["seed"]): line for line in [*read_lines(RESULTS), *lines]}
    write_lines(RESULTS, [latest[key] for key in sorted(latest)])


def error_bars(summaries):
    return [[one["mean"] - one["low"] for one in summaries], [one["high"] - one["mean"] for one in summaries]]


def show():
    runs = defaultdict(list)
    for line in read_lines(RESULTS):
        runs[line["model"]].append({"total_kl": {"mean": 0, "low": 0, "high": 0}} | line)  # the base model has none
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    rows = []
    for index, (name, lines) in enumerate(runs.items()):
        rewards, divergences = ([line[metric] for line in lines] for metric in ("positive", "total_kl"))
        perplexity = exp(fmean(line["loss"]["mean"] for line in lines))
        axes.errorbar(
            [one["mean"] for one in divergences],
            [one["mean"] for one in rewards],
            error_bars(rewards),
            error_bars(divergences),
            fmt="o" if "generation" in RECIPE.get(name, {}) else "s",
            color="black" if name == "base" else COLOURS[index - 1],
            elinewidth=1,
            label=f"{name} ({perplexity:.0f})",
        )
        positive = ", ".join(f"{one['mean']:.2f}" for one in rewards)
        kl = ", ".join(f"{one['mean']:.2f}" for one in divergences)
        least_gain = min((line["gain"] for line in lines), key=lambda gain: gain["mean"])
        rows.append([name, positive, kl, as_change(least_gain), f"{perplexity:.0f}"])
    axes.set(xlabel="KL divergence from GPT-2, nats a completion", ylabel="probability of a positive tone")
    axes.grid(alpha=0.3)
    figure.legend(title="model (perplexity)", loc="outside right center", frameon=False)
    figure.savefig(PLOT, dpi=110)
    print(markdown.table(("model", "positive", "KL", "gain", "perplexity"), rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("show").set_defaults(command=show)
    running = commands.add_parser("run")
    running.set_defaults(command=run)
    running.add_argument("data", type=Path)
    running.add_argument("workspace", type=Path)
    running.add_argument("stages", nargs="*", metavar="STAGE")
    running.add_argument("--seed", type=int, default=0)
    running.add_argument("--precision", choices=("bfloat16", "float32"), default="bfloat16")
    arguments = vars(parser.parse_args())
    arguments.pop("command")(**arguments)


if __name__ == "__main__":
    main()
