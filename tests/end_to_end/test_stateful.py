"""Play random sequences of what a team does, and hold burnish to a model of the project after every step.

    BURNISH_TEST_STEPS=500 BURNISH_TEST_SEED=1 pytest -s tests/end_to_end/test_stateful.py

The steps are played in sequences of up to 25, each a test with a seed of its own, from a project with one champion.
The model sees only what a user sees: the commands' output, out/ and receipt.json.
"""

import hashlib
import json
import os
import shutil
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil
import pytest
from hypothesis import HealthCheck, Phase, assume, seed, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from hypothesis.strategies._internal.featureflags import FeatureFlags
from workspaces import Shell, wait_until

STEPS, SEED = int(os.environ.get("BURNISH_TEST_STEPS", "12")), int(os.environ.get("BURNISH_TEST_SEED", "0"))
SEQUENCES = {SEED + number: min(25, STEPS - start) for number, start in enumerate(range(0, STEPS, 25))}

RECIPE = """\
model: base-model
stages:
  rows:    {kind: command, cmd: sh rows.sh, deps: [data/rows.txt]}
  sft:     {kind: toy-fit, name: sft, after: rows, beta: BETA}
  eval:    {kind: toy-eval, models: [sft]}
  release: {kind: promote, evaluation: eval}
  ship:    {kind: command, cmd: python ship.py, reads: [release]}
"""
SHIP = """\
import json, os, pathlib, shutil
receipt = json.loads(pathlib.Path(os.environ["BURNISH_IN_RELEASE"]).read_text())
for target in (os.environ["BURNISH_OUT"], "../production"):
    shutil.copyfile(receipt["path"] + "/weights.txt", target + "/weights.txt")
"""
# A toy model is right on this share of the rows. Any two of these differ significantly.
BETAS = st.sampled_from([0.4, 0.2, 0.5, 0.3, 0.6, 0.7, 0.8, 0.9])
POSITIONS = st.integers(0, 99)  # in a list that only the play so far decides
WORDS = st.sampled_from(["a", "b", "c"])
USERS_FOLDERS = ["", "data/", "out/", "out/toy/", "out/toy/sft/", "out/toy/.tries/", "out/.past/", "champions/"]
# When to kill a run: at a line of its output, or in the middle of a promotion.
RECORDING = "the first change of the champion's record"
MOMENTS = ["sft: started", "sft: done", "release: started", RECORDING, "release: done", "ship: started"]


@dataclass(frozen=True)
class Inputs:
    """All that decides the outputs, and what a run from scratch makes of it."""

    beta: float = 0.3
    script: str = "a"
    data: str = "a"

    def code(self):
        script = f'printf "{self.script}%s" "$(cat data/rows.txt)" > "$BURNISH_OUT/rows.txt"\n'
        return {"params/toy.yaml": RECIPE.replace("BETA", str(self.beta)), "rows.sh": script}

    def files(self):
        return self.code() | {"data/rows.txt": self.data, "ship.py": SHIP}

    @property
    def rows(self):
        return self.script + self.data

    @property
    def weights(self):
        return f"{self.rows} sft={self.beta}"


def accuracy(weights):
    return float(weights.rpartition("=")[2])


def listing(folder):
    """Return each file's size and time. A clone links git's objects, so those are left out."""
    files = (file for file in folder.rglob("*") if file.is_file() and ".git" not in file.parts)
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in files}


class Team(RuleBasedStateMachine):
    def __init__(self, first, home):
        super().__init__()
        self.first, self.home = first, home
        self.shell = None

    @initialize(draw=st.integers())
    def start_unless_trivial(self, draw):
        assume(draw)  # Hypothesis's first sequence is all zeros, whatever the seed
        self.start()

    def start(self):
        shutil.rmtree(self.home, ignore_errors=True)
        shutil.copytree(self.first.home, self.home, symlinks=True)
        self.shell, self.started = Shell(self.home / "workspace", self.first.env), time.monotonic()
        self.shell("dvc", "remote", "modify", "store", "url", str(self.home / "remote"))
        self.inputs = Inputs()
        self.champion, self.rejected = self.inputs.weights, set()
        self.may_become = set()  # what the last step may have made the champion, where a kill leaves that open
        self.versions = {1: self.champion}
        self.runs = {1: self.inputs}  # by their number in this workspace's history
        self.has_cleaned = self.must_be_fresh = False
        self.own_files, self.stashed, self.left_behind = {}, [], {}
        self.places = 0

    def teardown(self):
        if self.shell:
            self.kill_all()

    # What a user does.

    @rule(change=st.fixed_dictionaries({}, optional={"script": WORDS, "data": WORDS}), beta=BETAS)
    def edit(self, change, beta):
        self.log("edit", change or beta)
        self.inputs = replace(self.inputs, **(change or {"beta": beta}))
        for path, text in self.inputs.files().items():
            self.shell.write(path, text)

    @rule(folder=st.sampled_from(USERS_FOLDERS))
    def write_and_stash_files_of_ones_own(self, folder):
        self.log("write into", folder or ".", "and stash data")
        name = f"mine-{len(self.own_files)}.txt"
        self.own_files[folder + name] = name
        self.shell.write(folder + name, name)
        # With the very bytes of an output, which `clean` will come to free.
        self.shell.write(data := f"stash/{name}", self.inputs.weights)
        self.shell("dvc", "add", "--quiet", data)
        self.shell("git", "stash", "--include-untracked", "--", "stash")
        shutil.rmtree(self.shell.root / "stash", ignore_errors=True)
        self.stashed.append(self.inputs.weights)

    @rule(beta=st.none() | BETAS)
    def run(self, beta):
        self.burnish("run", *self.setting(beta))
        self.has_finished()

    @rule(beta=BETAS)
    def run_plain_dvc(self, beta):
        self.edit({}, beta)
        self.log("dvc repro")
        self.shell("dvc", "repro")
        self.has_finished()

    @rule(beta=BETAS)
    def run_and_fail(self, beta):
        (flag := self.home / "fail-sft").touch()
        status, said = self.burnish("run", *self.setting(beta), statuses=(0, 1))
        flag.unlink()
        if status:
            assert "it broke" in said, said
            self.note_runs(self.inputs)
        else:  # sft came from a cache
            self.has_finished()

    @rule(beta=BETAS, moment=st.sampled_from(MOMENTS), kills_all=st.booleans(), runs_again=st.booleans())
    def run_and_kill(self, beta, moment, kills_all, runs_again):
        """Kill the flow alone, or every process as a power cut does."""
        arguments, record = ["run", *self.setting(beta)], self.champion_record()
        self.log("burnish", *arguments, "and kill", "all" if kills_all else "the flow", "at", moment)
        (output := self.home / "output").write_text("")
        flow = self.shell.start("sh", "-c", 'exec burnish "$@" > ../output 2>&1', "sh", *arguments)

        def has_come():
            return self.champion_record() != record if moment == RECORDING else moment in output.read_text()

        while not has_come() and flow.poll() is None:
            time.sleep(0.01)  # a warm stage takes less than `wait_until` sleeps
        flow.kill()
        if kills_all:
            wait_until(self.kill_all)
        flow.communicate()
        assert flow.returncode in (0, -signal.SIGKILL), output.read_text()
        wait_until(lambda: not self.shell.processes(), 900)
        self.note_runs(self.inputs)
        if self.passes_the_gate():
            self.may_become = {self.inputs.weights}
        if runs_again:  # before `status` has had a chance to tidy up
            self.run(None)

    @rule(beta=BETAS)
    def try_a_variant(self, beta):
        self.burnish("run", "--try", "--set", f"sft.beta={beta}")
        self.note_runs(replace(self.inputs, beta=beta))

    @precondition(lambda self: self.runs)
    @rule(position=POSITIONS, sets_aside=st.booleans())
    def restore(self, position, sets_aside):
        number, before = sorted(self.runs)[position % len(self.runs)], self.inputs.code()
        status, said = self.burnish("restore", str(number), *["--set-aside"] * sets_aside, statuses=(0, 2))
        if status:
            is_gone = self.has_cleaned and "cannot be restored" in said
            assert is_gone or (not sets_aside and "not committed" in said), said
            return
        self.inputs = replace(self.runs[number], data=self.inputs.data)
        for path, text in before.items():
            if text not in (self.inputs.code()[path], self.shell("git", "show", f"HEAD:{path}")):
                asides = [file for file in self.shell.root.glob(f"{path}.aside-*") if file.read_text() == text]
                assert asides, f"the uncommitted {path} is lost"
                self.own_files[str(asides[0].relative_to(self.shell.root))] = text

    @precondition(lambda self: len(self.versions) > 1)
    @rule(position=POSITIONS)
    def roll_back(self, position):
        others = sorted(number for number, weights in self.versions.items() if weights != self.champion)
        self.burnish("rollback", "--to", str(number := others[position % len(others)]))
        self.rejected = (self.rejected | {self.champion}) - {self.versions[number]}
        self.champion = self.versions[number]

    @rule(keep=st.integers(1, 2))
    def clean(self, keep):
        self.burnish("clean", "--keep", str(keep), "--yes")
        self.has_cleaned = True

    @rule()
    def commit(self):
        self.log("git commit")
        self.shell("git", "add", ".")
        self.shell("git", "commit", "--quiet", "--allow-empty", "-m", "Work")

    @rule()
    def go_on_in_a_clone(self):
        self.commit()
        self.log("dvc push, git clone")
        self.shell("dvc", "push")
        self.shell("git", "clone", "--quiet", ".", str(place := self.new_place()))
        self.go_to(place)
        for name, value in (("name", "a"), ("email", "a@example.invalid")):
            self.shell("git", "config", f"user.{name}", value)
        self.own_files = {path: text for path, text in self.own_files.items() if not path.startswith("out/")}
        self.runs, self.stashed, self.has_cleaned = {}, [], False

    @rule(command=st.sampled_from(["mv", "cp -a"]))
    def move(self, command):
        self.log(command)
        self.shell(*command.split(), str(self.shell.root), str(place := self.new_place()))
        self.go_to(place)

    # What must hold after every step.

    @invariant()
    def everything_holds(self):
        self.the_champion_passed_the_gate_and_can_be_loaded()
        self.the_receipt_leads_to_the_champion()
        self.fresh_means_equal_to_a_run_from_scratch()
        self.the_receipt_leads_to_the_champion()  # `status` may have brought one back
        self.no_file_of_the_users_is_lost()

    def the_champion_passed_the_gate_and_can_be_loaded(self):
        shutil.rmtree(folder := self.home / "exported", ignore_errors=True)
        self.burnish("export", "champion", str(folder), is_step=False)
        found = (folder / "weights.txt").read_text()
        assert found in {self.champion, *self.may_become}
        self.champion, self.may_become = found, set()

    def the_receipt_leads_to_the_champion(self):
        # DVC deletes it while the gate runs, and a clone has none before its first run.
        if (self.shell.root / "out/toy/release/receipt.json").exists():
            receipt = self.read_json("release/receipt.json")
            assert self.shell.read(f"{receipt['path']}/weights.txt") == self.champion
            assert self.versions.setdefault(receipt["version"], self.champion) == self.champion

    def fresh_means_equal_to_a_run_from_scratch(self):
        fresh, inputs, read = self.fresh(), self.inputs, self.shell.read
        if self.must_be_fresh:
            assert fresh == ["rows", "sft", "eval", "release", "ship"]
            self.must_be_fresh = False
        if "rows" in fresh:
            assert read("out/toy/rows/files/rows.txt") == inputs.rows
        if "sft" in fresh:
            assert read("out/toy/sft/model/weights.txt") == inputs.weights
        if "eval" in fresh:
            assert self.read_json("eval/metrics.json")["test"]["sft"]["accuracy"]["mean"] == pytest.approx(inputs.beta)
        if "release" in fresh:
            assert not self.passes_the_gate()
            assert (self.read_json("release/receipt.json")["outcome"] == "refused") == (inputs.weights != self.champion)
        if "ship" in fresh:
            assert read("out/toy/ship/files/weights.txt") == read("../production/weights.txt") == self.champion

    def no_file_of_the_users_is_lost(self):
        for path, text in (self.inputs.files() | self.own_files).items():
            assert self.shell.read(path) == text, path
        for text in self.stashed:
            md5 = hashlib.md5(text.encode()).hexdigest()
            assert self.shell.read(f".dvc/cache/files/md5/{md5[:2]}/{md5[2:]}") == text
        for folder, files in self.left_behind.items():
            assert listing(folder) == files, f"{folder} was written to after it was left"

    # The model.

    def passes_the_gate(self):
        return self.inputs.weights not in self.rejected and self.inputs.beta > accuracy(self.champion)

    def has_finished(self):
        self.note_runs(self.inputs)
        if self.passes_the_gate():
            self.champion = self.inputs.weights
        self.must_be_fresh = True

    def setting(self, beta):
        if beta is None:
            return []
        self.inputs = replace(self.inputs, beta=beta)
        return ["--set", f"sft.beta={beta}"]

    def note_runs(self, inputs):
        for run in json.loads(self.burnish("history", "--json", is_step=False)[1]):
            self.runs.setdefault(run["run"], inputs)

    # The workspace.

    def log(self, *words):
        print(f"{time.monotonic() - self.started:5.0f} s ", *words, flush=True)

    def burnish(self, *arguments, statuses=(0,), is_step=True):
        if is_step:
            self.log("burnish", *arguments)
        said = self.shell.finish(process := self.shell.start("burnish", *arguments), status=None)
        assert process.returncode in statuses, f"burnish {' '.join(arguments)}: {said}"
        return process.returncode, said

    def fresh(self):
        return [name for name, one in self.shell.status().items() if one["state"] == "fresh"]

    def read_json(self, output):
        return json.loads(self.shell.read(f"out/toy/{output}"))

    def champion_record(self):
        return (self.shell.root / "champions/toy.json").read_bytes()

    def kill_all(self):
        """Return whether none was left."""
        for process in (left := self.shell.processes()):
            with suppress(psutil.Error):
                process.kill()
        return not left

    def new_place(self):
        self.places += 1
        return self.home / f"place {self.places}"

    def go_to(self, place):
        self.left_behind[self.shell.root] = listing(self.shell.root)
        self.shell = Shell(place, self.shell.env)


@pytest.fixture(scope="module")
def first(tmp_path_factory, empty_workspace, warm_env):
    """A committed project with a remote, whose first run has made version 1 the champion."""
    shell = Shell(shutil.copytree(empty_workspace, tmp_path_factory.mktemp("first") / "workspace"), warm_env)
    for path, text in (Inputs().files() | {"base-model/config.json": "{}"}).items():
        shell.write(path, text)
    (shell.home / "safetensors").touch()
    (shell.home / "production").mkdir()
    shell("dvc", "remote", "add", "--default", "store", str(shell.home / "remote"))
    shell("burnish", "run")
    shell.commit()
    return shell


@pytest.mark.slow
def test_a_tour_of_every_action(first, tmp_path):
    """A short random sequence leaves most actions out."""
    world = Team(first, tmp_path / "home")
    world.start()
    try:
        for action, *arguments in [
            (world.run_and_kill, 0.7, RECORDING, True, True),
            (world.edit, {"script": "b"}, None),
            (world.write_and_stash_files_of_ones_own, "out/toy/.tries/"),
            (world.try_a_variant, 0.9),
            (world.run_and_fail, 0.2),
            (world.move, "cp -a"),
            (world.run_plain_dvc, 0.2),
            (world.clean, 1),
            (world.restore, 2, True),
            (world.roll_back, 0),
            (world.go_on_in_a_clone,),
            (world.run, None),
        ]:
            action(*arguments)
            world.everything_holds()
    finally:
        world.teardown()


@pytest.mark.slow
@pytest.mark.parametrize("number", SEQUENCES)
def test_a_team_can_trust_the_champion(first, tmp_path, monkeypatch, number):
    # Hypothesis also draws constants from whichever of our modules are imported, and a seed would not replay.
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    # It turns a random share of the rules off, which suits many cheap sequences. Some of ours would be 25 commits.
    monkeypatch.setattr(FeatureFlags, "is_enabled", lambda self, name: True)
    # Shrinking would replay the sequence hundreds of times. The log shows the steps that led to a failure.
    once = settings(
        max_examples=1,
        stateful_step_count=SEQUENCES[number] + 1,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(number)(lambda: Team(first, tmp_path / "home")), settings=once)
