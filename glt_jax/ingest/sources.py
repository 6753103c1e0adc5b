"""Opens a file in any supported format. Size limits are checked before it is expanded."""

import codecs
import glob
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
import python_calamine

from glt_jax.config import DataConfig
from glt_jax.data.grid import MAX_CELLS
from glt_jax.data.names import format_names
from glt_jax.datasets import metec
from glt_jax.errors import InputError
from glt_jax.ingest.headers import MAX_COLUMNS, HeaderQuery
from glt_jax.ingest.icartt import is_icartt, read_icartt_table
from glt_jax.ingest.tables import MAX_BYTES, Document, SkippedLines, Table, convert_frame
from glt_jax.ingest.text import read_text_tables, split_lines
from glt_jax.ingest.workbooks import read_workbook

_CHUNK_SIZE = 2**24
_ARROW_CODECS_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_DAMAGED_FILE_ERRORS = (
    pa.ArrowException,
    python_calamine.CalamineError,
    ElementTree.ParseError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,  # zipfile raises it for encryption and for an unsupported compression method.
)


def resolve_paths(source: str) -> list[Path]:
    """Returns the files of a path, a glob pattern or a public data set such as "metec:week"."""
    if source.startswith("metec:"):
        return [metec.fetch_dataset(source.removeprefix("metec:"))]
    path = Path(source).expanduser()
    if path.exists():
        return [path]
    matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    if not matches:
        return [path]  # read_document reports the missing file.
    return [Path(match) for match in matches]


def read_document(path: Path, config: DataConfig, query: HeaderQuery) -> Document:
    """Reads Parquet, xlsx or text, which may be compressed, according to the file's suffix.

    Args:
        path: The file.
        config: Supplies ``data.sheet``, ``data.encoding`` and ``data.time_format``.
        query: What identifies a header.
    """
    if path.is_dir():
        raise InputError("The path is a directory, not a file.")
    if not path.is_file():
        raise InputError("No such file.")
    _check_size(path.stat().st_size)
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods"):
        raise InputError(f"{suffix} workbooks are not supported. Save the sheet as xlsx or CSV.")
    try:
        if suffix in (".parquet", ".pq"):
            return Document(str(path), "Parquet", [_read_parquet(path, query.time_columns)])
        if suffix in (".xlsx", ".xlsm"):
            return read_workbook(path, config, query)
        return _read_text(path, config.encoding, query)
    except MemoryError:
        raise InputError("The file does not fit in memory. Export less data.") from None
    except _DAMAGED_FILE_ERRORS as error:
        raise InputError(f"The file cannot be read: {error}") from None


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(f"The file is over the limit of {MAX_BYTES >> 30} GiB. Export less data.")


def _read_parquet(path: Path, time_columns: str) -> Table:
    metadata = pq.read_metadata(path)
    if metadata.num_columns > MAX_COLUMNS:
        raise InputError(f"{metadata.num_columns} columns are over the limit of {MAX_COLUMNS}.")
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    _check_size(sum(group.total_byte_size for group in row_groups))
    cell_count = sum(
        group.column(index).num_values for group in row_groups for index in range(group.num_columns)
    )
    if cell_count > MAX_CELLS:
        raise InputError(
            f"The file has {cell_count:,} cells, over the limit of {MAX_CELLS:,}. Export less data."
        )
    types = {column.path: column.physical_type for column in metadata.schema}
    text_columns = [name for name in types if types[name] == "BYTE_ARRAY"]
    frame = pq.read_table(path, read_dictionary=text_columns).to_pandas()
    table = convert_frame(frame, time_columns)
    for name in table.cells.select_dtypes("datetime"):
        if types.get(name) == "INT96":  # Spark and Hive write this type, in UTC with no zone.
            table.cells[name] = table.cells[name].dt.tz_localize("UTC")
    return table


def _read_text(path: Path, encoding: str, query: HeaderQuery) -> Document:
    text = _read_bytes(path)
    try:
        if not (text.isascii() and codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")):
            text = text.decode(encoding).encode()
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"The file is not .parquet, .xlsx or {encoding} text ({error}). Save it as UTF-8, or "
            "name its encoding, as in --config.data.encoding=cp1252 or utf-16."
        ) from None
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" not in text[:4]:  # NUL pads interrupted writes. At the start, it indicates UTF-16.
        text = text.replace(b"\0", b"")
    lines = split_lines(text)
    del text
    skipped = SkippedLines()
    if is_icartt(lines[0].as_py()):
        table = read_icartt_table(lines, query.time_columns, skipped)
        return Document(str(path), "ICARTT", [table], skipped)
    return Document(str(path), "text", read_text_tables(lines, query, skipped), skipped)


def _read_bytes(path: Path) -> bytes:
    suffix = path.suffix.lower()
    if suffix in _ARROW_CODECS_BY_SUFFIX:
        return _decompress(lambda: pa.input_stream(path, _ARROW_CODECS_BY_SUFFIX[suffix]))
    if suffix == ".xz":
        return _decompress(lambda: lzma.open(path))
    if suffix != ".zip":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        names = [
            member.filename
            for member in archive.infolist()
            if not member.is_dir() and not member.filename.startswith("__MACOSX/")
        ]
        if len(names) != 1 or names[0].lower().endswith((".xlsx", ".xlsm", ".parquet", ".pq")):
            raise InputError(
                f"A zip archive must hold one text file, got {format_names(names) or 'none'}. "
                "Extract it, and name the files with a path or a glob."
            )
        return _decompress(lambda: archive.open(names[0]))


def _decompress(open_stream: Callable[[], IO[bytes]]) -> bytes:
    """Measures the expanded size in constant memory, and then reads the stream."""
    byte_count = 0
    with open_stream() as stream:
        while chunk := stream.read(_CHUNK_SIZE):
            byte_count += len(chunk)
            _check_size(byte_count)
    with open_stream() as stream:
        return stream.read(byte_count)
