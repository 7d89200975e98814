"""Finds the collective operations in a compiled program's HLO text, and counts the bytes that they move."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?\("
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|to_apply|true_computation|false_computation)=%([\w.-]+)")


class Collective(NamedTuple):
    """One collective operation of a program.

    Args:
        kind: its HLO name, such as "all-reduce".
        shapes: the shapes of its results.
        received: the bytes that one device receives during one run of the program, assuming a ring algorithm.
        group: the number of devices that take part.
    """

    kind: str
    shapes: list[tuple[int, ...]]
    received: float
    group: int


def collectives(hlo: str, devices: int) -> list[Collective]:
    """Lists the collectives of a program that was compiled for this number of `devices`."""
    computations, entry = _computations(hlo)
    unique: dict[str, Collective] = {}

    def visit(name: str, repeats: int) -> None:
        for line in computations[name]:
            if match := _COLLECTIVE.search(line):
                # The TPU compiler spreads one transfer over several fusions, each with a copy of its line.
                channel = re.search(r"channel_id=\d+", line) if match[2] == "all-gather" else None
                key = f"{repeats} {match[1].split('{')[0]} {channel[0]}" if channel else line
                unique[key] = _collective(match, name, _group_size(line, devices), repeats)
            for called in _CALLED.findall(line):
                visit(called, repeats * _trip_count(line, computations))

    visit(entry, 1)
    return list(unique.values())


def _computations(hlo: str) -> tuple[dict[str, list[str]], str]:
    """Returns the lines of each HLO computation by its name, and the name of the entry computation."""
    computations: dict[str, list[str]] = {}
    lines: list[str] = []
    entry = ""
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY )?%([\w.-]+) \(", line):
            lines = computations[header[2]] = []
            entry = header[2] if header[1] else entry
        else:
            lines.append(line)
    return computations, entry


def _trip_count(line: str, computations: dict[str, list[str]]) -> int:
    """Returns how many times an HLO line runs the computation that it calls. This assumes that a loop counts
    from zero up to a constant, as every loop in a train step does."""
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
        return int(known[1])
    condition = re.search(r"condition=%([\w.-]+)", line)
    limit = condition and re.search(r"s32\[\]\S* constant\((\d+)\)", "\n".join(computations[condition[1]]))
    return int(limit[1]) if limit else 1


def _group_size(line: str, devices: int) -> int:
    """Returns the number of devices in a collective's replica group. HLO has three notations for it."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(counted[1])
    if named := re.search(r"replica_groups=mesh\[([^]]*)\][^{]*\{([^}]*)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        parts = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[axis]) for axis, part in parts)
    return devices


def _arrays(types: str) -> Iterator[tuple[tuple[int, ...], float]]:
    """Yields the shape and the size in bytes of each array in an HLO type."""
    for bits, dimensions in _ARRAY.findall(types):
        shape = tuple(int(size) for size in dimensions.split(",") if size)
        yield shape, math.prod(shape) * int(bits or 8) / 8


def _collective(match: re.Match[str], computation: str, group: int, repeats: int) -> Collective:
    arrays, kind = list(_arrays(match[1])), match[2]
    # The type of an asynchronous "-start" operation lists its operands before its results.
    if match[3] and kind != "all-reduce":
        arrays = arrays[1:2] if kind == "collective-permute" else arrays[len(arrays) // 2 :]
    share = (group - 1) / group
    if kind == "all-reduce" and computation.startswith("all-reduce-scatter"):
        kind, factor = "reduce-scatter", share  # The TPU compiler writes a reduce-scatter like this.
    else:
        factor = {"all-reduce": 2 * share, "reduce-scatter": group - 1, "collective-permute": 1}.get(
            kind, share
        )
    return Collective(
        kind, [shape for shape, _ in arrays], repeats * factor * sum(size for _, size in arrays), group
    )
