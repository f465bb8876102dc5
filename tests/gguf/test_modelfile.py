"""What can be tested of GGUF files without llama.cpp."""

import pytest
from stage_runs import CHAT, stage

from burnish.core.settings import Resources
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import UserError
from burnish.gguf.modelfile import modelfile
from burnish.sampling.generation import Generation


def test_the_modelfile_has_the_system_prompt_the_stop_token_and_no_penalty(tiny):
    notes = []
    text = modelfile(Encoder.load(tiny, CHAT), Generation(max_new_tokens=9), notes.append)
    assert r'{{ else }}{{ "<|start|>system\nReply in JSON.<|end|>\n<|start|>user\n" }}' in text
    for parameter in ('stop "<|end|>"', "temperature 0", "repeat_penalty 1.0", "num_predict 9"):
        assert f"\nPARAMETER {parameter}\n" in text
    assert notes == []


def test_missing_programs_and_a_regex_are_refused_before_anything_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    with pytest.raises(UserError, match=r"convert_hf_to_gguf.py, which is neither under \$LLAMA_CPP"):
        stage("gguf", {"model": "sft"}).check_resources(Resources(), "cpu")
    with pytest.raises(UserError, match=r"generation\.regex is not for a GGUF model"):
        stage("gguf", {"model": "sft", "generation": {"regex": "a"}}).check_resources(Resources(), "cpu")
