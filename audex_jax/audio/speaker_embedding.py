"""Running a speaker embedder that is stored as an ONNX graph."""

import hashlib
from pathlib import Path

import numpy as np
from jaxtyping import Float

from audex_jax.audio.clips import read_audio
from audex_jax.audio.resampling import Samples, resample
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, read_bytes

SAMPLE_RATE = 16_000
MIN_SAMPLES = SAMPLE_RATE // 2


class OnnxEmbedder:
    """A function from a clip to its speaker embedding, by an ONNX graph.

    The graph takes 16 kHz samples, or Kaldi filter banks of shape `[1, frames, bands]`.
    """

    def __init__(self, path: StrPath) -> None:
        digest = hashlib.sha256(read_bytes(path)).hexdigest()
        self.name = f"{Path(path).name} ({digest[:12]})"
        import onnxruntime  # slow to import

        try:
            self._session = onnxruntime.InferenceSession(
                Path(path).expanduser(), providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # the runtime's errors have no common base
            raise InputError(f"cannot load {path} as an ONNX model: {error}") from None

    def __call__(self, samples: Samples, sample_rate: int) -> Float[np.ndarray, " features"]:
        samples = resample(*read_audio((samples, sample_rate)), SAMPLE_RATE)
        samples = np.pad(samples, (0, max(MIN_SAMPLES - len(samples), 0)))
        graph_input = self._session.get_inputs()[0]
        bands = graph_input.shape[-1] if len(graph_input.shape) == 3 else None
        if isinstance(bands, int):
            features = filter_banks(samples, bands)[None]
        else:
            features = samples.reshape((1,) * (len(graph_input.shape) - 1) + (-1,))
        try:
            return np.ravel(self._session.run(None, {graph_input.name: features})[0])
        except Exception as error:
            raise InputError(f"{self.name} cannot embed a clip: {error}") from None


def filter_banks(samples: Samples, bands: int) -> Float[np.ndarray, "frames bands"]:
    """Return Kaldi's features without dither, less each band's mean."""
    import kaldi_native_fbank as kaldi

    options = kaldi.FbankOptions()
    options.frame_opts.dither = 0
    options.mel_opts.num_bins = bands
    banks = kaldi.OnlineFbank(options)
    banks.accept_waveform(SAMPLE_RATE, samples.tolist())
    banks.input_finished()
    frames = np.array([banks.get_frame(n) for n in range(banks.num_frames_ready)], np.float32)
    return frames - frames.mean(axis=0)
