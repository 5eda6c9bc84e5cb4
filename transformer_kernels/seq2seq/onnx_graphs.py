"""The model as two ONNX graphs: the encoder, and one step of the decoder on a cache.

They are written node by node. A traced graph's operators change with torch's version, and these
must stay among those that ONNX Runtime has for both WebAssembly and WebGPU.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper
from torch import Tensor

from .. import __version__
from ..errors import ArgumentError
from .model import Seq2SeqTransformer

OPSET = 17  # the first with LayerNormalization
_IR_VERSION = 8  # that opset's own; a runtime refuses a file of a version later than it knows
_MOST_WEIGHT_BYTES = 2_100_000_000  # a protocol buffer holds 2 GiB, with the nodes
_HIDDEN = -1e30  # finite, so that a source of nothing but padding gives no NaN

Value = str
"""The name of a graph's input, of a weight, or of a node's output."""


class _Graph:
    """Collects the nodes of one graph. Activations are (batch, length, width)."""

    def __init__(self, model: Seq2SeqTransformer) -> None:
        self.model, self.heads = model, model.options["nhead"]
        self.head_size = model.d_model // self.heads
        self.nodes: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self.constants: dict[Value, np.ndarray] = {}

    def input(self, name: str, *shape: int | str, dtype: int = TensorProto.FLOAT) -> Value:
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name: str, value: Value, *shape: int | str) -> None:
        """Renames `value`, in the nodes so far."""
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [name if each == value else each for each in names]
        self.outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def constant(self, value: Any, dtype: type = np.float32) -> Value:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.asarray(
            value.detach() if isinstance(value, Tensor) else value, dtype
        )
        return name

    def node(self, operator: str, *inputs: Value, **attributes: Any) -> Value:
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def finished(self, name: str) -> ModelProto:
        size = sum(array.nbytes for array in self.constants.values())
        if size > _MOST_WEIGHT_BYTES:
            raise ArgumentError(
                f"the {name} has {size / 1e9:.1f} GB of weights, and an ONNX file holds 2.1 GB"
            )
        weights = [numpy_helper.from_array(array, key) for key, array in self.constants.items()]
        return helper.make_model(
            helper.make_graph(self.nodes, name, self.inputs, self.outputs, weights),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
            producer_name="transformer-kernels",
            producer_version=__version__,
        )

    def reshape(self, x: Value, *shape: int) -> Value:
        """A size of 0 keeps that of `x`."""
        return self.node("Reshape", x, self.constant(shape, np.int64))

    def length(self, x: Value, axis: int) -> Value:
        return self.node("Gather", self.node("Shape", x), self.constant(axis, np.int64))

    def embed(self, table: Value, ids: Value, positions: Value) -> Value:
        scale = self.constant(self.model.d_model**0.5)
        rows = self.node("Mul", self.node("Gather", table, ids), scale)
        places = self.node("Gather", self.constant(self.model.position_table), positions)
        return self.node("Add", rows, places)

    def linear(self, x: Value, weight: Tensor, bias: Tensor) -> Value:
        product = self.node("MatMul", x, self.constant(weight.T))
        return self.node("Add", product, self.constant(bias))

    def norm(self, module: Any, x: Value) -> Value:
        if module is None:
            return x
        parameters = self.constant(module.weight), self.constant(module.bias)
        return self.node("LayerNormalization", x, *parameters, epsilon=module.eps)

    def residual(self, x: Value, norm: Any, branch: Callable[[Value], Value]) -> Value:
        if self.model.options["norm_first"]:
            return self.node("Add", x, branch(self.norm(norm, x)))
        return self.norm(norm, self.node("Add", x, branch(x)))

    def feed_forward(self, layer: Any, x: Value) -> Value:
        x = self.linear(x, layer.linear1.weight, layer.linear1.bias)
        if self.model.options["activation"] == "relu":
            x = self.node("Relu", x)
        else:  # GELU, in the form that ONNX Runtime fuses
            erf = self.node("Erf", self.node("Div", x, self.constant(math.sqrt(2))))
            x = self.node("Mul", x, self.node("Add", erf, self.constant(1)))
            x = self.node("Mul", x, self.constant(0.5))
        return self.linear(x, layer.linear2.weight, layer.linear2.bias)

    def project(self, attention: Any, part: str, x: Value) -> Value:
        """The "query", "key" or "value", as (batch, heads, length, head_size)."""
        index = ("query", "key", "value").index(part)
        weight, bias = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
        x = self.linear(x, weight[index], bias[index])
        x = self.reshape(x, 0, 0, self.heads, self.head_size)
        return self.node("Transpose", x, perm=(0, 2, 1, 3))

    def attend(self, attention: Any, key: Value, value: Value, bias: Value, x: Value) -> Value:
        """`bias` is added to the scores, unless it is empty."""
        scale = self.constant(self.head_size**-0.5)
        query = self.node("Mul", self.project(attention, "query", x), scale)
        scores = self.node("MatMul", query, self.node("Transpose", key, perm=(0, 1, 3, 2)))
        weights = self.node("Softmax", self.node("Add", scores, bias) if bias else scores, axis=-1)
        heads = self.node("Transpose", self.node("MatMul", weights, value), perm=(0, 2, 1, 3))
        joined = self.reshape(heads, 0, 0, self.model.d_model)
        return self.linear(joined, attention.out_proj.weight, attention.out_proj.bias)

    def cache_shape(self, length: str) -> tuple[int | str, ...]:
        return "batch", self.heads, length, self.head_size


def encoder(model: Seq2SeqTransformer) -> ModelProto:
    """From the source's ids to the keys and values that each layer of the decoder attends to."""
    graph = _Graph(model)
    ids = graph.input("source_ids", "batch", "source", dtype=TensorProto.INT32)
    is_padding = graph.node("Equal", ids, graph.constant(model.pad_id, np.int32))
    zero = graph.constant(0)
    bias = graph.node("Where", is_padding, graph.constant(_HIDDEN), zero)
    bias = graph.node("Unsqueeze", bias, graph.constant((1, 2), np.int64))

    def attend_to_self(attention: Any, x: Value) -> Value:
        key, value = (graph.project(attention, part, x) for part in ("key", "value"))
        return graph.attend(attention, key, value, bias, x)

    start, stride = graph.constant(0, np.int64), graph.constant(1, np.int64)
    positions = graph.node("Range", start, graph.length(ids, 1), stride)
    x = graph.embed(graph.constant(model.source_embedding.weight), ids, positions)
    for layer in model.encoder.layers:
        x = graph.residual(x, layer.norm1, partial(attend_to_self, layer.self_attn))
        x = graph.residual(x, layer.norm2, partial(graph.feed_forward, layer))
    memory = graph.norm(model.encoder.norm, x)

    graph.output("source_bias", bias, "batch", 1, 1, "source")
    padded_rows = graph.node("Unsqueeze", is_padding, graph.constant((1, 3), np.int64))
    for index, layer in enumerate(model.decoder.layers):
        key, value = (graph.project(layer.multihead_attn, p, memory) for p in ("key", "value"))
        value = graph.node("Where", padded_rows, zero, value)  # an empty source is attended as 0
        graph.output(f"source_key_{index}", key, *graph.cache_shape("source"))
        graph.output(f"source_value_{index}", value, *graph.cache_shape("source"))
    return graph.finished("encoder")


def decoder_step(model: Seq2SeqTransformer) -> ModelProto:
    """From each row's last token and its cache, to the next token's logits and a longer cache."""
    graph = _Graph(model)
    ids = graph.input("token_ids", "batch", dtype=TensorProto.INT32)
    bias = graph.input("source_bias", "batch", 1, 1, "source")
    caches: dict[str, Value] = {}

    def attend_to_past(attention: Any, index: int, x: Value) -> Value:
        names = {part: f"{part}_{index}" for part in ("key", "value")}
        for part, name in names.items():
            past = graph.input(f"past_{name}", *graph.cache_shape("past"))
            caches[name] = graph.node("Concat", past, graph.project(attention, part, x), axis=2)
        return graph.attend(attention, caches[names["key"]], caches[names["value"]], "", x)

    table = graph.constant(model.target_embedding.weight)
    x = graph.embed(table, graph.reshape(ids, 0, 1), graph.length("past_key_0", 2))
    for index, layer in enumerate(model.decoder.layers):
        key = graph.input(f"source_key_{index}", *graph.cache_shape("source"))
        value = graph.input(f"source_value_{index}", *graph.cache_shape("source"))
        attend_to_source = partial(graph.attend, layer.multihead_attn, key, value, bias)
        x = graph.residual(x, layer.norm1, partial(attend_to_past, layer.self_attn, index))
        x = graph.residual(x, layer.norm2, attend_to_source)
        x = graph.residual(x, layer.norm3, partial(graph.feed_forward, layer))
    x = graph.reshape(graph.norm(model.decoder.norm, x), 0, model.d_model)
    is_tied = model.output.weight is model.target_embedding.weight
    head = table if is_tied else graph.constant(model.output.weight)

    graph.output("logits", graph.node("Gemm", x, head, transB=1), "batch", len(model.output.weight))
    for name, cache in caches.items():
        graph.output(f"present_{name}", cache, *graph.cache_shape("present"))
    return graph.finished("decoder")
