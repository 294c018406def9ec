"""Ming's prompts. Each literal is tokenized by itself, as its authors do."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from audex_jax.engine.jobs import Prompt
from audex_jax.text.tokenizer import Plain, PromptTokenizer
from modeling.models.flow_lm import FlowConfig, FlowRows, NotText

SPEAK = "Please generate speech based on the following description.\n"
SOUND = "Please generate audio events based on given text.\n"
MUSIC = "Please generate music based on the following description.\n"
MUSIC_FIELDS = ("Genre: ", "Mood: ", "Instrument: ", "Theme: ", "Duration: ")
PATCH = "<audioPatch>"


@dataclass(frozen=True)
class Frame:
    """What differs between the two backbones' chat formats."""

    opening: tuple[str, ...]
    slot: tuple[str, str, str]
    reply: tuple[str, ...]


QWEN = Frame(
    ("<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n", "<|im_start|>user\n"),
    ("<|vision_start|>", "<|vision_pad|>", "<|vision_end|>\n"),
    ("<|im_end|>\n", "<|im_start|>assistant\n"),
)
BAILING = Frame(("<role>HUMAN</role>",), ("<spk>", PATCH, "</spk>\n"), ("<role>ASSISTANT</role>",))


def build(
    tokenizer: PromptTokenizer,
    frame: Frame,
    flow: FlowConfig,
    head: str,
    text: str,
    *,
    slots: Sequence[Float[np.ndarray, " width"] | None] = (),
    reference: tuple[str, Float[np.ndarray, "T L"]] | None = None,
    caption: str | None = None,
) -> Prompt:
    """A slot holds a speaker's embedding, or None for a row of zeros."""
    ids: list[int] = []

    def add(*pieces: str | Plain) -> None:
        ids.extend(token for piece in pieces for token in tokenizer.encode(piece))

    add(*frame.opening, head)
    places = []
    for number in range(1, len(slots) + 1):
        add(f"  speaker_{number}:", *frame.slot[:2])
        places.append(len(ids) - 1)
        add(frame.slot[2])
    if not all(field in text for field in MUSIC_FIELDS):
        add(" Text input:\n")
    transcript, latents = reference or ("", np.zeros((0, flow.latent_width), np.float32))
    add(Plain(transcript))
    shared = len(ids)
    add(Plain(text), *frame.reply)
    if caption:
        add(Plain(caption), "<|endoftext|>")
    add("<audio>")
    patches = latents.reshape(-1, flow.patch, flow.latent_width)
    tokens = np.array(ids + [NotText.PATCH] * len(patches), np.int32)

    speakers = np.zeros((len(tokens), flow.speaker_width), np.float32)
    for place, embedding in zip(places, slots, strict=True):
        tokens[place] = NotText.BLANK if embedding is None else NotText.SPEAKER
        speakers[place] = 0 if embedding is None else embedding
    patch_rows = np.pad(patches, ((len(ids), 0), (0, 0), (0, 0)))
    no_stops = np.zeros((1, len(tokens)), np.float32)
    rows = FlowRows(tokens[None], patch_rows[None], speakers[None], no_stops)
    return Prompt(rows, np.array(ids + [tokenizer.id(PATCH)] * len(patches)), shared)
