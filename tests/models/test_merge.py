import shutil
from math import sqrt

import pytest
import torch
from stage_runs import context
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish.errors import UserError
from burnish.kinds.registry import load_kind
from burnish.models import merge


def merged(folder, settings, **inputs):
    load_kind("merge").model_validate(settings).run(given := context(folder, **inputs))
    return given.out / "model"


def test_slerp_follows_the_arc():
    x, y = torch.eye(2)
    assert merge.slerp(x, y, 1 / 3).tolist() == pytest.approx([sqrt(3) / 2, 1 / 2])
    assert merge.slerp(x, 3 * x, 0.5).tolist() == [2, 0]
    assert merge.slerp(0 * x, y, 0.5).tolist() == [0, 0.5]


def test_slerp_finds_the_angle_of_a_large_tensor():
    x, y = torch.randn(2, 30_000_000, generator=torch.Generator().manual_seed(0))
    near = 0.998 * x + sqrt(1 - 0.998**2) * y
    # Halfway along the arc is the mean of the ends, over the cosine of half the angle.
    expected = (x[:99] + near[:99]) / 2 / sqrt((1 + 0.998) / 2)
    assert torch.allclose(merge.slerp(x, near, 0.5)[:99], expected, rtol=1e-5, atol=1e-6)


def test_ties_keeps_its_density_where_changes_tie():
    change = torch.ones(10, 10)
    change[3, 3] = 2
    kept = merge.ties([change, change], torch.zeros(10, 10), [0.5, 0.5], density=0.2, scale=1)
    assert kept.count_nonzero() == 20 and kept[3, 3] == 2
    assert kept.any(dim=1).all()


def test_ties_trims_elects_and_averages_those_that_agree():
    changes = torch.tensor([[4.0, -1, 3, 0.1], [2, 5, 0.2, -0.1], [-3, -2, 0.1, 0.1]])
    # The largest half of each stays: [4 0 3 0], [2 5 0 0] and [-3 -2 0 0].
    result = merge.ties(list(1 + changes), torch.ones(4), [1 / 3] * 3, density=0.5, scale=2)
    assert result.tolist() == pytest.approx([7, 11, 7, 1])


@pytest.mark.parametrize("shard_bytes", [2**30, 20_000])
def test_a_linear_merge_loads_as_the_weighted_mean(tmp_path, tiny, tuned, monkeypatch, shard_bytes):
    monkeypatch.setattr(merge, "SHARD_BYTES", shard_bytes)
    folder = merged(tmp_path, {"models": ["a", {"model": "b", "weight": 3}]}, a=tiny, b=tuned)
    assert (folder / "model.safetensors").exists() == (shard_bytes == 2**30)
    ours, a, b = (AutoModelForCausalLM.from_pretrained(one).state_dict() for one in (folder, tiny, tuned))
    assert all(torch.allclose(ours[name], (a[name] + 3 * b[name]) / 4, atol=1e-6) for name in a)
    assert AutoTokenizer.from_pretrained(folder).chat_template == AutoTokenizer.from_pretrained(tuned).chat_template


@pytest.mark.parametrize("settings", [{"method": "slerp"}, {"method": "ties", "density": 1}], ids=str)
def test_a_model_merged_with_itself_stays_as_it_is(tmp_path, tiny, tuned, settings):
    folder = merged(tmp_path, settings | {"models": ["a", "b"]}, base=tiny, a=tuned, b=tuned)
    ours, theirs = (AutoModelForCausalLM.from_pretrained(one).state_dict() for one in (folder, tuned))
    assert all(torch.allclose(ours[name], theirs[name], atol=1e-6) for name in theirs)


def test_half_precision_in_the_first_model_does_not_round_the_merge(tmp_path, tuned):
    half = shutil.copytree(tuned, tmp_path / "half")
    (a := AutoModelForCausalLM.from_pretrained(tuned, dtype=torch.bfloat16)).save_pretrained(half)
    folder = merged(tmp_path, {"models": ["a", "b"]}, a=half, b=tuned)
    ours, b = (AutoModelForCausalLM.from_pretrained(one).lm_head.weight for one in (folder, tuned))
    assert torch.allclose(ours, (a.lm_head.weight + b) / 2, atol=1e-7)


def test_models_of_other_shapes_are_refused(tmp_path, tiny):
    other, model = shutil.copytree(tiny, tmp_path / "other"), AutoModelForCausalLM.from_pretrained(tiny)
    model.resize_token_embeddings(600, mean_resizing=False)
    model.save_pretrained(other)
    with pytest.raises(UserError, match=r"a and b cannot be merged: the weight .* has the shapes"):
        merged(tmp_path, {"models": ["a", "b"]}, a=tiny, b=other)
