"""llama.cpp's server, running a Llama model's weights in its Q8_0 format."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from transformer_kernels.bench.gpu_peers import optional

SERVER = "llama-server"
_CONTEXT = 256  # tokens for each sequence


def is_installed() -> bool:
    return bool(shutil.which(SERVER) and optional("gguf"))


def convert(model: Any, path: Path) -> None:
    """The model's output layer must be tied. The vocabulary is the ids, as text."""
    gguf, config = optional("gguf"), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(_CONTEXT)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*map(str, range(config.vocab_size))])
    writer.add_token_merges(["1 0"])  # the format requires one
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight, kind = parameter.detach().float(), gguf.GGMLQuantizationType.Q8_0
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its rotary pairs are neighbours
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        if weight.dim() == 1:
            kind = gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(weight.numpy(), kind)
        writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _request(address: Path, route: str, body: dict[str, Any]) -> Any:
    with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(address))
        connection.request("POST", route, json.dumps(body))
        return json.load(connection.getresponse())


@contextlib.contextmanager
def generator(
    model: Any, folder: Path, batch: int, new_tokens: int
) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yields a function from prompts to their greedy continuations."""
    weights, address = folder / "model.gguf", folder / "llama.sock"
    convert(model, weights)
    options = {"model": weights, "host": address, "threads": torch.get_num_threads()}
    options |= {"parallel": batch, "ctx-size": batch * _CONTEXT, "cache-ram": 0}
    command = [SERVER, "--log-disable"]
    command += [word for name, value in options.items() for word in (f"--{name}", str(value))]

    def generate(prompt: Tensor) -> Tensor:
        body = {"prompt": prompt.tolist(), "n_predict": new_tokens, "ignore_eos": True}
        body |= {"samplers": ["top_k"], "top_k": 1, "return_tokens": True, "cache_prompt": False}
        answer = _request(address, "/completion", body)
        return torch.tensor([row["tokens"] for row in (answer if batch > 1 else [answer])])

    with subprocess.Popen(command) as server:
        try:
            while not address.exists() or "error" in _request(address, "/tokenize", {}):
                assert server.poll() is None, f"{SERVER} did not start"
                time.sleep(0.1)
            yield generate
        finally:
            server.terminate()
