from burnish.views import dag

JOBS = {
    "data": ("data", []),
    "sft": ("sft", ["data"]),
    "reward": ("reward", ["data"]),
    "dpo": ("dpo", ["sft", "data"]),
    "end--dpo": ("end", ["dpo", "reward", "data"]),
    "end": ("end", ["end--dpo"]),
}


def test_an_edge_that_skips_a_column_passes_through_a_gap_in_it():
    columns, routes = dag.layout(dag.stage_graph(JOBS))
    assert columns == [["data"], ["sft", "reward"], ["dpo", None], ["end"]]
    assert routes == {
        ("data", "sft"): [],
        ("data", "reward"): [],
        ("sft", "dpo"): [],
        ("dpo", "end"): [],
        ("reward", "end"): [(2, 1)],
    }


def test_the_text_joins_each_stage_to_those_that_it_reads():
    assert dag.as_text(dag.stage_graph(JOBS)) == [
        ("data", "●"),
        ("sft", "├─●"),
        ("reward", "● │"),
        ("dpo", "│ ●"),
        ("end", "●─╯"),
    ]


def test_the_command_prints_a_table_or_mermaid(burnish):
    recipe = """
        model: model
        stages:
          end: {kind: dpo, model: sft, data: data}
          data: {kind: prepare, sources: [rows.jsonl]}
          sft: {kind: sft, data: data}
    """
    rows = [line.split()[1:] for line in burnish("dag", recipe=recipe).out.splitlines()[1:]]
    assert rows == [["data", "prepare"], ["sft", "sft", "data"], ["end", "dpo", "sft"]]
    lines = [line.strip() for line in burnish("dag", "--mermaid", "--all-edges").out.splitlines()]
    nodes = ['s0["data (prepare)"]', 's1["sft"]', 's2["end (dpo)"]']
    assert lines == ["flowchart LR", *nodes, "s0 --> s1", "s0 --> s2", "s1 --> s2"]
