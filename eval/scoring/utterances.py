"""Scoring an utterance's transcript under a protocol."""

from audex_jax.text.protocols import ScoringProtocol
from audex_jax.text.splitting import spoken_size
from eval.records import Utterance

JUDGE_LOOP = "judge_loop"
NO_REFERENCE = "no_reference"
MAX_CHARS_PER_SECOND = 30  # ordinary speech has about 15
SPARE_CHARS = 20


def is_loop(text: str, transcript: str, seconds: float) -> bool:
    """Whether a transcript is longer than both the text and what the audio could hold."""
    limit = max(MAX_CHARS_PER_SECOND * seconds, spoken_size(text) + SPARE_CHARS)
    return spoken_size(transcript) > limit


def score_utterance(utterance: Utterance, protocol: ScoringProtocol, language: str) -> None:
    """Set the utterance's error rates, and the flags that follow from its transcript."""
    has_looped = is_loop(utterance.text, utterance.transcript, utterance.metrics["seconds"])
    is_capped = has_looped and protocol.caps_loops
    rates = protocol.metrics(utterance.text, utterance.transcript, language, is_capped)
    others = {name: value for name, value in utterance.metrics.items() if name not in rates}
    utterance.metrics = rates | others

    flags = dict.fromkeys(utterance.flags, True)
    flags[JUDGE_LOOP] = has_looped
    flags[NO_REFERENCE] = not rates["chars"]
    utterance.flags = [flag for flag, applies in flags.items() if applies]
