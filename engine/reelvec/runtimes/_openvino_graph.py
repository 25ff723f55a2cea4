"""Rewrites of an image tower's OpenVINO graph. Only `quantise_weights` changes its vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from reelvec.runtimes._openvino_import import openvino

if TYPE_CHECKING:
    from openvino import Model, Node, Output

op = openvino.opset13
_ELEMENTWISE = {"Add", "Multiply", "Sigmoid", "Gelu", "Swish", "Relu"}


def count_tokens(graph: Model) -> int:
    """Return how many tokens a frame becomes, or 1 for a tower that is no transformer."""
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "MVN" and _has_tokens(node.output(0)):
            return int(max(node.output(0).get_partial_shape()[1].get_min_length(), 1))
    return 1


def keep_pooled_token(graph: Model) -> None:
    """CLIP pools its first token, so after the last attention the others need no computing."""
    region: set[int] = set()
    members = []
    for node in reversed(graph.get_ordered_ops()):
        readers = [use.get_node() for out in node.outputs() for use in out.get_target_inputs()]
        is_inside = all(reader.get_instance_id() in region for reader in readers)
        if _takes_first_token(node) or (readers and is_inside and _is_by_token(node)):
            region.add(node.get_instance_id())
            members.append(node)
    for node in members:
        for port in node.inputs():
            source = port.get_source_output()
            if _has_tokens(source) and source.get_node().get_instance_id() not in region:
                port.replace_source_output(op.slice(source, [0], [1], [1], [1]).output(0))
    graph.validate_nodes_and_infer_types()


def quantise_weights(graph: Model) -> None:
    """Give each linear layer 8-bit weights. OpenVINO then quantises its inputs as they come."""
    for node in graph.get_ops():
        weights = _constant(node, 1) if node.get_type_name() == "MatMul" else None
        if weights is None or weights.ndim != 2 or node.get_attributes()["transpose_a"]:
            continue
        rows = weights if node.get_attributes()["transpose_b"] else weights.T
        step = np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-12) / 127
        levels = np.ascontiguousarray(np.rint(rows / step) + 128, np.uint8)
        zero = op.convert(op.constant(np.full(step.shape, 128, np.uint8)), "f32")
        restored = op.multiply(op.subtract(op.convert(op.constant(levels), "f32"), zero), step)
        node.output(0).replace(op.matmul(node.input_value(0), restored, False, True).output(0))


def _takes_first_token(node: Node) -> bool:
    if node.get_type_name() != "Gather" or not _has_tokens(node.input_value(0)):
        return False
    return np.array_equal(_constant(node, 1), 0) and np.array_equal(_constant(node, 2), 1)


def _is_by_token(node: Node) -> bool:
    """Say whether each token of the output comes from that token of the inputs alone."""
    kind = node.get_type_name()
    if not _has_tokens(node.output(0)):
        return False
    if kind == "MatMul":
        return _rank(node.input_value(1)) == 2 and not node.get_attributes()["transpose_a"]
    if kind == "MVN":
        axes = _constant(node, 1)
        return axes is not None and axes.ravel().tolist() in ([-1], [2])
    return kind in _ELEMENTWISE and all(_rank(source) != 2 for source in node.input_values())


def _has_tokens(value: Output) -> bool:
    return _rank(value) == 3


def _rank(value: Output) -> int | None:
    rank = value.get_partial_shape().rank
    return rank.get_length() if rank.is_static else None


def _constant(node: Node, place: int) -> Any:
    source = node.input_value(place).get_node()
    return source.data if source.get_type_name() == "Constant" else None
