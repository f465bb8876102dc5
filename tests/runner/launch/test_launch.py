"""What a stage's processes see when they start, and how their end is reported."""

from functools import partial

import psutil
import pytest
from launch_jobs import launch_probe
from worlds import on_ranks

from burnish.errors import BurnishError

STARTS_CUDA = {"PROBE_STARTS_CUDA": "1"}


def launched(folder, **options):
    return on_ranks(1, partial(launch_probe, **options), folder)[0]


@pytest.mark.parametrize("gpus", [["GPU-a", "GPU-b"], ["GPU-b"]], ids=len)
def test_a_stages_imports_come_after_the_choice_of_its_gpu(tmp_path, gpus):
    (rank,) = launched(tmp_path, kind="lone-probe", gpus=gpus)
    assert rank["gpus"] == gpus[:1]


def test_a_stage_gets_a_new_process_if_a_plugin_has_started_cuda(tmp_path):
    (rank,) = launched(tmp_path, variables=STARTS_CUDA)
    assert rank["gpus"] == ["GPU-a"]


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "lone-probe", "variables": STARTS_CUDA},
        pytest.param({"resources": {"devices": 2}, "gpus": ["GPU-a,GPU-b", "GPU-c"]}, marks=pytest.mark.slow),
    ],
    ids=["one process", "a rank"],
)
def test_a_process_that_sees_several_gpus_is_refused(tmp_path, options):
    with pytest.raises(BurnishError, match="must see one GPU and sees 2"):
        launched(tmp_path, **options)


@pytest.mark.parametrize("launcher", ["local", pytest.param("ray", marks=pytest.mark.slow)])
def test_each_rank_has_its_own_gpu_listens_on_loopback_and_is_hidden_from_accelerate(tmp_path, launcher):
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "8", "TRAIN_ENABLE_SHARE_CUDA_VISIBLE_DEVICES": "1"}
    ranks = launched(tmp_path, resources={"devices": 2, "launcher": launcher}, variables=variables)
    assert sorted(rank["gpus"] for rank in ranks) == [["GPU-a"], ["GPU-b"]]
    for rank in ranks:
        assert (rank["variables"], rank["listens_at"], rank["folder"]) == ([], ["127.0.0.1"], str(tmp_path))
        assert not psutil.pid_exists(rank["pid"])


@pytest.mark.slow
@pytest.mark.parametrize("status", [0, 3])
def test_a_rank_that_exits_is_named_while_the_others_wait(tmp_path, status):
    with pytest.raises(BurnishError, match=f"Rank 1 of 2: It ended with status {status}"):
        launched(tmp_path, settings={"exit_status": status}, resources={"devices": 2})
