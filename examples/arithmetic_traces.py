"""Writes conversations whose answers work out several products in parallel threads.

python examples/arithmetic_traces.py train.jsonl 400 --seed 0
"""

import argparse
import json
import random
from pathlib import Path


def conversation(rng: random.Random) -> list[dict[str, str]]:
    pairs = [(rng.randint(2, 9), rng.randint(2, 9)) for _ in range(rng.randint(2, 3))]
    numbered = list(enumerate(pairs, 1))
    outlines = "".join(f"<Outline>{n}: {a}*{b}</Outline>\n" for n, (a, b) in numbered)
    threads = "".join(f"<Thread>\n{n}: {a}*{b} = {a * b}\n</Thread>" for n, (a, b) in numbered)
    products = [a * b for a, b in pairs]
    answer = (
        f"<Parallel>\n<Outlines>\n{outlines}</Outlines>\n{threads}\n</Parallel>\n"
        f"{' + '.join(map(str, products))} = {sum(products)}"
    )
    return [
        {"role": "user", "content": f"What is {' + '.join(f'{a}*{b}' for a, b in pairs)}?"},
        {"role": "assistant", "content": answer},
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    rows = (json.dumps({"messages": conversation(rng)}) + "\n" for _ in range(options.count))
    options.file.write_text("".join(rows))


if __name__ == "__main__":
    main()
