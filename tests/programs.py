"""Reads the text of a program that XLA has compiled."""

import dataclasses
import math
import re

import numpy as np

_COLLECTIVE = re.compile(
    r"= (?P<result>.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)"
    r"(-start)?\("
)


@dataclasses.dataclass
class Collective:
    kind: str
    groups: list  # Of the devices that exchange data, by their place in the mesh.
    elements: int  # Of all its results.
    is_in_a_loop: bool

    def crosses(self, devices_in_a_node):
        return any(len({d // devices_in_a_node for d in group}) > 1 for group in self.groups)


def collectives(program):
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*\{\n((?:  .*\n)*)\}", program, re.MULTILINE))
    looped, new = set(), set(re.findall(r"body=(%[\w.-]+)", program))
    while new:
        looped |= new
        new = {x for name in new for x in re.findall(r"%[\w.-]+", bodies[name]) if x in bodies}
        new -= looped
    return [
        Collective(found[2], _groups(line), _elements(found["result"]), name in looped)
        for name, body in bodies.items()
        for line in body.splitlines()
        if (found := _COLLECTIVE.search(line))
    ]


def _numbers(text):
    return list(map(int, re.findall(r"\d+", text)))


def _elements(result):
    return sum(math.prod(_numbers(shape)) for shape in re.findall(r"\[([\d,]*)\]", result))


def _groups(line):
    """XLA writes them as lists, as a reshaped and transposed range, or as axes of a mesh."""
    if found := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", line):
        return [_numbers(group) for group in found[1].split("},")]
    if found := re.search(r"replica_groups=\[([\d,]+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)", line):
        return _range(found[2]).reshape(_numbers(found[1])).tolist()
    found = re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", line)
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", found[1])}
    assert ":" not in found[3], line  # A part of an axis.
    over = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", found[3])]
    devices = _range(found[2]) if found[2] else np.arange(math.prod(sizes.values()))
    grid = np.moveaxis(devices.reshape(list(sizes.values())), over, range(len(over)))
    return grid.reshape(math.prod(grid.shape[: len(over)]), -1).T.tolist()


def _range(text):
    shape, _, order = text.partition("T")
    if not shape.startswith("["):
        return np.array(_numbers(text))
    grid = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return grid.transpose(_numbers(order)) if order else grid
