"""Reading and editing the ONNX graph of a transformer: its linear layers, and its pooled token."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass, TopologicalSortPass

_ELEMENTWISE = {"Add", "Mul", "Sigmoid", "Gelu", "Relu"}
_TOKEN_AXIS = 1  # of [batch, tokens, width]


class NodeWriter:
    """Collects new nodes for a graph. Their constants go into that graph at once.

    The names of all its values start with `prefix`, which no other writer of the graph may have.
    """

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self._graph = graph
        self._names = (f"{prefix}.{number}" for number in count())
        self.nodes: list[ir.Node] = []

    def op(self, kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        output = ir.val(next(self._names))
        self.nodes.append(ir.node(kind, inputs, attributes, outputs=[output], name=output.name))
        return output

    def constant(self, array: ArrayLike, dtype: DTypeLike = np.float32) -> ir.Value:
        tensor = ir.tensor(np.array(array, dtype, order="C"), name=next(self._names))
        value = ir.val(tensor.name, const_value=tensor)
        self._graph.register_initializer(value)
        return value


def tidy(model: ir.Model) -> None:
    """Put an edited model's nodes in order, and drop what is unused."""
    TopologicalSortPass()(model)
    RemoveUnusedNodesPass()(model)


@dataclass(frozen=True)
class Linear:
    """A linear layer, which computes `input @ weight + bias`.

    Attributes:
        nodes: A Gemm, or a MatMul with its bias's Add if it has one.
        weight: [inputs, outputs].
        bias: [outputs].
    """

    nodes: list[ir.Node]
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]

    @property
    def input(self) -> ir.Value:
        states = self.nodes[0].inputs[0]
        assert states
        return states

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def linear_layers(graph: ir.Graph) -> dict[ir.Value, list[Linear]]:
    """Return the linear layers by their input, which queries, keys and values may share."""
    layers: dict[ir.Value, list[Linear]] = {}
    for node in graph:
        if layer := _as_linear(node):
            layers.setdefault(layer.input, []).append(layer)
    return layers


def _as_linear(node: ir.Node) -> Linear | None:
    if node.op_type not in ("MatMul", "Gemm") or node.attributes.get_int("transA"):
        return None
    weight = _constant(node.inputs[1])
    is_scaled = any(node.attributes.get_float(name, 1) != 1 for name in ("alpha", "beta"))
    if weight is None or weight.ndim != 2 or is_scaled:
        return None
    if node.attributes.get_int("transB"):
        weight = weight.T
    no_bias = np.zeros(weight.shape[1], np.float32)
    if len(node.inputs) == 3:
        bias = _constant(node.inputs[2])
        return None if bias is None else Linear([node], weight, no_bias + bias.ravel())
    readers = node.outputs[0].consumers()
    if len(readers) == 1 and readers[0].op_type == "Add":
        bias = _constant(readers[0].inputs[1])
        if bias is not None and bias.shape == no_bias.shape:
            return Linear([node, readers[0]], weight, bias)
    return Linear([node], weight, no_bias)


def _constant(value: ir.Value | None) -> NDArray[Any] | None:
    """Return a weight as an array, even if the graph first splits or transposes it."""
    if value is None:
        return None
    if tensor := ir.convenience.get_const_tensor(value):
        return tensor.numpy()
    node = value.producer()
    if node is None or node.op_type not in ("Transpose", "Split"):
        return None
    whole = _constant(node.inputs[0])
    if whole is None:
        return None
    if node.op_type == "Transpose":
        return whole.transpose(node.attributes.get_ints("perm"))
    sizes = _constant(node.inputs[1]) if len(node.inputs) == 2 else None
    cuts = len(node.outputs) if sizes is None else np.cumsum(sizes)[:-1]
    parts = np.split(whole, cuts, node.attributes.get_int("axis", 0))
    return parts[node.outputs.index(value)]


def keep_pooled_token(graph: ir.Graph) -> None:
    """Compute only the pooled token after the last attention, in a tower that pools one token.

    CLIP's image tower reads only its first token, and SigLIP's text tower only its last. The nodes
    that serve nothing else are found first. Then the tokens that enter them are cut down to it.
    """
    for gather in list(filter(_takes_one_token, graph)):
        tail = _nodes_that_feed_only(gather, graph)
        index = _constant(gather.inputs[1])
        assert index is not None
        writer = NodeWriter(graph, f"{gather.name}.pooled")
        for node, position, tokens in list(_tokens_entering(tail)):
            indices = writer.constant([index], np.int64)
            node.replace_input_with(position, writer.op("Gather", tokens, indices, axis=1))
        for node in tail - {gather}:
            shape = node.outputs[0].shape
            assert shape
            node.outputs[0].shape = ir.Shape([shape[0], 1, shape[2]])
        gather.replace_input_with(1, writer.constant(0, np.int64))
        graph.insert_before(gather, writer.nodes)


def _takes_one_token(node: ir.Node) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis") != _TOKEN_AXIS:
        return False
    index = _constant(node.inputs[1])
    return _has_tokens(node.inputs[0]) and index is not None and index.ndim == 0


def _nodes_that_feed_only(gather: ir.Node, graph: ir.Graph) -> set[ir.Node]:
    """Return `gather`, and the nodes of whose output only its token is ever read."""
    tail = {gather}
    for node in reversed(graph):
        readers = node.successors()
        if readers and tail.issuperset(readers) and _works_token_by_token(node):
            tail.add(node)
    return tail


def _tokens_entering(tail: set[ir.Node]) -> Iterator[tuple[ir.Node, int, ir.Value]]:
    """Yield each node of `tail` with the position and value of an input that has many tokens."""
    for node in sorted(tail, key=lambda node: node.name or ""):
        for position, value in enumerate(node.inputs):
            if value is None or value.producer() in tail or not _has_tokens(value):
                continue
            assert value.shape
            if value.shape[_TOKEN_AXIS] != 1:  # or else it is broadcast
                yield node, position, value


def _works_token_by_token(node: ir.Node) -> bool:
    """Say whether each token of the output comes from that token of the inputs alone."""
    if not _has_tokens(node.outputs[0]):
        return False
    if node.op_type == "MatMul":
        return _rank(node.inputs[1]) == 2
    if node.op_type == "LayerNormalization":
        return node.attributes.get_int("axis", -1) in (-1, 2)
    return node.op_type in _ELEMENTWISE and all(_rank(value) in (0, 1, 3) for value in node.inputs)


def _has_tokens(value: ir.Value | None) -> bool:
    """Say whether a tensor has the three axes [batch, tokens, width]."""
    return _rank(value) == 3


def _rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else value.shape.rank()
