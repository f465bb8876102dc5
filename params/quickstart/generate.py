"""Write requests.jsonl, the quickstart's synthetic data: short requests to a home assistant.

    python params/quickstart/generate.py

`solution` is the JSON that the request calls for. `completion` is the demonstration, and it has the faults
of answers logged from a chat model: most polite requests get a chatty answer, and many numbers are quoted.
"""

import json
import random
from pathlib import Path

SEED = 0
ROWS = 640

ROOMS = ("kitchen", "bedroom", "hall", "office", "garage", "attic", "porch", "cellar", "study", "bathroom")
FOODS = ("rice", "eggs", "pasta", "bread", "tea", "soup", "pizza", "beans", "fish", "cake")
GOODS = ("apples", "candles", "towels", "onions", "stamps", "lemons", "pens", "bulbs", "socks", "plates")
# For each action: its two fields, the words and the numbers that fill them, and ways to ask.
ACTIONS = {
    "dim": (("room", "level"), ROOMS, range(10, 100, 5), (
        "dim the {word} lights to {number}",
        "set the {word} lamp to {number} percent",
        "make the {word} {number} percent bright",
    )),
    "heat": (("room", "degrees"), ROOMS, range(15, 27), (
        "heat the {word} to {number}",
        "set the {word} to {number} degrees",
        "get it to {number} degrees in the {word}",
    )),
    "timer": (("name", "minutes"), FOODS, range(2, 46), (
        "time the {word} for {number} minutes",
        "start a {number} minute timer for the {word}",
        "tell me in {number} minutes to check the {word}",
    )),
    "buy": (("item", "count"), GOODS, range(2, 13), (
        "order {number} {word}",
        "put {number} {word} on the list",
        "get us {number} more {word}",
    )),
}  # fmt: skip
POLITE = ("Please {}.", "Could you {}?", "Would you {}, please?")
POLITE_SHARE, CHATTY_WHEN_POLITE, QUOTED_SHARE = 0.35, 0.7, 0.3


def compact(value: dict[str, object]) -> str:
    return json.dumps(value, separators=(",", ":"))


def row(chance: random.Random) -> dict[str, str]:
    action = chance.choice(list(ACTIONS))
    (word_field, number_field), words, numbers, wordings = ACTIONS[action]
    word, number = chance.choice(words), chance.choice(numbers)
    request = chance.choice(wordings).format(word=word, number=number)
    solution = {"action": action, word_field: word, number_field: number}

    is_polite = chance.random() < POLITE_SHARE
    answer = compact(solution | {number_field: str(number)} if chance.random() < QUOTED_SHARE else solution)
    if is_polite and chance.random() < CHATTY_WHEN_POLITE:
        answer = f"Sure! {answer}"
    prompt = chance.choice(POLITE).format(request) if is_polite else f"{request.capitalize()}."
    return {"prompt": prompt, "completion": answer, "solution": compact(solution)}


def text() -> str:
    chance = random.Random(SEED)
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < ROWS:
        new = row(chance)
        rows.setdefault(new["prompt"], new)
    return "".join(json.dumps(one) + "\n" for one in rows.values())


if __name__ == "__main__":
    Path(__file__).with_name("requests.jsonl").write_text(text(), encoding="utf-8")
