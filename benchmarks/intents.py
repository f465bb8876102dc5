"""Go from a few labelled SNIPS requests to a teacher, and from that teacher to a student, as a user would.

    python benchmarks/intents.py teacher DATA FOLDER    # 50 labelled rows for each intent, at default settings
    python benchmarks/intents.py student DATA FOLDER    # docs/guides/replace-an-api.md, with that teacher served
    python benchmarks/intents.py noise DATA FOLDER      # how many planted wrong labels the report's list finds

DATA holds snips. Each model is scored on the 700 published validation requests.
"""

import argparse
import csv
import json
import random
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import yaml

from burnish.evaluation.label_checks import training_suspects
from burnish.metrics.intervals import estimate
from burnish.metrics.tables import with_interval
from burnish.system.servers import free_port

ROOT = Path(__file__).parents[1]
BURNISH = [sys.executable, "-m", "burnish"]
LABELLED, UNLABELLED = 50, 100  # rows for each intent


def requests(data, pattern):
    """Return each intent's distinct requests, in a seeded order."""
    read = runpy.run_path(str(ROOT / "params" / "snips" / "convert.py"))["rows"]
    by_intent = {}
    for file in sorted((data / "snips").glob(pattern)):
        rows = list(read(file))
        random.Random(0).shuffle(rows)
        by_intent[rows[0]["intent"]] = [row["prompt"] for row in rows]
    return by_intent


def rows_of(data, part, start=0, end=None):
    """Return (text, intent) pairs. No training request is also a validation request."""
    by_intent = requests(data, "validate_*.json")
    if part == "train":
        held_out = {text.lower() for texts in by_intent.values() for text in texts}
        by_intent = requests(data, "train_*_full.json")
        by_intent = {
            name: [text for text in texts if text.lower() not in held_out] for name, texts in by_intent.items()
        }
    return [(text, intent) for intent, texts in by_intent.items() for text in texts[start:end]]


def write_csv(file, header, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows([header, *rows])


def burnish(folder, *words):
    started = time.monotonic()
    subprocess.run([*BURNISH, *map(str, words)], cwd=folder, check=True)
    print(f"burnish {words[0]} took {time.monotonic() - started:.0f} s", flush=True)


def score(name, file):
    with file.open(encoding="utf-8-sig", newline="") as table:
        rows = list(csv.DictReader(table))
    accuracy = estimate([row["prediction"] == row["intent"] for row in rows], range(len(rows)))
    outside = sum(row["prediction"] not in {other["intent"] for other in rows} for row in rows)
    print(f"{name}: accuracy {with_interval(accuracy)} on {len(rows)} rows, {outside} outside the labels", flush=True)


def teacher(data, folder):
    write_csv(folder / "intents.csv", ("text", "intent"), rows_of(data, "train", 0, LABELLED))
    write_csv(folder / "gold.csv", ("text", "intent"), rows_of(data, "validate"))
    columns = ["--column", "prompt=text", "--column", "completion=intent"]
    burnish(folder, "init", "teacher", "--data", "intents.csv", *columns)
    burnish(folder / "teacher", "run")
    burnish(folder / "teacher", "predict", "champion", "../gold.csv", "--out", "../teacher.csv")
    score("teacher", folder / "teacher.csv")


def student(data, folder):
    workspace, port = folder / "router", free_port(8000)
    if not workspace.exists():
        burnish(folder, "init", "router")
    rows = rows_of(data, "train", LABELLED, LABELLED + UNLABELLED)
    write_csv(workspace / "data" / "requests.csv", ("text",), [(text,) for text, _ in rows])
    write_csv(workspace / "data" / "new.csv", ("text", "intent"), rows_of(data, "validate"))
    page = (ROOT / "docs" / "guides" / "replace-an-api.md").read_text()
    recipe = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    # This teacher is fine-tuned, so it needs no instructions.
    recipe["stages"]["labelled"]["model"] = {"endpoint": f"http://127.0.0.1:{port}/v1", "name": "champion"}
    recipe["stages"]["labelled"]["generation"]["choices"] = sorted({intent for _, intent in rows})
    (workspace / "params" / "router.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    burnish(workspace, "default", "router")
    serve = [*BURNISH, "serve", "champion", "--port", str(port)]
    with subprocess.Popen(serve, cwd=folder / "teacher", stdout=subprocess.PIPE, text=True) as server:
        try:
            print(server.stdout.readline())
            burnish(workspace, "check")
            burnish(workspace, "run")
        finally:
            server.terminate()
    score("student", workspace / "out" / "router" / "routed" / "files" / "predictions.csv")
    burnish(workspace, "predict", "small", "data/new.csv", "--out", "../gguf.csv")
    score("student as GGUF", folder / "gguf.csv")


def noise(data, _folder):
    texts, labels = map(list, zip(*rows_of(data, "train", 0, LABELLED), strict=True))
    chance = random.Random(0)
    planted = chance.sample(range(len(texts)), 20)
    for index in planted:
        labels[index] = chance.choice(sorted(set(labels) - {labels[index]}))
    listed = [row["prompt"] for row in training_suspects(texts, labels)["rows"]]
    print(
        json.dumps({"planted": len(planted), "listed": len(listed), "found": sum(texts[i] in listed for i in planted)})
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("teacher", "student", "noise"))
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    {"teacher": teacher, "student": student, "noise": noise}[arguments.step](
        arguments.data, arguments.folder.absolute()
    )
