"""Small tasks for lm-evaluation-harness, on the smoke recipe's rows."""

import yaml
from stage_runs import painting_rows

from burnish.system.storage import read_json, write_lines

CHOOSING = {
    "output_type": "multiple_choice",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "target_delimiter": "",
    "metric_list": [{"metric": "acc"}],
}
WRITING = {
    "output_type": "generate_until",
    "doc_to_target": "start",
    "generation_kwargs": {"until": [":"], "max_gen_toks": 12},
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
}
CONTINUING = {
    "output_type": "loglikelihood",
    # Without it, the harness would also score the newline that ends the prompt, which no model was trained to predict.
    "gen_prefix": '{"',
    "doc_to_target": "key",
    "target_delimiter": "",
    "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
}
READING = {
    "output_type": "loglikelihood_rolling",
    "doc_to_target": "text",
    "metric_list": [{"metric": "bits_per_byte"}],
}


def write_task(root, name, fields):
    """Write a task with its rows, and return its path from `root`. Two in three rows start as `tuned` answers."""
    rows = [
        {
            "text": row["messages"][0]["content"],
            "choices": [" red.", " the", " I want"],
            "label": index % 3,
            "start": '{"thing"' if index % 3 else " red",
            "key": "thing" if index % 3 else " red",
        }
        for index, row in enumerate(painting_rows()[:12])
    ]
    write_lines(root / "tasks" / "rows.jsonl", rows)
    files = {"data_files": {"test": str(root / "tasks" / "rows.jsonl")}, "cache_dir": str(root / "datasets")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "text"}
    (root / "tasks" / f"{name}.yaml").write_text(yaml.safe_dump(task | fields))
    return f"tasks/{name}.yaml"


def every_kind_of_request(root):
    """Write a benchmark for each kind of request that the harness makes of a model."""
    continuing = write_task(root, "continuing", CONTINUING)
    return [
        write_task(root, "choosing", CHOOSING),
        write_task(root, "reading", READING),
        {"task": write_task(root, "writing", WRITING), "chat": True},
        {"task": continuing, "chat": True, "metric": "acc"},
        {"task": continuing, "chat": True, "metric": "perplexity", "label": "perplexity"},
    ]


def row_scores(ran):
    """Return an evaluation's score of each row, by split, metric and position."""
    (model,) = read_json(ran.out / "scores.json")["models"].values()
    return {
        (split, name, index): value
        for split, metrics in model["scores"].items()
        for name, series in metrics.items()
        for index, value in enumerate(series["values"])
    }
