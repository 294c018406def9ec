"""Ming's prompts. Each literal is tokenized by itself, as its authors do."""

from collections.abc import Mapping, Sequence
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

SpeakerEmbedding = Float[np.ndarray, " width"]


@dataclass(frozen=True)
class ChatTemplate:
    """What differs between the two backbones' chat formats."""

    opening: tuple[str, ...]
    speaker_start: str
    speaker_placeholder: str  # its row is replaced by the speaker's embedding
    speaker_end: str
    reply: tuple[str, ...]


QWEN = ChatTemplate(
    opening=("<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n", "<|im_start|>user\n"),
    speaker_start="<|vision_start|>",
    speaker_placeholder="<|vision_pad|>",
    speaker_end="<|vision_end|>\n",
    reply=("<|im_end|>\n", "<|im_start|>assistant\n"),
)
BAILING = ChatTemplate(
    opening=("<role>HUMAN</role>",),
    speaker_start="<spk>",
    speaker_placeholder=PATCH,
    speaker_end="</spk>\n",
    reply=("<role>ASSISTANT</role>",),
)


def build(
    tokenizer: PromptTokenizer,
    template: ChatTemplate,
    flow: FlowConfig,
    task: str,
    text: str,
    *,
    slots: Sequence[SpeakerEmbedding | None] = (),
    reference: tuple[str, Float[np.ndarray, "T L"]] | None = None,
    caption: str | None = None,
) -> Prompt:
    """Build the prompt for `text`. `task` is `SPEAK`, `SOUND` or `MUSIC`.

    Each of `slots` is a speaker's embedding, or None for a row of zeros. `reference` is the
    transcript and the latents of a clip to continue from.
    """
    transcript, latents = reference or ("", np.zeros((0, flow.latent_width), np.float32))
    ids: list[int] = []

    def add(*pieces: str | Plain) -> None:
        for piece in pieces:
            ids.extend(tokenizer.encode(piece))

    add(*template.opening, task)
    speakers_by_position = {}
    for number, embedding in enumerate(slots, 1):
        add(f"  speaker_{number}:", template.speaker_start, template.speaker_placeholder)
        speakers_by_position[len(ids) - 1] = embedding
        add(template.speaker_end)
    is_music = all(field in text for field in MUSIC_FIELDS)
    if not is_music:
        add(" Text input:\n")
    add(Plain(transcript))
    prefix_length = len(ids)  # what comes before does not depend on the text
    add(Plain(text), *template.reply)
    if caption:
        add(Plain(caption), "<|endoftext|>")
    add("<audio>")

    patches = latents.reshape(-1, flow.patch, flow.latent_width)
    rows = _build_rows(ids, patches, speakers_by_position, flow.speaker_width)
    all_ids = ids + [tokenizer.id(PATCH)] * len(patches)
    return Prompt(rows, np.array(all_ids), prefix_length)


def _build_rows(
    ids: list[int],
    patches: Float[np.ndarray, "N patch L"],
    speakers_by_position: Mapping[int, SpeakerEmbedding | None],
    speaker_width: int,
) -> FlowRows:
    """A batch of one sequence: a row for each id, and then one for each patch."""
    tokens = np.array(ids + [NotText.PATCH] * len(patches), np.int32)
    speakers = np.zeros((len(tokens), speaker_width), np.float32)
    for position, embedding in speakers_by_position.items():
        if embedding is None:
            tokens[position] = NotText.BLANK
        else:
            tokens[position] = NotText.SPEAKER
            speakers[position] = embedding
    patch_rows = np.pad(patches, ((len(ids), 0), (0, 0), (0, 0)))
    stops = np.zeros(len(tokens), np.float32)
    return FlowRows(tokens[None], patch_rows[None], speakers[None], stops[None])
