"""flite's `rms` voice, read through its C API as phones and spectral envelopes."""

import ctypes
from ctypes import POINTER, c_char_p, c_float, c_int, c_void_p
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from scripts.nano.codes import PerPhone, symbol

SECONDS_PER_CEPSTRUM = 0.005


class _Track(ctypes.Structure):
    """flite's `cst_track`: a matrix with a row for each step of time."""

    _fields_ = (
        ("type", c_char_p),
        ("frames", c_int),
        ("channels", c_int),
        ("times", POINTER(c_float)),
        ("rows", POINTER(POINTER(c_float))),
    )


# Each function's result type, followed by those of its arguments.
_SIGNATURES = {
    "flite_synth_text": (c_void_p, c_char_p, c_void_p),
    "utt_relation": (c_void_p, c_void_p, c_char_p),
    "relation_head": (c_void_p, c_void_p),
    "item_next": (c_void_p, c_void_p),
    "ffeature_string": (c_char_p, c_void_p, c_char_p),
    "ffeature_float": (c_float, c_void_p, c_char_p),
    "feat_val": (c_void_p, c_void_p, c_char_p),
    "val_track": (c_void_p, c_void_p),
    "val_cg_db": (c_void_p, c_void_p),
    "mlpg": (POINTER(_Track), c_void_p, c_void_p),
    "delete_track": (None, POINTER(_Track)),
    "delete_utterance": (None, c_void_p),
}


@dataclass(frozen=True)
class TeacherReading:
    """One text as the teacher says it: its phones, their timing and its mel cepstra."""

    symbols: PerPhone
    ends_word: Bool[np.ndarray, " phones"]
    end_seconds: Float[np.ndarray, " phones"]
    cepstra: Float[np.ndarray, "steps 25"]


class Teacher:
    """The flite library with its `rms` voice loaded."""

    def __init__(self) -> None:
        self._flite = ctypes.CDLL("libflite.so.1", ctypes.RTLD_GLOBAL)
        for name, (result_type, *argument_types) in _SIGNATURES.items():
            function = getattr(self._flite, name)
            function.restype = result_type
            function.argtypes = argument_types
        self._flite.flite_init()
        register = ctypes.CDLL("libflite_cmu_us_rms.so.1").register_cmu_us_rms
        register.restype = c_void_p
        self._voice = register(None)

    def read(self, text: str) -> TeacherReading:
        """Synthesise `text`, and return its phones and cepstra."""
        flite = self._flite
        utterance = flite.flite_synth_text(text.encode(), self._voice)
        symbols, ends_word, end_seconds = [], [], []
        segment = flite.relation_head(flite.utt_relation(utterance, b"Segment"))
        while segment:
            name = self._feature(segment, b"name")
            stress = self._feature(segment, b"R:SylStructure.parent.stress")
            next_phone = self._feature(segment, b"R:SylStructure.n.name")
            next_syllable = self._feature(segment, b"R:SylStructure.parent.n.daughter.name")
            symbols.append(symbol(name, stress != "0"))
            ends_word.append(next_phone == next_syllable == "0")
            end_seconds.append(flite.ffeature_float(segment, b"end"))
            segment = flite.item_next(segment)

        cepstra = self._cepstra(utterance)
        flite.delete_utterance(utterance)
        return TeacherReading(
            np.array(symbols), np.array(ends_word), np.array(end_seconds), cepstra
        )

    def _feature(self, segment: int, path: bytes) -> str:
        """A feature of a segment, or "0" if the path leads nowhere."""
        return self._flite.ffeature_string(segment, path).decode()

    def _cepstra(self, utterance: int) -> Float[np.ndarray, "steps 25"]:
        flite = self._flite
        features = ctypes.cast(utterance, POINTER(c_void_p))[0]  # the struct's first field
        track = flite.mlpg(
            flite.val_track(flite.feat_val(features, b"param_track")),
            flite.val_cg_db(flite.feat_val(features, b"cg_db")),
        )
        rows = track.contents.rows
        cepstra = np.array([rows[step][1:26] for step in range(track.contents.frames)], np.float32)
        flite.delete_track(track)
        return cepstra
