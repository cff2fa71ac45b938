"""Rewrite a model so that it runs entirely on an accelerator."""

import argparse
from pathlib import Path

from compiler import InputError, Options, Result, compile_model
from compiler.build.vendor_config import generate_vendor_files, require_toolchain, resolve_optimize_level
from compiler.cli.arguments import (
    add_output_modes,
    add_preparation,
    add_rewriting,
    add_variant,
    collect_options,
    get_rule_files,
)
from compiler.cli.config import add_config
from compiler.cli.destinations import PathRegistry, parse_output_path
from compiler.cli.reports import add_report, report_failure
from compiler.files.config_files import get_checksum_path, write_config_files
from compiler.files.reading import get_weight_files
from compiler.files.split import SPLIT_FILE_PATTERN
from compiler.files.transaction import open_transaction
from compiler.quantization.simulation import require_integer_arithmetic
from compiler.reporting import terminal
from compiler.task_metrics import METRICS
from targets import Target
from targets.registry import is_target_file

_DUMP_FILE_PATTERN = r"\d\d-.+\.onnx"


def add_arguments(
    parser: argparse.ArgumentParser, output_help: str = "where to write the result; may be the input"
) -> None:
    parser.usage = "%(prog)s MODEL -t TARGET -o OUTPUT [options]"
    parser.add_argument("model", type=Path, metavar="MODEL", help="the ONNX file")
    parser.add_argument("-t", "--target", required=True, help="a target, device, board or .toml file")
    parser.add_argument("-o", "--output", type=parse_output_path, required=True, help=output_help)
    add_config(parser)
    add_variant(parser)
    parser.add_argument("--opset", type=int, help="write this opset instead of the target's")
    parser.add_argument("--no-verify", dest="verify", action="store_false", help="do not compare with the source")
    parser.add_argument(
        "--require-offload",
        action="store_true",
        help="fail if the host computes any node, or a vendor's limit is exceeded",
    )
    parser.add_argument("--require-accuracy", action="store_true", help="fail if --accuracy is not reached")
    add_output_modes(parser)
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="list every host node, rule and retraining suggestion"
    )
    parser.add_argument("--timings", action="store_true", help="show the count and time of each pass and rule")
    add_preparation(parser)
    add_rewriting(parser)
    _add_quantization(parser.add_argument_group("quantization"))
    _add_output_files(parser.add_argument_group("additional outputs"))


def _add_quantization(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--calibrate", type=Path, metavar="DATA", help="a stacked .npy, an .npz by input name, or a directory of images"
    )
    group.add_argument(
        "--ranges", type=Path, metavar="FILE.npz", help="use these ranges, given as TENSOR:min and TENSOR:max"
    )
    group.add_argument(
        "--evaluate",
        type=Path,
        metavar="DATA",
        help="measure accuracy on these samples, and hold none out of --calibrate",
    )
    group.add_argument("--metric", choices=METRICS, help="how to score the quantized outputs (default cosine)")
    group.add_argument(
        "--accuracy",
        type=float,
        metavar="COSINE",
        help="reach this cosine similarity, or score of --metric, at any latency",
    )
    group.add_argument(
        "--max-latency", type=float, metavar="MICROSECONDS", help="get the best accuracy within this estimated latency"
    )
    group.add_argument(
        "--save-ranges", type=parse_output_path, metavar="FILE.npz", help="write the ranges, for --ranges"
    )
    group.add_argument(
        "--simulate",
        type=parse_output_path,
        metavar="FILE.onnx",
        help="write a model with the target's integer arithmetic",
    )


def _add_output_files(group: argparse._ActionsContainer) -> None:
    add_report(group)
    group.add_argument("--split", type=Path, metavar="DIR", help="write one model for each partition, and a manifest")
    group.add_argument(
        "--vendor-config", type=parse_output_path, metavar="FILE", help="write the vendor tool's settings"
    )
    group.add_argument(
        "--timing-only",
        action="store_true",
        help="make the vendor config skip calibration: its build computes wrong values, and only measures latency",
    )
    group.add_argument(
        "--quantized-outputs",
        action="store_true",
        help="make the board's file return integers, without dequantizing them on the CPU",
    )
    group.add_argument(
        "--optimize-level", metavar="O0", help="the level of the vendor's compiler: O0 (quick) to O3 (default)"
    )
    group.add_argument("--dump-passes", type=Path, metavar="DIR", help="write the model after each pass")


def run(parsed: argparse.Namespace) -> None:
    options = collect_options(parsed)
    target = Options(**options).resolve_target(parsed.target)
    files = register_paths(parsed)
    check_output_options(parsed, target)
    with report_failure(parsed, target, Options(**options)), terminal.show_progress() as progress:
        result = compile_model(parsed.model, target, progress=progress, **options)
        progress("writing")
        write_outputs(result, parsed, files)
    show_result(result, parsed)


def show_result(result: Result, parsed: argparse.Namespace, *other_outputs: Path | None) -> None:
    """Print the summary of `result`, and the names of the written files."""
    terminal.print_json(result.report.to_dict)
    terminal.show_report(result.report, verbose=parsed.verbose)
    if parsed.timings:
        terminal.show_timings(result.report)
    written = parsed.output, parsed.save_ranges, parsed.simulate, *parsed.report, parsed.split, parsed.vendor_config
    terminal.print_line(f"Wrote {', '.join(str(path) for path in (*other_outputs, *written) if path)}")


def register_paths(parsed: argparse.Namespace) -> PathRegistry:
    """Return the files that `parsed` names. Raise `InputError` if two of them conflict."""
    files = PathRegistry()
    files.add_inputs("model", parsed.model)
    files.add_inputs("config", parsed.config)
    files.add_inputs("target", parsed.target if is_target_file(parsed.target) else None)
    files.add_inputs("rules", *get_rule_files(parsed))
    files.add_inputs("samples", parsed.calibrate)
    files.add_inputs("evaluation samples", parsed.evaluate)
    files.add_inputs("given ranges", parsed.ranges)
    files.add_outputs("output", parsed.output, replaces="model")
    files.add_outputs("saved ranges", parsed.save_ranges)
    files.add_outputs("simulation", parsed.simulate)
    files.add_outputs("report", *parsed.report)
    files.add_outputs("vendor config", parsed.vendor_config)
    files.add_output_directory("split model", parsed.split, SPLIT_FILE_PATTERN)
    files.add_output_directory("dump of the passes", parsed.dump_passes, _DUMP_FILE_PATTERN)
    return files


def check_output_options(parsed: argparse.Namespace, target: Target) -> None:
    """Raise `InputError` before compilation if a requested output cannot be produced for `target`."""
    resolve_optimize_level(target, parsed.optimize_level)
    if parsed.vendor_config:
        require_toolchain(target)
    if parsed.simulate:
        require_integer_arithmetic(target)
    for option, path in (("--simulate", parsed.simulate), ("--save-ranges", parsed.save_ranges)):
        if path and not (parsed.calibrate or parsed.ranges):
            raise InputError(f"{option} needs the ranges of the tensors. Add --calibrate or --ranges")


def write_outputs(result: Result, parsed: argparse.Namespace, files: PathRegistry) -> None:
    """Write every requested file in one transaction."""
    config = generate_vendor_files(result, parsed.vendor_config, parsed.output) if parsed.vendor_config else {}
    files.add_inputs("model's weights", *get_weight_files(result.model))
    if auxiliary := [path for path in config if path != parsed.vendor_config]:
        files.add_outputs("vendor config's auxiliary file", *auxiliary, get_checksum_path(parsed.vendor_config))
    for source_file in result.report.provenance.source_files if parsed.json else ():
        source_file.get_sha256()  # before the output replaces it
    with open_transaction(primary=parsed.output):
        if parsed.simulate:
            result.save_simulation(parsed.simulate)
        if parsed.split:
            result.split(parsed.split)
        if parsed.save_ranges:
            result.save_ranges(parsed.save_ranges)
        for path in parsed.report:
            result.save_report(path, parsed.model.name)
        if config:
            write_config_files(parsed.vendor_config, config, keep=files.paths)
        if parsed.output:
            result.save(parsed.output)
