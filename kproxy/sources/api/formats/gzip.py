"""Decompresses an answer in pieces of a bounded size. libcurl would refuse a second member."""

import zlib
from collections.abc import Iterator

from kproxy.sources.api.formats.base import MalformedResponse

_GZIP = 16 + zlib.MAX_WBITS


class Decompressor:
    """A gzip decompressor that accepts many members in a row, as a compressed watch has."""

    def __init__(self, piece_size: int) -> None:
        self._piece_size = piece_size
        self._member = zlib.decompressobj(_GZIP)

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        # A full piece may have left output behind even when all the input is used.
        while data or (len(piece) == self._piece_size and not self._member.eof):
            if self._member.eof:
                self._member = zlib.decompressobj(_GZIP)
            try:
                piece = self._member.decompress(data, self._piece_size)
            except zlib.error:
                raise MalformedResponse("an answer that is not gzip, as it claims") from None
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            if piece:
                yield piece
