"""The programs of the default judge, from shapes alone."""

from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
from flax.traverse_util import unflatten_dict

from audex_jax.backend.programs import apply_module
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.common.caching import size_in_bytes
from audex_jax.recognition.batching import Widths, widths_for
from audex_jax.recognition.whisper import networks
from modeling.models.whisper import EncoderConfig, StackConfig, WhisperDecoder, WhisperEncoder
from modeling.ops.dispatch import Backend, using
from modeling.weights import Params
from sampling.whisper_search import SearchRules, greedy_search
from scripts.gpu import h100
from scripts.gpu.inspection import InspectedProgram, inspect_program

# The sizes of openai/whisper-small.
_stack = partial(StackConfig, hidden_size=768, num_layers=12, heads=12, mlp_width=3072)
ENCODER = WhisperEncoder(EncoderConfig(_stack(positions=1500), bands=80), kv_dtype="bfloat16")
DECODER = WhisperDecoder(_stack(positions=448), vocab_size=51_865, kv_dtype="bfloat16")
RULES = SearchRules(
    eos=50_257, suppress_tokens=(1,), begin_suppress_tokens=(220,), no_speech=50_362
)
PROMPT_TOKENS = 4


class AbstractJudge(NamedTuple):
    """Whisper, with shapes in place of weights."""

    encoder_params: Params
    decoder_params: Params

    @classmethod
    def default(cls) -> "AbstractJudge":
        encoder, decoder = networks(ENCODER, DECODER, _no_tensors)
        weight_form = WeightForm("bfloat16")
        return cls(
            encoder_params=unflatten_dict(encoder.forms(weight_form), sep="/"),
            decoder_params=unflatten_dict(decoder.forms(weight_form), sep="/"),
        )

    def widths(self, spare_bytes: float) -> Widths:
        """How many clips the encoder and the search take at once, in so much memory."""
        return widths_for(ENCODER, DECODER, spare_bytes)

    def encoder(self, clips: int) -> InspectedProgram:
        """The encoder's program for so many clips."""
        audio = np.zeros((clips, ENCODER.config.clip_samples), np.float32)
        with using(Backend("gpu")):
            arguments = (self.encoder_params, audio)
            encoder = ENCODER.clone(fused_attention="cudnn")
            compiled = h100.compiled(apply_module.on("gpu"), encoder, arguments=arguments)
        return inspect_program(compiled, floor_bytes=size_in_bytes(self.encoder_params))

    def search(self, clips: int) -> InspectedProgram:
        """The greedy search's program for so many clips. One turn of its loop is counted."""
        stack = ENCODER.config.stack
        encoded = np.zeros((clips, stack.positions, stack.hidden_size), np.float32)
        prompts = np.zeros((clips, PROMPT_TOKENS), np.int32)
        with using(Backend("gpu")):
            arguments = (self.decoder_params, encoded, prompts, np.ones(clips, bool))
            compiled = h100.compiled(greedy_search, DECODER, RULES, arguments=arguments)
        return inspect_program(compiled, floor_bytes=size_in_bytes(self.decoder_params))


def _no_tensors() -> NoReturn:
    raise NotImplementedError("this judge has shapes and no weights")
