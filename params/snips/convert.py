"""Turn the published SNIPS files into data/snips/train.jsonl and data/snips/test.jsonl.

    python params/snips/convert.py FOLDER

FOLDER holds train_INTENT_full.json and validate_INTENT.json for the seven intents, at any depth, as in
2017-06-custom-intent-engines of https://github.com/sonos/nlu-benchmark. The published validation requests
become the test rows. An answer is one flat JSON object: the intent, then the slots in the order spoken. A
slot that a request fills twice holds a list.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

PATTERNS = {"train": "train_*_full.json", "test": "validate_*.json"}


def read(file: Path) -> dict[str, list[dict[str, list[dict[str, str]]]]]:
    # One file has an emoji written as two UTF-16 surrogates, which is not valid UTF-8.
    text = file.read_bytes().decode("utf-8", "surrogatepass")
    return json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16"))


def rows(file: Path) -> Iterator[dict[str, str]]:
    for intent, requests in read(file).items():
        for request in requests:
            slots: dict[str, list[str]] = {}
            for span in request["data"]:
                if "entity" in span:
                    slots.setdefault(span["entity"], []).append(span["text"].strip())
            answer = {"intent": intent} | {name: v[0] if len(v) == 1 else v for name, v in slots.items()}
            yield {
                "prompt": "".join(span["text"] for span in request["data"]).strip(),
                "completion": json.dumps(answer, ensure_ascii=False, separators=(",", ":")),
                "intent": intent,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=Path("data/snips"))
    arguments = parser.parse_args()
    for split, pattern in PATTERNS.items():
        files = sorted(arguments.folder.rglob(pattern), key=lambda file: file.name)
        if not files:
            parser.error(f"{arguments.folder} holds no file named {pattern}")
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for file in files for row in rows(file)]
        target = arguments.out / f"{split}.jsonl"
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text("".join(lines), encoding="utf-8")
        print(f"{target}: {len(lines)} rows")


if __name__ == "__main__":
    main()
