"""Plugins as installed packages and as files, the Python API, and the recipes for GPUs, through the whole pipeline."""

import re
import shutil
import sys

import pytest
from prefect import flow
from stage_runs import ROOT, painting_pairs, painting_rows
from workspaces import SHORT_CHAIN

from burnish import api
from burnish.errors import BurnishError, UserError
from burnish.recipe.document import parse_yaml
from burnish.system.storage import write_json, write_lines

PACKAGE = """[build-system]
requires = ["setuptools"]
[project]
name = "unlikely"
version = "1.0"
entry-points."burnish.plugins".unlikely = "unlikely"
"""
RECIPE = """model: tiny
plugins: [shapes.py]
stages:
  data: {kind: prepare, sources: [{path: data/pairs.jsonl, shape: unwrapped}], validation: 0, test: 0}
  fit: {kind: unlikelihood, data: data, lora: true, trainer: {learning_rate: 1e-2}}
"""


@pytest.mark.slow
def test_the_documented_method_installs_and_runs(shell, tiny, tmp_path):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/plugins.md").read_text(), re.DOTALL)[0]
    shell.write("../package/unlikely.py", example)
    shell.write("../package/pyproject.toml", PACKAGE)
    install = ("install", "--no-deps", "--no-build-isolation", "--no-index", "--target", str(tmp_path / "site"))
    shell(sys.executable, "-m", "pip", *install, str(tmp_path / "package"))
    shell.env["PYTHONPATH"] += f":{tmp_path / 'site'}"
    shutil.copytree(tiny, shell.root / "tiny")
    write_lines(shell.root / "data/pairs.jsonl", ({"inner": pair} for pair in painting_pairs()[:16]))
    shell.write(
        "shapes.py", "from burnish import plugins\n@plugins.shape\ndef unwrapped(row):\n    return row['inner']\n"
    )
    shell.write("params/toy.yaml", RECIPE)
    assert "fit: done" in shell("burnish", "run")
    assert shell.stale() == shell.dvc_stale() == []
    shell.edit("../site/unlikely.py", "1e-5", "1e-6")
    assert shell.stale() == ["fit"]
    shell.write("shapes.py", shell.read("shapes.py") + "# edited\n")
    assert shell.status()["data"]["why"] == ["shapes.py changed"]


@pytest.mark.slow
def test_a_recipe_runs_from_a_flow_of_the_users(shell, monkeypatch):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    for name, value in (shell.env | {"TOY_HOME": str(shell.home)}).items():
        monkeypatch.setenv(name, value)
    shell.write("params/toy.yaml", SHORT_CHAIN)
    pipeline, said = api.load(shell.root / "params/toy.yaml"), []
    with pytest.raises(UserError, match="sft is not up to date"):
        pipeline.output("sft")
    with temporary_settings({PREFECT_API_URL: shell.env["PREFECT_API_URL"]}):
        made = flow(lambda: pipeline.run(settings={"sft.beta": 0.5}, say=said.append), name="mine")()
    assert made["sft"].metrics == pipeline.output("sft").metrics == {"beta": 0.5}
    assert any("sft: done" in line for line in said)
    with pytest.raises(UserError, match="Did you mean beta"):
        pipeline.run(settings={"sft.betta": 1})
    (shell.home / "fail-sft").touch()
    with pytest.raises(BurnishError, match="it broke"):
        pipeline.run("sft", force=True)


@pytest.mark.slow
@pytest.mark.warm
@pytest.mark.parametrize("name", ["zephyr", "tulu", "rlhf", "qwen3_5", "gemma4", "gpt_oss"])
def test_a_recipe_for_gpus_runs_on_a_tiny_model_and_made_up_rows(shell, tiny, name):
    recipe = parse_yaml((ROOT / "params" / f"{name}.yaml").read_text()) | {"model": "tiny"}
    shutil.copytree(tiny, shell.root / "tiny")

    def swapped(source):
        if "stage" in source:
            return source
        is_pairs = re.search("preference|binarized", source["hub"])
        rows = (painting_pairs() if is_pairs else painting_rows())[
            slice(128, None) if "test" in source["split"] else slice(128)
        ]
        if "gsm8k" in source["hub"]:
            rows = [
                {"question": f"Add 1 to {source['split']} {n}.", "answer": f"#### {n + 1}"} for n in range(len(rows))
            ]
        write_lines(
            shell.root / (path := f"data/{source['hub'].replace('/', '-')}-{source['split'].partition('[')[0]}.jsonl"),
            rows,
        )
        return {"path": path, **({"into": source["into"]} if "into" in source else {})}

    for stage in recipe["stages"].values():
        for part in (stage, stage.get("decontaminate", {})):
            part |= {"sources": list(map(swapped, part["sources"]))} if "sources" in part else {}
        stage |= {key: 0.1 for key in ("validation", "test") if stage["kind"] == "prepare" and stage[key]}
        stage |= {key: small for key, small in (("batch_size", 4), ("max_length", 128)) if key in stage}
    write_json(shell.root / "params" / f"{name}.yaml", recipe)
    assert "Every stage ran" in shell("burnish", "run", name, "--smoke")
