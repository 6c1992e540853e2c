"""Elementwise operators, reductions and products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tp_plan._splitting.labels import spelled_out
from tp_plan._tracing.algebra import UnknownError
from tp_plan._tracing.aten.views import narrow
from tp_plan._tracing.calls import Call, substituted
from tp_plan._tracing.nodes import Value
from tp_plan._tracing.translation import Translator, translates

_SELU = (1.0507009873554805, 1.6732632423543772)


def _hard_sigmoid(f: Callable[..., Any], x: Any) -> Any:
    return f("clamp", f("add", f("divide", x, 6), 0.5), 0, 1)


def _clamp(f: Callable[..., Any], x: Any, least: Any = None, most: Any = None) -> Any:
    return f("clamp", x, -math.inf if least is None else least, math.inf if most is None else most)


def _elu(f: Callable[..., Any], x: Any, alpha: float, scale: float = 1, gain: float = 1) -> Any:
    if gain != 1:
        raise UnknownError
    return f("multiply", f("elu", x, alpha), scale)


def _divide(f: Callable[..., Any], a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None:
        raise UnknownError
    return f("divide", a, b)


# Each formula gets the function that applies one of the graph's functions, and the arguments.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda f, a, b, alpha=1: f("add", a, f("multiply", b, alpha)),
    "sub": lambda f, a, b, alpha=1: f("subtract", a, f("multiply", b, alpha)),
    "rsub": lambda f, a, b, alpha=1: f("subtract", b, f("multiply", a, alpha)),
    "mul": lambda f, a, b: f("multiply", a, b),
    "div": _divide,
    "true_divide": _divide,
    "neg": lambda f, a: f("multiply", a, -1),
    "pow": lambda f, a, b: f("power", a, b),
    "square": lambda f, a: f("power", a, 2),
    "sqrt": lambda f, a: f("power", a, 0.5),
    "rsqrt": lambda f, a: f("power", a, -0.5),
    "reciprocal": lambda f, a: f("divide", 1, a),
    "log1p": lambda f, a: f("log", f("add", a, 1)),
    "log2": lambda f, a: f("divide", f("log", a), math.log(2)),
    "expm1": lambda f, a: f("subtract", f("exp", a), 1),
    "gt": lambda f, a, b: f("greater", a, b),
    "lt": lambda f, a, b: f("greater", b, a),
    "ge": lambda f, a, b: f("subtract", 1, f("greater", b, a)),
    "le": lambda f, a, b: f("subtract", 1, f("greater", a, b)),
    "eq": lambda f, a, b: f("equal", a, b),
    "ne": lambda f, a, b: f("subtract", 1, f("equal", a, b)),
    "sign": lambda f, a: f("subtract", f("greater", a, 0), f("greater", 0, a)),
    "masked_fill": lambda f, a, mask, fill: f("where", mask, fill, a),
    "clamp": _clamp,
    "clip": _clamp,
    "hardtanh": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda f, a, most: _clamp(f, a, None, most),
    "relu6": lambda f, a: _clamp(f, a, 0, 6),
    "elu": _elu,
    "selu": lambda f, a: _elu(f, a, _SELU[1], _SELU[0]),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda f, a: f("multiply", a, _hard_sigmoid(f, a)),
    "softplus": lambda f, a, beta, _: f("divide", f("softplus", f("multiply", a, beta)), beta),
    "log_sigmoid": lambda f, a: f("multiply", f("softplus", f("multiply", a, -1)), -1),
    "lerp": lambda f, a, b, share: f("add", a, f("multiply", f("subtract", b, a), share)),
    "addcmul": lambda f, a, b, c, value=1: f("add", a, f("multiply", f("multiply", b, c), value)),
}
for _name in "exp log abs sin cos erf detach maximum minimum where leaky_relu".split():  # noqa: SIM905
    _FORMULAS[_name] = partial(lambda name, f, *args: f(name, *args), _name)


@translates(*_FORMULAS, takes_calls=True)
def formula(t: Translator, *args: Any, **kwargs: Any) -> Any:
    if any(each.example.is_complex() for each in t.call.sources()):
        raise UnknownError
    args, kwargs = substituted((args, kwargs), t.term)
    result = _FORMULAS[t.call.name](t.apply, *args, **kwargs)
    if isinstance(result, float):
        raise UnknownError
    return result.expanded(t.shape) if isinstance(result, Value) else result


@translates("relu", "silu", "tanh", "sigmoid", "gelu")
def activation(t: Translator, x: Value, approximate: str = "none") -> Value:
    return t.activation(t.call.name + ("_tanh" if approximate == "tanh" else ""), x)


@translates("mish")
def mish(t: Translator, x: Value) -> Any:
    return t.apply("multiply", x, t.activation("tanh", t.apply("softplus", x)))


@translates("prelu")
def prelu(t: Translator, x: Value, slopes: Value) -> Any:
    return t.apply("leaky_relu", x, Value(slopes.node, slopes.axes + [[]] * (x.rank - 2)))


@translates("glu")
def glu(t: Translator, x: Value, axis: int) -> Any:
    half = x.shape[axis] // 2
    first, gate = (narrow(t, x, axis, start, half) for start in (0, half))
    return t.apply("multiply", first, t.activation("sigmoid", gate))


@translates("sum", "mean", "amax")
def reduction(t: Translator, x: Value, axes: Any = None, keeps: bool = False, **_: Any) -> Any:
    return t.reduced(t.call.name.replace("amax", "max"), x, axes, keeps)


@translates("amin")
def least(t: Translator, x: Value, axes: Any, keeps: bool) -> Any:
    return t.apply("multiply", t.reduced("max", t.apply("multiply", x, -1), axes, keeps), -1)


@translates("max", "min")
def extreme(t: Translator, x: Value, other: Any = None, keeps: bool = False) -> Any:
    is_max = t.call.name == "max"
    if isinstance(other, Value):
        return t.apply("maximum" if is_max else "minimum", x, other)
    result = t.reduced("max", x, other, keeps) if is_max else least(t, x, other, keeps)
    return result if other is None else [result]


@translates("var", "std")
def spread(t: Translator, x: Value, axes: Any = None, *rest: Any, **keys: Any) -> Any:
    if isinstance(axes, bool):
        raise t.mixing()
    correction, keeps = rest or (keys.get("correction"), keys.get("keepdim", False))
    centred = t.apply("subtract", x, t.reduced("mean", x, axes, True))
    result = t.reduced("mean", t.apply("power", centred, 2), axes, keeps)
    count = math.prod(x.shape) // math.prod(t.shape)
    result = t.apply(
        "multiply", result, count / (count - (1 if correction is None else correction))
    )
    return t.apply("power", result, 0.5 if t.call.name == "std" else 1)


@translates("linalg_vector_norm", "linalg_norm", "norm")
def norm(
    t: Translator, x: Value, power: Any, axes: Any = None, keeps: bool = False, **_: Any
) -> Any:
    if power not in (None, 1, 2) or (t.call.name == "linalg_norm" and len(axes or ()) != 1):
        raise UnknownError
    terms = t.apply("abs", x) if power == 1 else t.apply("power", x, 2)
    return t.apply("power", t.reduced("sum", terms, axes, keeps), 1 / (power or 2))


@translates("logsumexp")
def log_sum_exp(t: Translator, x: Value, axes: Any, keeps: bool) -> Value:
    most = t.apply("detach", t.reduced("max", x, axes, True))
    sums = t.reduced("sum", t.apply("exp", t.apply("subtract", x, most)), axes, True)
    return t.reshaped(t.apply("add", t.apply("log", sums), most), t.shape)


@translates("softmax", "_softmax", "log_softmax", "_log_softmax")
def softmax(t: Translator, x: Value, axis: int, *_: Any) -> Value:
    if x.shape[axis] == 1:
        raise UnknownError
    return t.rows("softmax", x, [axis], log="log" in t.call.name)


@translates("matmul", "mm", "bmm", "mv", "dot")
def matmul(t: Translator, a: Value, b: Value) -> Value:
    return t.matmul(a, b)


@translates("addmm", "baddbmm", takes_calls=True)
def add_product(
    t: Translator, bias: Call, a: Call, b: Call, beta: float = 1, alpha: float = 1
) -> Any:
    if (beta, alpha, len(bias.shape), len(b.shape)) == (1, 1, 1, 2):
        return t.linear(t.value(a), t.value(b).permuted([1, 0]), t.value(bias))
    product = t.apply("multiply", t.matmul(t.value(a), t.value(b)), alpha)
    return t.apply("add", product, t.apply("multiply", t.term(bias), beta)) if beta else product


@translates("einsum")
def einsum(t: Translator, equation: str, operands: Sequence[Value], **_: Any) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [
        (x, spelled_out(term, x.rank)) for x, term in zip(operands, left.split(","), strict=True)
    ]
    if not arrow or any(len(set(own)) < len(own) for _, own in terms):
        raise UnknownError
    output = spelled_out(right, len(t.shape))
    while len(terms) > 1:
        one, other, *terms = terms
        needed = {letter for _, own in terms for letter in own} | set(output)
        kept = [each for each in dict.fromkeys([*one[1], *other[1]]) if each in needed]
        terms.insert(0, (t.product(kept, one, other), kept))
    x, own = terms[0]
    summed = [axis for axis, letter in enumerate(own) if letter not in output]
    x = t.reduced("sum", x, summed) if summed else x
    kept = [letter for letter in own if letter in output]
    return x.permuted([kept.index(letter) for letter in output])
