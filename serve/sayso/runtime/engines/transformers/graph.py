"""An encoder's network as an OpenVINO graph, which is traced from the PyTorch module and has no logic of its own."""

import math
import sys
import threading
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from sayso.runtime.engines import hardware
from sayso.runtime.engines.transformers.padded import Outputs, Padded

# OpenVINO reports each import to its makers, unless it cannot import the package that sends the reports.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino.passes  # noqa: E402
from openvino import opset13 as ops  # noqa: E402

# A model with up to so many multiplied weights is small: a call's own cost is then that of many tokens.
_SMALL_MODEL = 2**24
# At a shape that was not fixed, each operation is planned at each call. That doubles a small model's time for a short
# prompt. Each fixed shape takes a copy of the multiplied weights.
_FIXED_LENGTHS = (16, 24, 32)
# A model up to this size gets one more copy, on which all threads share a batch that is alone.
_MEDIUM_MODEL = 2**26
# A CPU without VNNI adds two products in 16 bits. Larger weights would overflow there, and give other answers.
_LARGEST_WEIGHT = 63
_LARGE_TABLE = 2**20


class Graph:
    """A graph, compiled for this CPU. It has two lanes, which run batches side by side on half of the threads each.

    Threads that share one batch wait for each other after every operation, so they do less in the same time.
    """

    def __init__(self, model: Any, dtype: str, longest: int = 0) -> None:
        """A small model is also compiled for one prompt of each of the `fixed_lengths`, up to `longest`."""
        core, threads = openvino.Core(), torch.get_num_threads()
        model = core.read_model(model) if isinstance(model, Path) else model
        shapes = (node.get_input_partial_shape(1) for node in model.get_ops() if node.get_type_name() == "MatMul")
        size = sum(math.prod(shape.to_shape()) for shape in shapes if shape.is_static)
        self.lanes = min(threads, 2)
        self.fixed_lengths = [length for length in _FIXED_LENGTHS if size <= _SMALL_MODEL and length <= longest]
        self.joins_lanes = self.lanes > 1 and size <= _MEDIUM_MODEL
        is_native = dtype == "bfloat16" and hardware.cpu_has_bfloat16()
        settings = {
            # A CPU without those instructions multiplies the same weights in float32, and does not emulate them.
            "INFERENCE_PRECISION_HINT": "bf16" if is_native else "f32",
            # Replicas that share a machine would all pin their threads to its first cores.
            "ENABLE_CPU_PINNING": False,
        }
        if dtype == "int8":
            # These fused kernels round differently at each shape. Rounding to 8 bits would magnify that to several
            # points of a probability, and so an answer would depend on its batch.
            settings["SNIPPETS_MODE"] = "DISABLE"
        for node in model.get_ops():
            if node.get_type_name() == "Convert" and node.get_input_element_type(0) == openvino.Type.bf16:
                # Without this mark, which no file keeps, each weight would get a copy in float32.
                node.get_rt_info()["decompression_0"] = ""

        def requests(threads: int, streams: int) -> defaultdict[int, Any]:
            """Each thread that calls gets a request of its own."""
            sharing = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": streams}
            return defaultdict(core.compile_model(model, "CPU", settings | sharing).create_infer_request)

        self._any_shape, self._fixed = requests(threads, self.lanes), {}
        self._alone = requests(threads, 1) if self.joins_lanes else None
        for length in self.fixed_lengths:
            model.reshape({0: [1, length], 1: [1, length], 2: [1, 2]})
            self._fixed[(1, length), (1, 2)] = requests(1, 1)

    def run(self, batch: Padded, is_alone: bool = False) -> Outputs:
        special = self._fixed.get((batch.tokens.shape, batch.marks.shape), self._alone if is_alone else None)
        request = (self._any_shape if special is None else special)[threading.get_ident()]
        # OpenVINO's own handling of arrays takes longer than this copy.
        for tensor, table in zip(request.input_tensors, batch, strict=True):
            tensor.shape = table.shape
            tensor.data[...] = table
        if special is None:
            # Only such a call goes to whichever stream is free. The other kind runs on the caller's thread.
            request.start_async()
            request.wait()
        else:
            request.infer(share_outputs=True)
        features, scores = (tensor.data.copy() for tensor in request.output_tensors)
        return features, scores


def save(model: Any, file: Path) -> None:
    openvino.save_model(model, file, compress_to_fp16=False)


def trace(network: torch.nn.Module, example: Padded, dtype: str) -> Any:
    """Returns the graph of a network in float32, with the products for each token taken in `dtype`."""
    from openvino.frontend.pytorch.ts_decoder import TorchScriptPythonDecoder

    for layer in network.modules():
        # A layer may have been given a kernel of oneDNN's, which a graph cannot hold.
        vars(layer).pop("forward", None)
        # Tracing reads every property, and transformers warns if it is asked for the loss of a model that names none.
        vars(layer)["_loss_function"] = None
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        decoder = TorchScriptPythonDecoder(
            network, example_input=example.tensors("cpu"), trace_kwargs={"check_trace": False}
        )
    frontend = openvino.frontend.FrontEndManager().load_by_framework("pytorch")
    model = frontend.convert(frontend.load(decoder))
    for parameter, table in zip(model.get_parameters(), example, strict=True):
        parameter.set_partial_shape(openvino.PartialShape([-1] * table.ndim))
        parameter.set_element_type(openvino.Type.i64)
    model.validate_nodes_and_infer_types()
    # This computes once what no input changes, such as DeBERTa's keys and queries for relative positions.
    folding = openvino.passes.Manager()
    folding.register_pass(openvino.passes.ConstantFolding())
    folding.run_passes(model)
    inputs = openvino.preprocess.PrePostProcessor(model)
    for at in range(len(example)):
        inputs.input(at).tensor().set_element_type(openvino.Type.i32)
    model = inputs.build()
    _soften_masks(model)
    _trim_relative_positions(model)
    _lower_products(model, dtype)
    if dtype != "float32":
        _lower_embeddings(model)
    _keep_head_in_float32(model)
    model.validate_nodes_and_infer_types()
    return model


def _soften_masks(model: Any) -> None:
    """Beyond a sliding window, padding attends to nothing. OpenVINO makes that NaN, which reaches real tokens."""
    for node in model.get_ordered_ops():
        is_masked = node.get_type_name() == "ScaledDotProductAttention" and node.get_input_size() > 3
        if is_masked and node.get_input_element_type(3) == openvino.Type.boolean:
            added = ops.select(node.input_value(3), numpy.float32(0), numpy.float32(-1e9))
            node.input(3).replace_source_output(added.output(0))


def _trim_relative_positions(model: Any) -> None:
    """DeBERTa multiplies each token by the vectors of all 512 distances, and then picks those that the text has.

    This leaves out the vectors before the first and after the last that is picked.
    """
    for node in model.get_ordered_ops():
        tile = _upstream(node, "GatherElements", (0, "MatMul"), (1, "Tile"))
        spread = _upstream(node, "GatherElements", (1, "Convert"), (0, "Broadcast"))
        if tile and spread and _constant(tile, 0) is not None and node.input_value(0).get_node().get_transpose_b():
            picks = ops.reshape(spread.input_value(0), [-1], special_zero=False)
            first, last = (end(picks, [0], keep_dims=True) for end in (ops.reduce_min, ops.reduce_max))
            used = ops.slice(tile.input_value(0), first, ops.add(last, [1]), [1], [1])
            tile.input(0).replace_source_output(used.output(0))
            spread.input(0).replace_source_output(ops.subtract(spread.input_value(0), first).output(0))


def _upstream(node: Any, kind: str, *steps: tuple[int, str]) -> Any:
    """Follows each step's input to a node of that step's kind, and returns the last node, or None."""
    if node.get_type_name() != kind:
        return None
    return _upstream(node.input_value(steps[0][0]).get_node(), steps[0][1], *steps[1:]) if steps else node


def _keep_head_in_float32(model: Any) -> None:
    """OpenVINO rounds all up to the last matrix product to bfloat16. So the head's products are written as sums."""
    for node in _linear_layers(model, axes=2):
        terms = ops.multiply(ops.unsqueeze(node.input_value(0), 1), _constant(node, 1)[None].copy())
        node.output(0).replace(ops.squeeze(ops.reduce_sum(terms, [2], keep_dims=True), [2]).output(0))


def _lower_products(model: Any, dtype: str) -> None:
    by_input = defaultdict(list)
    for node in _linear_layers(model, axes=3):
        by_input[node.input_value(0)].append(node)
    # The layers that read one input, such as those for queries, keys and values, become one product.
    for hidden, products in by_input.items():
        weights = [_constant(node, 1) for node in products]
        ends, biases = zip(*map(_with_bias, products), strict=True)
        joined = _product(hidden, numpy.concatenate(weights), dtype)
        if (bias := numpy.concatenate(biases)).any():
            joined = ops.add(joined, bias)
        if len(ends) > 1:
            joined = ops.variadic_split(joined, -1, [len(each) for each in biases])
        for end, output in zip(ends, joined.outputs(), strict=True):
            end.output(0).replace(output)


def _lower_embeddings(model: Any) -> None:
    """OpenVINO reads through every float32 constant, which would bring the whole table into memory."""
    for node in model.get_ordered_ops():
        table = _constant(node, 0) if node.get_type_name() == "Gather" else None
        if table is not None and table.dtype == numpy.float32 and table.size >= _LARGE_TABLE:
            rows = ops.gather(_bfloat16(table), node.input_value(1), node.input_value(2))
            node.output(0).replace(ops.convert(rows, "f32").output(0))


def _linear_layers(model: Any, axes: int) -> list[Any]:
    """A layer's input has three axes if it has a vector for each token, and two in a head."""
    products = (node for node in model.get_ordered_ops() if node.get_type_name() == "MatMul" and node.get_transpose_b())
    return [
        node for node in products if _constant(node, 1) is not None and node.get_input_partial_shape(0).rank == axes
    ]


def _constant(node: Any, at: int) -> Any:
    source = node.input_value(at).get_node()
    return source.data if source.get_type_name() == "Constant" else None


def _with_bias(product: Any) -> tuple[Any, NDArray[numpy.float32]]:
    """Returns the last node of a linear layer, and the layer's bias."""
    count = len(_constant(product, 1))
    reader, *others = (each.get_node() for each in product.output(0).get_target_inputs())
    bias = _constant(reader, 1) if reader.get_type_name() == "Add" and not others else None
    if bias is not None and bias.size == bias.shape[-1] == count:
        return reader, bias.ravel()
    return product, numpy.zeros(count, numpy.float32)


def _bfloat16(weights: NDArray[numpy.float32]) -> Any:
    bits = torch.tensor(weights, dtype=torch.bfloat16).view(torch.uint16).numpy()
    return openvino.op.Constant(openvino.Tensor(bits, bits.shape, openvino.Type.bf16), shared_memory=False)


def _product(hidden: Any, weights: NDArray[numpy.float32], dtype: str) -> Any:
    """In int8 each token has a scale of its own, so that no other token or prompt changes how it is rounded."""
    if dtype != "int8":
        stored = weights if dtype == "float32" else ops.convert(_bfloat16(weights), "f32")
        return ops.matmul(hidden, stored, False, True)
    tiny, low, high = map(numpy.float32, (1e-20, -128 / 127, 1))
    steps = numpy.maximum(numpy.abs(weights).max(axis=1, keepdims=True), tiny) / numpy.float32(_LARGEST_WEIGHT)
    rounded = ops.multiply(ops.convert(numpy.round(weights / steps).astype(numpy.int8), "f32"), steps)
    least, most = (end(hidden, [-1], keep_dims=True) for end in (ops.reduce_min, ops.reduce_max))
    largest = ops.maximum(ops.maximum(ops.negative(least), most), tiny)
    scaled = ops.fake_quantize(ops.divide(hidden, largest), low, high, low, high, 256)
    return ops.multiply(ops.matmul(scaled, rounded, False, True), largest)
