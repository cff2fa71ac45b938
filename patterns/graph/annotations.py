"""Typed annotations on nodes, values, graphs and models. They are not written to the model file."""

from enum import Enum, auto
from typing import Generic, TypeVar

import onnx_ir as ir

_Data = TypeVar("_Data")
_Owner = ir.Node | ir.Value | ir.Graph | ir.Model


class Annotation(Generic[_Data]):
    """A key of onnx-ir's `meta` store, with the type of its data. `name` must be unique."""

    def __init__(self, name: str) -> None:
        self._key = f"npufit.{name}"

    def get(self, owner: _Owner) -> _Data | None:
        data: _Data | None = owner.meta.data.get(self._key)
        return data

    def set(self, owner: _Owner, data: _Data) -> None:
        owner.meta[self._key] = data

    def set_default(self, owner: _Owner, default: _Data) -> _Data:
        """Set the data of `owner` to `default` unless it has any, and return its data."""
        data: _Data = owner.meta.data.setdefault(self._key, default)
        return data

    def remove(self, owner: _Owner) -> _Data | None:
        """Remove and return the data of `owner`."""
        data: _Data | None = owner.meta.data.pop(self._key, None)
        return data


class FreezeReason(Enum):
    """Why rules must not rewrite a node."""

    KEPT_ON_HOST = auto()  # by `--keep-on-host`
    MIXED_SCALES = auto()  # kept on the host, because its data cannot share one int8 scale
    VENDOR_PATTERN = auto()  # part of a vendor fusion pattern
    HOST_DECOMPOSITION = auto()  # part of an unsupported node that was lowered for the host
    UNPROFITABLE = auto()  # unsupported, and its lowering makes the plan worse
    INPUT_STAGE = auto()  # preprocessing that the vendor config replaces
    LAYOUT = auto()  # data movement that layout assignment selected by cost
    TOO_LARGE = auto()  # a rule could build a constant as large as one of its tensors


FREEZE_REASON = Annotation[FreezeReason]("freeze_reason")  # on a node
ORIGIN = Annotation[str]("origin")  # on a new node: the name of the source node that it was created from
REJECTION_REASON = Annotation[str]("rejection_reason")  # on a node: one that the operator table cannot derive from it
SUGGESTED_FIX = Annotation[str]("suggested_fix")  # on a node: how to offload it, from a pass that could not
SOURCE_OPSET = Annotation[int]("source_opset")  # on a model: its opset before canonicalization
