import re

import pytest

from pdserve.bench.load.traces import Arrival, read_trace
from pdserve.common.errors import UserError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 18:17:03.2500000,4808,10\n2023-11-16 18:18:04.7500000,110,27\n"
MOONCAKE = (
    '{"timestamp": 500, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n'
    '{"timestamp": 2000, "input_length": 30, "output_length": 7, "hash_ids": [2]}\n'
)
ARRIVALS = {
    AZURE: [Arrival(0, 4808, 10), Arrival(61.5, 110, 27)],
    MOONCAKE: [Arrival(0, 600, 5, (0, 1)), Arrival(1.5, 30, 7, (2,))],
}
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "little-endian utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "upper case": lambda text: text.upper().encode(),
    "blank rows": lambda text: text.replace("\n", "\n\n").encode(),
    "title in a windows code page": lambda text: ("Requêtes, novembre\n\n" + text).encode("cp1252"),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path)

    return read


def with_times(*times):
    return HEADER + "".join(f'"{time}",1,1\n' for time in times)


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("text", ARRIVALS, ids=["azure", "mooncake"])
def test_a_trace_reads_the_same_however_it_was_saved(read, text, form):
    assert read(SAVED_AS[form](text)) == ARRIVALS[text]


@pytest.mark.parametrize(
    "text",
    [
        AZURE.replace(",", ";").replace(".", ",") + ";;\n",
        AZURE.replace(",", "\t"),
        AZURE.replace("4808", '"4,808"').replace("110", "110.0"),
        "id,Generated Tokens,context_tokens,Timestamp\n"
        "b,27,110,2023-11-16 18:18:04.75\na,10,4808,2023-11-16 18:17:03.25\n",
    ],
    ids=["semicolons", "tabs", "formatted numbers", "rows and columns reordered"],
)
def test_a_spreadsheet_may_lay_the_table_out_differently(read, text):
    assert read(text) == ARRIVALS[AZURE]


@pytest.mark.parametrize(
    "times",
    [
        ("2023-11-16T23:59:59Z", "2023-11-17T01:00:01+01:00"),
        ("2023-11-16 23:59:59+00:00", "2023-11-16 18:30:01-05:30"),
        ("16.11.2023 23:59:59", "17.11.2023 00:00:01"),
        ("11/16/2023 11:59:59 PM", "11/17/2023 12:00:01 AM"),
        ("2024-02-01 23:59:59", "2024-02-02 00:00:01"),
        ("15.03.2024 09:30:00,125", "15.03.2024 09:30:02,125"),
        ("3/15/2024 9:30:00 AM", "3/15/2024 9:30:02 AM"),
        ("16-Nov-23 23:59:59", "17-Nov-23 00:00:01"),
        ("November 30, 2023 23:59:59", "December 1, 2023 00:00:01"),
        ("12/11/2023 23:59:59", "13/11/2023 00:00:01"),
        ("01/02/2024 10:00:00", "01/02/2024 10:00:02"),
    ],
)
def test_dates_may_be_spelled_any_way_that_settles_the_intervals(read, times):
    assert [arrival.at_s for arrival in read(with_times(*times))] == [0, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_times("01/02/2024 23:59:59", "02/02/2024 00:00:01"), "line 3: the order of day and month"),
        (with_times("2024-02-01 10:00:00", "2024-02-01 10:00:01Z"), "line 3: some times have a time zone"),
        (with_times("2024-02-01 10:00:00", "2024-02-31 10:00:00"), "line 3: cannot read the date"),
        (with_times("13/11/2023 10:00:00", "11/14/2023 10:00:00"), "line 3: cannot read the date"),
        (with_times("Nov 2023 10:00:00"), "line 2: cannot read the date"),
        (with_times("16 Nov 10:00:00"), "line 2: cannot read the date"),
        (with_times("2024-02-01 10:00:00 EST"), "line 2: the time '2024-02-01 10:00:00 EST' is not a date with"),
        (with_times("17:04.0"), "line 2: the time '17:04.0' is not a date with hours, minutes and seconds"),
        (with_times("11/16/2023 18:17"), "line 2: the time '11/16/2023 18:17' is not a date with"),
        (with_times("45246.76"), "line 2: the time '45246.76' is a number with no unit"),
        (AZURE.replace("4808", "4.000"), "line 2: '4.000' is not a token count"),
        (AZURE.replace(",27", ",0"), "line 3: '0' is not a token count"),
        (AZURE.replace("4808", "4,808"), "line 2: 4 values under a header of 3"),
        (AZURE.replace("Tokens\n", "Tokens,timestamp\n"), "line 1: the column TIMESTAMP is repeated"),
        (AZURE.replace("4808", "999999999"), "line 2: 999,999,999 tokens are more than any model takes"),
        (MOONCAKE.replace('"output_length": 7', '"output_length": 999999999'), "line 2: Expected `int` <= 16777216"),
        (HEADER, "no requests"),
        ("", "found neither the CSV header"),
        (b"PK\x03\x04", "save it as CSV"),
        (MOONCAKE[:-10], "line 2: expected one JSON object"),
        pytest.param(MOONCAKE + "[" * 100_000, "line 3: the JSON is nested too deeply", id="deep nesting"),
        (MOONCAKE[1:], "line 1: expected one JSON object"),
        (MOONCAKE.replace('"output_length": 7, ', ""), "line 2: Object missing required field `output_length`"),
        (MOONCAKE.replace("[2]", "[2, 3]"), "line 2: 2 hash_ids for 30 tokens"),
        (MOONCAKE.replace("2000,", '2000, "Timestamp": 1,'), "line 2: the field timestamp is repeated"),
    ],
)
def test_an_unclear_trace_is_refused_with_its_line_and_cause(read, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"absent\.csv: No such file"):
        read_trace(tmp_path / "absent.csv")
