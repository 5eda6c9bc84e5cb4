"""What a measurement ran on."""

import functools
import importlib.metadata
import platform
import re
import time
from pathlib import Path

import torch

from .. import diagnostics

PEERS = ("transformers", "onnxruntime", "openvino", "ctranslate2", "flash-attn", "liger-kernel")


@functools.cache
def describe_machine(device: torch.device) -> dict[str, str]:
    found = {"date": time.strftime("%Y-%m-%d"), "device": device.type, "processor": _processor()}
    if device.type == "cuda":
        found["gpu"] = torch.cuda.get_device_name(device)
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    return (
        found | diagnostics.info() | {peer: installed[peer] for peer in PEERS if peer in installed}
    )


def hardware(machine: dict[str, str]) -> str:
    """A description's device, in a few words."""
    if machine["device"] == "cuda":
        return machine["gpu"]
    return f"{machine['processor']}, {machine['threads']} thread{'s' * (machine['threads'] != '1')}"


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(.+?)\t*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else ""))
    if not {"model name", "cpu family", "model"} <= fields.keys():
        return platform.processor() or platform.machine()
    return f"{fields['model name']}, family {fields['cpu family']} model {fields['model']}"
