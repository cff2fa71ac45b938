"""Verifies the model that a vendor's tool loads against the compiled model that it was extracted from."""

import onnx_ir as ir

from compiler.verification.comparison import compute_relative_error
from compiler.verification.inputs import generate_feeds
from compiler.verification.sessions import create_session
from compiler.verification.tolerances import FLOAT32_TOLERANCE
from compiler.verification.verifier import VerificationError
from passes.legalization.vendor_model import VendorModel
from patterns import Tensor


def verify_vendor_model(compiled: ir.Model, vendor_model: VendorModel) -> None:
    """Raise `VerificationError` unless both models give the same outputs, when the inputs are converted as planned."""
    feeds = next(generate_feeds(compiled))
    sources = {name: each.source_tensor for name, each in vendor_model.inputs.items()}
    expected = feeds | create_session(compiled, read=list(sources.values())).run(feeds)
    for source_input, source_tensor, stage in vendor_model.inputs.values():
        if stage is None:
            continue
        if (
            compute_relative_error(expected[source_tensor], stage.format.preprocess(feeds[source_input]))
            > FLOAT32_TOLERANCE
        ):
            raise VerificationError(
                f"verification failed: the nodes at input {source_input} do not compute the preprocessing that the "
                "model's metadata records. Start from the exported model"
            )
    dtypes = {value.name: Tensor(value).dtype.numpy() for value in vendor_model.model.graph.inputs}
    actual = create_session(vendor_model.model).run(
        {name: expected[source].astype(dtypes[name]) for name, source in sources.items()}
    )
    for compiled_output, vendor_output in zip(compiled.graph.outputs, vendor_model.model.graph.outputs):
        if (
            compute_relative_error(expected[compiled_output.name or ""], actual[vendor_output.name or ""])
            > FLOAT32_TOLERANCE
        ):
            raise VerificationError(
                f"verification failed: {compiled_output.name} changed in the model for the vendor's tool "
                f"({', '.join(vendor_model.changes)}). Compile without --vendor-config"
            )
