"""Reads request traces in the Azure CSV and Mooncake JSONL formats."""

import codecs
import csv
import io
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from pdserve.bench.load.timestamps import elapsed_s
from pdserve.common.errors import UserError

TOKENS_PER_HASH = 512
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_TITLE_LINES = 50
_MOST_TOKENS = 1 << 24  # beyond any model; such a count is another column, and its prompt would fill the memory


class Arrival(NamedTuple):
    """When a request arrives and how long it is. Equal hash ids stand for equal runs of 512 prompt tokens."""

    at_s: float
    input_len: int
    output_len: int
    hash_ids: tuple[int, ...] = ()


class _MooncakeRecord(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e18)]
    input_length: Annotated[int, msgspec.Meta(ge=1, le=_MOST_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=1, le=_MOST_TOKENS)]
    hash_ids: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()


_MOONCAKE_FIELDS = {name.replace("_", ""): name for name in _MooncakeRecord.__struct_fields__}


def read_trace(path: str | Path) -> list[Arrival]:
    """The requests of a trace in order of arrival, the first at 0. The content decides the format, not the name."""
    try:
        lines = _decode(Path(path).read_bytes())
        is_json = any(line.lstrip().startswith(("{", "[{")) for line in lines[:_TITLE_LINES])
        arrivals = _read_mooncake(lines) if is_json else _read_azure(lines)
    except OSError as error:
        raise UserError(f"cannot read the trace {path}: {error.strerror}") from error
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    arrivals.sort(key=lambda arrival: arrival.at_s)
    return [arrival._replace(at_s=arrival.at_s - arrivals[0].at_s) for arrival in arrivals]


def _decode(data: bytes) -> list[str]:
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise UserError("this is a workbook or an archive; unpack it or save it as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    # Every value is ASCII, so a title in some Windows code page may be garbled without harm.
    return io.StringIO(data.decode(encoding, errors="replace"), newline=None).readlines()


def _keys(names: Iterable[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", name).lower() for name in names]


def _cells(number: int, line: str, delimiter: str) -> list[str]:
    try:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise UserError(f"line {number}: {error}") from None
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the column names."""
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            header = _keys(_cells(number, line, delimiter))
            counts = [header.count(name) for name in _keys(_AZURE_COLUMNS)]
            if min(counts) == 0:
                continue
            if max(counts) > 1:
                raise UserError(f"line {number}: the column {_AZURE_COLUMNS[counts.index(max(counts))]} is repeated")
            return number, delimiter, header
    raise UserError(f"found neither the CSV header {','.join(_AZURE_COLUMNS)} nor a JSON object on each line")


def _read_azure(lines: list[str]) -> list[Arrival]:
    header_number, delimiter, header = _find_header(lines)
    columns = [header.index(name) for name in _keys(_AZURE_COLUMNS)]
    times = []
    lengths = []
    for number, line in enumerate(lines[header_number:], header_number + 1):
        cells = _cells(number, line, delimiter)
        if not cells:
            continue
        if not max(columns) < len(cells) <= len(header):
            raise UserError(f"line {number}: {len(cells)} values under a header of {len(header)} columns")
        time, context, generated = (cells[column] for column in columns)
        times.append((number, time))
        lengths.append((_token_count(number, context, delimiter), _token_count(number, generated, delimiter)))
    if not times:
        raise UserError("there are no requests under the header")
    return [Arrival(at_s, *length) for at_s, length in zip(elapsed_s(times), lengths, strict=True)]


def _token_count(number: int, text: str, delimiter: str) -> int:
    # Where commas part the cells they are no decimal mark. Elsewhere 4,000 may be four, and 4.000 may be anywhere.
    separator = r"[\s',]" if delimiter == "," else r"[\s']"
    match = re.fullmatch(rf"(\d{{1,9}}|\d{{1,3}}(?:{separator}\d{{3}}){{1,2}})(?:[.,]00?)?", text)
    if match and (count := int(re.sub(r"\D", "", match[1]))):
        if count > _MOST_TOKENS:
            raise UserError(f"line {number}: {count:,} tokens are more than any model takes")
        return count
    raise UserError(f"line {number}: {text!r} is not a token count; write a whole number from 1 up, in digits only")


def _read_mooncake(lines: list[str]) -> list[Arrival]:
    arrivals: list[Arrival] = []
    for number, line in enumerate(lines, 1):
        is_title = not arrivals and not re.search(r'[{}\[\]]|":', line)
        if is_title or not line.strip():
            continue
        try:
            record = msgspec.convert(json.loads(line, object_pairs_hook=_fields), _MooncakeRecord, strict=False)
        except json.JSONDecodeError as error:
            raise UserError(f"line {number}: expected one JSON object on each line ({error.msg})") from None
        except (msgspec.ValidationError, ValueError) as error:
            raise UserError(f"line {number}: {error}") from None
        hashes = record.input_length / TOKENS_PER_HASH
        if record.hash_ids and not math.floor(hashes) <= len(record.hash_ids) <= math.ceil(hashes):
            raise UserError(
                f"line {number}: {len(record.hash_ids)} hash_ids for {record.input_length} tokens; "
                f"expected one for each {TOKENS_PER_HASH}"
            )
        arrivals.append(Arrival(record.timestamp / 1000, record.input_length, record.output_length, record.hash_ids))
    return arrivals


def _fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
    names = [_MOONCAKE_FIELDS.get(key, key) for key in _keys(name for name, _ in pairs)]
    for name in _MOONCAKE_FIELDS.values():
        if names.count(name) > 1:
            raise ValueError(f"the field {name} is repeated")
    return {name: value for name, (_, value) in zip(names, pairs, strict=True)}
