"""A task for `maxtext rl`: its reward function, and a command that writes its prompts.

python examples/largest_number.py prompts.jsonl 400
"""

import argparse
import json
import random
import re
from pathlib import Path
from typing import Any


def is_right(completions: list[list[dict[str, str]]], answer: list[int], **_: Any) -> list[bool]:
    """Rewards a completion whose only number is the answer. Listing them all earns nothing."""
    numbers = [set(re.findall(r"\d+", turns[0]["content"])) for turns in completions]
    return [found == {str(right)} for found, right in zip(numbers, answer, strict=True)]


def row(rng: random.Random) -> dict[str, Any]:
    numbers = rng.sample(range(10, 100), 3)
    question = "Which is the largest of {}, {} and {}?".format(*numbers)
    return {"prompt": [{"role": "user", "content": question}], "answer": max(numbers)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("count", type=int)
    options, rng = parser.parse_args(), random.Random(0)
    options.file.write_text("".join(json.dumps(row(rng)) + "\n" for _ in range(options.count)))


if __name__ == "__main__":
    main()
