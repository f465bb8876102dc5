import pytest
from stage_runs import painting_pairs, store


@pytest.fixture(scope="session")
def inputs(tmp_path_factory, tiny, tuned, requests_data, pairs_data):
    """For a kind. The pairs' lengths differ widely, and so do the ranks' counts of distinct tokens."""
    steps = [
        {"prompt": one["prompt"], "completions": ["Paint", one["rejected"][0]["content"]], "labels": [True, i % 2 == 0]}
        for i, one in enumerate(painting_pairs()[:24])
    ]
    data = dict.fromkeys(("reward", "dpo", "kto", "orpo", "cpo", "bco"), pairs_data)
    data["prm"] = store(tmp_path_factory.mktemp("steps"), train=steps)
    return lambda kind: {"base": tuned, "tiny": tiny, "data": data.get(kind, requests_data)}
