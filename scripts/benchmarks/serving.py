"""`audex-jax serve` under a mix of good, malformed and dropped requests, on loopback."""

import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from websockets.sync.client import connect

from audex_jax.audio.writing import encode_audio
from eval.sets import select

ROUTE, CLIENTS, REQUESTS, ROUNDS = "/v1/audio/speech", 16, 2000, 8
TEXTS = [sentence.text for sentence in select("en-24").sentences]


def _asking(**fields: Any) -> bytes:
    return json.dumps({"input": "Hello."} | fields).encode()


# Each with words of the answer that it deserves.
MALFORMED = {
    b"{": "not valid JSON",
    b"[]": "JSON object",
    b"\xff\x00\xfe": "not valid JSON",
    b"{}": "input is missing",
    **{_asking(input=text): "no letter or digit" for text in ("...", "🙂", "\u00a0")},
    _asking(input="\ud800 a"): "not valid Unicode",
    _asking(input=7): "input cannot be 7",
    _asking(input="a" * 4097): "limit is 4096",
    _asking(model="other"): "this server has",
    _asking(voice="nobody"): "use default",
    _asking(speed=9): "speed",
    _asking(language="Elvish"): "language",
    _asking(response_format="aac"): "response_format",
    _asking(response_format="opus", sample_rate=11_025): "11025 Hz",
    _asking(temperature=float("nan")): "temperature",
    _asking(extra_params={"cfg_scale": 11}): "cfg_scale",
    _asking(extra_params={"preset": "results"}): "not supported",
    _asking(temprature=1): "did you mean temperature",
    _asking(instructions="Whisper it."): "does not support instruction",
    _asking(ref_audio="file:///voice.wav"): "opens no path or URL",
    _asking(references=[{"audio_path": "voice.wav"}]): "opens no path or URL",
    _asking(ref_audio="data:audio/wav;base64,AAAA"): "cannot read",
    _asking(ref_words="words.json"): "ref_words cannot be",
    _asking(previous_takes=[{"text": "Hi.", "audio": "take.wav"}]): "opens no path or URL",
    _asking(word_timestamps=True): "leave it false",
    _asking(stream=True, retries=1): "cannot be streamed",
}


def _batch(http: httpx.Client, request: dict[str, Any]) -> str:
    items = [{}, {"input": "..."}, {"speed": 1.5}]
    reply = http.post(f"{ROUTE}/batch", json=request | {"stream_format": None, "items": items})
    is_right = reply.status_code == 200 and reply.json()["succeeded"] == 2
    return "spoken" if is_right else f"batch: {reply.text:.99}"


def _websocket(http: httpx.Client, request: dict[str, Any]) -> str:
    config = request | {"type": "session.config", "stream_audio": True, "stream_format": None}
    url = http.base_url.copy_with(scheme="ws", path=f"{ROUTE}/stream")
    with connect(str(url), proxy=None, max_queue=None) as socket:
        for own in (
            config,
            {"type": "input.text", "text": request["input"]},
            {"type": "input.done"},
        ):
            socket.send(json.dumps(own))
        if request["seed"] % 3 == 0:
            return "dropped"
        socket.send(json.dumps({"type": "session.close"}))
        kinds = [json.loads(own)["type"] for own in socket if isinstance(own, str)]
    is_right = kinds[-2:] == ["audio.done", "session.done"] and "error" not in kinds
    return "spoken" if is_right else f"websocket: {kinds}"


def _what_nano_lacks(http: httpx.Client, request: dict[str, Any]) -> str:
    clip, name = encode_audio(np.sin(np.arange(8_000, dtype="f4")), 16_000), f"v{request['seed']}"
    replies = [
        http.post("/v1/audio/voices", data={"name": name}, files={"audio_sample": clip}),
        http.delete(f"/v1/audio/voices/{name}"),
        http.post("/v1/audio/transcriptions", files={"file": clip}),
        http.post("/v1/chat/completions", json={"messages": [request]}),
    ]
    statuses = [reply.status_code for reply in replies]
    return "refused" if statuses == [400, 404, 400, 400] else f"statuses {statuses}"


OTHER_ROUTES = (_batch, _websocket, _what_nano_lacks)


def mixed_requests(url: str, seeds: Iterable[int], guided_share: float = 0.5) -> Counter[str]:
    """How many had each outcome. A tenth each are malformed, dropped, or for other routes."""

    def send(seed: int) -> str:
        rng = random.Random(seed)
        request = {
            "input": " ".join(rng.choice(TEXTS).split()[: rng.randint(1, 6)]),
            "seed": seed,
            "temperature": rng.uniform(0, 0.5),
            "cfg_scale": 1.5 if rng.random() < guided_share else 1,
            "response_format": rng.choice(("wav", "pcm", "flac", "mp3", "opus")),
            "speed": rng.choice((1, 1, 0.8, 1.25)),
            "stream_format": rng.choice((None, "audio", "sse")),
        }
        if seed % 10 == 0:
            status = http.post(ROUTE, content=rng.choice(list(MALFORMED))).status_code
            return "refused" if 400 <= status < 500 else f"malformed, but {status}"
        if seed % 10 == 1:
            try:  # either while it waits for a whole file, or after its first chunk
                long = request | {"input": " ".join(TEXTS)}
                patience = 300 if request["stream_format"] else 0.2
                with http.stream(
                    "POST", ROUTE, json=long, timeout=httpx.Timeout(300, read=patience)
                ) as reply:
                    return "dropped" if reply.status_code == 200 else f"status {reply.status_code}"
            except httpx.ReadTimeout:
                return "dropped"
        if seed % 10 == 2:
            return rng.choice(OTHER_ROUTES)(http, request)
        reply = http.post(ROUTE, json=request)
        is_whole = request["stream_format"] != "sse" or b"speech.audio.done" in reply.content
        is_spoken = reply.status_code == 200 and is_whole and len(reply.content) > 200
        return "spoken" if is_spoken else f"status {reply.status_code}: {reply.content[:99]!r}"

    with (
        httpx.Client(base_url=url, timeout=300, trust_env=False) as http,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        return Counter(pool.map(send, seeds))


def soak() -> None:
    command = [sys.executable, "-m", "audex_jax", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().split()[-1]
            waits = [_first_audio(url, text, scale) for text in TEXTS for scale in (1, 1.5)]
            print(f"serving: alone, the longest wait for first audio is {max(waits):.2f} s")
            outcomes, sizes = Counter[str](), []
            for first in range(0, REQUESTS, size := REQUESTS // ROUNDS):
                outcomes += mixed_requests(url, range(first, first + size))
                status = Path(f"/proc/{server.pid}/status").read_text()
                sizes.append(int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) // 1000)
            print(f"serving: {dict(outcomes)}; MB resident after each {size}: {sizes}")
            time.sleep(1)
            print(f"serving: afterwards {httpx.get(f'{url}/health', trust_env=False).json()}\n")
        finally:
            server.terminate()


def _first_audio(url: str, text: str, scale: float) -> float:
    request = {"input": text, "cfg_scale": scale, "stream": True}
    with httpx.Client(timeout=60, trust_env=False) as http:
        start = time.perf_counter()
        with http.stream("POST", url + ROUTE, json=request) as reply:
            chunks = reply.raise_for_status().iter_raw()
            next(chunks)
            waited = time.perf_counter() - start
            list(chunks)
    return waited
