"""Give the rows of other trainers' and providers' formats the usual column names.

Each format is recognised by its structure and not by a name alone, so a user's own column `contents` stays as it is.
Their messages are read by `messages.py`.
"""

from typing import Any

from burnish.data.readers.cells import BadRow

Fields = dict[str, Any]

_TELLING_NAMES = frozenset(("contents", "schemaVersion", "toolConfig", "preferred_output", "reward_model"))


def with_usual_names(fields: Fields) -> Fields:
    """Return a row of Gemini, Bedrock, OpenAI's preferences or verl in the usual columns, and any other unchanged."""
    if _TELLING_NAMES.isdisjoint(fields):
        return fields
    row = dict(fields)
    if _holds(row.get("contents"), "parts"):
        _gemini(row)
    elif "preferred_output" in row and "non_preferred_output" in row:
        _openai_preferences(row)
    elif isinstance(row.get("reward_model"), dict) and "ground_truth" in row["reward_model"]:
        row.setdefault("solution", row["reward_model"]["ground_truth"])
    elif _holds(row.get("messages"), "role"):
        _bedrock(row)
    return row


def _gemini(row: Fields) -> None:
    # A turn without a role is the user's.
    row["messages"] = [{**turn, "role": turn.get("role") or "user"} for turn in row.pop("contents")]
    for name in ("systemInstruction", "system_instruction"):
        if instruction := row.pop(name, None):
            row["system"] = instruction.get("parts") if isinstance(instruction, dict) else instruction
    if _holds(row.get("completions"), "completion"):
        _take_pair(row, [(one.get("score"), one["completion"]) for one in row.pop("completions")], 1, 0)


def _openai_preferences(row: Fields) -> None:
    row["chosen"] = row.pop("preferred_output")
    row["rejected"] = row.pop("non_preferred_output")
    if isinstance(row.get("input"), dict):
        row.update(row.pop("input"))


def _bedrock(row: Fields) -> None:
    row.pop("schemaVersion", None)
    if isinstance(row.get("toolConfig"), dict):
        row["tools"] = row.pop("toolConfig").get("tools")
    *earlier, last = row["messages"]
    if _holds(last.get("candidates"), "content"):
        row["messages"] = earlier
        sides = [
            (one.get("preferenceLabel"), {"role": "assistant", "content": one["content"]}) for one in last["candidates"]
        ]
        _take_pair(row, sides, "preferred", "non-preferred")


def _take_pair(row: Fields, sides: list[tuple[Any, Any]], better: Any, worse: Any) -> None:
    """Set `chosen` and `rejected` from two completions, each given with its rating."""
    if [rating for rating, _ in sides] not in ([better, worse], [worse, better]):
        raise BadRow(f"the row does not have one completion rated {better} and one rated {worse}. Make it a pair.")
    for rating, completion in sides:
        row["chosen" if rating == better else "rejected"] = completion


def _holds(value: Any, key: str) -> bool:
    """Return whether a value is a list of objects that all have this key."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and key in item for item in value)
