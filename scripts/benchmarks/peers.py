"""Decode steps a second in transformers and in llama.cpp."""

import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmarks.machine import cores

PROMPT, STEPS, RUNS = list(range(10, 42)), 48, 3


def _rates(start: Callable[[], Callable[[], Any]], runs: int = RUNS) -> list[float]:
    """`start` reads the prompt and returns the step. The first run warms up, and is left out."""
    rates = []
    for _ in range(1 + runs):
        step, began = start(), time.perf_counter()
        for _ in range(STEPS):
            step()
        rates.append(STEPS / (time.perf_counter() - began))
    return rates[1:]


def transformers_rates(folder: Path, dtype: str, experts: str | None) -> list[float]:
    """A bare loop with a cache, which is quicker than `generate`."""
    import torch
    import transformers

    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(cores())
    chosen = {"experts_implementation": experts} if experts else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **chosen).eval()

    def start() -> Callable[[], None]:
        out = model(torch.tensor([PROMPT]), use_cache=True)

        def step() -> None:
            nonlocal out
            out = model(
                out.logits[:, -1:].argmax(-1), past_key_values=out.past_key_values, use_cache=True
            )

        return step

    with torch.inference_mode():
        return _rates(start, runs=1)


def llama_cpp_rates(file: Path) -> list[float]:
    import llama_cpp

    model = llama_cpp.Llama(
        str(file), n_ctx=256, n_threads=cores(), n_threads_batch=cores(), verbose=False
    )

    def step() -> None:
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(model.ctx), (model.n_vocab(),))
        model.eval([int(logits.argmax())])

    def start() -> Callable[[], None]:
        model.reset()
        model.eval(PROMPT)
        return step

    return _rates(start)


def write_gguf(folder: Path, file: Path, kind: str) -> None:
    """A Llama checkpoint as BF16 or Q8_0, with no tokenizer."""
    import gguf
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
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
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, stored in load_file(folder / "model.safetensors").items():
        values, own = stored.astype(np.float32), names.get_name(name, try_suffixes=(".weight",))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its rotary pairs are neighbours
            pairs = config["hidden_size"] // heads // 2
            values = (
                values.reshape(-1, 2, pairs, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        form = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(str(own), gguf.quantize(values, form), raw_dtype=form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
