"""Each data movement lowering on seeded random nodes, compared with ONNX Runtime."""

from functools import partial

import numpy as np
import pytest

from compiler.testing import rewrite
from passes.shared.shapes import replace_size
from patterns import RuleSet
from tests.small_models import build_one_node_model

build_model = partial(build_one_node_model, opset=19, strict=True)
RULES = list(RuleSet.from_package("passes.lowering.movement"))


def sample_integer(rng, low, high):
    return int(rng.integers(low, high + 1))


def sample_shape(rng, min_size=1, max_size=6):
    rank = 4 if rng.random() < 0.4 else sample_integer(rng, 1, 5)
    return tuple(sample_integer(rng, min_size, max_size) for _ in range(rank))


def sample_axes(rng, shape):
    return sorted({sample_integer(rng, 0, len(shape) - 1) for _ in range(sample_integer(rng, 1, 2))})


def generate_slice(rng):
    shape = sample_shape(rng, 4, 9)
    axes = sample_axes(rng, shape)
    steps = [int(rng.choice([1, 2, 2, 3, 4, -1, -2])) for _ in axes]
    bounds = [(sample_integer(rng, 0, 1), sample_integer(rng, 3, 12))[:: np.sign(step)] for step in steps]
    return build_model("Slice", [shape, *map(list, zip(*bounds)), axes, steps])


def generate_split(rng):
    shape, sizes = sample_shape(rng), rng.integers(1, 3, sample_integer(rng, 2, 20))
    axis = sample_axes(rng, shape)[0]
    return build_model("Split", [replace_size(shape, axis, int(sizes.sum())), sizes], len(sizes), axis=axis)


def generate_gather(rng):
    shape = sample_shape(rng)
    axis = sample_axes(rng, shape)[0]
    choices = [
        np.arange(12).reshape(rng.choice([2, 3, 4]), -1).T.ravel(),
        np.roll(np.arange(12), sample_integer(rng, 1, 11)),
        rng.integers(-12, 12, 7),
        rng.integers(-12, 12, (2, 3)[: sample_integer(rng, 0, 2)]),
    ]
    return build_model("Gather", [replace_size(shape, axis, 12), choices[sample_integer(rng, 0, 3)]], axis=axis)


def sample_element_indices(rng, shape, axis):
    count = sample_integer(rng, 1, shape[axis])
    order = rng.random(shape if rng.random() < 0.5 else replace_size((1,) * len(shape), axis, shape[axis])).argsort(
        axis
    )
    return np.broadcast_to(order, shape).take(range(count), axis) - shape[axis] * sample_integer(rng, 0, 1)


def generate_gather_elements(rng):
    shape = sample_shape(rng)
    axis = sample_axes(rng, shape)[0]
    return build_model("GatherElements", [shape, sample_element_indices(rng, shape, axis)], axis=axis)


def generate_gather_nd(rng):
    shape = (sample_integer(rng, 1, 2), *sample_shape(rng, 2))
    batch_dims = sample_integer(rng, 0, 1)
    indices = rng.integers(-1, 1, (*shape[:batch_dims], 3, sample_integer(rng, 1, len(shape) - batch_dims)))
    return build_model("GatherND", [shape, indices], batch_dims=batch_dims)


def generate_scatter(rng):
    shape, reduction = sample_shape(rng), str(rng.choice(["none", "none", "add", "mul", "max", "min"]))
    axis = sample_axes(rng, shape)[0]
    if rng.random() < 0.5:
        indices = sample_element_indices(rng, shape, axis)
        return build_model("ScatterElements", [shape, indices, indices.shape], axis=axis, reduction=reduction)
    ranges = [
        np.arange(size)[sample_integer(rng, 0, size - 1) :: sample_integer(rng, 1, 2)] for size in shape[: axis + 1]
    ]
    indices = np.stack(np.meshgrid(*ranges, indexing="ij"), -1)
    return build_model("ScatterND", [shape, indices, indices.shape[:-1] + shape[axis + 1 :]], reduction=reduction)


def generate_concat(rng):
    shape = sample_shape(rng)
    axis = sample_axes(rng, shape)[0]
    shapes = [replace_size(shape, axis, sample_integer(rng, 1, 3)) for _ in range(rng.choice([2, 3, 5, 40]))]
    operands = [
        operand_shape if rng.random() < 0.4 else rng.random(operand_shape, np.float32) for operand_shape in shapes
    ]
    operands[len(operands) // 2] = shapes[0]
    return build_model("Concat", operands, axis=axis)


def generate_repeat(rng):
    shape = sample_shape(rng, 1, 2)
    counts = np.ones(len(shape), np.int64)
    counts[sample_axes(rng, shape)] = rng.choice([2, 3, 37])
    if rng.random() < 0.5:
        return build_model("Tile", [shape, counts])
    return build_model(
        "Expand", [shape, [2] * sample_integer(rng, 0, 1) + np.where(np.equal(shape, 1), counts, 1).tolist()]
    )


def generate_pad(rng):
    shape, mode = sample_shape(rng, 4), str(rng.choice(["constant", "constant", "reflect", "edge", "wrap"]))
    pads = np.zeros((2, len(shape)), np.int64)
    for axis in sample_axes(rng, shape):
        pads[:, axis] = sample_integer(rng, -1, 2), sample_integer(rng, 1, 2)
    value = [np.float32(rng.choice([0, -1.5]))] * (mode == "constant")
    return build_model("Pad", [shape, pads.ravel(), *value], mode=mode)


def generate_transpose(rng):
    if rng.random() < 0.2:
        return build_model("Transpose", [tuple(rng.integers(2, 12, 4).tolist())], perm=[0, 2, 1, 3])
    shape = tuple(rng.integers(2, 4, sample_integer(rng, 2, 8)).tolist())
    return build_model("Transpose", [shape], perm=rng.permutation(len(shape)).tolist())


def generate_shuffle(rng):
    (n, c, h, w), block = rng.integers(1, 5, 4).tolist(), int(rng.choice([2, 3, 4, 6]))
    if rng.random() < 0.4:
        return build_model("SpaceToDepth", [(n, c, h * block, w * block)], blocksize=block)
    return build_model("DepthToSpace", [(n, c * block**2, h, w)], blocksize=block, mode=rng.choice(["DCR", "CRD"]))


def generate_reshape(rng):
    return build_model("Reshape", [sample_shape(rng), [1, -1]])


def generate_tensor_scatter(rng):
    shape, axis = tuple(rng.integers(2, 6, 4).tolist()), sample_integer(rng, 1, 3)
    update = replace_size(shape, axis, sample_integer(rng, 1, shape[axis]))
    starts = rng.integers(0, shape[axis] - update[axis] + 1, shape[0])
    return build_one_node_model("TensorScatter", [shape, update, starts], axis=axis)


def generate_reverse_sequence(rng):
    shape, time_axis = tuple(rng.integers(1, 6, 3).tolist()), sample_integer(rng, 0, 1)
    lengths = rng.integers(1, shape[time_axis] + 1, shape[1 - time_axis])
    return build_one_node_model("ReverseSequence", [shape, lengths], time_axis=time_axis, batch_axis=1 - time_axis)


GENERATORS = {
    "Concat": generate_concat,
    "DepthToSpace": generate_shuffle,
    "Expand": generate_repeat,
    "Gather": generate_gather,
    "GatherElements": generate_gather_elements,
    "GatherND": generate_gather_nd,
    "Identity": lambda rng: build_model("Identity", [sample_shape(rng)]),
    "Pad": generate_pad,
    "Reshape": generate_reshape,
    "ReverseSequence": generate_reverse_sequence,
    "ScatterElements": generate_scatter,
    "ScatterND": generate_scatter,
    "Slice": generate_slice,
    "SpaceToDepth": generate_shuffle,
    "Split": generate_split,
    "TensorScatter": generate_tensor_scatter,
    "Tile": generate_repeat,
    "Transpose": generate_transpose,
}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_lowering_preserves_values(rule):
    rng, fired_count = np.random.default_rng(0), 0
    for _ in range(150):
        fired_count += rewrite(GENERATORS[rng.choice(rule.roots)](rng), rule).changed
        if fired_count == 4:
            break
    assert fired_count >= 3
