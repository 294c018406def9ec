"""When a job's frames go to the codec: all at its end, or in chunks if it streams."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from audex_jax.audio.clips import Samples
from audex_jax.common.caching import BoundedCache, content_digest
from audex_jax.engine import codec
from audex_jax.engine.codec import Decoding
from audex_jax.engine.jobs import AudioOutput, Job, charged
from audex_jax.engine.shapes import Shapes
from sampling.step import BLOCK_STEPS

KEPT_AUDIO_BYTES = 2**25
TEXT_CHUNK_STEPS = 8


@dataclass
class StreamedAudio:
    decoding: Decoding
    frames_due: int  # the next chunk is decoded when the job has so many
    frames_known: int = 0


class AudioOutputs:
    """In each step of the engine: `feed`, `launch`, and then `collect`."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self.has_first_chunk = shapes, False
        self._streams: dict[Job, StreamedAudio] = {}
        self._held: dict[Job, Decoding] = {}
        self._fed: dict[Job, Decoding] = {}
        # The cells of a sweep often sample the very same frames.
        self._clips: BoundedCache[Decoding] = BoundedCache(KEPT_AUDIO_BYTES, Decoding.footprint)

    def feed(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if not job.output or job.is_dropped:
                continue
            if job.output.chunk_frames:
                with charged("codec", job):
                    self._feed_chunk(job, job.output, job.output.chunk_frames[1])
            elif job.is_done:
                with charged("codec", job):
                    self._feed_clip(job, job.output)

    def is_held(self, job: Job) -> bool:
        """Whether the job has finished, and its clip waits for others to share the codec with."""
        return job in self._held

    def launch(self, more_will_come: bool) -> list[Job]:
        """Queue the codec's work, and return the jobs that it is for.

        If `more_will_come`, an accelerator's clips are held back until they fill a call.
        """
        due = list(dict.fromkeys(self._held.values()))
        if due and more_will_come and not (self._shapes.online or self._shapes.is_on_cpu):
            due = due[: len(due) - len(due) % self._width(due)]
        for job in [job for job, clip in self._held.items() if clip in due]:
            self._fed[job] = self._held.pop(job)
        if self._fed:
            with charged("codec", *self._fed):
                codec.launch(dict.fromkeys(self._fed.values()), self._width(self._fed.values()))
        return list(self._fed)

    def collect(self) -> Iterator[tuple[Job, Samples]]:
        """The streams' new chunks. A job that has ended is given its whole audio."""
        fed, self._fed, self.has_first_chunk = self._fed, {}, False
        jobs, chunks = [job for job in fed if not job.is_dropped], {}
        with charged("codec", *jobs):
            for job in jobs:
                fed[job].wait()
        for job in (own for own in jobs if not own.is_dropped):
            with charged("codec", job):
                chunks[job] = fed[job].take()
                job.audio = fed[job].audio if job.is_done else job.audio
        if len(chunks) < len(fed):  # a clip that failed must not be found again
            self._clips.clear()
        return ((job, new) for job, new in chunks.items() if job in self._streams and len(new))

    def forget(self, job: Job) -> None:
        self._streams.pop(job, None)
        self._held.pop(job, None)

    def steps_wanted(self, jobs: Sequence[Job]) -> int:
        """A first chunk ends a block at once. Later ones wait, to share the codec."""
        first, later = list[int](), list[int]()
        for job in jobs:
            if job.text_of:
                first.append(TEXT_CHUNK_STEPS)
            elif job.output and job.output.chunk_frames:
                stream = self._stream(job, job.output)
                steps = (stream.frames_due - stream.frames_known) / job.output.frames_per_step
                (later if stream.decoding.frames_fed else first).append(math.ceil(steps))
        return min([*first, max(later, default=BLOCK_STEPS)])

    def _width(self, decodings: Iterable[Decoding]) -> int:
        return min(self._shapes.codec_width(one.decoder, one.last_capacity) for one in decodings)

    def _stream(self, job: Job, output: AudioOutput) -> StreamedAudio:
        if job not in self._streams:
            assert output.chunk_frames
            decoding = Decoding(output.decoder, output.block_sizes, self._shapes.capacity)
            due = output.decoder.config.lookahead + output.chunk_frames[0]
            self._streams[job] = StreamedAudio(decoding, due)
        return self._streams[job]

    def _feed_chunk(self, job: Job, output: AudioOutput, chunk_frames: int) -> None:
        stream, frames = self._stream(job, output), output.frames_of(job.rows)
        stream.frames_known = len(frames)
        if len(frames) >= (1 if job.is_done else stream.frames_due):
            self.has_first_chunk |= not stream.decoding.frames_fed
            stream.decoding.feed(frames[stream.decoding.frames_fed :], final=job.is_done)
            stream.frames_due, self._fed[job] = len(frames) + chunk_frames, stream.decoding

    def _feed_clip(self, job: Job, output: AudioOutput) -> None:
        def fed() -> Decoding:
            decoding = Decoding(output.decoder, output.block_sizes, self._shapes.capacity)
            decoding.feed(frames, final=True)
            return decoding

        if len(frames := output.frames_of(job.rows)):
            key = (id(output.decoder.params), content_digest(frames))
            self._held[job] = self._clips.get(key, fed)
