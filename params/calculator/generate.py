"""Write the rows of params/calculator.yaml.

    python params/calculator/generate.py --out FOLDER

A problem's row is only a name and a seed, from which the environment makes its question. Every demonstration has the
right answer, and one in three gets it from the tool.
"""

import argparse
from pathlib import Path
from typing import Any

from tool import calculate
from transformers.utils import get_json_schema

from burnish.scoring.adapters import ReasoningGym
from burnish.system.storage import write_lines

DEMONSTRATIONS, PROBLEMS = 48, 200


def problem(seed: int) -> dict[str, Any]:
    return {"prompt": f"Problem {seed}.", "seed": seed}


def demonstration(seed: int) -> dict[str, Any]:
    row, gym = problem(seed), ReasoningGym("chain_sum", max_terms=3)
    turns: list[dict[str, Any]] = [{"role": "user", "content": row["prompt"] + gym.reset(**row)}]
    answer = gym.problem["answer"]
    if seed % 3 == 0:
        function = {"name": "calculate", "arguments": {"expression": gym.problem["metadata"]["expression"]}}
        turns.append({"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]})
        turns.append({"role": "tool", "name": "calculate", "content": answer})
    return {"messages": [*turns, {"role": "assistant", "content": answer}], "tools": [get_json_schema(calculate)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    write_lines(folder / "demonstrations.jsonl", map(demonstration, range(DEMONSTRATIONS)))
    write_lines(folder / "problems.jsonl", map(problem, range(DEMONSTRATIONS, DEMONSTRATIONS + PROBLEMS)))


if __name__ == "__main__":
    main()
