"""How lm-evaluation-harness is run: its batches, vLLM, and tasks that run code."""

import os

import fake_vllm
import pytest
import torch
import yaml
from harness_tasks import CHOOSING, WRITING, every_kind_of_request, row_scores, write_task
from stage_runs import run, stage
from transformers import LlamaForCausalLM

from burnish.errors import SettingError
from burnish.evaluation import benchmark_models


@pytest.fixture
def evaluate(tmp_path, tuned, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda listed, **options: run(
        "evaluate", {"data": "", "benchmarks": listed}, tmp_path, base=tuned, **options
    )


def watch_batches(monkeypatch, most_rows=1000):
    """Return the list that gets each pass's shape. A pass over more rows runs out of memory."""
    forward, shapes = LlamaForCausalLM.forward, []

    def watching(model, input_ids, **options):
        if len(input_ids) > most_rows:
            raise torch.OutOfMemoryError
        shapes.append(tuple(input_ids.shape))
        return forward(model, input_ids, **options)

    monkeypatch.setattr(LlamaForCausalLM, "forward", watching)
    return shapes


def test_batches_are_sized_from_the_requests(tmp_path, evaluate, monkeypatch):
    shapes = watch_batches(monkeypatch)
    evaluate([write_task(tmp_path, "writing", WRITING)])
    assert max(rows for rows, _ in shapes) > 4
    assert max(length for _, length in shapes) < 32

    shapes.clear()
    evaluate([{"task": write_task(tmp_path, "choosing", CHOOSING), "shots": 4}])
    assert 768 / 2 < max(rows * length for rows, length in shapes) <= 768


def test_a_batch_that_runs_out_of_memory_is_halved(tmp_path, evaluate, monkeypatch):
    listed = [write_task(tmp_path, "choosing", CHOOSING)]
    expected = row_scores(evaluate(listed))
    watch_batches(monkeypatch, most_rows=3)
    ran = evaluate(listed, seed=1)
    assert ran.reporter.said("ran out of memory")
    assert row_scores(ran) == expected

    watch_batches(monkeypatch, most_rows=0)
    with pytest.raises(torch.OutOfMemoryError):
        evaluate(listed, seed=2)


def test_vllm_gives_the_scores_of_transformers(tmp_path, evaluate, monkeypatch):
    listed = every_kind_of_request(tmp_path)
    expected = row_scores(evaluate(listed))
    for name in ("writing", "continuing"):
        assert {value for key, value in expected.items() if key[1] == name} == {0, 1}

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    engines = fake_vllm.install(monkeypatch.setitem)
    monkeypatch.setattr(benchmark_models, "_FIRST_LENGTH", 8)
    monkeypatch.setattr(benchmark_models, "TransformersModel", None)
    assert row_scores(evaluate(listed, resources={"sampler": "vllm"})) == pytest.approx(expected, rel=1e-3)
    # It was started again for longer requests, and none is left running.
    assert len(engines) > 1
    assert all(engine.model is None for engine in engines)


def verify(root, benchmark):
    stage("evaluate", {"data": "", "benchmarks": [benchmark]}).verify(root)


def test_a_task_that_runs_code_needs_consent(tmp_path, evaluate):
    task = write_task(tmp_path, "coding", WRITING | {"unsafe_code": True})
    (tmp_path / "tasks" / "heir.yaml").write_text("include: coding.yaml\ntask: heir\n")
    member = yaml.safe_load((tmp_path / task).read_text())
    (tmp_path / "tasks" / "group.yaml").write_text(yaml.safe_dump({"group": "all", "task": [member]}))
    for refused in (task, "tasks/heir.yaml", "tasks/group.yaml", "humaneval_instruct"):
        with pytest.raises(SettingError, match=r"benchmarks\.0\.task is .* `allow_code_execution: true`"):
            verify(tmp_path, refused)
    verify(tmp_path, write_task(tmp_path, "writing", WRITING))

    verify(tmp_path, allowed := {"task": task, "allow_code_execution": True})
    assert evaluate([allowed]).metrics["benchmarks"]["base"]["coding"]["n"] == 12
    assert "HF_ALLOW_CODE_EVAL" not in os.environ
