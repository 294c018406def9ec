"""Each released model at its published sizes, with random weights and perhaps fewer layers."""

import json
import math
import re
import shutil
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from more_itertools import first

from audex_jax.checkpoint.architectures import read_architecture
from audex_jax.checkpoint.formats.safetensors_file import TYPES
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.loading.host_arrays import allocate
from audex_jax.checkpoint.names import Shape
from audex_jax.checkpoint.network import Network
from audex_jax.families import RELEASES, open_family
from audex_jax.families.audex import Audex, speech_decoder
from audex_jax.families.audex.family import THINKER_ONLY
from audex_jax.families.base import PIECE_CHARS, Family, ModelConfig, Parts
from audex_jax.families.drama import Drama
from audex_jax.families.drama.config import DramaConfig, read_lm
from audex_jax.families.drama.release import DramaRelease
from audex_jax.families.outetts import OuteTTS
from audex_jax.families.outetts import codec as dac
from audex_jax.text.tokenizer import PromptTokenizer

REFERENCE = Path(__file__).parents[2] / "tests" / "reference"
# The tokenizers are the reference cases': only the prompt's length depends on them.
TOKENIZER_FOLDERS = {
    "audex-30b": f"audex/hybrid/files/model/{THINKER_ONLY}",
    "audex-2b": f"audex/dense/files/model/{THINKER_ONLY}",
    "outetts-1b": "outetts/llama/files/model",
    "outetts-0.6b": "outetts/qwen3/files/model",
    "higgs-4b": "higgs/tiny/files/model",
    "ming-16.8b": "ming/moe/files/model",
    "ming-0.5b": "ming/dense/files/model",
    "drama-3": "drama/small/files/model",
}
ALIASES = list(TOKENIZER_FOLDERS)
MAX_CONTEXT = 8_192
POOL_SIZE = 2**22 + 1  # random numbers that all tensors share
PERIOD = 2**18 + 1  # after so many values a tensor repeats


def read_release(family: str, hub_id: str | None) -> Any:
    """A release's configs and the shapes of its tensors, from the family's `published.json`."""
    return json.loads((REFERENCE / family / "published.json").read_text())[hub_id]


def tokenizer_file(alias: str) -> Path:
    """The `tokenizer.json` that stands in for an alias's."""
    return REFERENCE / TOKENIZER_FOLDERS[alias] / "tokenizer.json"


def published_family(alias: str, folder: Path) -> Family[Any]:
    """An alias's family, at its published sizes and with no weights.

    Its configs are written to `folder`, which must outlive the family.
    """
    name = alias.partition("-")[0]
    release = read_release(name, RELEASES[alias].hub_id)
    repository = Repository(folder, alias)
    for file, fields in release["config"].items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(json.dumps(fields))
    shutil.copyfile(tokenizer_file(alias), folder / "tokenizer.json")
    tokenizer = PromptTokenizer(tokenizer_file(alias))
    if name == "audex":
        return _build_audex(repository, tokenizer)
    if name == "outetts":
        return _build_outetts(repository, tokenizer)
    if name == "drama":
        return _build_drama(repository, tokenizer, release["tensors"]["codec.pth"])
    return open_family(repository)


def _build_audex(repository: Repository, tokenizer: PromptTokenizer) -> Audex:
    thinker = read_architecture(repository.config(f"{THINKER_ONLY}/config.json"))
    decoder = speech_decoder.read_config(repository.config(f"{speech_decoder.FOLDER}/config.json"))
    config = ModelConfig(thinker.config, decoder, MAX_CONTEXT, PIECE_CHARS)
    codes = _numbered_ids(tokenizer, "<speechcodec_{}>")
    return Audex(repository, config, tokenizer, THINKER_ONLY, thinker, (), codes, None)


def _build_outetts(repository: Repository, tokenizer: PromptTokenizer) -> OuteTTS:
    codec_shapes = read_release("outetts", dac.REPOSITORY)["tensors"][dac.FILE]
    codec_file = shapes_file(codec_shapes, {"quantizers": 2})
    lm = read_architecture(repository.config())
    config = ModelConfig(lm.config, dac.read_config(codec_file), MAX_CONTEXT, PIECE_CHARS)
    codes = (_numbered_ids(tokenizer, "<|c1_{}|>"), _numbered_ids(tokenizer, "<|c2_{}|>"))
    return OuteTTS(repository, config, tokenizer, lm, codec_file, codes, Parts().aligner)


def _build_drama(
    repository: Repository, tokenizer: PromptTokenizer, codec_shapes: dict[str, list[int]]
) -> Drama:
    layout = DramaRelease(repository)
    layout.codec_tensors = shapes_file(codec_shapes, {"_module": 8, "block.5": 4})
    lm, depth = read_lm(layout.file)
    config = DramaConfig(lm, layout.codec_config(), MAX_CONTEXT, PIECE_CHARS, depth)
    return Drama(repository, config, tokenizer, layout)


def _numbered_ids(tokenizer: PromptTokenizer, pattern: str) -> range:
    """The ids of all the tokens that `pattern` gives with 0, 1, 2 and so on."""
    count = 0
    while tokenizer.has(pattern.format(count)):
        count += 1
    return tokenizer.id_range(pattern, count)


def with_num_layers(family: Family[Any], layers: int) -> Family[Any]:
    """The family with only the first layers of its backbone."""
    lm = family.config.lm
    lm = replace(lm, backbone=replace(lm.backbone, layers=lm.backbone.layers[:layers]))
    return replace(family, config=replace(family.config, lm=lm))


def shapes_file(patterns: dict[str, list[int]], depths: dict[str, int]) -> Any:
    """A stand-in for a file of tensors, with shapes and no values.

    A name in `patterns` may have a layer's index in braces. `depths` gives each stack's count of
    layers, by a part of its names.
    """
    shapes = {}
    for pattern, shape in patterns.items():
        matching_depths = [depth for part, depth in depths.items() if part in pattern]
        for index in range(first(matching_depths, default=1)):
            shapes[re.sub(r"\{\w+\}", str(index), pattern)] = tuple(shape)
    return SimpleNamespace(origin="release", names=shapes, shape=shapes.__getitem__)


class RandomTensors:
    """The tensors that a network asks for, scaled so that its activations stay finite."""

    origin = "random weights"

    def __init__(self, network: Network) -> None:
        self.names = network.stored_shapes()
        self._kinds: dict[str, str] = {}  # of a quantized weight's tensors; all others are BF16
        for parameter in network.parameters:
            source = network.names[parameter]
            if not source.packing:
                continue
            for name in source.names:
                self._kinds[name + source.packing.codes] = source.packing.kind
                self._kinds[name + source.packing.scales] = "F32"
        self._pool = np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32)

    def shape(self, name: str) -> Shape:
        return self.names[name]

    def kind(self, name: str) -> str:
        return self._kinds.get(name, "BF16")

    def place(self, name: str) -> tuple[Path, str]:
        raise NotImplementedError("random weights are in no file")

    def read(self, name: str) -> np.ndarray:
        values = allocate(self.shape(name), TYPES[self.kind(name)])
        flat = values.reshape(-1)
        # Drawing billions of numbers would take minutes, so a stretch of them is repeated.
        stretch = self._draw_stretch(name).astype(values.dtype)
        for start in range(0, flat.size, len(stretch)):
            flat[start : start + len(stretch)] = stretch[: flat.size - start]
        return values

    def _draw_stretch(self, name: str) -> np.ndarray:
        """A tensor's first values, at the scale of its role."""
        shape = self.shape(name)
        kind = self.kind(name)
        size = math.prod(shape)
        # The name chooses the stretch, since threads read tensors in no fixed order.
        start = zlib.crc32(name.encode()) % (POOL_SIZE // 2)
        stretch = self._pool[start : start + min(size, PERIOD)]
        if kind == "F32" or size == max(shape):  # scales, gains and biases
            is_gain = "norm" in name or name.endswith(("alpha", "window"))
            offset = 1 if is_gain else 0
            return offset + 0.02 * np.abs(stretch)
        if kind == "BF16":
            return stretch / math.sqrt(math.prod(shape[1:]))
        return stretch
