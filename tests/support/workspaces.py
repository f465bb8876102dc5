"""Drive burnish and DVC from outside, as a user does."""

import json
import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

CHAIN = """\
model: base-model
stages:
  rows: {kind: toy-rows, path: data/rows.txt}
  sft:  {kind: toy-fit, name: sft, after: rows}
  dpo:  {kind: toy-fit, name: dpo, after: sft, beta: 0.1}  # the one to tune
  grpo: {kind: toy-fit, name: grpo, after: dpo}
"""
SHORT_CHAIN = "".join(CHAIN.splitlines(keepends=True)[:4])
# Without its capabilities, root obeys a file's mode like anyone else.
UNPRIVILEGED = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") if os.geteuid() == 0 else ()


def wait_until(condition, seconds=180, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return result


def has_reflinks(folder):
    """Return whether files there can share blocks. Nothing is hard-linked then, and `stat` shows no sharing."""
    from dvc_objects.fs.system import reflink

    (probe := folder / "probe").write_text("probe")
    try:
        reflink(probe, folder / "reflink")
    except OSError:
        return False
    return True


def weights_on_disk(root, size):
    """Return one path for each distinct file of `size` bytes under `root`, however many hard links it has."""
    files = [file for file in root.rglob("*") if file.is_file() and file.stat().st_size == size]
    return list({file.stat().st_ino: file for file in files}.values())


@dataclass
class Shell:
    root: Path
    env: dict = field(default_factory=dict)
    _seen: int = 0

    @property
    def home(self):
        """Beside the workspace: the ledger, and the flags that steer the toy kinds."""
        return self.root.parent

    def start(self, *command, **env):
        environment = {**os.environ, "TOY_HOME": str(self.home), **self.env, **env}
        environment = {name: value for name, value in environment.items() if value is not None}
        pipe = subprocess.PIPE
        return subprocess.Popen(
            command,
            cwd=self.root,
            env=environment,
            stdout=pipe,
            stderr=pipe,
            text=True,
            start_new_session=True,
        )

    def __call__(self, *command, status=0, **env):
        return self.finish(self.start(*command, **env), status)

    def finish(self, process, status=0):
        out, err = process.communicate(timeout=900)
        assert status is None or process.returncode == status, out + err
        assert "Traceback" not in out + err, out + err
        return out + err

    def status(self, *recipe, **env):
        process = self.start("burnish", "status", *recipe, "--json", **env)
        out, err = process.communicate()
        assert process.returncode == 0, err
        return json.loads(out)

    def stale(self, *recipe, **env):
        return [name for name, one in self.status(*recipe, **env).items() if one["state"] != "fresh"]

    def dvc_stale(self):
        return list(json.loads(self("dvc", "status", "--json")))

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def read(self, path):
        return (self.root / path).read_text()

    def edit(self, path, old, new):
        assert old in self.read(path)
        self.write(path, self.read(path).replace(old, new))

    def commit(self):
        for name, value in (("name", "a"), ("email", "a@example.invalid")):
            self("git", "config", f"user.{name}", value)
        self("git", "add", ".")
        self("git", "commit", "--quiet", "-m", "Work")

    def ledger(self):
        return (self.home / "ledger").read_text().splitlines() if (self.home / "ledger").exists() else []

    def ran(self):
        """What the toy kinds have done since the last call."""
        lines, seen = self.ledger(), self._seen
        self._seen = len(lines)
        return lines[seen:]

    def hold(self, name, *command, **env):
        """Start a command, and wait until the stage is in the middle of its work."""
        (self.home / f"hold-{name}").touch()
        process = self.start(*command, **env)
        wait_until(
            lambda: (
                process.poll() is not None
                or any(line.startswith(f"{name} holds") for line in self.ledger()[self._seen :])
            )
        )
        assert process.poll() is None, process.communicate()
        self.ran()
        return process

    def release(self, name):
        (self.home / f"hold-{name}").unlink()

    def processes(self, *words):
        """Those that this shell's commands started."""
        found = []
        for one in psutil.process_iter():
            with suppress(psutil.Error):
                if one.environ().get("TOY_HOME") == str(self.home) and set(words) <= set(one.cmdline()):
                    found.append(one)
        return found

    def mlflow(self):
        from mlflow import MlflowClient

        uri = f"sqlite:///{self.root}/.burnish/mlflow/mlflow.db"
        return MlflowClient(uri, uri)

    def runs(self, name=None, client=None):
        client = client or self.mlflow()
        experiments = [one.experiment_id for one in client.search_experiments()]
        runs = client.search_runs(experiments, order_by=["start_time ASC"])
        return [run for run in runs if name in (None, run.info.run_name)]
