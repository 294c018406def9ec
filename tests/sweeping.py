"""Evaluations with a quick judge whose transcript is a function of the audio."""

import zlib

from helpers import tone

import eval

TEXTS = ["The cat sat down.", "A dog ran home.", "Birds sing at dawn."]
EIGHT_TEXTS = [*TEXTS, "Rain fell.", "We left early.", "It is late.", "Call me.", "Go on, then."]
SWEEP = {"grid": {"cfg_scale": [1, 2], "temperature": [0, 1]}, "seeds": 2, "batch_size": 2}


class Listener:
    name, revision = "listener", "1"

    def __init__(self, dies_after=None):
        self.calls, self._dies_after = 0, dies_after

    def download_notice(self):
        return self.name

    def __call__(self, samples, rate):
        if self.calls == self._dies_after:
            raise KeyboardInterrupt
        self.calls += 1
        return TEXTS[zlib.crc32(samples.tobytes()) % 3]


def beeper(text, hertz=200, seed=0):
    """Another system, which is slower for a higher pitch."""
    return tone(len(text) * hertz / 4000, 16_000, hertz + seed % 100 / 1000), 16_000


def beeps(out, sentences=TEXTS, system=beeper, **arguments):
    defaults = {"grid": {"hertz": [100, 200, 300]}, "judge": Listener(), "progress": False}
    return eval.run(system, sentences, out=out, **defaults | arguments)


def run(tts, out, sentences=TEXTS, **arguments):
    defaults = {"judge": Listener(), "progress": False} | (
        {"max_steps": 12, "min_steps": 12} if tts else {}
    )
    return eval.run(tts, sentences, out=out, **defaults | arguments)
