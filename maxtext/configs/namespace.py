"""The keys as attributes, for a user's function that was written for MaxText's config object."""

import copy
import types

from maxtext.configs import maxtext_keys, values
from maxtext.configs.schema import Config


def of(c: Config) -> types.SimpleNamespace:
    """Returns a copy of the keys, with `rl.x` as `.rl.x`. The secret one is left out.

    MaxText's keys that do not act here have their defaults.
    """
    groups = maxtext_keys.groups().items()
    unused = {key: values.typed(group.keys[key]) for key, group in groups if key in group.keys}
    root = types.SimpleNamespace()
    for key, value in (unused | c.public()).items():
        *outer, name = key.split(".")
        holder = root
        for part in outer:
            holder = vars(holder).setdefault(part, types.SimpleNamespace())
        setattr(holder, name, copy.deepcopy(value))
    return root
