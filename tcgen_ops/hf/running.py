"""Loads whatever model a user names, and generates text with it."""

import os
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, TextStreamer

from tcgen_ops.checkpoint.dialects import read_declared
from tcgen_ops.checkpoint.files import TensorFiles, locate
from tcgen_ops.hf import models
from tcgen_ops.hf.generation import optimize
from tcgen_ops.hf.loading import from_pretrained
from tcgen_ops.hf.quantizer import FP4Config


def default_dtype(config: PreTrainedConfig, device: torch.device) -> torch.dtype:
    """The model's own, in 16 bits on a GPU; fp16 on cards without bf16."""
    dtype = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
    if device.type != "cuda":
        return dtype
    return (
        torch.float16 if dtype == torch.float16 or torch.cuda.get_device_capability(device) < (8, 0) else torch.bfloat16
    )


def load_packed(
    name: str | os.PathLike[str],
    device: torch.device,
    dtype: torch.dtype | None = None,
    activation_bits: int | None = None,
    format: str = "nvfp4",
    quantize_head: bool = False,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """An FP4 checkpoint as it is; a 16-bit model quantized to `format` while it loads."""
    folder = locate(name)
    config = models.read_config(folder, trust_remote_code)[0]
    options = {
        "device_map": device,
        "dtype": dtype or default_dtype(config, device),
        "trust_remote_code": trust_remote_code,
    }
    if read_declared(folder) is not None:
        return from_pretrained(folder, activation_bits, **options)
    TensorFiles.in_folder(folder)  # Checks the index before transformers follows it.
    quantization = FP4Config(format, activation_bits or 4, quantize_head=quantize_head)
    model = models.load(config, folder, quantization_config=quantization, **options)
    return optimize(model) if model.can_generate() else model


def load_original(
    name: str | os.PathLike[str],
    device: torch.device,
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """A causal language model that is not quantized."""
    folder = locate(name)
    if read_declared(folder) is not None:
        raise ValueError(f"{name} is quantized; name the 16-bit original")
    TensorFiles.in_folder(folder)  # Checks the index before transformers follows it.
    config = models.read_config(folder, trust_remote_code)[0]
    model = models.load(
        config,
        folder,
        device_map=device,
        dtype=dtype or default_dtype(config, device),
        trust_remote_code=trust_remote_code,
    )
    if not model.can_generate() or config.is_encoder_decoder:
        raise ValueError(f"{name} is a {type(model).__name__}, not a causal language model")
    return model.requires_grad_(False)


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int
    new_tokens: int
    seconds: float


def load_tokenizer(name: str | os.PathLike[str], trust_remote_code: bool = False) -> Any:
    folder = locate(name, weights=False)
    # Without files transformers makes an empty tokenizer, which gives nonsense rather than an error.
    if not any(path for pattern in ("tokenizer*", "vocab*", "*.model") for path in folder.glob(pattern)):
        raise FileNotFoundError(f"{name} has no tokenizer files")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each of its files has a reader of its own, and few of them name the file.
        files = (file for pattern in ("config.json", "*token*.json", "vocab.json") for file in folder.glob(pattern))
        faults = (f"{file}: {fault}" for file in files if (fault := models.json_fault(file)))
        raise ValueError(next(faults, f"{name}: transformers cannot load the tokenizer: {error!r}")) from error


def reply(
    model: Any, tokenizer: Any, prompt: str, max_new_tokens: int, temperature: float, chat: bool, stream: bool
) -> Reply:
    """With `chat`, the prompt goes through the tokenizer's chat template if it has one. `stream` prints as it goes."""
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        try:
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        except Exception as error:  # Templates raise whatever they like.
            raise ValueError(f"the model's chat template failed ({error}); --raw does without it") from error
    else:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    check_can_generate(model, ids.shape[1], max_new_tokens)
    options: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    if stream:
        options["streamer"] = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    ids = ids.to(model.device)
    start = time.perf_counter()
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, num_beams=1, **options
    )
    new = output[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()
    seconds = time.perf_counter() - start
    return Reply(tokenizer.decode(new, skip_special_tokens=True), ids.shape[1], len(new), seconds)


def check_can_generate(model: Any, prompt_tokens: int, new_tokens: int) -> None:
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate text")
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit and prompt_tokens + new_tokens > limit:
        raise ValueError(f"{prompt_tokens} prompt tokens and {new_tokens} new ones exceed the context of {limit}")
