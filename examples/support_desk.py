"""Writes made-up data for docs/fine_tuning.md: a shop's help desk, which routes each message.

python examples/support_desk.py

chats.jsonl has the conversations to train on. The other files have messages in other words:
prompts.jsonl for `maxtext generate`, and desk.yaml with questions.jsonl as a task for lm-eval.
"""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ITEMS = "lamp", "kettle", "backpack", "keyboard", "blanket", "teapot", "umbrella", "monitor"
OPENINGS = "", "Hello. ", "Hi there! ", "Good morning. ", "Please help. "
# For each team: its reply, and what customers write. The last two of those are never trained on.
TEAMS = {
    "Amber": (
        "We will check the payment for your {item}.",
        "I was charged twice for the {item}.",
        "The invoice for my {item} shows the wrong amount.",
        "My card was declined when I paid for the {item}.",
        "Why did the {item} cost more than the listed price?",
        "There is an extra fee on the bill for my {item}.",
        "You took too much money for the {item}.",
    ),
    "Birch": (
        "We will trace the parcel with your {item}.",
        "My {item} has still not arrived.",
        "The tracking page for my {item} has not changed in a week.",
        "The courier left my {item} at the wrong address.",
        "When will the {item} be delivered?",
        "The package with my {item} seems to be lost in the post.",
        "I am still waiting for the {item} to be shipped.",
    ),
    "Coral": (
        "We will replace your {item}.",
        "The {item} was broken when I opened the box.",
        "My {item} stopped working after two days.",
        "There is a crack in the {item}.",
        "A part of the {item} fell off.",
        "The {item} is damaged, and I cannot use it.",
        "My new {item} is faulty.",
    ),
    "Delta": (
        "We will help you sign in, so that you can order the {item}.",
        "I forgot my password, and want to order a {item}.",
        "My account is locked, so I cannot buy the {item}.",
        "The login page rejects my email when I try to get a {item}.",
        "I never got the code to sign in and order a {item}.",
        "I cannot log in to buy a {item}.",
        "How do I reset my password? I need a {item}.",
    ),
}
TASK = """\
task: desk
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: message
doc_to_choice: ["Team Amber", "Team Birch", "Team Coral", "Team Delta"]
doc_to_target: team
target_delimiter: ""
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


def exchange(rng: random.Random, is_unseen: bool) -> tuple[str, int, str]:
    """Returns a customer's message, the number of its team, and the desk's answer."""
    number, item = rng.randrange(len(TEAMS)), rng.choice(ITEMS)
    team, (reply, *messages) = list(TEAMS.items())[number]
    message = rng.choice(OPENINGS) + rng.choice(messages[-2:] if is_unseen else messages[:-2])
    return message.format(item=item), number, f"Team {team}. {reply.format(item=item)}"


def write(name: str, rows: Iterable[dict[str, Any]]) -> None:
    with Path(name).open("x") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def main() -> None:
    rng = random.Random(0)
    chats = [exchange(rng, is_unseen=False) for _ in range(400)]
    unseen = [exchange(rng, is_unseen=True) for _ in range(100)]
    turns = [
        [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]
        for message, _, answer in chats
    ]
    write("chats.jsonl", ({"messages": messages} for messages in turns))
    write("questions.jsonl", ({"message": message, "team": team} for message, team, _ in unseen))
    write("prompts.jsonl", ({"prompt": message} for message, _, _ in unseen))
    with Path("desk.yaml").open("x") as file:
        file.write(TASK)


if __name__ == "__main__":
    main()
