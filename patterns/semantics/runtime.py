"""Runs models in ONNX Runtime, the reference for what a model computes."""

from typing import Any

from patterns.errors import CompileError


class NotRunnable(CompileError):
    """ONNX Runtime could not load or run a model."""


class Session:
    """A loaded model. The runtime's optimizer is off, because it changes some results."""

    def __init__(self, model: bytes | str, *, threads: int = 0, retain_memory: bool = True) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = options.enable_mem_pattern = retain_memory
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # the runtime's exceptions share no other base
            if isinstance(error, MemoryError) or "std::bad_alloc" in str(error):  # says nothing about the model
                raise MemoryError from error
            raise NotRunnable(f"ONNX Runtime cannot load the model: {_summarize_error(error)}") from None

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        """Run the model on `feeds`, and return every output by name."""
        names = [output.name for output in self._session.get_outputs()]
        try:
            return dict(zip(names, self._session.run(names, feeds)))
        except Exception as error:
            raise NotRunnable(f"ONNX Runtime cannot run the model: {_summarize_error(error)}") from None


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
