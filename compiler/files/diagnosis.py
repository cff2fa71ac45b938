"""Distinguishes a malformed model and exhausted memory from a compiler bug, after an exception.

A full check costs as much as compiling, and rejects some models that run correctly, so it is not made up front.
"""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from compiler.files.reading import ModelLike, describe_root_cause, read_model
from compiler.files.writing import needs_external_data, serialize_model
from compiler.verification.inputs import generate_feeds
from compiler.verification.sessions import create_session
from patterns import CompileError, InputError, Tensor

# How ONNX Runtime, protobuf and the dynamic loader report a failed allocation. None has an exception type for it.
_ALLOCATION_FAILURE = re.compile(
    r"std::bad_alloc|Failed to allocate memory|Cannot allocate memory|Arena alloc failed|failed to map segment"
)


@contextmanager
def diagnose_failures(*sources: ModelLike) -> Iterator[None]:
    """Convert an exception in the block into a `CompileError` if its cause is outside the compiler.

    The causes are exhausted memory, and one of `sources` that ONNX or ONNX Runtime rejects too.
    """
    try:
        yield
    except Exception as error:
        _raise_if_out_of_memory(error)
        if isinstance(error, CompileError):
            raise
        for source in sources:
            try:
                _run_full_check(read_model(source))
            except Exception as defect:  # a damaged model can fail anywhere in these libraries
                _raise_if_out_of_memory(defect)
                raise InputError(f"the model is malformed: {describe_root_cause(defect)}. Export it again") from error
        raise


def _raise_if_out_of_memory(error: BaseException) -> None:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, EncodeError):  # protobuf does not say which of the two it is
            raise CompileError(
                "cannot serialize the model: out of memory, or one message exceeds protobuf's 2 GiB. "
                "Free memory, or compile a part of the model with --outputs"
            ) from error
        if (
            isinstance(cause, MemoryError)
            or (isinstance(cause, OSError) and cause.errno == errno.ENOMEM)
            or _ALLOCATION_FAILURE.search(str(cause))
        ):
            raise CompileError(
                "out of memory. Free some or raise the process's limit. Verification and calibration need the most: "
                "try --no-verify, or a smaller --input-shape"
            ) from error
        cause = cause.__cause__ or cause.__context__


def _run_full_check(model: ir.Model) -> None:
    if not needs_external_data(model):
        onnx.checker.check_model(serialize_model(model), full_check=True)
    if not any(node.domain for node in model.graph.all_nodes()):
        session = create_session(model)
        if all(Tensor(value).is_static for value in model.graph.inputs):  # shape inference misses many mismatches
            session.run(next(generate_feeds(model)))
