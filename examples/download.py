"""Downloads 5,000 small images with aiohttp, 256 at a time, from a slow HTTP server on loopback."""

import asyncio
import socket
import threading
import time

import aiohttp
import numpy as np
from aiohttp import web

import raydata_stats as rs

IMAGES, IN_FLIGHT, SIDE = 5000, 256, 32


async def serve_image(request: web.Request) -> web.Response:
    """Stands for an object store: a request takes 100 ms, but a few take 1 s, and a few images are gone."""
    number = int(request.match_info["number"])
    await asyncio.sleep(1.0 if number % 500 == 250 else 0.1)
    if number % 1000 == 999:
        raise web.HTTPNotFound
    return web.Response(body=bytes([number % 256]) * SIDE * SIDE)


def start_server() -> str:
    app, listener = web.Application(), socket.create_server(("127.0.0.1", 0))
    app.router.add_get("/{number}", serve_image)
    settings = {"sock": listener, "backlog": IN_FLIGHT, "handle_signals": False, "print": None}
    threading.Thread(target=web.run_app, args=[app], kwargs=settings, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


class Download:
    """The stage builds one, and keeps its session open for the whole pass."""

    async def __aenter__(self) -> None:
        connector = aiohttp.TCPConnector(limit=IN_FLIGHT)  # aiohttp's own limit is 100
        self.session = aiohttp.ClientSession(connector=connector, raise_for_status=True)

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def __call__(self, url: str) -> bytes:
        async with self.session.get(url) as response:
            body = await response.read()
        rs.increment_counter("download", "bytes", len(body))
        return body


def decode(body: bytes) -> np.ndarray:
    """A stage of its own, since computing in `Download` would keep its other requests waiting."""
    return np.frombuffer(body, np.uint8).reshape(SIDE, SIDE)


def main() -> None:
    server, stats = start_server(), rs.StatsAggregator()
    dataset = (
        rs.Dataset.from_tensor_slices([f"{server}/{number}" for number in range(IMAGES)])
        .map(Download, num_parallel_calls=IN_FLIGHT)
        .ignore_errors()
        .map(decode)
        .batch(32)
        .prefetch(2)
    )
    with iter(dataset) as iterator:
        stats.subscribe(iterator)
        began = time.perf_counter()
        shades = [shade for batch in iterator for shade in batch[:, 0, 0].tolist()]
        seconds = time.perf_counter() - began
    in_order = shades == [number % 256 for number in range(IMAGES) if number % 1000 != 999]
    print(
        f"{len(shades):,} of {IMAGES:,} images in {seconds:.1f} s, {'in' if in_order else 'out of'} order.\n"
    )
    print(stats.diagnose())


if __name__ == "__main__":
    main()
