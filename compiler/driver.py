"""The stages of a compilation, in order."""

from typing import Any

from compiler.backtracking import find_better_options
from compiler.files.diagnosis import diagnose_failures
from compiler.files.reading import ModelLike
from compiler.garbage_collection import reduce_garbage_collection
from compiler.options import Options
from compiler.pass_manager import PassManager
from compiler.preparing.interface import restore_outputs
from compiler.preparing.prepare import prepare_initial_model
from compiler.preparing.quantized_source import require_supported_quantization
from compiler.quantization.calibration.samples import read_samples
from compiler.quantization.dequantized import compare_with_quantized_source
from compiler.quantization.precision import Precision, select_precision
from compiler.reporting.builder import ReportBuilder
from compiler.requirements import require_accuracy, require_offload, validate_requirements
from compiler.result import Result
from compiler.verification.memory import estimate_live_bytes
from compiler.verification.verifier import verify_compilation
from passes import Spell, fold_weights, fuse
from passes.partitioning.placement import mark_missing_parameters
from passes.partitioning.planning import create_plan
from targets import Target

PRODUCER = "npufit"


@reduce_garbage_collection()
def compile_model(model: ModelLike, target: str | Target = "tidl", **options: Any) -> Result:
    """Compile a path, a `ModelProto`, an `onnx_ir.Model` or an `ONNXProgram`, which is left unchanged.

    The keyword arguments are the fields of `Options`. Raises `CompileError`.
    """
    parsed_options = Options(**options)
    resolved_target = parsed_options.resolve_target(target)
    with diagnose_failures(model):
        return _run_stages(model, resolved_target, parsed_options)


def _run_stages(source: ModelLike, target: Target, options: Options) -> Result:
    # Read and prepare
    validate_requirements(target, options)
    model, import_notes, head = prepare_initial_model(source, target, options)
    samples = read_samples(model, options)
    declared_shapes = [value.shape for value in model.graph.outputs]
    manager = PassManager(model, options.build_pipeline(target), options)
    report = ReportBuilder(source, manager, target, options, [*import_notes, *(samples.notes if samples else ())])

    # Canonicalize
    mark_missing_parameters(model.graph, target)
    next(manager)
    require_supported_quantization(model, target, options)
    source_bytes = estimate_live_bytes(model) if options.verify else 0
    report.describe_source()

    # Import, simplify, fuse, assign the layout, legalize and partition
    manager.run_passes_before(fuse.name)
    report.describe_user_rules()
    manager.run_passes_before(fold_weights.name)
    report.describe_static_stages()
    manager.run_passes_before(Spell.name)
    if better_options := find_better_options(source, manager, report.before, target, options):
        return _run_stages(source, target, better_options)
    plan = manager.context.plan or create_plan(model, target)
    with report.attach_on_failure(Precision(plan, {})):
        require_offload(plan, options)

    # Calibrate and select bit widths
    precision, exact_editor = select_precision(
        manager.editor, manager.run_additional_pass, plan, target, samples, options
    )
    report.describe_plan(precision.plan)
    with report.attach_on_failure(precision):
        require_accuracy(precision, target, options)

    # Convert the opset
    manager.run_remaining_passes()
    restore_outputs(model, declared_shapes, static=target.is_accelerator or bool(options.input_shapes or options.dims))
    model.producer_name, model.producer_version = PRODUCER, None

    # Verify
    with report.attach_on_failure(precision):
        verification = verify_compilation(source, exact_editor, target, options, samples, source_bytes)
    if options.dequantize and verification.status == "verified":
        verification = compare_with_quantized_source(verification, source, exact_editor.model, target, options, samples)
    return Result(model, report.build_report(verification, precision), target, options, precision, head)
