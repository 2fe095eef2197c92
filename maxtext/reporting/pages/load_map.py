"""The report's map of the experts' load: a row for each layer, and a cell for each expert."""

import dataclasses

import numpy as np

from maxtext.reporting import expert_load

# The classes of cells, by an expert's tokens over its layer's mean. The first is for none at all.
_BOUNDS = 1e-9, 1 / 2, 4 / 5, 5 / 4, 2, 4
LEGEND = "none", "under 0.5", "to 0.8", "even", "over 1.25", "over 2", "over 4"
_MAX_CELLS = 2**16  # Twice those of the largest published model.


@dataclasses.dataclass(frozen=True)
class LoadMap:
    """One run's heat map. If it cannot be drawn, `fault` says why."""

    fault: str = ""
    load: expert_load.RecentLoad | None = None
    paths: tuple[str, ...] = ()  # For each entry of LEGEND, an SVG path over its cells.
    busiest: tuple[int, int, float] = (0, 0, 0.0)  # Its layer, its number and its relative load.
    idle: int = 0  # The experts that no token chose.


def of_run(folder: str) -> LoadMap | None:
    """Returns the map of a run's latest steps, or None if it has no experts."""
    try:
        load = expert_load.read(folder)
    except ValueError as error:
        return LoadMap(str(error))
    if load is None:
        return None
    if load.tokens.size > _MAX_CELLS:
        return LoadMap(f"the model has over {_MAX_CELLS:,} experts; see {expert_load.FILE}")
    relative = load.tokens / np.maximum(load.tokens.mean(1, keepdims=True), _BOUNDS[0])
    classes = np.digitize(relative, _BOUNDS)
    paths = tuple(
        "".join(f"M{expert} {row}.5h1" for row, expert in np.argwhere(classes == number))
        for number in range(len(LEGEND))
    )
    row, expert = np.unravel_index(relative.argmax(), relative.shape)
    busiest = load.layers[row], int(expert), float(relative.max())
    return LoadMap("", load, paths, busiest, int((load.tokens == 0).sum()))
