"""Attention blocks with each mask pattern, and inputs for them."""

import numpy as np
import onnx

from compiler.testing import parse

LENGTH, WIDTH = 16, 16
LOWEST = np.finfo(np.float32).min
FILLS = {"minus_infinity": -np.inf, "lowest": LOWEST, "billion": -1e9, "ten_thousand": -1e4}

_INVERTED = "u = Unsqueeze(mask, axes) f = Cast<to=1>(u) inverted = Sub(one, f) "
_PADDING = _INVERTED + "term = Mul(inverted, fill) "
_KEPT = "u = Unsqueeze(mask, axes) kept = Cast<to=9>(u) "
_SOFTMAX = " p = Softmax(z) y = MatMul(p, v)"
_GUARDED = " w = Softmax(z) bad = IsNaN(w) p = Where(bad, zero, w) y = MatMul(p, v)"
_FINITE = ["lowest", "billion", "ten_thousand"]

# The type of the mask input, the nodes from the scores `s` to the output `y`, and the fill values.
PATTERNS = {
    "additive": ("int64", _PADDING + "z = Add(s, term)" + _SOFTMAX, _FINITE),
    "additive_float": ("float", _PADDING + "z = Add(term, s)" + _SOFTMAX, _FINITE),
    "additive_guarded": ("int64", _PADDING + "z = Add(s, term)" + _GUARDED, ["lowest"]),
    "subtracted": ("int64", _INVERTED + "n = Neg(fill) t = Mul(inverted, n) z = Sub(s, t)" + _SOFTMAX, _FINITE[:2]),
    "scaled_afterwards": ("int64", _PADDING + "a = Add(s, term) z = Div(a, two)" + _SOFTMAX, _FINITE[::2]),
    "with_bias": ("int64", _PADDING + "b = Add(bias, term) z = Add(s, b)" + _SOFTMAX, ["lowest"]),
    "logarithm": ("int64", _INVERTED + "t = Log(f) z = Add(s, t)" + _SOFTMAX, ["minus_infinity"]),
    "masked_fill": ("int64", _KEPT + "z = Where(kept, s, fill)" + _SOFTMAX, list(FILLS)),
    "compared": (
        "int64",
        "u = Unsqueeze(mask, axes) padded = LessOrEqual(u, no) z = Where(padded, fill, s)" + _SOFTMAX,
        ["billion"],
    ),
    "where_then_add": ("bool", _KEPT + "t = Where(kept, zero, fill) z = Add(s, t)" + _GUARDED, list(FILLS)),
    "inverted_fill": (
        "int64",
        "u = Unsqueeze(mask, axes) e = Expand(u, square) f = Cast<to=1>(e) i = Sub(one, f) b = Cast<to=9>(i) "
        "t = Where(b, fill, i) z = Add(s, t)" + _SOFTMAX,
        ["lowest"],
    ),
    "constant": ("int64", "z = Add(s, causal)" + _SOFTMAX, list(FILLS)),
    "constant_with_empty_row": ("int64", "z = Add(s, strict)" + _GUARDED, list(FILLS)),
    "constant_where": ("int64", "z = Where(triangle, s, fill)" + _SOFTMAX, ["minus_infinity", "ten_thousand"]),
    "trilu": (
        "int64",
        _KEPT + "e = Expand(kept, square) t = Trilu<upper=0>(e) z = Where(t, s, fill)" + _SOFTMAX,
        ["lowest"],
    ),
    "causal_plus_padding": ("int64", _PADDING + "t = Add(causal, term) z = Add(s, t)" + _SOFTMAX, _FINITE),
    "causal_plus_float_padding": ("float", _PADDING + "t = Add(s, causal) z = Add(t, term)" + _SOFTMAX, ["lowest"]),
    "causal_where_plus_padding": (
        "int64",
        _PADDING + "t = Where(triangle, s, fill) z = Add(t, term)" + _SOFTMAX,
        _FINITE[::2],
    ),
    "infinite_causal_plus_padding": (
        "int64",
        _PADDING + "t = Where(triangle, s, infinite) z = Add(t, term)" + _SOFTMAX,
        _FINITE[::2],
    ),
    "two_fills": (
        "bool",
        _KEPT + "t = Where(triangle, s, fill) z = Where(kept, t, fill)" + _SOFTMAX,
        ["minus_infinity", "billion"],
    ),
    "bounded_and_reshaped": (
        "int64",
        _PADDING + "t = Add(causal, term) a = Add(s, t) b = Max(a, fill) z = Reshape(b, flat) w = Softmax(z) "
        "p = Reshape(w, heads) y = MatMul(p, v)",
        ["lowest"],
    ),
    "additive_input": ("additive", "z = Add(s, mask)" + _GUARDED, list(FILLS)),
    "operator_causal": ("int64", "y = Attention<is_causal=1>(q, k, v)", ["minus_infinity"]),
    "operator_constant": ("int64", "y = Attention(q, k, v, strict)", ["minus_infinity", "lowest", "ten_thousand"]),
    "operator_boolean": (
        "bool",
        _KEPT + "e = Expand(kept, square) y = Attention<is_causal=1>(q, k, v, e)",
        ["minus_infinity"],
    ),
    "operator_additive": (
        "additive",
        "e = Expand(mask, square) y = Attention<is_causal=1>(q, k, v, e)",
        ["minus_infinity", "lowest", "ten_thousand"],
    ),
}
CASES = [(pattern, fill) for pattern, (_, _, fills) in PATTERNS.items() for fill in fills]


def build_model(pattern, fill):
    mask_type, body, _ = PATTERNS[pattern]
    mask = f"float[1, 1, 1, {LENGTH}]" if mask_type == "additive" else f"{mask_type}[1, {LENGTH}]"
    tensor = f"float[1, 2, {LENGTH}, {WIDTH}]"
    model = parse(
        f"""g ({tensor} q, {tensor} k, {tensor} v, {mask} mask) => ({tensor} y) {{
            keys = Transpose<perm=[0, 1, 3, 2]>(k) product = MatMul(q, keys) s = Mul(product, scale) {body} }}""",
        opset=23 if "Attention" in body else 18,
    )
    floats = {
        "zero": 0,
        "one": 1,
        "two": 2,
        "scale": WIDTH**-0.5,
        "fill": FILLS[fill],
        "infinite": -np.inf,
        "causal": np.where(np.tri(LENGTH), 0, FILLS[fill]),
        "strict": np.where(np.tri(LENGTH, k=-1), 0, FILLS[fill]),
        "bias": np.random.default_rng(0).standard_normal((2, LENGTH, LENGTH)),
    }
    integers = {"no": 0, "axes": [1, 2], "square": [1, 1, LENGTH, LENGTH], "flat": [2, LENGTH, LENGTH]}
    arrays = {name: np.asarray(value, np.float32) for name, value in floats.items()}
    arrays |= {name: np.asarray(value, np.int64) for name, value in integers.items()}
    arrays |= {"heads": np.array([1, 2, LENGTH, LENGTH]), "triangle": np.tri(LENGTH, dtype=bool)}
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(arrays[name], name) for name in arrays if name in used)
    return model


def generate_feeds(pattern, fill, tokens, magnitude=1, seed=0):
    """Return inputs whose mask is `tokens`. Queries and keys are multiples of 1/4, so that the scores are exact."""
    random, mask_type = np.random.default_rng(seed), PATTERNS[pattern][0]
    q, k, v = random.standard_normal((3, 1, 2, LENGTH, WIDTH), np.float32)
    if mask_type == "additive":
        mask = np.where(tokens, 0, FILLS[fill]).astype(np.float32).reshape(1, 1, 1, LENGTH)
    else:
        mask = np.asarray([tokens], np.float32 if mask_type == "float" else mask_type)
    return {"q": np.round(q * 4) / 4 * magnitude, "k": np.round(k * 4) / 4, "v": v, "mask": mask}


def pad_right(token_count):
    return np.arange(LENGTH) < token_count


def pad_left(token_count):
    return pad_right(token_count)[::-1]
