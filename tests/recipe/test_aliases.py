import pytest

from burnish.errors import UserError
from burnish.recipe.document import Document, parse_yaml
from burnish.recipe.editing import with_setting

RECIPE = """\
model: model  # the base
seed: &seed 3
stages:
  sft: &sft
    kind: sft
    limit: *seed
    trainer: &trainer  # shared
      learning_rate: &rate 1e-3
      betas: &betas [0.9, 0.99]
      note: "two\\nlines, and: more"
  # The rest build on it.
  dpo: {kind: dpo, trainer: *trainer}
  kto:
    kind: kto
    trainer:
      <<: *trainer
      warmup_steps: 2
  again: *sft
  merged: {<<: [*sft, {deps: [a]}], batch_size: 2}
  orpo: {kind: orpo, trainer: {learning_rate: *rate, betas: *betas}, lists: [*betas, *betas]}
"""
STAGES = ("sft", "dpo", "kto", "again", "merged", "orpo")
KEYS = [
    *(f"stages.{stage}.trainer{rest}" for stage in STAGES for rest in ("", ".learning_rate", ".betas.1", ".new.deep")),
    *("seed", "stages.sft", "stages.sft.limit", "stages.merged.deps.0", "stages.orpo.lists.1.0", "system"),
]


def leaves(value, key=""):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else None
    if items is None:
        return {key[1:]: value}
    return {name: leaf for part, inner in items for name, leaf in leaves(inner, f"{key}.{part}").items()}


@pytest.mark.parametrize("key", KEYS)
def test_set_changes_one_setting_and_nothing_that_shares_it(key):
    edited = with_setting(Document("mine.yaml", RECIPE), f"{key}=7").text
    others = {name: value for name, value in leaves(parse_yaml(RECIPE)).items() if not f"{name}.".startswith(f"{key}.")}
    assert leaves(parse_yaml(edited)) == others | {key: 7}
    assert edited.count("# the base") == 1


def test_set_writes_out_only_the_alias_in_its_way():
    recipe = "stages:\n  a: {trainer: &t {beta: 1, x: 2}}\n  b: {trainer: *t}  # tuned\n  c: {trainer: *t}\n"
    assert with_setting(Document("mine.yaml", recipe), "b.trainer.beta=3").text == recipe.replace(
        "*t}  #", "{beta: 3, x: 2}}  #"
    )
    assert with_setting(Document("mine.yaml", recipe), "b.trainer.beta=1").text == recipe


def nested(levels, item):
    lines = [
        f"x{level}: &a{level} " + item.format(", ".join([f"*a{level - 1}"] * 10)) for level in range(1, levels + 1)
    ]
    return "\n".join(["x0: &a0 {a: 1}", *lines, "model: model"])


@pytest.mark.parametrize(
    ("recipe", "line"),
    [
        (nested(12, "[{}]"), 6),
        (nested(12, "{{<<: [{}]}}"), 6),
        (nested(3, "[{}]").replace("{a: 1}", "x" * 20_000), 4),
        ("model: model\nstages: &all {sft: *all}", 2),
    ],
    ids=["lists", "merge keys", "a long text", "a circle"],
)
def test_aliases_past_the_limit_are_refused(burnish, recipe, line):
    said = burnish("status", recipe=recipe)
    assert said.status == 2
    assert said.err.startswith(f"params/mine.yaml:{line}: with *a")
    assert "limit of 100,000 values" in said.err


def test_aliases_within_the_limit_are_read_and_a_set_value_has_the_same_limit():
    document = Document("mine.yaml", nested(4, "[{}]"))
    assert len(leaves(document.data["x4"])) == 10_000
    with pytest.raises(UserError, match=r"--set seed: .* limit of 100,000"):
        with_setting(document, f"seed={nested(12, '[{}]')}")
