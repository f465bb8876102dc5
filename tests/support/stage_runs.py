"""Run a stage in this process, on tiny models and made-up rows."""

import json
import random
import runpy
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from burnish.core.settings import Resources
from burnish.core.watch import Watch
from burnish.data.store import write_splits
from burnish.data.tokenization.chat import ChatFormat
from burnish.kinds.context import Context, Location
from burnish.kinds.registry import load_kind
from burnish.system.storage import read_json, read_lines

ROOT = Path(__file__).parents[2]
CHAT = ChatFormat(system="Reply in JSON.")
SHORT = {"max_new_tokens": 20}


def make_model(folder):
    runpy.run_path(str(ROOT / "params" / "smoke" / "make_model.py"))["make_model"](folder)


def bfloat16_copy(model, folder):
    """The model as published ones are stored."""
    from transformers import AutoModelForCausalLM

    shutil.copytree(model, folder)
    AutoModelForCausalLM.from_pretrained(model, use_kernels=False).bfloat16().save_pretrained(folder)
    return folder


def turn(role, content):
    return {"role": role, "content": content}


def painting_rows():
    rows = list(read_lines(ROOT / "params" / "smoke" / "requests.jsonl"))
    random.Random(0).shuffle(rows)
    return [{"messages": [turn("user", row["prompt"]), turn("assistant", row["completion"])]} for row in rows]


def painting_pairs():
    """The rejected answer is chatty, by a varying amount, or stops early."""
    pairs = []
    for index, row in enumerate(painting_rows()):
        prompt, chosen = row["messages"]
        rejected = chosen["content"][:-12] if index % 3 == 0 else chosen["content"] + " I want" * (1 + index % 4)
        pairs.append({"prompt": [prompt], "chosen": [chosen], "rejected": [turn("assistant", rejected)]})
    return pairs


def store(folder, **splits):
    write_splits(folder, splits)
    return folder


@dataclass
class Recorder:
    notes: list = field(default_factory=list)
    points: dict = field(default_factory=dict)
    on_step: object = None
    on_progress: object = None
    details: list = field(default_factory=list)

    def note(self, message):
        self.notes.append(message)

    def progress(self, done, total, detail=""):
        self.details.append(detail)
        if self.on_progress:
            self.on_progress(done, total, detail)

    def metrics(self, values, step):
        self.points[step] = dict(values)
        if self.on_step:
            self.on_step(step)

    def said(self, words):
        return any(words in note for note in self.notes)


@dataclass
class Ran:
    out: Path
    metrics: dict
    reporter: Recorder

    def curve(self, name):
        return [point[name] for point in read_json(self.out / "curves.json")]

    @property
    def answers(self):
        return list(read_lines(self.out / "answers.jsonl"))

    @property
    def weights(self):
        return (self.out / "model" / "model.safetensors").read_bytes()


def context(
    folder, *, resources=None, reporter=None, watch=None, chat=CHAT, training_data=None, seed=0, device="cpu", **inputs
):
    for name in ("out", "scratch"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    return Context(
        recipe="test",
        root=folder,
        out=folder / "out",
        scratch=folder / "scratch",
        cache=folder / "cache",
        reporter=reporter or Recorder(),
        inputs={name: Location(path=str(path)) for name, path in inputs.items()},
        training_data={name: Location(path=str(path)) for name, path in (training_data or {}).items()},
        seed=seed,
        chat=chat,
        resources=Resources(**(resources or {})),
        device=device,
        watch=watch or Watch(),
    )


def stage(kind, settings):
    made = load_kind(kind).model_validate({"data": "data", **settings})
    return next(iter(made.parts().values()), made)


def run(kind, settings, folder, **options):
    given = context(folder, **options)
    return Ran(given.out, stage(kind, settings).run(given).metrics, given.reporter)


def reward_file(folder, body, name="rewards.py"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(body)
    return folder / name


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))
