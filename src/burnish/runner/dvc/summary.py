"""Keep DVC's `summary` stage up to date. It is no job of the recipe, so nothing else runs it."""

from burnish.recipe.dvc_file import dvc_path, summary_stage
from burnish.recipe.graph import Graph
from burnish.runner.dvc.repo import Hasher, read_lock, run_dvc


def record_summary(graph: Graph) -> None:
    """Run the stage if the evaluations' metrics are all there, and it has not run on them."""
    for name, stage in summary_stage(graph).items():
        hash_of = Hasher(graph.recipe.workspace.root)
        hashes = {path: hash_of(path) for path in (*stage["deps"], *stage["metrics"])}
        entry = read_lock(dvc_path(graph)).get(name, {"outs": []})
        recorded = {file["path"]: file.get("md5") for file in (*entry.get("deps", ()), *entry["outs"])}
        if all(hashes[path] for path in stage["deps"]) and (hashes, stage["cmd"]) != (recorded, entry.get("cmd")):
            run_dvc(dvc_path(graph).parent, "repro", "--single-item", "--quiet", f"dvc.yaml:{name}")
