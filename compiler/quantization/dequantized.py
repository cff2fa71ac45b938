"""Measures how far `--dequantize` moved the outputs from those of the quantized source."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import onnx_ir as ir

from compiler.files.reading import ModelLike
from compiler.options import Options
from compiler.preparing.prepare import prepare_model
from compiler.quantization.calibration.samples import Feeds
from compiler.quantization.metrics import FloatReference
from compiler.verification.comparison import Verification
from compiler.verification.inputs import generate_feeds
from compiler.verification.sessions import create_session
from patterns import InputError
from patterns.semantics.runtime import NotRunnable
from targets import Target

_MAX_SAMPLE_COUNT = 4


def compare_with_quantized_source(
    verification: Verification,
    source: ModelLike,
    compiled: ir.Model,
    target: Target,
    options: Options,
    samples: Iterable[Feeds] | None,
) -> Verification:
    """Return `verification` with the output cosine of `compiled` and the quantized `source` in its detail."""
    quantized = prepare_model(source, target, replace(options, dequantize=False)).model
    try:
        feeds = list(islice(samples, _MAX_SAMPLE_COUNT)) if samples else [next(generate_feeds(compiled))]
        cosine = FloatReference(quantized, feeds).measure_accuracy(create_session(compiled)).cosine
        detail = f"output cosine {cosine:.4f} to the quantized source"
    except (NotRunnable, InputError) as error:
        detail = f"not compared with the quantized source: {error}"
    return replace(verification, detail="; ".join(filter(None, [verification.detail, detail])))
