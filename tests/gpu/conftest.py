import os

import pytest
import torch
from stage_runs import make_model, run
from transformers import AutoConfig, AutoModelForCausalLM


@pytest.fixture(scope="session", autouse=True)
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, a build of torch for it, and `-m gpu`")
    # cuBLAS reads this when it starts, and has no deterministic products without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The smoke recipe's random model, with heads of a width that the variable-length kernel takes."""
    make_model(folder := tmp_path_factory.mktemp("tiny"))
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, head_dim=16)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, tiny, requests_data):
    """Trained on the GPU, since Accelerate keeps to the device that a process has first used."""
    settings = {"trainer": {"learning_rate": 1e-2, "num_train_epochs": 8, "warmup_steps": 0}}
    folder = tmp_path_factory.mktemp("tuned")
    return run("sft", settings, folder, device="cuda", base=tiny, data=requests_data).out / "model"
