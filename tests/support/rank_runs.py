"""A workspace with one real training stage, which a test can hold at a step while it harms a rank."""

import shutil
import time

from stage_runs import ROOT
from workspaces import wait_until

RECIPE = """\
model: tiny
system: Reply in JSON.
plugins: [holding.py]
resources: RESOURCES
stages:
  data: {kind: prepare, sources: [{path: rows.jsonl}]}
  sft:
    kind: sft
    data: data
    batch_size: 7
    callbacks: [holding]
    validation: {every: 2, limit: 4}
    trainer: {optim: sgd, learning_rate: 0.5, max_steps: 6}
"""
PLUGIN = """
import os, sys, time
from pathlib import Path

from burnish import plugins


@plugins.callback
def holding():
    from transformers import TrainerCallback

    home, rank = Path(os.environ["TOY_HOME"]), sys.argv[-1]

    class Holding(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.is_world_process_zero:
                with (home / "ledger").open("a") as ledger:
                    print("step", state.global_step, file=ledger)
            if rank == "rank-1" and (home / "fail").exists():
                raise ValueError("the second rank's own trouble")
            while state.global_step == 4 and (home / "hold-sft").exists():
                (home / f"{rank}.pid").write_text(str(os.getpid()))
                time.sleep(0.1)

    return Holding()
"""


def furnish(shell, tiny, resources):
    shutil.copytree(tiny, shell.root / "tiny", dirs_exist_ok=True)
    shutil.copy(ROOT / "params" / "smoke" / "requests.jsonl", shell.root / "rows.jsonl")
    shell.write("holding.py", PLUGIN)
    shell.write("params/toy.yaml", RECIPE.replace("RESOURCES", resources))


def held(shell, *command):
    """The running command, and the second rank's process id, at the end of step 4."""
    (shell.home / "hold-sft").touch()
    process, file = shell.start(*command), shell.home / "rank-1.pid"
    wait_until(lambda: process.poll() is not None or (file.exists() and file.read_text()), 400)
    assert process.poll() is None, process.communicate()
    return process, int(wait_until(file.read_text))


def release_once_stopping(shell):
    wait_until(lambda: "Stopping" in shell.read(".burnish/logs/toy/sft.log"))
    # The word has yet to reach the ranks, and a step takes less time than that.
    time.sleep(3)
    shell.release("sft")


def steps(shell):
    """Those made since the last call."""
    return [int(line.split()[1]) for line in shell.ran()]
