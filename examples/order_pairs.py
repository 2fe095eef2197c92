"""Writes preference pairs in which the better answer quotes the right one of two order numbers.

python examples/order_pairs.py pairs.jsonl 400
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

ITEMS = "kettle", "lamp", "tent", "printer", "jacket", "blender", "chair", "radio", "watch", "rug"
FAULTS = "arrived broken", "never came", "is the wrong colour", "stopped working"


def pair(rng: random.Random) -> dict[str, Any]:
    items, numbers = rng.sample(ITEMS, 2), rng.sample(range(100, 1000), 2)
    faulty = rng.randrange(2)
    message = (
        f"Order {numbers[0]} was a {items[0]}, and order {numbers[1]} was a {items[1]}. "
        f"The {items[faulty]} {rng.choice(FAULTS)}."
    )
    chosen, rejected = (
        [{"role": "assistant", "content": f"Sorry! I will refund order {numbers[which]}."}]
        for which in (faulty, 1 - faulty)
    )
    return {
        "prompt": [{"role": "user", "content": message}],
        "chosen": chosen,
        "rejected": rejected,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("count", type=int)
    options, rng = parser.parse_args(), random.Random(0)
    options.file.write_text("".join(json.dumps(pair(rng)) + "\n" for _ in range(options.count)))


if __name__ == "__main__":
    main()
