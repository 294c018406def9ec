"""Decode steps a second in transformers and in llama.cpp."""

import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from audex_jax.backend.hardware import usable_cores

PROMPT = list(range(10, 42))
STEPS = 48
RUNS = 3


def _measure_rates(prefill: Callable[[], Callable[[], Any]], runs: int = RUNS) -> list[float]:
    """Each run's steps a second. The first warms up, and is left out.

    `prefill` reads the prompt, and returns the function that takes a step.
    """
    rates = []
    for _ in range(1 + runs):
        step = prefill()
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        rates.append(STEPS / (time.perf_counter() - start))
    return rates[1:]


def transformers_rates(folder: Path, dtype: str, experts: str | None) -> list[float]:
    """Steps a second in a bare loop with a cache, which is quicker than `generate`."""
    import torch
    import transformers

    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(usable_cores())
    options = {"experts_implementation": experts} if experts else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).eval()

    def prefill() -> Callable[[], None]:
        output = model(torch.tensor([PROMPT]), use_cache=True)

        def step() -> None:
            nonlocal output
            token = output.logits[:, -1:].argmax(-1)
            output = model(token, past_key_values=output.past_key_values, use_cache=True)

        return step

    with torch.inference_mode():
        return _measure_rates(prefill, runs=1)


def llama_cpp_rates(file: Path) -> list[float]:
    """Steps a second on a GGUF file."""
    import llama_cpp

    cores = usable_cores()
    model = llama_cpp.Llama(
        str(file), n_ctx=256, n_threads=cores, n_threads_batch=cores, verbose=False
    )

    def step() -> None:
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(model.ctx), (model.n_vocab(),))
        model.eval([int(logits.argmax())])

    def prefill() -> Callable[[], None]:
        model.reset()
        model.eval(PROMPT)
        return step

    return _measure_rates(prefill)


def write_gguf(folder: Path, file: Path, gguf_type: str) -> None:
    """Write a Llama checkpoint as BF16 or Q8_0, with no tokenizer."""
    import gguf
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    layers = config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, stored in load_file(folder / "model.safetensors").items():
        values = stored.astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = _interleave_rotary_pairs(values, head_dim=config["hidden_size"] // heads)
        tensor_type = gguf.GGMLQuantizationType[gguf_type if values.ndim == 2 else "F32"]
        gguf_name = str(name_map.get_name(name, try_suffixes=(".weight",)))
        writer.add_tensor(gguf_name, gguf.quantize(values, tensor_type), raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleave_rotary_pairs(weight: np.ndarray, head_dim: int) -> np.ndarray:
    """Reorder each head's rows for llama.cpp, whose rotary pairs are neighbours."""
    halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)
