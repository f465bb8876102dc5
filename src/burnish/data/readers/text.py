"""Open files as bytes or as text, and read the rows of plain text files."""

import codecs
import io
from collections.abc import Iterator
from itertools import groupby, zip_longest
from pathlib import Path
from typing import IO

import charset_normalizer
import pyarrow as pa

from burnish.data.readers.cells import MAX_ROW_CHARACTERS, RawRow, as_raw_row

UTF8 = "utf-8"
HEAD_CHARACTERS = 1 << 20
MAX_WHOLE_BYTES = 1_000_000_000  # the decompressed size of a file that cannot be streamed

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
# Offered other code pages too, the detector misreads much ordinary Windows-1252. Those need the `encoding` setting.
_GUESSABLE_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_SAMPLE_BYTES = 1 << 23


class BadFile(Exception):
    """A whole file cannot be read. The message follows `FILE: ` and gives the cause and the fix."""


def format_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, such as `.csv` for `rows.CSV.gz`."""
    uncompressed = Path(path.stem) if is_compressed(path) else path
    return uncompressed.suffix.lower()


def is_compressed(path: Path) -> bool:
    """Return whether a file's name says that it is compressed."""
    return path.suffix.lower() in _COMPRESSIONS


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file as a stream of decompressed bytes."""
    if not is_compressed(path):
        return path.open("rb")
    # Arrow's streams read concatenated archives, and notice a truncated one.
    return io.BufferedReader(pa.input_stream(str(path), compression=_COMPRESSIONS[path.suffix.lower()]))


def require_fits_in_memory(path: Path, mend: str) -> None:
    """Refuse a file that is too large to be read whole, without loading it. `mend` tells the user what to do."""
    if is_compressed(path):
        size = 0
        with open_bytes(path) as file:
            while size <= MAX_WHOLE_BYTES and (block := file.read(HEAD_CHARACTERS)):
                size += len(block)
    else:
        size = path.stat().st_size
    if size > MAX_WHOLE_BYTES:
        raise too_large_error(mend)


def too_large_error(mend: str) -> BadFile:
    """Return the error for a file that is too large to be read whole. `mend` tells the user what to do."""
    return BadFile(
        f"the file must be read whole, and its content is over the limit of {MAX_WHOLE_BYTES:,} bytes. {mend}"
    )


def seekable(path: Path) -> Path | IO[bytes]:
    """Return a file in a form that allows random access: its path or, if it is compressed, its content."""
    if not is_compressed(path):
        return path
    require_fits_in_memory(path, "Decompress it.")
    with open_bytes(path) as file:
        return io.BytesIO(file.read())


def open_text(path: Path, encoding: str | None = None) -> IO[str]:
    """Open a file as text, past its byte order mark. Without `encoding`, guess it.

    Bytes that do not decode become surrogates, so that their row is rejected and the other rows are still read.
    """
    encoding = encoding or guess_encoding(path)
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    with io.TextIOWrapper(open_bytes(path), encoding, errors) as file:
        has_byte_order_mark = file.read(1) == "\ufeff"
    # A compressed stream cannot be rewound, so the file is opened again.
    file = io.TextIOWrapper(open_bytes(path), encoding, errors)
    if has_byte_order_mark:
        file.read(1)
    return file


def guess_encoding(path: Path) -> str:
    """Return the likeliest encoding of a file's first 8 MB.

    If none fits, it is UTF-8, so that the rows with other bytes are rejected and not garbled.
    """
    with open_bytes(path) as file:
        # Up to the end of a line, which takes two bytes in UTF-16, so that no character is cut in half.
        sample = file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES)
        sample += file.read(len(sample) % 2)
    if _is_mostly_utf8(sample):
        return UTF8
    match = charset_normalizer.from_bytes(sample, cp_isolation=_GUESSABLE_ENCODINGS, threshold=1.0).best()
    return codecs.lookup(match.encoding).name if match else UTF8


def _is_mostly_utf8(sample: bytes) -> bool:
    """Return whether the bytes are UTF-8, perhaps with some damage.

    Detectors rule UTF-8 out at the first invalid byte, which would turn every é of the file into Ã©. Text in another
    encoding seldom holds valid multi-byte sequences, and UTF-16 holds zero bytes.
    """
    text = sample.decode(errors="ignore")
    multi_byte_characters = len(text) - len(text.encode("ascii", "ignore"))
    invalid_bytes = len(sample) - len(text.encode())
    return b"\0" not in sample and invalid_bytes <= 4 * multi_byte_characters


def read_head(path: Path, encoding: str | None = None) -> str:
    """Return the first million characters of a file."""
    with open_text(path, encoding) as file:
        return file.read(HEAD_CHARACTERS)


def bounded_lines(file: IO[str]) -> Iterator[str]:
    """Yield a file's lines. A line that is too long for a row is cut just past the limit, so that it is rejected."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(HEAD_CHARACTERS)


def text_rows(path: Path, encoding: str | None = None) -> Iterator[RawRow]:
    """Yield a row for each paragraph or, if the file's head has no blank line, for each line."""
    head_lines = read_head(path, encoding).strip().split("\n")
    has_paragraphs = any(not line.strip() for line in head_lines)
    with open_text(path, encoding) as file:
        numbered_lines = enumerate(bounded_lines(file), start=1)
        for is_blank, lines in groupby(numbered_lines, key=lambda numbered: numbered[1].isspace()):
            if is_blank:
                continue
            texts = [_join_paragraph(lines)] if has_paragraphs else lines  # noqa: B031 (only one side runs)
            for number, text in texts:
                yield as_raw_row(number, {"text": text.removesuffix("\n")})


def paired_rows(prompts: Path, completions: Path, encoding: str | None) -> Iterator[RawRow]:
    """Yield a row for each line of one file, with the same line of the other as its completion."""
    with open_text(prompts, encoding) as first, open_text(completions, encoding) as second:
        for number, lines in enumerate(zip_longest(bounded_lines(first), bounded_lines(second)), start=1):
            if not any(line and line.strip() for line in lines):
                continue
            if None in lines:
                shorter = prompts if lines[0] is None else completions
                raise BadFile(f"{shorter.name} ends before line {number:,}, and its pair goes on. Make them as long.")
            prompt, completion = (line.removesuffix("\n") for line in lines)
            yield as_raw_row(number, {"prompt": prompt, "completion": completion})


def _join_paragraph(lines: Iterator[tuple[int, str]]) -> tuple[int, str]:
    """Return a paragraph's first line number and its text, which stops growing once it is too long for a row."""
    number, text = next(lines)
    for _, line in lines:
        if len(text) <= MAX_ROW_CHARACTERS:
            text += line
    return number, text
