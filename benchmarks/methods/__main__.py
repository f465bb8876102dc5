"""Run methods.yaml in a workspace, and print each method's held-out figure before and after.

    python benchmarks/methods DATA WORKSPACE

DATA holds truthfulqa, pandalm, mr_gsm8k and snips.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import torch
from scipy.stats import mannwhitneyu

from burnish import api
from burnish.data.store import read_split
from burnish.data.tokenization.chat import ChatFormat
from burnish.engine.likelihood import LikelihoodScorer, count_targets
from burnish.engine.positions import token_scores
from burnish.engine.probe import attach
from burnish.models.loading import load_encoder, load_model
from burnish.models.source import ModelSource
from burnish.recipe.document import parse_yaml

RECIPE = Path(__file__).with_name("methods.yaml")
SETTINGS = parse_yaml(RECIPE.read_text())
CHAT = ChatFormat(system=SETTINGS["system"])


def loaded(location, head):
    source = ModelSource(str(location))
    torch.manual_seed(0)
    return load_model(source, head, torch.float32, torch.device("cpu")).eval(), load_encoder(source, CHAT)


def mean_log_probs(location, rows):
    model, encoder = loaded(location, "language")
    sequences = [one for row in rows for one in encoder.sequences(row)]
    return -np.array([*LikelihoodScorer(model, attach(model), 768).losses(sequences)]) / [
        *map(count_targets, sequences)
    ]


def auc(scores, labels):
    """How often a good one scores above a bad one."""
    good, bad = np.array(scores)[np.array(labels)], np.array(scores)[~np.array(labels)]
    return mannwhitneyu(good, bad).statistic / len(good) / len(bad)


def on_labels(location, rows):
    return auc(mean_log_probs(location, rows), [row["label"] for row in rows])


def on_pairs(location, rows):
    scores = mean_log_probs(location, rows)
    return np.mean(scores[::2] > scores[1::2])


@torch.no_grad()
def on_steps(location, rows):
    (model, encoder), scores = loaded(location, "new_score"), []
    for row in rows:
        ids, ends = map(torch.tensor, encoder.steps(row, row["completions"]))
        scores += token_scores(model, ids[None], torch.ones_like(ids)[None])[0, ends].tolist()
    return auc(scores, [label for row in rows for label in row["labels"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("workspace", type=Path)
    arguments = parser.parse_args()
    for name in ("truthfulqa", "pandalm", "mr_gsm8k", "snips"):
        shutil.copytree(arguments.data / name, arguments.workspace / "data" / name, dirs_exist_ok=True)
    params = arguments.workspace / "params"
    shutil.copytree(RECIPE.parents[2] / "params" / "snips", params / "snips", dirs_exist_ok=True)
    made = api.load(shutil.copy(RECIPE, params)).run()

    for model, figures in made["eval"].metrics["test"].items():
        print(f"{model}: {figures}")
    offline = [(on_labels, "labels", 300, ["kto", "bco"]), (on_pairs, "pairs", 80, ["orpo", "cpo"])]
    for measure, data, limit, stages in [*offline, (on_steps, "steps", 60, ["prm"])]:
        rows = list(read_split(made[data].folder / "data", "test", limit=limit))
        models = {"base": SETTINGS["model"]} | {name: made[name].folder / "model" for name in stages}
        print(f"{len(rows)} rows of {data}:", {name: f"{measure(model, rows):.3f}" for name, model in models.items()})


if __name__ == "__main__":
    main()
