"""A kind of work, and how its answers are compared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from bench.shop import Shop

Work = Callable[[Shop, int], object]


@dataclass(frozen=True)
class Kind:
    name: str
    # Does the work of one turn, and gives its answer. Each turn has other inputs.
    run: Work
    # This comes before each turn, and isn't timed.
    prepare: Work | None = None
    # The order of the arrays in its answer matters.
    is_ordered: bool = True
    # It also runs with TLS and authentication, and on sets of three members.
    is_everywhere: bool = False


def canonical(value: object, is_ordered: bool) -> object:
    """Sums of doubles differ in their last digits, since the order of adding is open."""
    if isinstance(value, float):
        return f"{value:.9g}"
    if isinstance(value, dict):
        return [(name, canonical(own, is_ordered)) for name, own in value.items()]
    if isinstance(value, (list, tuple)):
        items = [canonical(own, is_ordered) for own in value]
        return items if is_ordered else sorted(items, key=repr)
    return value


def pick(turn: int, count: int, among: int) -> list[int]:
    """Different numbers below `among`, in no order."""
    return [(turn * count + n) * 7919 % among for n in range(count)]
