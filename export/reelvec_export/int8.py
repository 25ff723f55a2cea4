"""Quantising a transformer's linear layers to eight bits, so that its vectors hardly change.

Plain rounding ruins these models, since a few channels are far larger than the rest. So three
things are done to a layer's input, and undone in its weights or after its product:

1. *Balance.* Each channel is scaled, so that its range is shared between the input and the weights.
2. *Rotate.* Each block of channels is mixed by a Hadamard matrix, which spreads out a large one.
3. *Scale each token* by its own largest value. No scale depends on the rest of the batch.

If that does not keep the vectors close enough, each layer's harm is measured, and those that do
the most harm for the work that they save stay in fp32. The result has only standard operators.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from reelvec_export import Fidelity, ParityError, cosines
from reelvec_export.graphs import Linear, NodeWriter, linear_layers, tidy

Floats = NDArray[np.float32]
Feed = dict[str, NDArray[Any]]  # a graph's inputs by name, each with one row for an item
Load = Callable[[Path], Callable[[Feed], list[Floats]]]  # opens a file, to give all its outputs

_BLOCK = 32  # channels; larger blocks take longer to rotate, and are no more exact
_LEVELS = 127  # on each side of zero
_UNSIGNED_ZERO = 128  # x86 multiplies unsigned inputs by signed weights
_TINY = 1e-12
# In medians of the channels' power. A channel that was quiet in calibration may not stay so.
_POWER_FLOOR = 2
_HARM_ITEMS = 2  # the inputs on which eight bits do worst
_MAX_FP32_SHARE = 0.5  # of the products; with more, eight bits gain too little
_SWITCHES = "in_int8"


class QuantisedModel(NamedTuple):
    """What `quantise` made: how many inputs of linear layers there are, and how many stay fp32."""

    inputs: int
    kept_in_fp32: int
    fidelity: Fidelity


@dataclass(frozen=True)
class _Channels:
    """What calibration saw of the input of some linear layers.

    Attributes:
        mean: Each channel's mean.
        power: Each channel's mean square.
        tokens: How many rows the input has for each item.
        rank: Its number of axes.
    """

    mean: Floats
    power: Floats
    tokens: int
    rank: int


def quantise(
    source: Path,
    target: Path,
    load: Load,
    calibration: Feed,
    checks: Feed,
    bound: Fidelity,
    any_cpu: bool = True,
) -> QuantisedModel:
    """Write a copy of an fp32 ONNX file whose linear layers have eight bits.

    Args:
        source: A transformer with one output, [batch, D].
        target: Where to write the copy. Its weights go into a file beside it.
        load: Opens a file in a runtime.
        calibration: Some dozen inputs, on which the channels are measured.
        checks: Other inputs, on which the copy must hold `bound`, or `ParityError` is raised.
        bound: The least fidelity to `source`.
        any_cpu: Give up half a bit of each weight, without which an x86 CPU that lacks VNNI
            instructions computes wrong products.
    """
    with TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, "draft.onnx")
        channels = _calibrate(source, draft, load, calibration)
        layers = list(linear_layers(ir.load(source).graph).values())
        # A layer that sees one token of an item costs next to nothing, and its errors all add up.
        rounded = {
            number: _round_weights(layers[number], seen, any_cpu)
            for number, seen in enumerate(channels)
            if seen.tokens > 1
        }
        if not rounded:
            raise ParityError("it has no linear layers to quantise")
        _save(_rewritten(source, rounded, switched=True), draft)
        in_int8, fidelity = _choose_layers(load(draft), rounded, checks, bound)
    _save(_rewritten(source, {number: rounded[number] for number in in_int8}), target)
    return QuantisedModel(len(rounded), len(rounded) - len(in_int8), fidelity)


def _save(model: ir.Model, path: Path) -> None:
    ir.save(model, path, external_data=f"{path.name}.data")


def _items(feed: Feed) -> Iterator[Feed]:
    """Yield a feed's items one at a time, so that their activations take little memory."""
    for rows in zip(*feed.values(), strict=True):
        yield {name: row[None] for name, row in zip(feed, rows, strict=True)}


def _calibrate(source: Path, draft: Path, load: Load, feed: Feed) -> list[_Channels]:
    """Measure the input of each group of linear layers."""
    model = ir.load(source)
    model.graph.outputs.extend(linear_layers(model.graph))
    _save(model, draft)
    run = load(draft)
    moments = []
    for item in _items(feed):
        _, *inputs = run(item)
        moments.append([_moments(states) for states in inputs])
    channels = []
    for states, by_item in zip(inputs, zip(*moments, strict=True), strict=True):
        mean, power = np.mean(by_item, axis=0)
        channels.append(_Channels(mean, power, states.size // len(mean), states.ndim))
    return channels


def _moments(states: Floats) -> Floats:
    """Return the channels' means and mean squares, [2, width].

    A few tokens are tens of times longer than the rest. They have scales of their own, so they
    are not allowed to count for more.
    """
    tokens = states.reshape(-1, states.shape[-1])
    squares = np.square(tokens)
    energy = squares.mean(axis=1) + _TINY
    weights = np.minimum(1, 2 * np.median(energy) / energy)
    weights /= weights.sum()
    return np.stack([weights @ tokens, weights @ squares])


class _RoundedLayer(NamedTuple):
    """A linear layer's weights for a balanced and rotated input."""

    levels: NDArray[np.int8]  # [inputs, outputs]
    steps: Floats  # for each output, the size of a level
    bias: Floats


@dataclass(frozen=True)
class _RoundedGroup:
    """The linear layers that share an input, in eight bits.

    Attributes:
        balance: The factor for each channel of the input.
        rotation: The matrix for each block of channels.
        layers: Their weights.
        seen: What calibration saw of the input.
    """

    balance: Floats
    rotation: Floats
    layers: list[_RoundedLayer]
    seen: _Channels

    @property
    def products(self) -> int:
        """How many multiplications they take for one item."""
        return self.seen.tokens * sum(layer.levels.size for layer in self.layers)


def _round_weights(layers: list[Linear], seen: _Channels, any_cpu: bool) -> _RoundedGroup:
    input_power = seen.power + _POWER_FLOOR * np.median(seen.power) + _TINY
    weight_power = sum(np.square(layer.weight).sum(axis=1) for layer in layers) + _TINY
    balance = np.asarray((weight_power / input_power) ** 0.25, np.float32)
    rotation = _hadamard(math.gcd(len(balance), _BLOCK))

    def rotated(columns: Floats) -> Floats:
        blocks = columns.reshape(-1, len(rotation), columns.shape[1])
        return (rotation @ blocks).reshape(columns.shape)

    mean_input = rotated((seen.mean * balance)[:, None])[:, 0]
    rounded = []
    for layer in layers:
        weight = rotated(layer.weight / balance[:, None])
        steps = _steps(weight, any_cpu)
        levels = np.rint(weight / steps)
        mean_error = mean_input @ (levels * steps - weight)
        rounded.append(_RoundedLayer(levels.astype(np.int8), steps, layer.bias - mean_error))
    return _RoundedGroup(balance, rotation, rounded, seen)


def _steps(weight: Floats, any_cpu: bool) -> Floats:
    """Return the size of a level for each output.

    Without VNNI, each two neighbouring products are added in 16 bits. That is safe if the two
    levels add up to at most 128, which is 127 before they are rounded.
    """
    largest = np.abs(weight).max(axis=0)
    if any_cpu:
        pair_sums = weight[:-1:2] + weight[1::2]
        largest = np.maximum(largest, np.abs(pair_sums).max(axis=0, initial=0))
    steps: Floats = np.maximum(largest, _TINY) / _LEVELS
    return steps


def _hadamard(size: int) -> Floats:
    """Return the symmetric, orthogonal Hadamard matrix of a size that is a power of two."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron([[1, 1], [1, -1]], matrix) / math.sqrt(2)
    return matrix.astype(np.float32)


def _rewritten(source: Path, rounded: dict[int, _RoundedGroup], switched: bool = False) -> ir.Model:
    """Return the model with some groups of linear layers, by their numbers, in eight bits.

    If `switched`, it has both forms of each. A further input then says, group by group, which runs.
    """
    model = ir.load(source)
    graph = model.graph
    groups = list(linear_layers(graph).values())
    switches = ir.val(_SWITCHES, ir.DataType.BOOL, [len(rounded)])
    if switched:
        graph.inputs.append(switches)
    for position, (number, group) in enumerate(rounded.items()):
        layers = groups[number]
        writer = NodeWriter(graph, f"int8.{number}")
        outputs = _write_products(writer, layers[0].input, group)
        if switched:
            _insert_switch(graph, switches, position, layers, writer.nodes, outputs)
            continue
        graph.extend(writer.nodes)
        for layer, output in zip(layers, outputs, strict=True):
            layer.output.replace_all_uses_with(output)
    tidy(model)
    return model


def _write_products(writer: NodeWriter, states: ir.Value, group: _RoundedGroup) -> list[ir.Value]:
    """Write the nodes of a group's layers, and return each layer's output."""
    op = writer.op
    constant = writer.constant
    leading_axes = [0] * (group.seen.rank - 1)  # to a Reshape, 0 is "as it was"
    width = len(group.balance)
    block = len(group.rotation)

    balanced = op("Mul", states, constant(group.balance))
    blocks = op("Reshape", balanced, constant([*leading_axes, width // block, block], np.int64))
    blocks = op("MatMul", blocks, constant(group.rotation))
    rotated = op("Reshape", blocks, constant([*leading_axes, width], np.int64))

    last_axis = constant([-1], np.int64)
    highest = op("ReduceMax", rotated, last_axis)
    lowest = op("ReduceMin", rotated, last_axis)
    largest = op("Add", op("Max", highest, op("Neg", lowest)), constant(_TINY))
    scaled = op("Mul", rotated, op("Reciprocal", largest))

    # Runtimes take this pair, before a MatMul, as the order to multiply integers.
    grid = (constant(1 / _LEVELS), constant(_UNSIGNED_ZERO, np.uint8))
    inputs = op("DequantizeLinear", op("QuantizeLinear", scaled, *grid), *grid)
    outputs = []
    for layer in group.layers:
        levels = constant(layer.levels, np.int8)
        zeros = constant(np.zeros_like(layer.steps), np.int8)
        weight = op("DequantizeLinear", levels, constant(layer.steps), zeros, axis=1)
        product = op("Mul", op("MatMul", inputs, weight), largest)
        outputs.append(op("Add", product, constant(layer.bias)))
    return outputs


def _insert_switch(
    graph: ir.Graph,
    switches: ir.Value,
    position: int,
    layers: list[Linear],
    int8_nodes: list[ir.Node],
    int8_outputs: list[ir.Value],
) -> None:
    """Replace some layers by an If, which runs either them or their nodes in eight bits."""
    writer = NodeWriter(graph, f"switch.{position}")
    switch = writer.op("Gather", switches, writer.constant(position, np.int64))
    choice = ir.node("If", [switch], num_outputs=len(layers))
    for layer, output, int8_output in zip(layers, choice.outputs, int8_outputs, strict=True):
        layer.output.replace_all_uses_with(output)
        output.name = f"{layer.output.name}.switched"
        int8_output.dtype = ir.DataType.FLOAT
    fp32_nodes = [node for layer in layers for node in layer.nodes]
    graph.remove(fp32_nodes)
    branches = {
        "then_branch": ir.Graph([], int8_outputs, nodes=int8_nodes),
        "else_branch": ir.Graph([], [layer.output for layer in layers], nodes=fp32_nodes),
    }
    for name, branch in branches.items():
        branch.name = f"{name}_{position}"
        choice.attributes.add(ir.AttrGraph(name, branch))
    graph.extend([*writer.nodes, choice])


def _choose_layers(
    run: Callable[[Feed], list[Floats]],
    rounded: dict[int, _RoundedGroup],
    checks: Feed,
    bound: Fidelity,
) -> tuple[list[int], Fidelity]:
    """Return the numbers of the groups that can have eight bits, and the fidelity that they give.

    `run` is the switched model's.
    """
    items = list(_items(checks))

    def vectors(in_int8: list[int], rows: Iterable[int]) -> Floats:
        switches = {_SWITCHES: np.isin(list(rounded), in_int8)}
        return np.concatenate([run(items[row] | switches)[0] for row in rows])

    every_row = range(len(items))
    want = vectors([], every_row)
    got = vectors(list(rounded), every_row)
    fidelity = Fidelity.of(got, want)
    if fidelity.holds(bound):
        return list(rounded), fidelity

    worst_rows = np.argsort(cosines(got, want))[:_HARM_ITEMS].tolist()

    def harm_for_each_product(number: int) -> float:
        alone = Fidelity.of(vectors([number], worst_rows), want[worst_rows])
        return (1 - alone.mean) / rounded[number].products

    worst_first = sorted(rounded, key=harm_for_each_product, reverse=True)
    shares = np.cumsum([rounded[number].products for number in worst_first])
    kept = 2
    while kept < len(rounded) and shares[kept - 1] <= _MAX_FP32_SHARE * shares[-1]:
        in_int8 = sorted(worst_first[kept:])
        fidelity = Fidelity.of(vectors(in_int8, every_row), want)
        if fidelity.holds(bound):
            return in_int8, fidelity
        kept = math.ceil(kept * 1.4)
    raise ParityError(f"eight bits keep only {fidelity}")
