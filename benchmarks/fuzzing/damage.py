"""Seeded corruption of a file: of its bytes, or of one field of its contents."""

import io
import json
import math
import random
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message

_INTEGERS = [0, 1, -1, 2, 3, 7, -7, 100, 2**31 - 1, -(2**31)]
_HUGE = [2**40, 2**63 - 1, -(2**63)]
_NOT_UTF8 = b"\xff\xc3\x28\xfe"
_NOT_UTF8_PLACEHOLDER = (
    "@@@@"  # protobuf takes only valid text, so this stands for the bytes above until the model is serialized
)
_TEXTS = [
    "",
    _NOT_UTF8_PLACEHOLDER,
    "x1",
    "t2",
    "k2",
    "Conv",
    "Reshape",
    "If",
    "Constant",
    "SAME_UPPER",
    "../\n\x1b[2J\0",
]
_VALUES = [None, True, 0, -1, 2**70, 1.5, math.inf, "", "Conv", "../a", [], [0], [[1]], ["a", 1], {}, {"max": "a"}]


def corrupt_bytes(data: bytes, rng: random.Random) -> bytes:
    """Return `data` with a short range flipped, replaced, removed or repeated, or with its end truncated."""
    start = rng.randrange(len(data))
    end = start + rng.choice([1, 1, 1, 2, 4, 30])
    flipped = bytes([data[start] ^ 1 << rng.randrange(8)])
    patch = rng.choice(
        [flipped, flipped, rng.randbytes(end - start), b"", data[start:end] * 2, b"\xff" * (end - start)]
    )
    return data[:start] + patch + data[end:] if rng.random() < 0.9 else data[:start]


def corrupt_model(data: bytes, rng: random.Random) -> bytes:
    """Return the serialized model `data` with one protobuf field cleared or changed."""
    model = onnx.ModelProto.FromString(data)
    fields: dict[str, list[tuple[Message, Any]]] = {}
    for message, field in _iterate_fields(model):
        fields.setdefault(field.full_name, []).append((message, field))
    message, field = rng.choice(rng.choice(list(fields.values())))
    old = getattr(message, field.name)
    if rng.random() < 0.15:
        message.ClearField(field.name)
    elif field.is_repeated:
        index = rng.randrange(len(old))
        if rng.random() < 0.4:
            rng.choice([lambda: old.pop(index), lambda: old.append(old[index])])()
        elif field.message_type:
            old[index].CopyFrom(rng.choice(old))
        else:
            old[index] = _choose_replacement(old[index], field, rng)
    elif field.message_type:
        old.Clear()
    else:
        setattr(message, field.name, _choose_replacement(old, field, rng))
    return model.SerializeToString().replace(_NOT_UTF8_PLACEHOLDER.encode(), _NOT_UTF8)


def _iterate_fields(message: Message) -> Iterator[tuple[Message, Any]]:
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _iterate_fields(inner)


def _choose_replacement(old: Any, field: Any, rng: random.Random) -> Any:
    """Return a value to store in the protobuf `field` instead of `old`."""
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    if isinstance(old, int):
        return rng.choice([*_INTEGERS, old + 1, old - 1, *_HUGE * (field.type == field.TYPE_INT64)])
    if isinstance(old, float):
        return rng.choice([0, -1, math.nan, math.inf, 1e38])
    if isinstance(old, str):
        return rng.choice(_TEXTS)
    number = rng.choice([*_INTEGERS, *_HUGE]).to_bytes(8, "little", signed=True)
    return rng.choice(
        [old[:-1], old[: len(old) // 2], old * 2, number + old[8:], old[:-8] + number, b"\xff" * len(old)]
    )


def corrupt_json(data: bytes, rng: random.Random) -> bytes:
    """Return the JSON document `data` with one value replaced or removed."""
    document = parent = json.loads(data)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.85):
            break
        parent = parent[key]
    parent[key] = rng.choice(_VALUES)
    if rng.random() < 0.2:
        del parent[key]
    return json.dumps(document).encode()


def corrupt_toml(data: bytes, rng: random.Random) -> bytes:
    """Return the TOML document `data` with one key or value replaced."""
    text = data.decode()
    match = rng.choice(list(re.finditer(r'(?<== )("[^"]*"|\[[^]]*]|\{[^{}]*}|[\w.-]+)|\w+(?= =)', text)))
    value = json.dumps(rng.choice(_VALUES[1:])).replace(":", " =").replace("Infinity", "inf")
    new = value if match[1] else rng.choice(re.findall(r"\w+(?= =)", text))
    return (text[: match.start()] + new + text[match.end() :]).encode()


def corrupt_npz(data: bytes, rng: random.Random) -> bytes:
    """Return the npz archive `data` with one array replaced or removed."""
    arrays, file = dict(np.load(io.BytesIO(data))), io.BytesIO()
    key = rng.choice(list(arrays))
    old = arrays.pop(key)
    changes = [
        old * np.nan,
        old * 0,
        -old,
        old.astype(float) * 1e300,
        old * 1e-44,
        old.astype(str),
        old[None],
        old * 1j,
    ]
    if rng.random() < 0.9:
        arrays[key] = rng.choice([*changes, np.array(rng.choice(_VALUES))])
    np.savez(file, **arrays)
    return file.getvalue()
