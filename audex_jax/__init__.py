"""LLM speech synthesisers on one pure-functional JAX engine.

    import audex_jax

    audex_jax.load("audex-nano").speak("Hello there.").save("hello.wav")

Only the names exported here are public.
"""

from audex_jax.engine.jobs import StopReason
from audex_jax.engine.timing import Timing
from audex_jax.errors import AudexError, CheckpointError, GenerationError, InputError, TrainingError
from audex_jax.lm import LM
from audex_jax.loading import load, load_lm
from audex_jax.recognition.whisper import Whisper, load_whisper
from audex_jax.speech import Speech, Transcript
from audex_jax.state import State
from audex_jax.streaming import SpeechStream
from audex_jax.takes import Take
from audex_jax.training.finetuning import Finetuned, finetune
from audex_jax.tts import TTS
from audex_jax.voice import Voice, load_voice
from sampling.settings import Hooks

__version__ = "0.1.0"
__all__ = [
    "LM",
    "TTS",
    "AudexError",
    "CheckpointError",
    "Finetuned",
    "GenerationError",
    "Hooks",
    "InputError",
    "Speech",
    "SpeechStream",
    "State",
    "StopReason",
    "Take",
    "Timing",
    "TrainingError",
    "Transcript",
    "Voice",
    "Whisper",
    "finetune",
    "load",
    "load_lm",
    "load_voice",
    "load_whisper",
]
