"""Tokenizers with the published sizes and special ids, whose ordinary tokens are made up."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers, trainers

from audex_jax.families.audex import template
from audex_jax.families.ming import prompts
from eval.sets import select
from scripts.benchmarks.published import tokenizer_file

QWEN_TEXT_IDS = range(151_643)
AUDEX_TEXT_IDS = range(1_000, 131_072)
AUDEX_SPEECH_IDS = range(131_077, 196_613)
OUTETTS_CODE_IDS = (range(151_669, 152_694), range(152_694, 153_719))
QWEN_MARKERS = {
    151_643: "<|endoftext|>",
    151_644: "<|im_start|>",
    151_645: "<|im_end|>",
    151_652: "<|vision_start|>",
    151_653: "<|vision_end|>",
    151_654: "<|vision_pad|>",
}

Merge = tuple[str, str]


def audex_tokenizer() -> dict[str, Any]:
    """The content of Audex 2B's `tokenizer.json`."""
    special = {index: f"<SPECIAL_{index}>" for index in (*range(1_000), 131_072)}
    special |= enumerate(["<unk>", "<s>", "</s>"])
    special |= enumerate(["<|im_start|>", "<|im_end|>", "<think>", "</think>"], start=10)
    special |= enumerate(["<so_embedding>", "<so_start>", "<so_end>"], start=29)
    markers = ["<audiogen_start>", "<audiogen_end>", "<speechgen_start>", "<speechgen_end>"]
    speech = _numbered("<speechcodec_{}>", len(AUDEX_SPEECH_IDS))
    sounds = _numbered("<audiocodec_{}>", 8_192)
    special |= enumerate([*markers, *speech, *sounds], start=131_073)
    tokenizer = _build_tokenizer("audex-2b", AUDEX_TEXT_IDS, special)
    tokenizer["model"]["vocab"] |= {token: index for index, token in special.items()}
    return tokenizer


def outetts_tokenizer() -> dict[str, Any]:
    """The content of OuteTTS 0.6B's `tokenizer.json`."""
    spans = ("text", "voice_characteristic", "emotion", "audio")
    names = [
        *_numbered("c1_{}", 1_025),
        *_numbered("c2_{}", 1_025),
        *_numbered("energy_{}", 1_001),
        *_numbered("spectral_centroid_{}", 1_001),
        *_numbered("pitch_{}", 1_001),
        *(f"{span}_{edge}" for span in spans for edge in ("start", "end")),
        "code",
        "word_start",
        "word_end",
        "features",
        "global_features_start",
        "global_features_end",
        *(f"t_{hundredths / 100:.2f}" for hundredths in range(1_001)),
    ]
    first_code = OUTETTS_CODE_IDS[0].start
    special = _qwen_special(first_code)
    special |= enumerate((f"<|{name}|>" for name in names), start=first_code)
    return _build_tokenizer("outetts-0.6b", QWEN_TEXT_IDS, special)


def ming_tokenizer() -> dict[str, Any]:
    """The content of Ming 0.5B's `tokenizer.json`."""
    special = _qwen_special(151_716) | {151_669: "<text_eos>", 151_715: "<tts>"}
    special |= enumerate(["<end_of_audio>", "<audioPatch>", "<audio>", "</audio>"], start=151_704)
    return _build_tokenizer("ming-0.5b", QWEN_TEXT_IDS, special)


def _numbered(pattern: str, count: int) -> list[str]:
    return [pattern.format(number) for number in range(count)]


def _qwen_special(end: int) -> dict[int, str]:
    """Qwen's special tokens by id, with made-up ones for the other ids below `end`."""
    unnamed = {index: f"<|unused_{index}|>" for index in range(QWEN_TEXT_IDS.stop, end)}
    return unnamed | QWEN_MARKERS


def _build_tokenizer(alias: str, text_ids: range, special: dict[int, str]) -> dict[str, Any]:
    """The content of a `tokenizer.json` that splits text as the alias's reference case does."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file(alias)))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    # Each word of the prompts and sentences becomes one token, so prompts have their real lengths.
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_training_texts(), trainer)
    content = json.loads(tokenizer.to_str())

    learnt = {left + right: (left, right) for left, right in content["model"]["merges"]}
    fillers = (merge for merge in _filler_merges(alphabet) if "".join(merge) not in learnt)
    merge_count = len(text_ids) - len(alphabet)
    merges = list(islice(chain(learnt.values(), fillers), merge_count))
    tokens = [*alphabet, *map("".join, merges)]
    content["model"] |= {"vocab": dict(zip(tokens, text_ids, strict=True)), "merges": merges}
    token_flags = content["added_tokens"][0]
    content["added_tokens"] = [
        token_flags | {"id": index, "content": token} for index, token in sorted(special.items())
    ]
    return content


def _training_texts() -> Iterable[str]:
    sentences = [f" {sentence.text} {sentence.text}" for sentence in select("en-24").sentences]
    return [template.SYSTEM, template.SPEAK, template.ASSISTANT, prompts.SPEAK, *sentences]


def _filler_merges(alphabet: list[str]) -> Iterator[Merge]:
    """Merges of two and then three bytes that English text does not have."""
    rare = [character for character in alphabet if "\u00a1" <= character <= "\u00ff"]
    pairs = list(product(rare, rare))
    yield from pairs
    yield from product(map("".join, pairs), rare)
