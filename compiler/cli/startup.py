"""Process-wide settings, which only the command line's entry points may make."""

import importlib
import io
import signal
import sys
from types import ModuleType
from typing import Any

# Two thirds of the time to import onnx-ir, for arithmetic on symbolic dimensions, which npufit does not use.
_DEFERRED_MODULES = ("sympy", "onnx_ir._symbolic_shapes")


def import_onnx_ir_without_sympy() -> None:
    """Import onnx-ir with proxies that import `_DEFERRED_MODULES` on first use. Later importers get the real ones."""
    proxies = [_LazyModule(name) for name in _DEFERRED_MODULES if name not in sys.modules]
    sys.modules.update({proxy.__name__: proxy for proxy in proxies})
    try:
        importlib.import_module("onnx_ir")
    finally:
        for proxy in proxies:
            proxy.unregister()


def interrupt_on_termination() -> None:
    """Make SIGTERM and SIGHUP raise `KeyboardInterrupt`, so that temporary files are deleted. `nohup` still works."""
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def ignore_broken_pipes() -> None:
    """Discard output once its reader has exited, so that the command still writes its files and returns its status."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__") and not stream.isatty():
            writer = io.BufferedWriter(_PipeWriter(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(writer, stream.encoding, stream.errors, line_buffering=True))


class _LazyModule(ModuleType):
    """A module proxy. `importlib.util.LazyLoader` is no substitute: it loads the module on an `import` statement."""

    def unregister(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.unregister()
        return getattr(importlib.import_module(self.__name__), name)


class _PipeWriter(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)
