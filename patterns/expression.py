"""Patterns, written as expressions: `x * Sigmoid(x)`, `Conv(x, const.w, const.b.default(0)).named("conv")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import Any, Generic, Self, TypeAlias, TypeVar

from patterns.graph.views import Op

Term: TypeAlias = "Pattern | float"


class Pattern:
    """Matches a value. `+ - * / ** @` match operators, and `a | b` matches either pattern."""

    def __add__(self, other: Term) -> Call:
        return any_of("Add")(self, other)

    def __sub__(self, other: Term) -> Call:
        return any_of("Sub")(self, other)

    def __rsub__(self, other: Term) -> Call:
        return any_of("Sub")(other, self)

    def __mul__(self, other: Term) -> Call:
        return any_of("Mul")(self, other)

    def __truediv__(self, other: Term) -> Call:
        return any_of("Div")(self, other)

    def __rtruediv__(self, other: Term) -> Call:
        return any_of("Div")(other, self)

    def __pow__(self, other: Term) -> Call:
        return any_of("Pow")(self, other)

    def __matmul__(self, other: Term) -> Call:
        return any_of("MatMul")(self, other)

    def __or__(self, other: Pattern) -> Either:
        return Either((*get_alternatives(self), *get_alternatives(other)))

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True, eq=False)
class Capture(Pattern):
    """Matches any value, and passes it to the rule as `name`: as an array if `constant`, else as a `Tensor`."""

    name: str
    constant: bool = False
    optional: bool = False
    fallback: Any = None

    def default(self, fallback: Any) -> Self:
        """Return this capture as an optional input. If the input is absent, the rule receives `fallback`."""
        return replace(self, optional=True, fallback=fallback)


@dataclass(frozen=True, eq=False)
class Near(Pattern):
    """Matches a one-element constant that equals `value` within the relative `tolerance`."""

    value: float
    tolerance: float


@dataclass(frozen=True, eq=False)
class Call(Pattern):
    """Matches the first output of an operator in `types`. `guards` maps parameter names to values or predicates."""

    types: frozenset[str]
    operands: tuple[Pattern, ...]
    more_operands: bool = False
    guards: Mapping[str, Any] = field(default_factory=dict)
    condition: Callable[[Op], object] | None = None
    name: str | None = None
    is_shared: bool = False

    def named(self, name: str) -> Self:
        """Return this pattern with its node passed to the rule as the `Op` parameter `name`."""
        return replace(self, name=name)

    def shared(self) -> Self:
        """Return this pattern with consumers outside the match allowed. The node then stays in the graph for them."""
        return replace(self, is_shared=True)

    def where(self, condition: Callable[[Op], object]) -> Self:
        """Return this pattern restricted to nodes that satisfy `condition`."""
        return replace(self, condition=condition)


@dataclass(frozen=True, eq=False)
class Either(Pattern):
    """Matches any of `options`, which are tried in order."""

    options: tuple[Pattern, ...]


def get_alternatives(pattern: Pattern) -> tuple[Pattern, ...]:
    return pattern.options if isinstance(pattern, Either) else (pattern,)


def get_root_types(pattern: Pattern) -> set[str]:
    """Return the operator types that the root of `pattern` can match."""
    return {name for call in get_alternatives(pattern) if isinstance(call, Call) for name in call.types}


def near(value: float, tolerance: float = 1e-5) -> Near:
    """Return a pattern for the constant `value` as exporters round it, within the relative `tolerance`.

    A bare number in a pattern must be exact in the tensor's own type.
    """
    return Near(value, tolerance)


def any_of(*op_types: str) -> Callable[..., Call]:
    """Return a pattern constructor that matches any of `op_types`. A last operand `...` matches any further inputs."""

    def create_call(*operands: Term | EllipsisType, **guards: Any) -> Call:
        terms = [term if isinstance(term, Pattern) else Near(term, 0) for term in operands if term is not ...]
        return Call(frozenset(op_types), tuple(terms), len(terms) < len(operands), guards)

    return create_call


def product(a: Term, b: Pattern, c: Pattern) -> Pattern:
    """Return a pattern for `a * b * c` in any order and grouping."""
    return (a * b) * c | (a * c) * b | a * (b * c)


def scaled(pattern: Pattern, factor: float) -> Pattern:
    """Return a pattern for `pattern` multiplied by `factor`, or divided by its reciprocal."""
    return pattern * near(factor) | pattern / near(1 / factor)


_Item = TypeVar("_Item")


class _Namespace(Generic[_Item]):
    """Calls `factory` with the name of each attribute that is read, as in `var.x` and `const.w`."""

    def __init__(self, factory: Callable[[str], _Item]) -> None:
        self._factory = factory

    def __getattr__(self, name: str) -> _Item:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._factory(name)


var = _Namespace(Capture)
const = _Namespace(lambda name: Capture(name, constant=True))
x, y = var.x, var.y
