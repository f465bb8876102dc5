"""Find the fastest peer that gives the right gradient, and then time it and burnish in turn."""

import platform
import sys
from dataclasses import asdict, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import fresh
import peers
import torch
from arithmetic import step_arithmetic
from meter import Options, Task, gradient_error
from workloads import Workload

from burnish.system.storage import digest, read_json, write_json
from tasks import say

# A peer whose gradient is further than this from the exact one computes something else. The second is for bfloat16.
MOST_ERROR = {"cpu": 1e-3, "cuda": 0.3}
HAS_LIGER = bool(find_spec("liger_kernel"))
# No further pair of runs is started for a workload whose pairs have taken this many seconds.
ENOUGH_SECONDS = 45


def hardware_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


class Race:
    """One workload's runs. The exact gradient and the trials are kept in `work`."""

    def __init__(self, task: Task, workload: Workload, work: Path) -> None:
        self.task, self.workload, self.work = task, workload, work
        key = digest(asdict(task), version("trl"), version("torch"))[:16]
        self.exact = work / f"exact-{key}.safetensors"
        self.trials_file = work / f"trials-{key}-{digest(hardware_name(task.device))[:8]}.json"
        self.trials: dict[Options, dict] = {}

    def compute_exact_gradient(self) -> None:
        if self.task.kind != "evaluate" and not self.exact.exists():
            say("  the exact gradient")
            fresh.run(self.task.first_timed_step(), Options(1, exact=True), self.exact)

    def run(self, options: Options | None, checks_gradient: bool = True) -> dict:
        """Run a peer, or without options burnish."""
        file = self.work / "gradient.safetensors" if checks_gradient and self.task.kind != "evaluate" else None
        if options and options.peer in peers.PEERS:
            figures = peers.run(self.task, options, file, self.work)
        else:
            figures = fresh.run(self.task, options, file)
        if file:
            figures["gradient_error"] = gradient_error(file, self.exact)
            file.unlink()
        return figures

    def trial(self, options: Options) -> float:
        """Return the seconds that a peer takes, or infinity if it runs out of memory or its gradient is wrong."""
        kept = read_json(self.trials_file) if self.trials_file.exists() else {}
        if str(options) not in kept:
            try:
                kept[str(options)] = self.run(options)
                say(f"  trial of {options}: {kept[str(options)]['seconds']:.2f} s")
            except torch.OutOfMemoryError:
                kept[str(options)] = {"seconds": None}
                say(f"  trial of {options}: out of memory")
            write_json(self.trials_file, kept)
        figures = self.trials[options] = kept[str(options)]
        is_right = figures["seconds"] and figures.get("gradient_error", 0) <= MOST_ERROR[self.task.device]
        return figures["seconds"] if is_right else float("inf")

    def climb(self, options: Options, most: int, least: int = 1) -> Options:
        """Double or halve the micro-batch for as long as that helps."""
        while True:
            seconds = self.trial(options)
            if self.trials[options]["seconds"] is None and options.micro_batch > least:  # out of memory
                options = replace(options, micro_batch=options.micro_batch // 2)
                continue
            sizes = (size for size in (2 * options.micro_batch, options.micro_batch // 2) if least <= size <= most)
            near = (replace(options, micro_batch=size) for size in sizes)
            if (faster := next((one for one in near if self.trial(one) < seconds), None)) is None:
                return options
            options = faster

    def fastest_peer(self) -> Options:
        task = self.task
        if self.workload.rival:
            return self.climb(Options(task.batch_size, self.workload.rival), task.batch_size)
        library = "Transformers" if task.kind == "evaluate" else "TRL"
        self.trial(Options(self.workload.most_padded or task.examples, library, as_shipped=True))
        best = self._best_on_cpu(library) if task.device == "cpu" else self._best_on_gpu(library)
        if task.kind == "sft" and not task.dataset:  # TRL has no padding-free pass for images
            self.climb(replace(best, micro_batch=max(2, best.micro_batch), padding_free=True), task.examples, least=2)
        if task.kind == "evaluate":
            self.trial(replace(best, micro_batch=task.examples, continuous_batching=True))
        for peer in peers.able_to_run(task):
            self.trial(Options(best.micro_batch, peer))
        fastest = min(self.trials, key=self.trial)
        assert self.trial(fastest) < float("inf"), "no peer gave the right gradient"
        return fastest

    def _best_on_cpu(self, library: str) -> Options:
        task = self.task
        # A pair of long rows fills a CPU's matrix products, so a second adds only padding.
        most = 1 if self.workload.most_padded else task.examples
        best = self.climb(Options(min(most, {"grpo": 8, "evaluate": 32}.get(task.kind, 2)), library), most)
        # It takes no recurrent layers. On a GPU it would turn the weights that GRPO trains into bfloat16 for good.
        if task.kind == "grpo" and not self.workload.design:
            self.trial(replace(best, continuous_batching=True))
        return best

    def _best_on_gpu(self, library: str) -> Options:
        task = self.task
        only_trains = not task.dataset and not (task.max_new_tokens and task.samples)
        has_liger = HAS_LIGER and task.kind != "evaluate" and not task.dataset
        first = Options(task.examples, library, flash_attention=only_trains, liger=has_liger)
        if first.liger:  # so that no trial waits for Triton to compile its kernels
            self.run(replace(first, micro_batch=self.workload.most_padded or task.examples), checks_gradient=False)
        best = self.climb(first, task.examples)
        self.trial(replace(best, liger=False))
        self.trial(replace(best, flash_attention=False))
        return best

    def result(self, runs: int) -> dict:
        self.compute_exact_gradient()
        best = self.fastest_peer()
        ours, theirs = [], []
        while len(ours) < runs and sum(run["seconds"] for run in ours + theirs) < ENOUGH_SECONDS:
            # Each goes first in turn, since a shared machine's speed drifts.
            sides = [(ours, None), (theirs, best)]
            for side, options in reversed(sides) if len(ours) % 2 else sides:
                side.append(self.run(options, checks_gradient=side is ours and not ours))
            say(f"  burnish {ours[-1]['seconds']:.1f} s, {best.peer} {theirs[-1]['seconds']:.1f} s")
        assert ours[0].get("gradient_error", 0) <= MOST_ERROR[self.task.device], "burnish's gradient is wrong"
        pairs = list(zip(ours, theirs, strict=True))
        shipped = next((run for options, run in self.trials.items() if options.as_shipped), {})
        result = {
            "speedup": median(b["seconds"] / a["seconds"] for a, b in pairs),
            "speedup_over_shipped": shipped.get("seconds") and shipped["seconds"] / median(a["seconds"] for a in ours),
            "memory_ratio": median(a["memory"] / b["memory"] for a, b in pairs),
            "gradient_error": ours[0].get("gradient_error"),
            "plain_gradient_error": shipped.get("gradient_error"),
            "fastest_peer": str(best),
        }
        for name, side in (("burnish", ours), ("peer", theirs)):
            result[f"{name}_seconds"] = [round(run["seconds"], 2) for run in side]
            if self.task.has_weights:
                result[f"{name}_start_up"] = round(median(run["start_up"] for run in side), 2)
            result[f"{name}_gigabytes"] = round(median(run["memory"] for run in side) / 2**30, 2)
        trials = {
            str(options): {name: run[name] for name in ("seconds", "gradient_error") if name in run}
            for options, run in self.trials.items()
        }
        return result | self._details(ours, theirs) | {"trials": trials}

    def _details(self, ours: list[dict], theirs: list[dict]) -> dict:
        task = self.task
        if task.kind == "evaluate":
            answers = zip(ours[0]["answers"], theirs[0]["answers"], strict=True)
            return {"answers_that_differ": sum(a != b for a, b in answers)}
        if task.kind == "grpo":
            return {"groups_without_variance": ours[0]["groups_without_variance"]}
        if task.dataset:
            return {}
        steps = step_arithmetic(task)[1:]
        # DPO's reference makes one more forward pass. Under LoRA the model's own weights get no gradient.
        flops = sum(step["flops"] for step in steps) * (3 + (task.kind == "dpo") - task.has_lora) / 3
        return {name: sum(step[name] for step in steps) for name in ("tokens", "distinct_tokens")} | {
            "gflops": round(median(flops / run["seconds"] for run in ours) / 1e9, 1),
            "peak_gflops": round(median(run["peak_flops"] for run in ours) / 1e9, 1),
            "share_of_peak": median(flops / run["seconds"] / run["peak_flops"] for run in ours),
        }
