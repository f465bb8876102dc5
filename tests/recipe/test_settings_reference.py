"""The generated settings reference, and the descriptions from which it is made."""

import re
from pathlib import Path

import pytest
from pydantic import Field
from stage_runs import ROOT

from burnish.core.settings import Settings
from burnish.recipe.dvc_file import dvc_text
from burnish.recipe.loading import EntrySettings, TopLevel
from burnish.recipe.schema import description_of
from burnish.recipe.settings_reference import built_in_kinds, nested_models, settings_page
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.plan import read_graph

PAGE = ROOT / "docs" / "reference" / "settings.md"


def all_models():
    models = [TopLevel, EntrySettings, *built_in_kinds().values()]
    return models + nested_models(models)


@pytest.fixture(scope="module")
def page():
    return settings_page()


def section(page, anchor):
    """Return the text under the one heading that has this anchor."""
    sections = re.split(r"(?m)^#+ (.*)\n", page)[1:]
    anchors = [heading.replace("`", "").lower().replace(" ", "-") for heading in sections[::2]]
    assert anchors.count(anchor) == 1, anchor
    return sections[1::2][anchors.index(anchor)]


def keys_in(text):
    return set(re.findall(r"(?m)^\| `(\w+)` \|", text))


def test_the_committed_page_is_current(page):
    assert PAGE.read_text(encoding="utf-8") == page, (
        "python -m burnish.recipe.settings_reference docs/reference/settings.md"
    )


def test_every_setting_has_a_description():
    settings = [(model, name) for model in all_models() for name in model.model_fields]
    assert [f"{model.__name__}.{name}" for model, name in settings if not description_of(model, name)] == []


def test_a_kinds_section_and_those_that_it_links_to_list_exactly_its_settings(page):
    for name, kind in built_in_kinds().items():
        own = section(page, name)
        shared = re.findall(r"\]\(#([\w-]+)\)", own.strip().splitlines()[0])
        listed = keys_in(own).union(*(keys_in(section(page, anchor)) for anchor in ("every-stage", *shared)))
        assert listed == {*kind.model_fields, "kind", "resources", "frozen"}, name


def test_a_kind_repeats_a_shared_setting_only_if_it_differs(page):
    assert keys_in(section(page, "sft")) == {"supervise", "packing"}
    assert "| `data` | text | required |" in section(page, "reading-a-dataset")
    assert "| `data` | text |  |" in section(page, "evaluate")


def test_types_defaults_and_nested_settings_are_shown(page):
    assert "| `batch_size` | integer > 0 | `8` |" in section(page, "training")
    assert "| `sources` | list of [source](#source-settings) | required |" in section(page, "prepare")
    assert "| `self_test` | boolean | `true` |" in section(page, "reward-settings")
    assert "`trl.DPOConfig`" in section(page, "dpo")
    assert "`kl_coef: 0.05`" in section(page, "ppo")
    for anchor in set(re.findall(r"\]\(#([\w-]+)\)", page)):
        section(page, anchor)


def test_a_subclass_that_changes_only_a_default_keeps_the_description():
    class Base(Settings):
        size: int = Field(8, description="How many.")

    class Smaller(Base):
        size: int = 2

    class Reworded(Smaller):
        size: int = Field(1, description="How few.")

    assert (description_of(Smaller, "size"), description_of(Reworded, "size")) == ("How many.", "How few.")


def test_no_description_reaches_a_spec_or_dvc_yaml(burnish):
    Path("params/mine.yaml").write_text(
        "model: model\n"
        "stages:\n"
        "  data: {kind: prepare, sources: [rows.jsonl]}\n"
        "  grpo: {kind: grpo, data: data, rewards: [exact_match], validation: true, generation: {top_k: 5}}\n"
        "  eval: {kind: evaluate, models: [grpo], data: data, judge: base, metrics: [kl]}\n"
        "  gate: {kind: promote, evaluation: eval}\n"
    )
    graph = read_graph(Workspace(Path.cwd()), Path.cwd() / "params" / "mine.yaml")
    written = dvc_text(graph) + "".join(job.spec.text() for job in graph.jobs.values())
    descriptions = {description_of(model, name) for model in all_models() for name in model.model_fields} - {""}
    assert [description for description in descriptions if description in written] == []
