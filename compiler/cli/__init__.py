"""The entry points `npufit` and `compile`. This module must not import onnx-ir: see `startup`."""

import gc
import importlib
import sys
from collections.abc import Sequence

from compiler.cli.startup import ignore_broken_pipes, import_onnx_ir_without_sympy, interrupt_on_termination
from compiler.garbage_collection import reduce_garbage_collection


def main(arguments: Sequence[str]) -> int:
    """Run the command in `arguments` in this process, and return its exit status."""
    from compiler.cli.dispatch import run_command

    return run_command(arguments)


def npufit_command() -> None:
    """The entry point of `npufit`."""
    _run_and_exit(sys.argv[1:])


def compile_command() -> None:
    """The entry point of `compile`."""
    _run_and_exit(["compile", *sys.argv[1:]])


def _run_and_exit(arguments: Sequence[str]) -> None:
    ignore_broken_pipes()
    with reduce_garbage_collection():
        import_onnx_ir_without_sympy()
        importlib.import_module("compiler.cli.dispatch")
        gc.freeze()  # modules live until exit, so no collection needs to traverse them
        interrupt_on_termination()
        status = main(arguments)
        gc.freeze()  # skips the collection at exit
    sys.exit(status)
