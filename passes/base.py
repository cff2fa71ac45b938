"""The base classes of passes, and model copying."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from passes.canonicalization.canonicalize import canonicalize_model
from passes.context import PassContext
from patterns import Editor, Rule, RuleSet, apply_rules
from patterns.graph.editor import iterate_graphs

_MIN_MAPPED_BYTES = 16 << 20  # each memory mapping holds a file descriptor, and a process may be limited to 1024


class Pass(ir.passes.FunctionalPass):
    """A named compiler pass. Calling it on a model returns a changed copy, as in onnx-ir; `run` edits in place."""

    name: str
    rules = RuleSet()

    @property
    def summary(self) -> str:
        return (self.__doc__ or "").partition("\n")[0]

    def __repr__(self) -> str:
        return f"<pass {self.name}>"

    def run(self, context: PassContext) -> None:
        """Edit the canonicalized model of `context.editor` in place."""
        raise NotImplementedError

    def __call__(self, model_or_result: ir.Model | onnx.ModelProto | ir.passes.PassResult, /) -> ir.passes.PassResult:
        is_proto = isinstance(model_or_result, onnx.ModelProto)
        return super().__call__(ir.from_proto(model_or_result) if is_proto else model_or_result)  # type: ignore[arg-type]

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        """Canonicalize a copy of `model`, run this pass on it, and return it."""
        editor = Editor(copy_model(model))
        canonicalize_model(editor)
        self.run(PassContext(editor))
        editor.flush()
        return ir.passes.PassResult(editor.model, modified=bool(editor.rewrite_log))


class Rewrites(Pass):
    """Apply rules until none matches."""

    def __init__(self, rules: Iterable[Rule], name: str = "rewrite", summary: str | None = None) -> None:
        self.name, self.rules, self.__doc__ = name, RuleSet(rules), summary or self.__doc__

    def run(self, context: PassContext) -> None:
        apply_rules(context.editor, self.rules)


def copy_model(model: ir.Model) -> ir.Model:
    """Return a copy of `model` that shares the weight data but not the tensor objects, which renaming and saving
    modify.
    """
    return detach_weights(model.clone())


def detach_weights(model: ir.Model) -> ir.Model:
    """Replace the initializers of `model` in place by lazy tensors, and return `model`.

    It is then saved with its weights, and no longer refers to an external data file.
    """
    for graph in iterate_graphs(model.graph):
        for value in graph.initializers.values():
            value.const_value = value.const_value and _create_tensor_alias(value.const_value)
    return model


def _load_external_tensor(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    """Return `tensor` loaded into memory, or unchanged if it is already memory-mapped."""
    return tensor if tensor.raw is not None else ir.external_data.convert_tensors_from_external([tensor])[0]


def _create_tensor_alias(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return a new tensor object with the data of `tensor`."""
    shape = ir.Shape(tensor.shape.numpy())
    if tensor.dtype == ir.DataType.STRING:
        return ir.StringTensor(tensor.string_data(), shape=shape, name=tensor.name)  # type: ignore[attr-defined]
    if type(tensor) is ir.ExternalTensor and tensor.nbytes < _MIN_MAPPED_BYTES:
        return ir.LazyTensor(lambda: _load_external_tensor(tensor), tensor.dtype, shape, name=tensor.name)
    return ir.LazyTensor(lambda: tensor, tensor.dtype, shape, name=tensor.name)
