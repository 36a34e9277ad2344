"""Text files, compressed or not, as chunks of whole lines."""

import bz2
import codecs
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import zstandard

from ooc_boost.errors import InputError
from ooc_boost.fileio.locations import Location
from ooc_boost.kernels.jit import Array
from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.sources.input_files import InputFile

MAX_LINE_BYTES = 16 << 20
_LINE_END = re.compile(rb"[\r\n]")


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
}


@dataclass(frozen=True)
class Chunk:
    text: bytearray  # whole lines; the last byte ends a line
    bytes_done: int  # of the file as stored
    is_last: bool = False  # the remainder of a file that ends without a newline


def find_last_line_end(text: bytearray) -> int:
    # A carriage return at the very end may be half of a CRLF.
    return text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1


def count_lines(text: bytes | bytearray) -> int:
    bare_cr_count = text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0
    return text.count(b"\n") + bare_cr_count


class TextFile:
    """Reads a file as UTF-8 without a byte order mark."""

    def __init__(self, path: Location, encoding: str | None = None) -> None:
        self.path = path
        self._encoding = encoding
        try:
            self._decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
            "".encode(encoding or "utf-8")  # refuses codecs that are not for text
            self._file = path.open("rb")
        except LookupError:
            raise InputError(f"--encoding {encoding} is unknown. Try cp1252, latin-1 or utf-16.") from None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        magic = self._file.peek(16)
        opener = next((opener for mark, opener in _DECOMPRESSORS.items() if re.match(mark, magic)), None)
        self._stream = opener(self._file) if opener else self._file
        self._at_start = True
        with self._translate_errors():
            if not encoding and self._stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                self._decoder = codecs.getincrementaldecoder("utf-16")()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            self._file.close()
            raise InputError(
                f"{self.path} is not in {self._encoding or 'utf-16'}: {error}. Check --encoding."
            ) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            self._file.close()
            raise InputError(f"{self.path} is damaged or cut short: {error}.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def bytes_done(self) -> int:
        return self._file.tell()

    def read(self, n_bytes: int, prefix: bytes | bytearray = b"") -> bytearray:
        """Return `prefix` followed by about `n_bytes` more bytes, or by none at the end of the file."""
        text = bytearray(len(prefix) + n_bytes)
        text[: len(prefix)] = prefix
        size = len(prefix)
        with self._translate_errors():
            while size < len(text) and (n_read := self._stream.readinto(memoryview(text)[size:])):
                size += n_read
            at_end = size < len(text)
            del text[size:]
            if self._decoder:
                text[len(prefix) :] = self._decoder.decode(text[len(prefix) :], at_end).encode()
        if self._at_start and text.startswith(codecs.BOM_UTF8):
            del text[: len(codecs.BOM_UTF8)]
        self._at_start = False
        return text

    def reject_binary(self, head: bytearray) -> None:
        if head.startswith(b"PK\x03\x04"):
            raise InputError(f"{self.path} is a zip archive or a workbook. Unpack it, or save it as CSV.")
        if b"\0" in head[:4096]:
            raise InputError(
                f"{self.path} is not UTF-8 text. Name its --encoding, or its --format if it is Parquet."
            )

    def read_chunks(
        self,
        n_bytes: int,
        longest_line: int = MAX_LINE_BYTES,
        cut: Callable[[bytearray], int] = find_last_line_end,
        n_skipped: int = 0,
    ) -> Iterator[Chunk]:
        """Yield the text after its first `n_skipped` bytes, in chunks of about `n_bytes`.

        `cut` returns the length of the whole lines in a text.
        """
        text = self.read(n_bytes)
        self.reject_binary(text)
        text_offset = n_skipped
        while text and len(text) <= n_skipped:
            text, n_skipped = self.read(n_bytes), n_skipped - len(text)
        del text[:n_skipped]
        rest = bytearray()
        while len(text) > len(rest):
            end = cut(text)
            rest = text[end:]
            del text[end:]
            text_offset += end
            if text:
                yield Chunk(text, self.bytes_done)
            if len(rest) > min(longest_line, MAX_LINE_BYTES):
                raise self._build_long_line_error(text_offset, longest_line)
            text = self.read(max(n_bytes, min(len(rest), 1 << 20)), rest)
        if rest:
            yield Chunk(rest + b"\n", self.bytes_done, is_last=True)

    def iter_loads(self, n_bytes: int, longest_line: int) -> Iterator[tuple[int, Callable[[], Array]]]:
        """Yield the chunks of `read_chunks`, each as the bytes done and a function that returns the text.

        For an uncompressed local file, that function performs the read.
        """
        if self._stream is not self._file or self._decoder or not isinstance(self.path, Path):
            for chunk in self.read_chunks(n_bytes, longest_line):
                yield chunk.bytes_done, partial(np.frombuffer, chunk.text, np.uint8)
            return
        head = self.read(4096)
        self.reject_binary(head)
        descriptor = self._file.fileno()
        start = first = self.bytes_done - len(head)
        size = os.fstat(descriptor).st_size
        while start < size:
            end = probe = min(start + n_bytes, size)
            while window := os.pread(descriptor, 1 << 14, end):
                line_end = _LINE_END.search(window)
                end += line_end.end() if line_end else len(window)
                if end - probe > min(longest_line, MAX_LINE_BYTES):
                    raise self._build_long_line_error(probe - first, longest_line)
                if line_end:
                    break
            yield min(end, size), partial(_read_lines, self.path, start, end)
            start = end

    def _build_long_line_error(self, text_offset: int, longest_line: int) -> InputError:
        n_lines, ending = 0, bytearray()
        with TextFile(self.path, self._encoding) as reopened_file:
            while text_offset > 0 and (text := reopened_file.read(1 << 20)[:text_offset]):
                n_lines += count_lines(ending + text) - count_lines(ending)
                text_offset, ending = text_offset - len(text), text[-1:]
        return InputError(
            f"{self.path}, line {n_lines + 1}: the row is longer than "
            + (
                f"the limit of {MAX_LINE_BYTES >> 20} MiB. Check the file's format, line ends and quotes."
                if longest_line >= MAX_LINE_BYTES
                else f"the {longest_line:,} bytes that fit in memory. Check its quotes, or raise --memory."
            )
        )


def _read_lines(path: Path, start: int, end: int) -> Array:
    text = np.empty(end - start + 1, np.uint8)
    with path.open("rb", buffering=0) as file:
        if os.preadv(file.fileno(), [text[:-1].data], start) != end - start:
            raise InputError(f"{path} was cut short while it was being read.")
    text[-1] = ord("\n")
    return text


def plan_chunks(text_bytes: int, n_threads: int) -> tuple[int, int, int]:
    """Return the chunks in flight, the chunk size and the maximum line length within `text_bytes`."""
    max_in_flight = max(2, min(n_threads + 1, text_bytes >> 19))
    return (
        max_in_flight,
        min(get_thresholds().text_chunk_bytes, text_bytes // (max_in_flight + 1)),
        text_bytes,
    )


def estimate_decoder_bytes(path: Location) -> int:
    """Return the size of the window that decompressing the file fills, where that can be large."""
    with path.open("rb") as file:
        head = file.read(64)
    with suppress(zstandard.ZstdError):
        return zstandard.get_frame_parameters(head).window_size
    size = 0
    while head.startswith(b"\xfd7zXZ") and size < 1 << 31:
        size = max(1 << 20, size + size // 4)
        with suppress(lzma.LZMAError):
            lzma.LZMADecompressor(memlimit=size).decompress(head, 1)
            return size
    return 0


def estimate_text_size(file: InputFile, encoding: str | None) -> tuple[bytearray, int]:
    """Return the start of a file's text, and an estimate of its total length."""
    with TextFile(file.path, encoding) as text:
        head = text.read(1 << 20)
        return head, len(head) * file.size // max(text.bytes_done, 1)
