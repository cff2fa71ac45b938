"""Changes of operator schemas between opsets, for upgrading source models and for converting to older opsets."""

from typing import NamedTuple

from patterns.graph.annotations import Annotation
from patterns.semantics.schemas import REDUCTIONS


class AttributeToInput(NamedTuple):
    """An `attribute` that became the `input` of that name at opset `since`."""

    attribute: str
    input: str
    since: int


ATTRIBUTES_TO_INPUTS: dict[str, list[AttributeToInput]] = {
    **{name: [AttributeToInput("axes", "axes", 18)] for name in REDUCTIONS},
    **{name: [AttributeToInput("axes", "axes", 13)] for name in ("ReduceSum", "Squeeze", "Unsqueeze")},
    "Clip": [AttributeToInput("min", "min", 11), AttributeToInput("max", "max", 11)],
    "DFT": [AttributeToInput("axis", "axis", 20)],
    "Dropout": [AttributeToInput("ratio", "ratio", 12)],
    "Pad": [AttributeToInput("pads", "pads", 11), AttributeToInput("value", "constant_value", 11)],
    "Slice": [AttributeToInput(name, name, 10) for name in ("starts", "ends", "axes")],
    "Split": [AttributeToInput("split", "split", 13)],
    "TopK": [AttributeToInput("k", "K", 10)],
}

# Before opset 13 these flatten every axis from `axis` on, and normalize over all of them.
FLATTENING_OPS = frozenset(["Softmax", "LogSoftmax", "Hardmax"])

GRID_SAMPLE_MODES_BEFORE_20 = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest"}

# The value that an operator implied before it had the attribute, where that differs from the default.
IMPLIED_ATTRIBUTES = {("RoiAlign", "coordinate_transformation_mode"): "output_half_pixel"}

# The opset that introduced a value of an existing attribute.
ATTRIBUTE_VALUE_OPSETS = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{(name, "reduction", reduction): 18 for name in ("ScatterND", "ScatterElements") for reduction in ("max", "min")},
}

# On a Split node: `num_outputs` divides its input evenly, which an older opset implies.
SPLITS_EVENLY = Annotation[bool]("splits_evenly")
