"""Graph editing: commits replacements, erases dead nodes, keeps names unique and maintains the rewrite log."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from patterns.analysis.assumptions import IS_BODY
from patterns.analysis.value_range import invalidate_value_ranges
from patterns.graph.annotations import ORIGIN
from patterns.graph.builder import Builder
from patterns.graph.constants import Constants, annotate_constant
from patterns.graph.ir_compat import count_uses, detach_node, replace_uses
from patterns.graph.tensor_mapping import IndexMap, TensorMapping, clear_tensor_mappings, get_tensor_mappings
from patterns.graph.views import Array, Op, get_array, get_subgraphs, is_constant
from patterns.semantics.schemas import find_signature


@dataclass(frozen=True)
class RewriteRecord:
    """An entry of the rewrite log: a rule, and the source nodes that it changed."""

    rule: str
    sources: tuple[str, ...]
    approximate: bool = False


@dataclass
class RewriteCandidate:
    """A replacement that is built but not yet in the graph. It must be committed or discarded."""

    rule: str
    root: ir.Node
    builder: Builder
    replacements: dict[ir.Value, ir.Value]
    approximate: bool = False

    def discard(self) -> None:
        self.builder.keep_only(())

    def find_replaced_nodes(self) -> list[ir.Node]:
        """Return the nodes that are dead once this candidate is committed."""
        removed_uses: Counter[ir.Value] = Counter()
        kept = set(self.replacements.values())
        found: dict[ir.Node, None] = {}
        pending = [value.producer() for value in self.replacements]
        while pending:
            node = pending.pop()
            if node is None or node in found:
                continue
            if all(
                value in self.replacements
                or (removed_uses[value] == count_uses(value) and value not in kept and not value.is_graph_output())
                for value in node.outputs
            ):
                found[node] = None
                inputs = [value for value in node.inputs if value is not None]
                removed_uses.update(inputs)
                pending += [value.producer() for value in inputs]
        return list(found)


class OutOfFuel(Exception):
    """The editor has applied `fuel` rewrites. Bisection on the fuel finds the first failing rewrite."""


@dataclass
class Editor:
    """Edits one model. A replaced tensor's name passes to its replacement, so equal names mean equal values."""

    model: ir.Model
    skip: Collection[str] = frozenset()
    approximate: bool = False
    fuel: int | None = None
    rewrite_log: list[RewriteRecord] = field(default_factory=list)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def __post_init__(self) -> None:
        self.constants = Constants()
        self._mappings = get_tensor_mappings(self.model)
        self._erased: set[ir.Node] = set()
        self._out_of_order = self._has_commits = False
        self._output_positions: dict[ir.Value, int] = {}  # a cache, which avoids a linear search among many outputs
        self._suffixes: Counter[str] = Counter()
        self._names: set[str | None] = set()
        self.reserve_names()
        invalidate_value_ranges()

    def reserve_names(self) -> None:
        """Reserve every name in the model, so that none is reused, even after its owner is erased."""
        for graph in iterate_graphs(self.model.graph):
            IS_BODY.set(graph, graph is not self.model.graph)
            self._names.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._names.update((node.name, *(value.name for value in node.outputs)))

    def fork(self, copy: ir.Model) -> Editor:
        """Return an editor of `copy`, a copy of the model, that gives new nodes the names that this editor would."""
        clear_tensor_mappings(copy)
        editor = Editor(copy, self.skip, self.approximate)
        editor._names, editor._suffixes = set(self._names), self._suffixes.copy()
        return editor

    def create_builder(self) -> Builder:
        return Builder(self.constants)

    def list_nodes(self) -> list[ir.Node]:
        """Return every live node in order, including those of If and Loop bodies."""
        return [node for node in collect_nodes(self.model.graph) if node not in self._erased]

    def is_live(self, node: ir.Node) -> bool:
        return node.graph is not None and node not in self._erased

    def create_unique_name(self, prefix: str) -> str:
        """Reserve and return `prefix`, with a numeric suffix if that name is in use."""
        name = prefix
        while name in self._names:
            self._suffixes[prefix] += 1
            name = f"{prefix}_{self._suffixes[prefix]}"
        self._names.add(name)
        return name

    def record(self, rewrite: RewriteRecord) -> None:
        """Append `rewrite` to the rewrite log. Raise `OutOfFuel` if that exhausts the fuel."""
        self.rewrite_log.append(rewrite)
        if len(self.rewrite_log) == self.fuel:
            self.flush()
            raise OutOfFuel

    def remap_tensor(self, value: ir.Value, *, scale: Array | None = None, index_map: IndexMap | None = None) -> None:
        """Rename `value`, which a pass has rescaled or permuted in place, and record its mapping from the old name."""
        assert value.name and not value.is_graph_output() and not value.is_graph_input()
        mapping = TensorMapping(value.name, index_map, scale)
        value.name = self.create_unique_name(f"{value.name}/remapped")
        self._mappings[value.name] = mapping

    def commit(self, candidate: RewriteCandidate) -> list[ir.Node]:
        """Apply `candidate` to the graph. Return the nodes at which a rule may now match, the new ones first."""
        replaced, self._has_commits = candidate.find_replaced_nodes(), True
        self.insert(candidate.builder.nodes, candidate.root, replaced)
        for value, mapping in candidate.builder.mappings.items():
            if value.name and value.name != mapping.source:
                self._mappings.setdefault(value.name, mapping)
        affected = list(candidate.builder.nodes)
        for old, new in candidate.replacements.items():
            self._out_of_order |= old.producer() is not candidate.root
            affected += old.consumers()
            self.replace(old, new)
        released_inputs = [value for node in replaced for value in node.inputs if value is not None]
        for old in candidate.replacements:
            self.erase_if_dead(old.producer())
        for value in released_inputs:  # immediately, or a pass that rewrites every weight would hold them all twice
            _remove_unused_initializer(value)
        affected += [value.consumers()[0] for value in released_inputs if count_uses(value) == 1]
        sources = dict.fromkeys(Op(node).origin for node in reversed(replaced or [candidate.root]))
        self.record(RewriteRecord(candidate.rule, tuple(sources), candidate.approximate))
        return affected

    def insert(self, nodes: list[ir.Node], before: ir.Node, replaced: Iterable[ir.Node] = ()) -> None:
        """Insert `nodes` ahead of the node `before`, and name them after their source node.

        A node without an origin takes the name of a node in `replaced` that has the same operator type.
        """
        predecessors = {node.op_type: node for node in reversed(list(replaced))}  # the root comes first
        origin = Op(before).origin
        for node in nodes:
            predecessor = None if ORIGIN.get(node) is not None else predecessors.pop(node.op_type, None)
            prefix = ORIGIN.set_default(node, Op(predecessor).origin if predecessor else origin)
            node.name = predecessor.name if predecessor else self.create_unique_name(f"{prefix}/{node.op_type}")
            for value in node.outputs:
                value.name = self.create_unique_name(f"{node.name}_out")
        before.prepend(nodes)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Replace every use of `old` by the equal value `new`. A graph output keeps its name."""
        producer, source = old.producer(), new.producer()
        if old.is_graph_output() and not can_replace_output(new, old):
            assert producer is not None
            if is_constant(new) and old.graph is self.model.graph:
                new = annotate_constant(ir.Value(), get_array(new))
            else:
                copy = ir.Node("", "Identity", [new], outputs=[ir.Value(type=new.type, shape=new.shape)])
                self.insert([copy], producer)
                new, source = copy.outputs[0], copy
        is_new = (
            source is not None and ORIGIN.get(source) is not None and (new.name or "").startswith(f"{source.name}_out")
        )
        if old.is_graph_output() or (is_new and not new.is_graph_output()):
            if old.name and new.name in self._mappings and self._mappings[new.name].source != old.name:
                self._mappings.setdefault(old.name, self._mappings[new.name])
            new.name, new.doc_string = old.name, old.doc_string
        if old.shape is not None and (new.shape is None or (old.shape.is_static() and not new.shape.is_static())):
            new.shape = old.shape
        new.type = new.type or old.type
        replace_uses(old, new)
        if old.is_graph_output():
            self._replace_output(old, new)

    def _replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """Replace each occurrence of `old` among the outputs of its graph by `new`."""
        assert old.graph is not None
        outputs, positions = old.graph.outputs, self._output_positions
        while old.is_graph_output():
            if positions.get(old, len(outputs)) >= len(outputs) or outputs[positions[old]] is not old:
                positions.update((value, index) for index, value in enumerate(outputs))
            positions[new] = positions.pop(old)
            outputs[positions[new]] = new

    def erase_if_dead(self, node: ir.Node | None) -> None:
        """Erase `node` if its outputs are unused, and then every producer that this leaves unused."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node is None or node in self._erased or is_used(node):
                continue
            for dead_node in (node, *(inner for body in get_subgraphs(node) for inner in body.all_nodes())):
                pending += [value.producer() for value in dead_node.inputs if value is not None]
                detach_node(dead_node)
                self._erased.add(dead_node)

    def flush_commits(self) -> None:
        """Call `flush` if a candidate was committed since the last one. For passes that edit only through `commit`."""
        if self._has_commits:
            self.flush()

    def flush(self) -> None:
        """Make the model valid: remove erased nodes, restore topological order, and keep exactly the used
        initializers.
        """
        main_graph, self._has_commits = self.model.graph, False
        invalidate_value_ranges()
        erased: defaultdict[ir.Graph | None, list[ir.Node]] = defaultdict(list)
        for node in self._erased:
            erased[node.graph].append(node)
        for owner, nodes in erased.items():
            if owner is not None:
                owner.remove(nodes)
        self._erased.clear()
        if self._out_of_order:
            main_graph.sort()
            self._out_of_order = False
        for graph in iterate_graphs(main_graph):
            for value in list(graph.initializers.data.values()):
                _remove_unused_initializer(value)
            for node in graph:
                for index, operand in enumerate(node.inputs):
                    if operand is not None and _is_unregistered_constant(operand):
                        schema = find_signature(node.op_type) if not node.domain else None
                        role = schema.get_input_name(index) if schema and schema.positions else "constant"
                        operand.name = operand.name or self.create_unique_name(f"{node.name}.{role}")
                        main_graph.initializers.add(operand)
        for value in main_graph.outputs:
            if _is_unregistered_constant(value):
                main_graph.initializers.add(value)


def _remove_unused_initializer(value: ir.Value) -> None:
    if value.is_initializer() and not (count_uses(value) or value.is_graph_input() or value.is_graph_output()):
        assert value.graph is not None and value.name is not None
        del value.graph.initializers[value.name]


def _is_unregistered_constant(value: ir.Value) -> bool:
    """Return whether `value` is a constant that has no producer and is not yet an initializer."""
    return value.producer() is None and not value.is_initializer() and is_constant(value)


def is_used(node: ir.Node) -> bool:
    return any(count_uses(value) or value.is_graph_output() for value in node.outputs)


def can_replace_output(new: ir.Value, output: ir.Value) -> bool:
    """Return whether `new` can take the name of `output`: it is produced in the same graph, and is not an output."""
    source = new.producer()
    return source is not None and source.graph in (None, output.graph) and not new.is_graph_output()


def collect_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes of `graph`, then those of its nested subgraphs."""
    nodes = list(graph)
    return nodes + [inner for node in nodes for body in get_subgraphs(node) for inner in collect_nodes(body)]


def iterate_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield `graph`, then its nested subgraphs."""
    yield graph
    for node in graph:
        for body in get_subgraphs(node):
            yield from iterate_graphs(body)
