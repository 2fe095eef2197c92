"""Turns a reasoning trace with <Parallel> blocks into the paths of a tree.

A thread is generated without its siblings, and the text after a block sees them all. So one path,
the spine, holds the whole trace, and each later thread also branches off where the first one
starts.
"""

from collections.abc import Mapping

import numpy as np

from maxtext.data.trees import TokenPath

_NAMES = "Think", "Parallel", "Outlines", "Outline", "Thread", "Conclusion"
TAGS = [f"<{slash}{name}>" for name in _NAMES for slash in ("", "/")]
# The tags that each tag may lie directly inside. <Think> has no part in the structure.
_INSIDE = {
    "Parallel": [""],
    "Outlines": ["Parallel"],
    "Outline": ["Outlines", "Parallel"],
    "Thread": ["Parallel"],
    "Conclusion": ["Parallel"],
}


def branch(path: TokenPath, tag_ids: Mapping[str, int], train_on_joined: bool) -> list[TokenPath]:
    """Returns the spine, and then a path for each thread but a block's first; last block first.

    With `train_on_joined`, those threads have weight in the spine too, where they see their earlier
    siblings. Raises ValueError if the tags are not well nested.
    """
    spine, branches = TokenPath(path.tokens, path.weights.copy()), []
    for first, *others in reversed(_blocks(path, tag_ids)):
        for thread in others:
            taken = np.r_[: first.start, thread]
            weights = path.weights[taken]
            weights[: first.start] = 0  # The shared prefix takes its weights from the spine.
            branches.append(TokenPath(path.tokens[taken], weights))
        if others and not train_on_joined:
            spine.weights[first.stop : others[-1].stop] = 0
    return [spine, *branches]


def _blocks(path: TokenPath, tag_ids: Mapping[str, int]) -> list[list[slice]]:
    """Returns the token ranges of each block's threads.

    Tags without weight, such as those in a prompt, count as ordinary text.
    """
    tags = {number: tag for tag, number in tag_ids.items() if "Think" not in tag}
    blocks: list[list[slice]] = []
    opened = [("", 0)]
    for at in np.flatnonzero(np.isin(path.tokens, list(tags)) & (path.weights > 0)).tolist():
        tag, (inside, start) = tags[int(path.tokens[at])], opened[-1]
        name = tag.strip("</>")
        where = f"inside the <{inside}> of token {start}" if inside else "outside any <Parallel>"
        if not (name == inside if "/" in tag else inside in _INSIDE[name]):
            raise ValueError(f"{tag} at token {at} is {where}; mend or remove this trace")
        if "/" not in tag:
            opened.append((name, at))
            if name == "Parallel":
                blocks.append([])
            continue
        opened.pop()
        if name == "Thread":
            blocks[-1].append(slice(start, at + 1))
        elif name == "Parallel" and not blocks[-1]:
            raise ValueError(f"the <Parallel> of token {start} has no <Thread>; mend or remove it")
    if len(opened) > 1:
        name, start = opened[-1]
        raise ValueError(
            f"the <{name}> of token {start} is never closed; mend or remove this trace"
        )
    return blocks
