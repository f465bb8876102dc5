"""Files as bytes and as text, and the rows of plain text."""

import codecs
import io
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import IO

import charset_normalizer
import pyarrow as pa

from burnish.data.readers.cells import MAX_ROW_CHARACTERS, RawRow, as_raw_row

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_SAMPLE_BYTES = 1 << 23
HEAD_CHARACTERS = 1 << 20
MAX_WHOLE_BYTES = 1_000_000_000  # of a file that cannot be streamed, once it is decompressed


class BadFile(Exception):
    """A whole file cannot be read. The message follows `FILE: ` and gives the cause and the mend."""


def format_suffix(path: Path) -> str:
    """The ending that says what a file holds, behind any that says how it is compressed."""
    return (Path(path.stem) if is_compressed(path) else path).suffix.lower()


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _CODECS


def open_bytes(path: Path) -> IO[bytes]:
    if not is_compressed(path):
        return path.open("rb")
    # Arrow's streams read joined archives, and notice one that was cut short.
    return io.BufferedReader(pa.input_stream(str(path), compression=_CODECS[path.suffix.lower()]))


def require_fits_in_memory(path: Path, mend: str) -> None:
    """Refuse a file that is too large to be read whole. Its size is counted without holding its content."""
    size = 0 if is_compressed(path) else path.stat().st_size
    if is_compressed(path):
        with open_bytes(path) as file:
            while size <= MAX_WHOLE_BYTES and (block := file.read(HEAD_CHARACTERS)):
                size += len(block)
    if size > MAX_WHOLE_BYTES:
        raise too_large_error(mend)


def too_large_error(mend: str) -> BadFile:
    return BadFile(
        f"the file must be read whole, and its content is over the limit of {MAX_WHOLE_BYTES:,} bytes. {mend}"
    )


def seekable(path: Path) -> Path | IO[bytes]:
    """What to hand to a library that jumps about in a file."""
    if not is_compressed(path):
        return path
    require_fits_in_memory(path, "Decompress it.")
    with open_bytes(path) as file:
        return io.BytesIO(file.read())


def open_text(path: Path) -> IO[str]:
    """Bytes that do not decode become surrogates, so that their row is rejected and the others are read."""
    encoding = _encoding_of(path)
    errors = "surrogatepass" if encoding.startswith("utf_16") else "surrogateescape"
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, errors=errors)


def _encoding_of(path: Path) -> str:
    with open_bytes(path) as file:
        sample = file.read(_SAMPLE_BYTES)
    if len(sample) == _SAMPLE_BYTES and (end := sample.rfind(b"\n")) > 0:
        # Whole lines, so that no character is cut. In UTF-16 that takes an even length.
        sample = sample[: (end + 1) // 2 * 2 if b"\0" in sample else end]
    # Almost any bytes decode as UTF-16, so it needs a sign: a BOM, or the zero byte of a line's end.
    may_be_wide = b"\0" in sample or sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    candidates = [name for name in _ENCODINGS if may_be_wide or not name.startswith("utf_16")]
    match = charset_normalizer.from_bytes(sample, cp_isolation=candidates, threshold=1.0).best()
    if match is None or match.encoding == "utf_8" or (match.encoding == "cp1252" and _is_damaged_utf8(sample)):
        return "utf_8_sig"
    return match.encoding


def _is_damaged_utf8(sample: bytes) -> bool:
    """One bad byte must not turn every é of a file into Ã©. Real Windows-1252 seldom decodes as UTF-8."""
    text = sample.decode(errors="ignore")
    decoded, undecoded = len(text) - len(text.encode("ascii", "ignore")), len(sample) - len(text.encode())
    return 4 * decoded >= undecoded


def read_head(path: Path) -> str:
    with open_text(path) as file:
        return file.read(HEAD_CHARACTERS)


def bounded_lines(file: IO[str]) -> Iterator[str]:
    """The lines of a file. Of one that is too long for a row, only enough to tell so."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(HEAD_CHARACTERS)


def text_rows(path: Path) -> Iterator[RawRow]:
    """A row is a paragraph or, in a file without blank lines, a line."""
    has_paragraphs = any(not line.strip() for line in read_head(path).strip().split("\n"))
    with open_text(path) as file:
        lines = enumerate(bounded_lines(file), start=1)
        for is_blank, run in groupby(lines, key=lambda line: line[1].isspace()):
            if not is_blank:
                for number, text in [_paragraph(run)] if has_paragraphs else run:
                    yield as_raw_row(number, {"text": text.removesuffix("\n")})


def _paragraph(lines: Iterator[tuple[int, str]]) -> tuple[int, str]:
    number, text = next(lines)
    for _, line in lines:
        if len(text) <= MAX_ROW_CHARACTERS:
            text += line
    return number, text
