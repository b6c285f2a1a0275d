"""Reads request traces in the Azure CSV and Mooncake JSONL formats."""

import csv
import io
import json
import math
import re
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from pdserve.bench.load.timestamps import elapsed_s
from pdserve.common.errors import UserError

TOKENS_PER_HASH = 512
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50  # The header, or the first JSON object, must be within this many lines.
# No model takes more tokens. A larger count comes from a wrong column, and its prompt would fill the memory.
_MAX_TOKENS = 1 << 24
_JSON_SYNTAX = re.compile(r'[{}\[\]]|":')  # A first line with any of this is a broken record, and not a title.
_ZIP_MAGIC = b"PK\x03\x04"  # An Excel workbook is a zip file.
_GZIP_MAGIC = b"\x1f\x8b"


class Arrival(NamedTuple):
    """When a request arrives and how long it is. Equal hash ids stand for equal runs of 512 prompt tokens."""

    at_s: float
    input_len: int
    output_len: int
    hash_ids: tuple[int, ...] = ()


class _MooncakeRecord(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e18)]
    input_length: Annotated[int, msgspec.Meta(ge=1, le=_MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=1, le=_MAX_TOKENS)]
    hash_ids: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()


# Maps the normalized name of each field to its real name.
_MOONCAKE_FIELDS = {name.replace("_", ""): name for name in _MooncakeRecord.__struct_fields__}


def read_trace(path: str | Path) -> list[Arrival]:
    """Returns a trace's requests in order of arrival, the first at 0. The file's content decides its format."""
    try:
        lines = _read_lines(Path(path))
        is_json = any(line.lstrip().startswith(("{", "[{")) for line in lines[:_MAX_TITLE_LINES])
        arrivals = _read_mooncake(lines) if is_json else _read_azure(lines)
    except OSError as error:
        raise UserError(f"cannot read the trace {path}: {error.strerror}") from error
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    arrivals.sort(key=lambda arrival: arrival.at_s)
    return [arrival._replace(at_s=arrival.at_s - arrivals[0].at_s) for arrival in arrivals]


def _read_lines(path: Path) -> list[str]:
    data = path.read_bytes()
    if data.startswith((_ZIP_MAGIC, _GZIP_MAGIC)):
        raise UserError("this is a workbook or an archive; unpack it or save it as CSV")
    # Every value is ASCII, so replacing the bytes of a title in some Windows code page does no harm.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return io.StringIO(text, newline=None).readlines()


def _normalize(name: str) -> str:
    """Makes `Context Tokens`, `context_tokens` and `ContextTokens` the same name."""
    return re.sub(r"[\W_]", "", name).lower()


def _split_row(number: int, line: str, delimiter: str) -> list[str]:
    """Returns a line's cells, without the empty ones that spreadsheets add at its end."""
    try:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise UserError(f"line {number}: {error}") from None
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Returns the header's line number, its delimiter and its normalized column names."""
    for number, line in enumerate(lines[:_MAX_TITLE_LINES], 1):
        for delimiter in _DELIMITERS:
            header = [_normalize(cell) for cell in _split_row(number, line, delimiter)]
            if not all(_normalize(column) in header for column in _AZURE_COLUMNS):
                continue
            for column in _AZURE_COLUMNS:
                if header.count(_normalize(column)) > 1:
                    raise UserError(f"line {number}: the column {column} is repeated")
            return number, delimiter, header
    raise UserError(f"found neither the CSV header {','.join(_AZURE_COLUMNS)} nor a JSON object on each line")


def _read_azure(lines: list[str]) -> list[Arrival]:
    header_number, delimiter, header = _find_header(lines)
    columns = [header.index(_normalize(column)) for column in _AZURE_COLUMNS]
    times = []
    lengths = []
    for number, line in enumerate(lines[header_number:], header_number + 1):
        cells = _split_row(number, line, delimiter)
        if not cells:
            continue
        if not max(columns) < len(cells) <= len(header):
            raise UserError(f"line {number}: {len(cells)} values under a header of {len(header)} columns")
        time_text, input_text, output_text = (cells[column] for column in columns)
        input_len = _parse_token_count(number, input_text, delimiter)
        output_len = _parse_token_count(number, output_text, delimiter)
        times.append((number, time_text))
        lengths.append((input_len, output_len))
    if not times:
        raise UserError("there are no requests under the header")
    return [
        Arrival(at_s, input_len, output_len)
        for at_s, (input_len, output_len) in zip(elapsed_s(times), lengths, strict=True)
    ]


def _parse_token_count(number: int, text: str, delimiter: str) -> int:
    """Accepts plain digits or groups of thousands, with an optional .0 or .00 after them."""
    # A comma groups thousands only in a comma-separated file. In other files it may be a decimal mark, so that 4,000
    # could mean four. A point never groups thousands, since 4.000 could mean four in any file.
    separator = r"[\s',]" if delimiter == "," else r"[\s']"
    grouped = rf"\d{{1,3}}(?:{separator}\d{{3}}){{1,2}}"
    match = re.fullmatch(rf"(?P<whole>\d{{1,9}}|{grouped})(?:[.,]00?)?", text)
    count = int(re.sub(r"\D", "", match["whole"])) if match else 0
    if count == 0:
        raise UserError(f"line {number}: {text!r} is not a token count; write a whole number from 1 up, in digits only")
    if count > _MAX_TOKENS:
        raise UserError(f"line {number}: {count:,} tokens are more than any model takes")
    return count


def _read_mooncake(lines: list[str]) -> list[Arrival]:
    arrivals: list[Arrival] = []
    for number, line in enumerate(lines, 1):
        is_title = not arrivals and not _JSON_SYNTAX.search(line)
        if line.strip() and not is_title:
            arrivals.append(_parse_mooncake_line(number, line))
    return arrivals


def _parse_mooncake_line(number: int, line: str) -> Arrival:
    try:
        fields = json.loads(line, object_pairs_hook=_normalize_fields)
        record = msgspec.convert(fields, _MooncakeRecord, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(f"line {number}: expected one JSON object on each line ({error.msg})") from None
    except RecursionError:
        raise UserError(f"line {number}: the JSON is nested too deeply") from None
    except (msgspec.ValidationError, ValueError) as error:
        raise UserError(f"line {number}: {error}") from None
    # The last, partial run of tokens may have a hash id or not.
    num_runs = record.input_length / TOKENS_PER_HASH
    if record.hash_ids and not math.floor(num_runs) <= len(record.hash_ids) <= math.ceil(num_runs):
        raise UserError(
            f"line {number}: {len(record.hash_ids)} hash_ids for {record.input_length} tokens; "
            f"expected one for each {TOKENS_PER_HASH}"
        )
    return Arrival(
        at_s=record.timestamp / 1000,
        input_len=record.input_length,
        output_len=record.output_length,
        hash_ids=record.hash_ids,
    )


def _normalize_fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Keeps the fields of a Mooncake record, however their names are spelled, and refuses one that is repeated."""
    fields = {}
    for spelling, value in pairs:
        name = _MOONCAKE_FIELDS.get(_normalize(spelling))
        if name is None:
            continue
        if name in fields:
            raise ValueError(f"the field {name} is repeated")
        fields[name] = value
    return fields
