"""Writes the trained networks in Audex's published layout."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save
from tokenizers import Tokenizer

from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.tensors import INDEX, SINGLE_FILE
from audex_jax.common.files import write_json, write_whole
from audex_jax.families.audex import Audex, speech_decoder, template
from audex_jax.families.audex.family import THINKER_ONLY
from audex_jax.families.base import Parts
from modeling.weights import Params
from scripts.nano import decoder, thinker

PIECE_CHARS = 160  # about 600 frames, well within the rows that it was trained on
FLOAT32_SUFFIXES = ("A_log", ".D", "dt_bias", "e_score_correction_bias")


def export(out: Path, tokenizer: Tokenizer, thinker_params: Params, decoder_params: Params) -> None:
    """Write the configs, the tokenizer and the weights of both networks under `out`."""
    thinker_folder = out / THINKER_ONLY
    decoder_folder = out / speech_decoder.FOLDER
    for folder in (thinker_folder, decoder_folder):
        folder.mkdir(parents=True, exist_ok=True)
    manifest = {"model_type": "nemotron_labs_audex", "audex_jax": {"piece_chars": PIECE_CHARS}}
    write_json(out / "config.json", manifest)
    write_json(decoder_folder / "config.json", decoder.CONFIG)
    write_json(thinker_folder / "config.json", thinker.CONFIG)
    _write_tokenizer(thinker_folder, tokenizer)

    family = Audex.open(Repository(out, out.name), Parts())
    _write_thinker(thinker_folder, family.network("lm").stored_tensors(thinker_params))
    _write_decoder(decoder_folder, family.network("codec").stored_tensors(decoder_params))


def _write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """Write the tokenizer, and the two configs that name its special tokens."""
    generation_config = {
        "bos_token_id": thinker.CONFIG["bos_token_id"],
        "pad_token_id": thinker.CONFIG["pad_token_id"],
        "eos_token_id": [tokenizer.token_to_id(token) for token in ("</s>", "<|im_end|>")],
    }
    tokenizer_config = {
        "bos_token": "<s>",
        "eos_token": "<|im_end|>",
        "unk_token": template.UNKNOWN,
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    write_json(folder / "generation_config.json", generation_config)
    write_whole(folder / "tokenizer.json", tokenizer.to_str())
    write_json(folder / "tokenizer_config.json", tokenizer_config)


def _write_thinker(folder: Path, tensors: dict[str, np.ndarray]) -> None:
    tensors = _to_bfloat16(tensors)
    write_whole(folder / SINGLE_FILE, save(tensors, {"format": "pt"}))
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": dict.fromkeys(tensors, SINGLE_FILE),
    }
    write_json(folder / INDEX, index)


def _write_decoder(folder: Path, tensors: dict[str, np.ndarray]) -> None:
    # Upstream's class expects this tensor, though only upstream's training uses it.
    shape = (decoder.CONFIG["hidden_dim"], decoder.CONFIG["hop_length"])
    tensors = tensors | {"module.wav_proj.weight": np.zeros(shape, np.float32)}
    write_whole(folder / SINGLE_FILE, save(_to_bfloat16(tensors), {"format": "pt"}))


def _to_bfloat16(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Round all tensors but the few that stay in float32."""
    rounded = {}
    for name, tensor in tensors.items():
        if not name.endswith(FLOAT32_SUFFIXES):
            tensor = tensor.astype(jnp.bfloat16)
        rounded[name] = np.ascontiguousarray(tensor)
    return rounded
