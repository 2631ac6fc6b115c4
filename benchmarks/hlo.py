"""Reads the text of a compiled GPU program for what would make it slow."""

import math
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%[\w.-]+) = (.*?) ([\w-]+)\((.*)")
_VIEWS = ("parameter", "get-tuple-element", "bitcast", "tuple", "while", "conditional", "call", "opt-barrier")


class Instruction(NamedTuple):
    name: str
    shapes: list[tuple[str, tuple[int, ...]]]  # of its results, each with its element type
    operation: str
    rest: str  # its operands and attributes


def computations(text: str) -> dict[str, list[Instruction]]:
    found: dict[str, list[Instruction]] = {}
    current: list[Instruction] = []
    for line in text.splitlines():
        header = re.match(r"(?:ENTRY )?(%[\w.-]+) .*\{$", line)
        instruction = _INSTRUCTION.match(line)
        if header:
            current = found[header[1]] = []
        elif instruction:
            name, result, operation, rest = instruction.groups()
            shapes = re.findall(r"(\w+)\[([\d,]*)\]", result)
            sizes = [(kind, tuple(map(int, re.findall(r"\d+", shape)))) for kind, shape in shapes]
            current.append(Instruction(name, sizes, operation, rest))
    return found


def waiting_loops(text: str) -> list[Instruction]:
    """The loops of unknown length. After each round, the host reads whether to go on."""
    loops = (one for body in computations(text).values() for one in body if one.operation == "while")
    return [loop for loop in loops if "known_trip_count" not in loop.rest]


def copies_in_loop(text: str, loop: Instruction, shapes: Collection[tuple[int, ...]]) -> list[Instruction]:
    """What reads an array of one of `shapes` inside the loop, and writes at least as much somewhere else."""
    copies = []
    for body in _bodies(computations(text), loop):
        sizes: dict[str, int] = {}  # of those arrays and their views
        for one in body:
            operands = re.findall(r"%[\w.-]+", one.rest.partition("), ")[0])
            read = [sizes[name] for name in operands if name in sizes]
            if one.operation == "get-tuple-element" and one.shapes[0][1] in shapes:
                sizes[one.name] = math.prod(one.shapes[0][1][-2:])
            elif one.operation == "bitcast" and read:
                sizes[one.name] = read[0]
            elif one.operation not in _VIEWS and read and _writes(one, min(read)):
                copies.append(one)
    return copies


def _writes(instruction: Instruction, size: int) -> bool:
    """A product's partial sums and cuBLAS's scratch space may be larger than a small weight, but are no copy of it."""
    if re.search(r"gemm|__cublas", instruction.rest):
        return False
    return any(math.prod(shape) >= size for _, shape in instruction.shapes)


def _bodies(found: dict[str, list[Instruction]], caller: Instruction) -> Iterator[list[Instruction]]:
    """The computations that run inside a loop, a branch or a call, but not those that are fused into one kernel."""
    if caller.operation not in ("while", "conditional", "call"):
        return
    for name in re.findall(r"%[\w.-]+", caller.rest):
        if name in found:
            yield found[name]
            for inner in found[name]:
                yield from _bodies(found, inner)
