"""The strategies on CUDA. With one GPU, NCCL has one rank, and two ranks share the GPU over gloo."""

import shutil
from importlib.util import find_spec

import pytest
import torch
from rank_jobs import collectives, peak
from stage_runs import SHORT, context, run
from transformers import AutoConfig, AutoModelForCausalLM
from worlds import SGD, gap, largest_update, on_ranks, run_ranks

from burnish.errors import Interrupted
from burnish.kinds.registry import load_kind
from burnish.recipe.spec import Spec
from burnish.runner.launch.devices import find_devices
from burnish.runner.launch.supervisor import local_ranks, supervise, worker_args_for

pytestmark = pytest.mark.gpu

METHODS = {
    "sft": ("sft", {"batch_size": 7}),
    "reward lora": ("reward", {"batch_size": 5, "lora": True}),
    "dpo qlora": ("dpo", {"batch_size": 5, "lora": True, "quantize": "nf4"}),
}
LAYOUTS = {
    "ddp": {},
    "fsdp": {"strategy": "fsdp", "micro_batch": 2},
    "deepspeed": {"strategy": "deepspeed", "micro_batch": 2},
    "context": {"context_parallel": 2},
}
WORLDS = {"one on nccl": (1, "nccl"), "two on gloo": (2, "gloo"), "two on nccl": (2, "nccl")}


def world_options(name, layout):
    ranks, backend = WORLDS[name]
    if backend == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    if layout == "deepspeed" and not find_spec("deepspeed"):
        pytest.skip("needs the `deepspeed` extra")
    return {"resources": {"devices": ranks} | LAYOUTS[layout], "backend": backend, "device": "cuda"}


def cases(*layouts):
    is_plain = {("one on nccl", "ddp"), ("one on nccl", "context")}
    return pytest.mark.parametrize(
        ("world", "layout"),
        [(world, layout) for world in WORLDS for layout in layouts if (world, layout) not in is_plain],
    )


@cases(*LAYOUTS)
@pytest.mark.parametrize("method", METHODS)
def test_the_update_is_that_of_one_process_up_to_rounding(
    tmp_path, tuned, requests_data, pairs_data, method, world, layout
):
    (kind, settings), options = METHODS[method], world_options(world, layout)
    settings = settings | {"trainer": SGD, "save_dtype": "float32"}
    # The same weights for those that are merged into bfloat16 and those that are merged into the files'.
    base = rounded(tuned, tmp_path / "base")
    given = {"base": base, "data": requests_data if kind == "sft" else pairs_data}
    alone = run(kind, settings, tmp_path / "alone", device="cuda", **given)
    together = run_ranks(kind, settings, tmp_path, **options, **given)
    assert not together.reporter.said("plain forward pass")
    assert together.curve("grad_norm") == pytest.approx(alone.curve("grad_norm"), rel=0.1)
    assert gap(alone.out / "model", together.out / "model") < 0.2 * largest_update(alone.out / "model", base)


def rounded(source, folder, **changes):
    """A copy in bfloat16, or with `changes` a new random model."""
    shutil.copytree(source, folder)
    model = AutoModelForCausalLM.from_pretrained(source)
    if changes:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source, **changes))
    model.bfloat16().save_pretrained(folder)
    return folder


@cases("fsdp", "deepspeed")
def test_grpo_resumes_from_sharded_state(tmp_path, tuned, requests_data, world, layout):
    trainer = {"max_steps": 4, "learning_rate": 1e-3, "beta": 0.1}
    arguments = "grpo", {"rewards": ["json_fields"], "generation": SHORT, "batch_size": 3, "trainer": trainer}, tmp_path
    options = world_options(world, layout) | {"base": tuned, "data": requests_data}
    with pytest.raises(Interrupted):
        run_ranks(*arguments, stop_after=2, **options)
    resumed = run_ranks(*arguments, **options)
    assert list(resumed.reporter.points) == [3, 4]
    assert resumed.curve("kl")[2] > 3 * resumed.curve("kl")[0]


def test_a_teams_own_group_works_on_nccl():
    ranks = min(2, torch.cuda.device_count())
    for gathered, total in on_ranks(ranks, collectives, backend="nccl"):
        assert gathered == [[rank + 1.0] * 3 for rank in range(ranks)]
        assert total == [ranks * (ranks + 1) / 2] * 3


def test_the_launcher_gives_each_rank_its_gpu(tmp_path, tiny, requests_data):
    ids = [device.id for device in find_devices("cuda")[:2]]
    settings = {"data": "data", "trainer": {"learning_rate": 1e-2}}
    names = dict.fromkeys(("recipe", "stage", "step", "folder", "kind"), "sft")
    spec = Spec(format=1, revision=load_kind("sft").revision, settings=settings, **names)
    resources = {"devices": len(ids), "strategy": "fsdp"}
    given = context(tmp_path, device="cuda", resources=resources, base=tiny, data=requests_data)
    with local_ranks(worker_args_for(spec, given), ids) as exchange:
        supervise(exchange, given)
    losses = [point["loss"] for point in given.reporter.points.values() if "loss" in point]
    assert losses[-1] < losses[0] - 0.3


@pytest.mark.parametrize(
    ("settings", "change", "resources", "most"),
    [
        ({"batch_size": 1}, {"trainer": {"optim": "adamw_bnb_8bit"}}, {}, 0.8),
        ({"batch_size": 1}, {}, {"devices": 2, "strategy": "fsdp"}, 0.7),
        ({"batch_size": 1, "lora": {"r": 2}}, {"quantize": "nf4"}, {}, 0.7),
        ({"batch_size": 104, "lora": {"r": 2}}, {}, {"activation_offloading": True}, 0.97),
    ],
    ids=["8-bit Adam", "fsdp", "qlora", "offloading"],
)
def test_each_saving_lowers_the_peak_and_keeps_the_loss(
    tmp_path, tiny, requests_data, settings, change, resources, most
):
    base = rounded(tiny, tmp_path / "base", hidden_size=1024, intermediate_size=2048, num_hidden_layers=32)
    found = []
    for name, changed, used in (("plain", {}, {}), ("saving", change, resources)):
        own = settings | changed | {"trainer": changed.get("trainer", {}) | {"max_steps": 2}}
        given = {"device": "cuda", "resources": used, "base": base, "data": requests_data}
        found.append(on_ranks(used.get("devices", 1), peak, "sft", own, tmp_path / name, given)[0])
    (plain, plain_loss), (saving, loss) = found
    print(f"{plain / 2**20:.0f} MB, and {saving / 2**20:.0f} MB with the saving")
    assert saving < most * plain
    assert loss == pytest.approx(plain_loss, rel=0.05)
