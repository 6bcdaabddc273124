"""The body of an answer from the API server, decompressed as it arrives."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from kproxy.sources.api.formats.gzip import Decompressor
from kproxy.sources.api.formats.negotiation import format_of
from kproxy.sources.api.transport import Response

# About 50 objects, or 400 endpoints: decoding and tracking them holds the event loop for 3 ms.
PIECE_SIZE = 64 << 10


class Answer:
    """A response that has a deadline. `explain` turns a connection's fault into an `ApiError`."""

    def __init__(
        self, response: Response, seconds: float, explain: Callable[[OSError], Exception]
    ) -> None:
        self.format = format_of(response.headers.get("content-type", ""))
        # The bytes given out so far.
        self.size = 0
        self._response = response
        self._explain = explain
        self.allow(seconds)

    def allow(self, seconds: float) -> None:
        """Set the deadline to `seconds` from now.

        Readers call this after each whole object. Bytes alone do not extend the deadline, because a
        server that trickles them could keep us waiting for ever.
        """
        self._deadline = asyncio.get_running_loop().time() + seconds

    async def pieces(self) -> AsyncGenerator[bytes]:
        """Yield the body, and let other tasks run after each piece."""
        gzip = self._response.headers.get("content-encoding", "").lower() == "gzip"
        decompressor = Decompressor(PIECE_SIZE) if gzip else None
        while data := await self._read():
            for piece in decompressor.feed(data) if decompressor else (data,):
                self.size += len(piece)
                yield piece
                await asyncio.sleep(0)  # reading does not yield while there is more to read

    async def read(self, limit: int) -> bytes:
        """The body, cut off at `limit` bytes."""
        body = bytearray()
        async with aclosing(self.pieces()) as pieces:
            async for piece in pieces:
                body += piece
                if len(body) >= limit:
                    break
        return bytes(body[:limit])

    async def _read(self) -> bytes:
        try:
            async with asyncio.timeout_at(self._deadline):
                return await self._response.read(PIECE_SIZE)
        except OSError as error:
            raise self._explain(error) from error
