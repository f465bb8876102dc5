"""Stage kinds without torch, for tests of the orchestration. Each notes what it does in $TOY_HOME/ledger."""

import os
import subprocess
import time
from pathlib import Path
from typing import ClassVar

from burnish.errors import Interrupted, UserError
from burnish.kinds.stage import Input, Product, Result, Stage
from burnish.system.storage import write_text


def log(line):
    with (Path(os.environ["TOY_HOME"]) / "ledger").open("a") as ledger:
        ledger.write(f"{line}\n")


def flag(name):
    return (Path(os.environ["TOY_HOME"]) / name).exists()


class Rows(Stage):
    """Keeps a file's lines, less those that start with #."""

    path: str

    def product(self):
        return Product.files

    def files(self):
        return {("path",): self.path}

    def run(self, context):
        log("rows")
        rows = [line for line in (context.root / self.path).read_text().splitlines() if not line.startswith("#")]
        while flag("hold-rows"):
            time.sleep(0.05)
        if "broken" in rows:
            raise UserError(f"{self.path} row {rows.index('broken') + 1} is broken.")
        write_text(context.out / "files" / "rows.txt", " ".join(rows))
        return Result({"rows": len(rows)})


class Fit(Stage):
    """Takes four steps, and saves its place when interrupted. At step 2 it waits while hold-NAME exists."""

    uses_device: ClassVar[bool] = True
    revision: ClassVar[int] = int(os.environ.get("TOY_REVISION", "1"))

    name: str
    after: str
    beta: float = 0.1

    def product(self):
        return Product.model

    def inputs(self):
        return [Input(("after",), self.after, (Product.files, Product.model))]

    def run(self, context):
        log(self.name)
        given = "".join(file.read_text() for file in sorted(context.path(self.after).glob("*.txt")))
        place = context.scratch / "step"
        step = int(place.read_text()) if place.exists() else 0
        if step:
            log(f"{self.name} resumed at {step}")
        context.watch.start_working()
        with context.watch.deferring():
            try:
                while step < 4:
                    self._hold(step, context)
                    step += 1
                    context.reporter.metrics({"loss": 1 / step}, step)
                    context.reporter.progress(step, 4, f"loss {1 / step:.3f}")
                    if step == 1:
                        write_text(place, "1")
            except Interrupted:
                write_text(place, str(step))
                raise
        if flag(f"fail-{self.name}"):
            raise RuntimeError(
                f"it broke, at https://me:hunter2hunter2@example.invalid with {os.environ.get('TOY_TOKEN')}"
            )
        if flag(f"fill-{self.name}"):
            Path("/dev/full").write_text("weights")
        write_text(context.out / "model" / "weights.txt", f"{given} {self.name}={self.beta}")
        if flag("safetensors"):
            write_text(context.out / "model" / "model.safetensors", f"{given} {self.name}={self.beta}".ljust(2**20))
        return Result({"beta": self.beta}, f"Fitted {self.name}.", "fitted")

    def _hold(self, step, context):
        if step == 2 and flag(f"hold-{self.name}"):
            child = subprocess.Popen(["sleep", "600"])
            log(f"{self.name} holds on {context.device}{os.environ['CUDA_VISIBLE_DEVICES']}")
            while flag(f"hold-{self.name}"):
                context.watch.check()
                time.sleep(0.05)
            child.kill()
        context.watch.check()
