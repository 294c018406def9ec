"""A model at work for the routes: its engine, voices, limits and recent outcomes."""

import asyncio
import logging
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any, TypeVar

from cachetools import FIFOCache

from audex_jax import TTS, EngineRequest
from audex_jax.common.errors import AudexError, CheckpointError, InputError
from audex_jax.server.compat import OPENAI_LISTENERS, OPENAI_MODELS, Compat
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError
from audex_jax.server.voices import VoiceLibrary
from audex_jax.server.worker import Worker

MAX_OUTCOMES = 1024
WARM_UP_TEXT = "这句话很难读。1, 2, 3! " * 99  # it takes many tokens for its length

T = TypeVar("T")

log = logging.getLogger(__name__)


class Service:
    """The state that all routes share. `name` is what clients call the model."""

    def __init__(
        self,
        tts: TTS,
        name: str,
        voices: VoiceLibrary,
        limits: Limits,
        compat: Collection[Compat] = (),
    ) -> None:
        self.tts = tts
        self.name = name
        self.voices = voices
        self.limits = limits
        self.compat = compat
        self._engine = tts.engine(limits.batch, online=True)
        self.worker = Worker(self._engine)
        self.outcomes: FIFOCache[str, dict[str, Any]] = FIFOCache(MAX_OUTCOMES)  # by request id
        # Encoding a clip takes a while, and should hold up neither the steps nor plain requests.
        self._parsing_pool = ThreadPoolExecutor(1)
        self._encoding_pool = ThreadPoolExecutor(1)

    def check_model_name(self, name: str | None) -> None:
        """Refuse a request that names a model other than this one or one of OpenAI's."""
        if name is None or name == self.name or name.startswith(OPENAI_MODELS + OPENAI_LISTENERS):
            return
        message = f"there is no model {name!r:.60}; this server has {self.name}"
        raise RefusalError(message, "model", status=404, code="model_not_found")

    async def run_in_thread(
        self, function: Callable[..., T], *arguments: Any, encodes_audio: bool = False
    ) -> T:
        """Call `function` off the event loop, and keep the server's paths out of its errors."""
        pool = self._encoding_pool if encodes_audio else self._parsing_pool
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
        except InputError as error:
            raise InputError(str(error).replace(self.tts.name, self.name)) from None
        except (CheckpointError, OSError) as error:
            log.error("%s", error)
            raise AudexError("a file that this needs cannot be had; see the server's log") from None

    async def generate(self, request: EngineRequest) -> Any:
        """Run a request to its end, and return its `Speech`, `Transcript` or `Reply`."""
        with self.worker.submit(request) as ticket:
            async for _ in ticket.chunks():
                pass
        return ticket.result

    def warm_up(self) -> None:
        """Compile for the default options, unguided and guided, in any stored voice."""
        tts = self.tts
        default_scale = tts.settings().get("cfg_scale")
        guided_scale = tts.guidance.guided if tts.guidance else None
        voices = [*self.voices.stored.values(), *self.voices.uploaded.values()]
        longest_voice = max(voices, key=lambda voice: len(voice.frames), default=None)
        text = WARM_UP_TEXT[: tts.config.piece_chars]
        cases = product({default_scale, guided_scale}, {None, longest_voice}, (False, True))
        for scale, voice, stream in cases:
            request = tts.request(text, stream=stream, cfg_scale=scale, speaker=voice, split=False)
            self._engine.warm_up(request)

    def close(self) -> None:
        self.worker.close()
        self._parsing_pool.shutdown(cancel_futures=True)
        self._encoding_pool.shutdown(cancel_futures=True)
