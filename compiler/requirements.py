"""Checks the conditions of `--require-offload` and `--require-accuracy`."""

from compiler.options import Options
from compiler.quantization.precision import Precision
from patterns import CompileError, InputError
from targets import ExecutionPlan, HostReason, Target


def find_offload_failure(plan: ExecutionPlan) -> str:
    """Return why `plan` does not meet `--require-offload`: a node on the host or an exceeded vendor limit. Or ""."""
    host = [(group, fallback) for group in plan.groups if (fallback := group.host_fallback)]
    if host := [(group, fallback) for group, fallback in host if fallback.reason.computes_on_host]:
        group, fallback = min(host, key=lambda pair: pair[1].reason is not HostReason.UNSUPPORTED)
        node_count = sum(len(each.nodes) for each in plan.groups)
        return (
            f"--require-offload is not met: {len(host)} of {node_count} nodes would run on the host, "
            f"first {group.kind} {group.nodes[0]}: {fallback.detail}"
        )
    return f"--require-offload is not met. {plan.limit_violations[0]}" if plan.limit_violations else ""


def find_accuracy_failure(precision: Precision, target: Target, options: Options) -> str:
    """Return why the predicted score is below `options.min_accuracy`, or "" if it is not, or is unknown."""
    if precision.accuracy is None or precision.accuracy.score >= options.min_accuracy:
        return ""
    if precision.accuracy.wanted is None:
        cause = f"{target.name} has no higher precision"
    elif limit_us := precision.accuracy.max_microseconds:
        fix = "Raise --max-latency" if options.max_latency else "Give --accuracy to search without this default limit"
        cause = f"the search found no way within {limit_us:,.0f} µs. {fix}"
    elif target.quantization and target.quantization.supports_int16:
        cause = "no selection of int16 layers was found that does"
    elif options.require_offload:
        cause = "--require-offload allows no host layers"
    else:
        cause = "no selection of host layers was found that does"
    predicted = f"The predicted {options.metric_label} is {precision.accuracy.score:.6f}"
    return f"--accuracy {options.min_accuracy:.12g} is not reached: {cause}. {predicted}"


def validate_requirements(target: Target, options: Options) -> None:
    """Raise `InputError` if `options` require an accuracy that cannot be measured, or outputs that `target` lacks."""
    if options.quantized_outputs and not (target.toolchain and target.toolchain.supports_quantized_outputs):
        raise InputError(f"the vendor config for {target.name} cannot request integers. Omit --quantized-outputs")
    if options.require_accuracy and options.calibrate is None:
        raise InputError("--require-accuracy needs samples to measure the accuracy on. Add --calibrate")
    if options.require_accuracy and target.quantization is None:
        raise InputError(
            f"{target.name} has no quantization model, so no accuracy is predicted. Omit --require-accuracy"
        )


def require_offload(plan: ExecutionPlan, options: Options) -> None:
    """Raise `CompileError` if `options` require full offload and `plan` does not achieve it."""
    if options.require_offload and (failure := find_offload_failure(plan)):
        raise CompileError(failure)


def require_accuracy(precision: Precision, target: Target, options: Options) -> None:
    """Raise `CompileError` if `options` require their accuracy and `precision` does not reach it."""
    if options.require_accuracy and (failure := find_accuracy_failure(precision, target, options)):
        raise CompileError(failure)
