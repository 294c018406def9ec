"""A model at work for the routes: its engine, voices, limits and recent outcomes."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any, TypeVar

from audex_jax.api.tts import TTS
from audex_jax.common.errors import AudexError, CheckpointError, InputError
from audex_jax.engine.loop import EngineRequest
from audex_jax.server.compat import OPENAI_LISTENERS, OPENAI_MODELS, Compat
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError
from audex_jax.server.voices import VoiceLibrary
from audex_jax.server.worker import Worker

KEPT_OUTCOMES = 1024
WARM_UP_TEXT = "这句话很难读。1, 2, 3! "  # it takes many tokens for its length

T = TypeVar("T")

log = logging.getLogger(__name__)


class Service:
    def __init__(
        self,
        tts: TTS,
        name: str,
        voices: VoiceLibrary,
        limits: Limits,
        compat: Collection[Compat] = (),
    ) -> None:
        self.tts, self.name, self.voices, self.limits = tts, name, voices, limits
        self.compat, self._engine = compat, tts.engine(limits.batch, online=True)
        self.worker = Worker(self._engine)
        self.outcomes: OrderedDict[str, dict[str, Any]] = OrderedDict()
        # Encoding a clip takes a while, and should hold up neither the steps nor plain requests.
        self._reading, self._encoding = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def check_name(self, asked: str | None) -> None:
        if asked not in (None, self.name) and not str(asked).startswith(
            OPENAI_MODELS + OPENAI_LISTENERS
        ):
            message = f"there is no model {asked!r:.60}; this server has {self.name}"
            raise RefusalError(message, "model", 404, "model_not_found")

    async def prepare(self, work: Callable[..., T], *given: Any, encodes: bool = False) -> T:
        """`work(*given)`, off the event loop."""
        pool = self._encoding if encodes else self._reading
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, partial(work, *given))
        except InputError as error:
            raise InputError(str(error).replace(self.tts.name, self.name)) from None
        except (CheckpointError, OSError) as error:  # its message may name the server's own paths
            log.error("%s", error)
            raise AudexError("a file that this needs cannot be had; see the server's log") from None

    async def result_of(self, request: EngineRequest) -> Any:
        with self.worker.submit(request) as ticket:
            async for _ in ticket.chunks():
                pass
        return ticket.result

    def note(self, request_id: str, outcome: dict[str, Any]) -> None:
        self.outcomes[request_id] = outcome
        while len(self.outcomes) > KEPT_OUTCOMES:
            self.outcomes.popitem(last=False)

    def warm_up(self) -> None:
        """Compile for the default options, unguided and guided, in any stored voice."""
        tts, guidance = self.tts, self.tts.guidance
        scales = {tts.settings().get("cfg_scale"), guidance and guidance.guided}
        voices = (*self.voices.stored.values(), *self.voices.uploaded.values())
        longest = max(voices, key=lambda voice: len(voice.frames), default=None)
        text = (WARM_UP_TEXT * 99)[: tts.config.piece_chars]
        for scale, voice, stream in product(scales, {None, longest}, (False, True)):
            options = {"cfg_scale": scale, "speaker": voice, "split": False}
            self._engine.warm_up(tts.request(text, stream=stream, **options))

    def close(self) -> None:
        self.worker.close()
        for pool in (self._reading, self._encoding):
            pool.shutdown(cancel_futures=True)
