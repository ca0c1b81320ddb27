"""A real deployment under load: what batching gains over HTTP, whether it lasts, and what bad clients cost.

    python benchmarks/serving.py throughput TEXT_FILE [--quantize int8]
    python benchmarks/serving.py soak TEXT_FILE [--clients 64] [--seconds 300]
    python benchmarks/serving.py stall TEXT_FILE --slots 4 --max-queue 8 [--clients 100] [--seconds 64]

Prompts are pieces of the text, of unequal length. Each client sends its next request when the last has ended.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil

import raytrainer


@dataclass
class Load:
    """Sends requests, and keeps what became of them."""

    session: aiohttp.ClientSession
    text: str
    outcomes: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    first_token: list[float] = field(default_factory=list)
    whole: list[float] = field(default_factory=list)

    def prompt(self, draw: random.Random) -> str:
        start = draw.randrange(len(self.text) - 64)
        return self.text[start : start + draw.randint(32, 64)]

    async def send(self, body: dict[str, Any], leave: bool = False) -> str:
        try:
            outcome = await self._exchange(body, leave)
        except (aiohttp.ClientError, TimeoutError, ValueError, KeyError) as error:
            outcome = f"FAILED ({error!r})"
        self.outcomes[outcome] += 1
        return outcome

    async def _exchange(self, body: dict[str, Any], leave: bool) -> str:
        started = time.perf_counter()
        body = {**body, "stream_options": {"include_usage": True}}
        async with self.session.post("/v1/completions", json=body) as response:
            if response.status != 200:
                code = (await response.json())["error"]["code"]
                return "refused" if code == "overloaded" else f"FAILED ({response.status} {code})"
            if body["stream"]:
                first = await response.content.readline()
                self.first_token.append(time.perf_counter() - started)
                if leave:
                    return "left early"
                *_, last, done = (first + await response.content.read()).strip().split(b"\n\n")
                if done != b"data: [DONE]":
                    return "FAILED (stream cut short)"
                reply = json.loads(last.removeprefix(b"data: "))
            else:
                reply = await response.json()
        self.tokens += reply["usage"]["completion_tokens"]
        self.whole.append(time.perf_counter() - started)
        return "answered"


async def throughput(session: aiohttp.ClientSession, text: str, args: argparse.Namespace) -> None:
    async def rate(clients: int, requests: int) -> float:
        load, started = Load(session, text), time.perf_counter()

        async def client(draw: random.Random) -> None:
            for _ in range(requests):
                await load.send(
                    {"prompt": load.prompt(draw), "max_tokens": 64, "temperature": 0, "stream": True}
                )

        await asyncio.gather(*(client(random.Random(number)) for number in range(clients)))
        assert load.outcomes.keys() == {"answered"}, load.outcomes
        return load.tokens / (time.perf_counter() - started)

    await rate(1, 1)
    rounds = [(await rate(1, 2), await rate(16, 1)) for _ in range(args.rounds)]
    for clients, rates in zip((1, 16), zip(*rounds, strict=True), strict=True):
        print(
            f"{clients:2} clients: {statistics.median(rates):.1f} tokens/s   {[round(r, 1) for r in rates]}"
        )
    print(f"16 clients / 1 client: {statistics.median(many / one for one, many in rounds):.2f}")


async def soak(session: aiohttp.ClientSession, text: str, args: argparse.Namespace) -> None:
    load, started = Load(session, text), time.perf_counter()

    async def client(draw: random.Random) -> None:
        while time.perf_counter() - started < args.seconds:
            body = {
                "prompt": load.prompt(draw),
                "max_tokens": draw.choice([4, 8, 16, 16, 32, 96]),
                "n": draw.choice([1, 1, 1, 2, 8]),
                "logprobs": draw.choice([None, None, 5]),
                "top_p": draw.choice([1, 0.9]),
                "stream": draw.random() < 0.5,
            }
            if await load.send(body, leave=draw.random() < 0.2) != "answered":
                await asyncio.sleep(1)

    clients = asyncio.gather(*(client(random.Random(number)) for number in range(args.clients)))
    while not clients.done():
        await asyncio.wait([clients], timeout=args.seconds / 10)
        print(
            f"{time.perf_counter() - started:4.0f} s  MiB {resident_mib()}  {dict(load.outcomes)}", flush=True
        )
    await clients
    print(f"{load.tokens / (time.perf_counter() - started):.0f} tokens/s")
    for name, seconds in (("first token", load.first_token), ("whole reply", load.whole)):
        print(f"seconds to the {name}, p50 p90 p99:", *np.percentile(seconds, [50, 90, 99]).round(2))
    if any(outcome.startswith("FAILED") for outcome in load.outcomes):
        raise SystemExit("some requests were neither answered nor refused")


async def stall(session: aiohttp.ClientSession, text: str, args: argparse.Namespace) -> None:
    """Clients that stop in the middle of a body, and four that never read their streams, beside /health."""

    async def send(body: str, length: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", args.port)
        head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {length}\r\n\r\n{body}".encode())
        return reader, writer

    started, seconds, statuses = time.perf_counter(), [], Counter[int]()
    long = {"max_tokens": 4096, "n": 32, "temperature": 0, "logprobs": 20}
    body = json.dumps({"prompt": text[:8], "stream": True, **long})
    unread = [await send(body, len(body)) for _ in range(4)]
    stalled = [await send("{", 999) for _ in range(args.clients)]
    answers = [asyncio.ensure_future(reader.readline()) for reader, _ in stalled]
    for tenth in range(1, 11):
        while (asked := time.perf_counter()) - started < args.seconds * tenth / 10:
            async with session.get("/health") as response:
                statuses[response.status] += 1
            seconds.append(time.perf_counter() - asked)
            await asyncio.sleep(0.5)
        async with session.get("/metrics") as response:
            running = re.search(r"raytrainer_running_sequences\S* (\d+)", await response.text())[1]
        answered = Counter(answer.result()[9:12].decode() for answer in answers if answer.done())
        print(
            f"{asked - started:4.0f} s  MiB {resident_mib()}  running {running}  stalled {dict(answered)}",
            flush=True,
        )
    print(f"/health: {dict(statuses)}, median {statistics.median(seconds):.3f} s, most {max(seconds):.3f} s")
    for _, writer in unread + stalled:
        writer.close()


def resident_mib() -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            title = " ".join(process.cmdline()[:1])
            part = "replicas" if "ServeReplica" in title else "proxy" if "Proxy" in title else "rest of Ray"
            sizes[part] += process.memory_info().rss // 2**20
    return dict(sorted(sizes.items()))


KINDS = {"throughput": throughput, "soak": soak, "stall": stall}


async def measure(url: str, args: argparse.Namespace) -> None:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await KINDS[args.kind](session, args.text.read_text("utf-8"), args)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--slots", type=int)
    parser.add_argument("--max-queue", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    args = parser.parse_args()
    settings = {"port": args.port, "threads": args.threads, "quantize": args.quantize, "device": "cpu"}
    settings |= {"slots": args.slots, "max_queue": args.max_queue}
    with raytrainer.serve(args.model, **settings) as url:
        asyncio.run(measure(url, args))


if __name__ == "__main__":
    main()
