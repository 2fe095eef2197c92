"""Maps the paths of MaxText's config files to our packaged ones, so that its commands work."""

import re

_FOLDER = re.compile(r"(?:^|/)(?:maxtext|MaxText)/+configs/+(.+)")
# From where older releases of MaxText had a file to where it is now.
_MOVED = {
    r"(sft|dpo|rl|distillation|distillation-sft)\.yml": r"post_train/\g<0>",
    r"(gpu|tpu)_smoke_test\.yml": r"\1/\g<0>",
    r"models/gpu/(.+)": r"gpu/models/\1",
}
# What the files that we lack are for, by a pattern within their paths. The first match counts.
_LACKING = {
    r"\brl_\w+\.yml": "reinforcement learning in MaxText's own tests",
    "sft-vision": "training on images",
    r"inference|vllm|\bv5e/": "serving a model",
    "custom_mesh_and_rule": "sharding rules of your own",
}


def packaged_name(path: str) -> str:
    """Returns the name among our packaged files of a path of MaxText's. Others stay as they are."""
    if not (name := _name_in_maxtext(path)):
        return path
    for old, new in _MOVED.items():
        if match := re.fullmatch(old, name):
            return match.expand(new)
    return name


def why_lacking(path: str) -> str:
    """Returns the end of the message for a file that was not found; "" unless it is MaxText's."""
    if not (name := _name_in_maxtext(path)):
        return ""
    for pattern, purpose in _LACKING.items():
        if re.search(pattern, name):
            return f"it is MaxText's file for {purpose}, which this trainer does not have"
    return (
        "only some of MaxText's files are packaged (docs/models.md). Give the path of your copy "
        "of it, or its keys as arguments"
    )


def _name_in_maxtext(path: str) -> str:
    """Returns what follows MaxText's folder of configs in a local path, or ""."""
    match = _FOLDER.search(path)
    return match[1] if match and "://" not in path else ""
