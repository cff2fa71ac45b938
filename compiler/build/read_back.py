"""Compares the result of the vendor's tool with the compilation's predictions and requirements."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from compiler.build.errors import find_source_node, map_source_nodes
from compiler.build.result import Build
from compiler.build.vendor_config import require_toolchain
from compiler.files.manifest import Port
from compiler.reporting.build_report import BuildReport, VendorHostNode
from compiler.suggestions import format_list
from patterns import Tensor
from targets.toolchain import BuiltNode

# Vendors' tools add these at a model's inputs and outputs, so no option of the compilation can avoid them.
_INTERFACE_OPS = ("Cast", "Reshape")
_TRUNCATION_MARK = "..."


def create_build_report(build: Build, notes: list[str]) -> BuildReport:
    """Return the read-back values of `build`, with `notes` and the notes on its interface."""
    compiled, tool = build.compiled, build.session.tool
    source_nodes = map_source_nodes(build.request.model, compiled.report.after.graph)
    predicted = {source_nodes.get(name) for name in compiled.plan.host_fallbacks} - {None}
    origins = [_find_origin(node, source_nodes) for node in build.host_nodes]
    host_nodes = [
        VendorHostNode(node.name, node.op_type, origin, origin in predicted)
        for node, origin in zip(build.host_nodes, origins)
    ]
    return BuildReport(
        tool=tool.name,
        is_cached=build.is_cached,
        subgraphs=build.subgraph_count,
        host_node_count=build.host_node_count,
        host_nodes=host_nodes,
        int16_nodes=[node.name for node in build.nodes if node.dtype == "int16"] if build.nodes else None,
        microseconds=build.latency_us,
        cycles=build.cycle_count,
        cosine=build.accuracy.cosine if build.accuracy else None,
        samples=build.accuracy.sample_count if build.accuracy else 0,
        notes=[*_collect_notes(build, host_nodes), *tool.get_notes(build.request), *notes],
    )


def describe_built_outputs(build: Build) -> list[Port]:
    """Return the outputs of the compiled model, with the scales of those that the board's file returns as integers."""
    return [
        replace(port, quantization=build.output_quantization.get(port.name, port.quantization))
        for port in build.report.outputs
    ]


def find_accuracy_failure(build: Build) -> str:
    """Return why the measured cosine similarity of `build` does not show that it reaches `--accuracy`, or ""."""
    options, name = build.compiled.options, build.session.tool.name
    if build.accuracy is None:
        return "--require-accuracy is not met: the accuracy of the build was not measured" * options.require_accuracy
    if build.accuracy.score >= options.min_accuracy:
        return ""
    return (
        f"--accuracy {options.min_accuracy:g} is not reached by the quantized model of {name}. "
        f"The measured {options.metric_label} is {build.accuracy.score:.6f}"
    )


def find_offload_failure(build: Build) -> str:
    """Return why the vendor's placement does not show that `build` meets `--require-offload`, or ""."""
    prefix = f"--require-offload is not met: {build.session.tool.name}"
    if build.host_node_count is None:
        return f"{prefix} did not report that every node runs on the accelerator"
    # An additional subgraph means that a host node is inside the network, even if it is a Cast or Reshape.
    exempt_ops = _INTERFACE_OPS if (build.subgraph_count or 0) <= build.compiled.plan.subgraph_count else ()
    names = [f"{node.op_type} {node.name}" for node in build.host_nodes if node.op_type not in exempt_ops]
    if not (names if build.nodes else build.host_node_count):
        return ""
    nodes = format_list(names) or f"{build.host_node_count} nodes"
    return f"{prefix} placed {nodes} on the host"


def _find_origin(node: BuiltNode, source_nodes: Mapping[str, str]) -> str | None:
    """Return the source node of `node`, whose name the tool may have extended, or truncated to its last characters."""
    if node.name.startswith(_TRUNCATION_MARK):
        suffix = node.name.removeprefix(_TRUNCATION_MARK)
        return next((source for name, source in source_nodes.items() if name.endswith(suffix)), None)
    return source_nodes.get(node.name) or find_source_node(f"'{node.name}'", source_nodes)


def _collect_notes(build: Build, host_nodes: list[VendorHostNode]) -> Iterator[str]:
    compiled, tool = build.compiled, build.session.tool
    if unpredicted := [f"{node.op} {node.origin or node.name}" for node in host_nodes if not node.is_predicted]:
        yield f"Host nodes that were not predicted: {format_list(unpredicted)}."
    source_dtypes = {value.name: value.dtype for value in compiled.model.graph.inputs}
    changed_inputs = []
    for tensor in map(Tensor, build.request.model.graph.inputs):
        source, dtype = (
            build.request.input_names[tensor.name],
            require_toolchain(compiled.target).get_input_dtype(tensor.dtype),
        )
        if dtype != source_dtypes[source] and source not in compiled.plan.input_formats:
            changed_inputs.append(f"{tensor.name} as {dtype.numpy()}")
    if changed_inputs:
        yield f"Unlike the ONNX model, the board's file takes {format_list(changed_inputs, len(changed_inputs))}."
    if compiled.options.quantized_outputs:
        if integer_outputs := list(build.output_quantization):
            yield f"The board's file returns {format_list(integer_outputs)} as integers. --report has their scales."
        if others := [port.name for port in build.report.outputs if port.name not in integer_outputs]:
            yield f"--quantized-outputs does not apply to {format_list(others)}: the last node is not a Dequantize."
    if not tool.was_run:
        yield f"npufit's support for {tool.name} follows its manual. It was tested with a mock, not with the real tool."
