"""What a kernel back end provides.

`ops/` checks the arguments and allocates the outputs; a kernel fills every element of them and
writes to nothing else. Unless its docstring says otherwise, a kernel may rely on this:

- Tensors are contiguous, on one device, and float32, bfloat16 or float16, each with its own dtype.
  They may start anywhere in a buffer. Arithmetic is float32.
- The first output has at least one element.
- A mask has as many dimensions as the scores. Its last has full size and stride 1; the others have
  any stride, and broadcast if their size is 1. Bool keeps where True; float is added.
- `seed` is a 0-d int64 tensor on the device, or None for no dropout. `reference/dropout.py` defines
  the mask as a function of (seed, row, column); rows count along the flattened leading dimensions.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

MAX_HEAD_SIZE = 256
ATTENTION_STATS = 4
INT8_PANEL, INT8_QUAD, INT8_GROUP, INT8_OFFSET = 64, 4, 64, 128
INT8_FORMAT = 1
"""The version of the layout that `int8_linear` describes, which checkpoints store as it is."""
UNBOUNDED = 2**30
"""A side of the attention band that hides nothing; also the limit on a sequence's length."""


class Attention(NamedTuple):
    """One attention call. Query, key and value share a dtype and have any strides but the last.

    A packed call has batch 1, all its sequences end to end along the length, and no mask or key
    padding. Rows past `cu_seqlens[-1]` belong to no sequence: their outputs and gradients are 0.

    Within a sequence, query i sees key j if `i + shift - left <= j <= i + shift + right`, where
    `shift` is `keys - queries` if `lower_right`, and 0 otherwise.

    Their score is `softcap * tanh(scale * product / softcap)`, or just `scale * product`, less the
    head's ALiBi slope times `abs(i + shift - j)`, plus a float mask. A head's sink is one more
    score in each of its rows, which has no value.

    Dropout's row is `(batch * queries + query) * heads + head`, in the tensors' own indices, and
    its column is the key's position in its sequence.
    """

    query: Tensor  # (batch, heads, queries, dim)
    key: Tensor  # (batch, kv_heads, keys, dim); `keys` may be 0
    value: Tensor  # (batch, kv_heads, keys, value_dim)
    mask: Tensor | None = None  # broadcasts to (batch, heads, queries, keys)
    key_padding: Tensor | None = None  # (batch, keys) bool; True hides, even a NaN key or value
    cu_seqlens_q: Tensor | None = None  # (sequences + 1,) int32; the kernel checks the values
    cu_seqlens_k: Tensor | None = None
    seed: Tensor | None = None
    alibi_slopes: Tensor | None = None  # (sequences, heads) float32, with any strides
    sinks: Tensor | None = None  # (heads,) float32
    max_queries: int = 0  # of any one sequence; set for packed calls only
    max_keys: int = 0
    scale: float = 1.0
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    lower_right: bool = False
    dropout_p: float = 0.0
    softcap: float = 0.0  # 0 is none


def has_score_options(call: Attention) -> bool:
    return bool(call.softcap) or call.alibi_slopes is not None or call.sinks is not None


class Decode(NamedTuple):
    """A few new tokens a sequence. Floats share a dtype and have any strides but the last.

    Query, key and value are (batch, heads, tokens, dim), or (batch, heads, dim) for one token.
    `key` and `value`, if given, are stored from position `lengths[b]` on. The queries are the last
    positions that the cache then holds, and the band and the score's options are `Attention`'s.

    Position j of sequence b lies at `[cache_index[b, j], :, j]`, or in row b with no index. If
    `is_paged`, it lies at `[cache_index[b, j // capacity], :, j % capacity]`. The kernel checks the
    values of `lengths` and `cache_index`, and reads no position that all the queries have hidden.
    """

    query: Tensor
    key_cache: Tensor  # (rows, kv_heads, capacity, dim)
    value_cache: Tensor  # (rows, kv_heads, capacity, value_dim)
    lengths: Tensor  # (batch,) int32: the positions that the cache holds already
    key: Tensor | None
    value: Tensor | None
    cache_index: Tensor | None  # int32, any strides
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    starts: Tensor | None = None  # (batch,) int32: positions before these are hidden
    bias: Tensor | None = None  # (heads, distances) float32, by distance behind, which is clamped
    scale: float = 1.0
    softcap: float = 0.0
    left: int = UNBOUNDED
    right: int = 0
    is_paged: bool = False


def decode_capacity(call: Decode) -> int:
    """The most positions that a sequence can have."""
    pages = call.cache_index.shape[1] if call.is_paged and call.cache_index is not None else 1
    return pages * call.key_cache.shape[2]


class Kernels(Protocol):
    def softmax_forward(
        self, out: Tensor, input: Tensor, mask: Tensor | None, scale: float, is_causal: bool
    ) -> None:
        """Softmax of `input * scale` along the last dimension.

        Causal hides column j from row i < j of the last two dimensions. With a mask or causal, a
        row of nothing but -inf gives zeros; with neither it gives NaN, as in torch.
        """

    def softmax_backward(
        self, grad_input: Tensor, grad_out: Tensor, out: Tensor, scale: float
    ) -> None: ...

    def layer_norm_forward(
        self,
        out: Tensor,
        total: Tensor | None,
        stats: Tensor | None,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        dropout_p: float,
        eps: float,
        rms: bool,
    ) -> None:
        """Normalise `dropout(input) + residual` along the last dimension.

        `total` receives that sum, and `stats`, float32 (rows, 2), each row's mean (0 if `rms`) and
        reciprocal deviation. There is dropout only with a residual. The sum is rounded to the
        dtype that `input` and `residual` promote to before it is normalised, as backward sees it.
        """

    def layer_norm_backward(
        self,
        grad_input: Tensor,
        grad_residual: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
        grad_out: Tensor,
        grad_total: Tensor | None,
        total: Tensor,
        stats: Tensor,
        weight: Tensor | None,
        seed: Tensor | None,
        dropout_p: float,
        rms: bool,
    ) -> None:
        """`total` is what was normalised: the input itself where there was no residual."""

    def activation_forward(
        self,
        out: Tensor,
        input: Tensor,
        bias: Tensor | None,
        seed: Tensor | None,
        dropout_p: float,
        activation: str,
    ) -> None:
        """`dropout(activation(input + bias))` on (rows, width); `out` may be `input`.

        `activation` is "identity", "relu", "gelu", "gelu_tanh" or "silu".
        """

    def activation_backward(
        self,
        grad_input: Tensor,
        grad_bias: Tensor | None,
        grad_out: Tensor,
        saved: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        dropout_p: float,
        activation: str,
    ) -> None:
        """`saved` is forward's `out` for ReLU, None for identity, and otherwise its `input`."""

    def gated_activation_forward(
        self,
        out: Tensor,
        gate: Tensor,
        up: Tensor,
        seed: Tensor | None,
        dropout_p: float,
        activation: str,
    ) -> None:
        """`dropout(activation(gate) * up)`.

        All are (rows, width), of one dtype and with any row stride. `out` may be `gate` or `up`.
        """

    def gated_activation_backward(
        self,
        grad_gate: Tensor,
        grad_up: Tensor,
        out: Tensor | None,
        grad_out: Tensor,
        gate: Tensor,
        up: Tensor,
        seed: Tensor | None,
        dropout_p: float,
        activation: str,
    ) -> None:
        """Laid out as in forward. Each output may be any one of the inputs.

        `out` receives forward's result again, for a caller that did not keep it.
        """

    def int8_linear(
        self,
        out: Tensor,
        input: Tensor,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        activation: str,
    ) -> None:
        """`activation(input @ weight.T + bias)`, from (rows, inputs) to (rows, outputs).

        The weight is stored rotated: each `INT8_GROUP` inputs of a row, padded with zeros, were
        multiplied by Sylvester's Hadamard matrix. The kernel does the same to the input, divides it
        by `INT8_GROUP`, and may round it to int8 with a scale for each group.
        Element (n, k) is `scales[n] * (codes[n // 64, k // 4, n % 64, k % 4] - 128)`, where 64 is
        `INT8_PANEL`, 4 is `INT8_QUAD` and 128 is `INT8_OFFSET`. `codes` is uint8, in whole panels,
        and `scales` is float32 (outputs,).
        """

    def rotary(
        self,
        out_query: Tensor,
        out_key: Tensor,
        query: Tensor,
        key: Tensor,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool,
        transposed: bool,
    ) -> None:
        """Turns the first `width` dimensions of each head, and copies the rest.

        Query and key are (batch, heads, length, dim), with one dtype and each its own number of
        heads, which may be 0 for the key. The tables are (batch or 1, length, width), with an even
        width above 0. All have any strides but the last, and an output may be its own input.
        With `transposed` this is the backward pass, from the outputs' gradients to the inputs'.
        """

    def attention_forward(
        self, out: Tensor, stats: Tensor | None, weights: Tensor | None, call: Attention
    ) -> None:
        """`out` has any strides but the last. A query that sees no key gives zeros.

        `weights`, (batch, heads, queries, keys), are those after dropout; packed calls have none.
        `stats` is float32 (batch, heads, ATTENTION_STATS, queries), for the same back end's
        backward. That is room for a query's maximum and sum, since a lone log-sum-exp loses the sum
        under a bias of -1e9, and for its dropout hash. A back end lays it out as it likes.
        """

    def attention_backward(
        self,
        grad_query: Tensor,
        grad_key: Tensor,
        grad_value: Tensor,
        grad_mask: Tensor | None,
        grad_sinks: Tensor | None,
        grad_out: Tensor,
        grad_weights: Tensor | None,
        out: Tensor,
        stats: Tensor,
        weights: Tensor | None,
        call: Attention,
    ) -> None:
        """Tensors with a head dimension have any strides but the last, `weights` aside.

        `grad_mask` is float32, has the mask's shape, arrives zeroed, and is summed into.
        `grad_sinks` is float32 (batch, heads, queries), arrives zeroed, and gets each query's term.
        `weights` comes only with `grad_weights`, which is contiguous too.
        """

    def decode_attention(self, out: Tensor, call: Decode) -> None:
        """`out` is shaped like the query, with `value_dim`. One that sees no key gives zeros."""

    def cross_entropy(
        self,
        losses: Tensor,
        grad_logits: Tensor | None,
        logits: Tensor,
        target: Tensor,
        class_weight: Tensor | None,
        grad_losses: Tensor | None,
        label_smoothing: float,
        ignore_index: int,
        softcap: float,
    ) -> None:
        """The loss of each row of `logits`, (rows, classes), and on request its gradient.

        `losses` and `grad_losses` are float32 (rows,), and `class_weight` is float32.
        `grad_logits` comes with `grad_losses` and may be `logits`. `target` is int64; the kernel
        checks its values. An ignored row has zero loss and gradient, whatever it holds.
        In Triton, the rows of both may lie further apart than their length.
        Unless `softcap` is 0, a logit counts as `softcap * tanh(logit / softcap)`.
        """
