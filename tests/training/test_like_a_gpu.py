"""Every kind as a GPU runs it: in bfloat16, with checkpointing, and under CUDA's rules on mixing devices."""

import pytest
import torch
from pretend_gpu import GPU, WrongDevice, is_on_gpu, pretend_gpu
from safetensors.torch import load_file
from stage_runs import SHORT, bfloat16_copy, reward_file, run

from burnish.engine.shared_prefix import SharedPrefix
from burnish.kinds.registry import kind_names, load_kind
from burnish.kinds.stage import ORIGIN
from burnish.kinds.training import TrainingStage

ONLINE = {"rewards": ["sums.py:total"], "generation": {"max_new_tokens": 6}, "batch_size": 2}
OWN_SETTINGS = {
    "grpo": ONLINE | {"trainer": {"beta": 0.1, "num_generations": 3}},
    "rloo": ONLINE,
    "online_dpo": ONLINE,
    "xpo": ONLINE,
    "nash_md": ONLINE,
    "ppo": ONLINE,
    "distill": {"teacher": "tiny", "generation": ONLINE["generation"], "batch_size": 2},
}
TRAINING_KINDS = [name for name in kind_names() if issubclass(load_kind(name), TrainingStage)]
WITH_LORA_TOO = ("sft", "reward", "dpo", "grpo")


@pytest.fixture(scope="module")
def base(tmp_path_factory, tuned):
    return bfloat16_copy(tuned, tmp_path_factory.mktemp("half") / "model")


@pytest.fixture
def passes(monkeypatch):
    """How the engine ran each pass of the backbone that had a gradient."""
    seen, original = [], SharedPrefix.run

    def watched(engine, *arguments, **options):
        output = original(engine, *arguments, **options)
        if engine.model.training and torch.is_grad_enabled():
            is_half = torch.is_autocast_enabled("cpu")
            seen.append((is_on_gpu(output.last_hidden_state), is_half, engine.model.is_activation_checkpointing))
        return output

    monkeypatch.setattr(SharedPrefix, "run", watched)
    return seen


def test_the_double_refuses_what_cuda_refuses():
    with pretend_gpu():
        here, there = torch.ones(3), torch.ones(3, device=GPU)
        for wrong in (
            lambda: here + there,
            (2 * there).numpy,
            lambda: here[there.long()],
            lambda: torch.cat([here, there]),
        ):
            with pytest.raises(WrongDevice):
                wrong()
        assert (there[here.long()] * here[0] + here.to(GPU)).cpu().numpy().tolist() == [2, 2, 2]
        assert (here.device, there.device) == (torch.device("cpu"), GPU)


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        pytest.param(kind, lora, marks=[pytest.mark.wide] if lora and kind not in WITH_LORA_TOO else [])
        for kind in TRAINING_KINDS
        for lora in (False, True)
    ],
)
def test_a_training_kind_learns_what_it_learns_in_float32(tmp_path, base, inputs, passes, kind, lora):
    settings = {"batch_size": 4, "limit": 8, "lora": lora} | OWN_SETTINGS.get(kind, {})
    settings["trainer"] = settings.get("trainer", {}) | {"max_steps": 2, "learning_rate": 1e-3}
    given = inputs(kind) | {"base": base}
    reward_file(
        tmp_path, "def total(completion_ids):\n    return [sum(ids) / 100 for ids in completion_ids]\n", "sums.py"
    )
    with pretend_gpu():
        ran = run(kind, settings, tmp_path, **given)

    assert set(passes) == {(True, True, True)}
    assert not ran.reporter.said("plain forward pass")
    assert not ran.reporter.said("kernel is not used")
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (load_file(folder / "model.safetensors")[name] for folder in (base, ran.out / "model"))
    assert after.dtype == torch.bfloat16
    assert not torch.equal(after, before)
    # Sampled answers differ between precisions, and so does the draw of a new head.
    if kind not in (*OWN_SETTINGS, "reward", "prm"):
        exact = run(kind, settings, tmp_path / "float32", **given)
        for figure in ("loss", "grad_norm"):
            assert ran.curve(figure) == pytest.approx(exact.curve(figure), rel=0.1)


def test_sampling_scores_answers_with_a_reward_model(tmp_path, base, requests_data, pairs_data):
    judge = run("reward", {"limit": 8}, tmp_path / "judge", base=base, data=pairs_data).out / "model"
    generation = SHORT | {"top_k": 20, "top_p": 0.99, "min_p": 0.001, "repetition_penalty": 1.05}
    settings = {"rewards": ["json_fields", {"model": "judge"}], "generation": generation, "limit": 4}
    with pretend_gpu():
        answers = run("sample", settings, tmp_path, base=base, data=requests_data, judge=judge).answers
    assert len({answer["scores"]["judge"] for answer in answers}) > 4
    assert any(answer["scores"]["json_fields"] for answer in answers)


@pytest.mark.parametrize("shared_prefix", [True, False])
def test_an_evaluation_agrees_with_one_in_float32(tmp_path, tiny, base, requests_data, shared_prefix):
    settings = {"generation": SHORT, "splits": ["test"], "limit": 4, "metrics": ["loss", "length", "stops", "kl"]}
    given = {"resources": {"shared_prefix": shared_prefix}, "base": base, ORIGIN: tiny, "data": requests_data}
    with pretend_gpu():
        half = run("evaluate", settings, tmp_path / "half", **given)
    exact = run("evaluate", settings, tmp_path / "exact", **given)
    ours, expected = ({name: x["mean"] for name, x in ran.metrics["test"]["base"].items()} for ran in (half, exact))
    assert ours == pytest.approx(expected, rel=0.05)
    assert ours["loss"] != expected["loss"]
