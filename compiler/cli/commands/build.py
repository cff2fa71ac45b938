"""Compile a model, and build the file for the board with the vendor's tool."""

import argparse
import tempfile
from pathlib import Path

from compiler import Build, BuildError, InputError, Options, build_model
from compiler.build.session import ToolSession
from compiler.cli.arguments import add_vendor_tool, collect_options, get_tool_settings
from compiler.cli.commands import compile as compile_command
from compiler.cli.destinations import PathRegistry, parse_output_path
from compiler.cli.reports import report_failure
from compiler.files.transaction import open_transaction, translate_write_errors
from compiler.files.writing import write_file
from compiler.reporting import terminal
from targets import Target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    compile_command.add_arguments(parser, output_help="where to write the file for the board")
    group = add_vendor_tool(parser)
    group.add_argument(
        "--save-onnx", type=parse_output_path, metavar="FILE.onnx", help="write the compiled float model"
    )
    group.add_argument(
        "--save-quantized", type=parse_output_path, metavar="FILE.onnx", help="write the vendor's quantized model"
    )
    group.add_argument("--log", type=parse_output_path, metavar="FILE", help="write the tool's output, also on failure")


def run(parsed: argparse.Namespace) -> None:
    options = collect_options(parsed)
    target = Options(**options).resolve_target(parsed.target)
    compile_arguments = argparse.Namespace(**vars(parsed) | {"output": parsed.save_onnx})
    files = compile_command.register_paths(compile_arguments)
    _register_paths(parsed, files)
    _check_output_options(parsed, target)
    with report_failure(parsed, target, Options(**options)):
        try:
            with terminal.show_progress() as progress:
                settings = get_tool_settings(parsed) | options
                build = build_model(parsed.model, target, progress=progress, **settings)
                progress("writing")
                _write_outputs(build, parsed, compile_arguments, files)
        except BuildError as error:
            _save_failure_log(error.log, parsed.log)
            raise
    written = parsed.output, parsed.save_quantized, parsed.log
    compile_command.show_result(build.compiled, compile_arguments, *written)


def _register_paths(parsed: argparse.Namespace, files: PathRegistry) -> None:
    files.add_outputs("board's file", parsed.output)
    files.add_outputs("quantized model", parsed.save_quantized)
    files.add_outputs("log", parsed.log)


def _check_output_options(parsed: argparse.Namespace, target: Target) -> None:
    """Raise `InputError` before compilation if a requested output cannot be produced for `target`."""
    tool = ToolSession.require_tool(target)
    compile_command.check_output_options(parsed, target)
    if parsed.output.suffix.lower() == ".onnx":
        example = parsed.output.with_suffix(tool.board_file_suffix)
        raise InputError(
            f"the file for the board is not an ONNX model. Use -o {example}, and --save-onnx for the model"
        )
    if parsed.save_quantized and tool.quantized_model_path is None:
        raise InputError(f"{tool.name} has no quantized model besides the board's file. Omit --save-quantized")


def _write_outputs(
    build: Build, parsed: argparse.Namespace, compile_arguments: argparse.Namespace, files: PathRegistry
) -> None:
    """Write every requested file in one transaction."""
    with open_transaction(primary=parsed.save_onnx or parsed.output):
        compile_command.write_outputs(build.compiled, compile_arguments, files)
        if parsed.save_quantized:
            build.save_quantized_model(parsed.save_quantized)
        if parsed.log:
            write_file(parsed.log, build.log)
        build.save(parsed.output)


def _save_failure_log(log: str, path: Path | None) -> None:
    """Write `log` to `path`, or else to a new file in `TMPDIR`: repeating the run to get it could take an hour."""
    if path:
        write_file(path, log)
    else:
        with (
            translate_write_errors("the tool's log in TMPDIR"),
            tempfile.NamedTemporaryFile(prefix="npufit-build-", suffix=".log", delete=False) as stream,
        ):
            stream.write(log.encode())
        path = Path(stream.name)
    terminal.print_line(f"The tool's output is in {path}", stderr=True)
