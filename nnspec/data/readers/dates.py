"""Parsing of date columns to Unix seconds. The default time zone is UTC, and the default date 1970-01-01."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.classes import normalize_label
from nnspec.data.readers.batch import DictionaryColumn, RawBatch
from nnspec.data.readers.literals import NUMERIC_NULL_VALUES, is_missing_value
from nnspec.data.readers.numbers import decode_numbers, make_cell_error
from nnspec.spec.schema.base import Label

SECONDS_PER_DAY = 86_400
DAY_FIRST, MONTH_FIRST = "%d/%m/%Y", "%m/%d/%Y"
MONTH_NAMES = (
    "january february march april may june july august september october november december",
    "januar februar märz april mai juni juli august september oktober november dezember",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
)
MONTH_NUMBERS = {
    name[:length]: number
    for names in MONTH_NAMES
    for number, name in enumerate(names.split(), 1)
    for length in (3, 4, None)
    if name[:length] != "jui"  # A prefix of both juin and juillet.
} | {"mrz": 3}
IGNORED_TOKEN = re.compile(r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*|st|nd|rd|th|er|of|de|at|t|[년월일年月日]")
AMBIGUOUS_DATE = re.compile(r"\s*([0-9]{1,2})([./-]) ?([0-9]{1,2})\2 ?([0-9]{4}|[0-9]{2})(?![0-9])")
"""A date such as `01/02/2024`. The groups are the first field, the separator, and the other two fields."""
DAY_MONTH_FORMAT = re.compile(r"[^Y]*(%d\W*%m|%m\W*%d)")
"""A format that determines the field order of an `AMBIGUOUS_DATE`, which `%Y-%m-%d` does not."""
TIME_OF_DAY = re.compile(
    r"(?P<korean_meridiem>오전|오후)? ?(?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])"
    r"(?::(?P<second>[0-5][0-9](?:[.,][0-9]+)?))?"
    r" ?(?P<meridiem>[ap])?(?:\.?m\.?)? ?(?:z|utc|gmt)?"
    r"(?:(?P<zone_hours>[-+][0-9]{2}|(?<=gmt|utc)[-+][0-9]):?(?P<zone_minutes>[0-9]{2})?)?$"
)
EXCEL_EPOCH = datetime(1899, 12, 30, tzinfo=UTC).timestamp()
UNIX_SECONDS = "%s"
COMPACT_FORMATS = {10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
"""By digit count. Unix seconds also have 10 digits, and Unix milliseconds 12 or 13."""
FORMAT_HINT = 'Give this date input `format: "{}"` or `format: "{}"`.'


def read_dates(
    batch: RawBatch, name: str, date_format: str | None, null_values: Sequence[Label]
) -> NDArray[np.float64]:
    """Return the column `name` as Unix seconds `[rows, 1]`, with NaN for a missing value."""
    cells = batch.dictionary_encode(name)
    seconds = parse_date_cells(batch, name, cells, date_format, null_values)
    example_format = date_format or batch.metadata.date_formats.get(name) or "%Y-%m-%d"
    example_format = example_format.replace(UNIX_SECONDS, "1706659200")  # `%s` is not portable.
    example = datetime(2024, 1, 31, tzinfo=UTC).strftime(example_format) if None in seconds else ""
    return decode_numbers(batch, name, cells, seconds, f"a date such as {example}")[:, None]


def parse_date_cells(
    batch: RawBatch, name: str, cells: DictionaryColumn, date_format: str | None, null_values: Sequence[Label]
) -> list[float | None]:
    """Return Unix seconds for each of `cells.values`: NaN for a missing value, None for an invalid date."""
    null_set = set(map(normalize_label, null_values))
    values = [
        None if null_set and isinstance(cell, Label) and normalize_label(cell) in null_set else cell
        for cell in cells.values
    ]
    if batch.metadata.is_legacy:
        values = [_parse_with_format(cell, date_format) for cell in values]
    else:
        values = [_parse_with_format(_format_number(cell), date_format) for cell in values]
        values = _parse_compact_dates(batch, name, DictionaryColumn(values, cells.codes))
    if date_format and DAY_MONTH_FORMAT.match(date_format):
        field_order = date_format
    else:
        field_order = _infer_field_order(batch, name, DictionaryColumn(values, cells.codes))
    markers = [] if batch.metadata.is_legacy else parse_date_markers(null_values, date_format, field_order)
    all_seconds = (_parse_cell(value, field_order) for value in values)
    return [math.nan if seconds in markers else seconds for seconds in all_seconds]


def parse_date_markers(
    null_values: Sequence[Label], date_format: str | None, field_order: str | None
) -> list[float]:
    """Return Unix seconds for the `null_values` that are dates such as `9999-12-31`, not numbers."""
    texts = [value for value in null_values if isinstance(normalize_label(value), str)]
    parsed = [_parse_cell(_parse_with_format(text, date_format), field_order or DAY_FIRST) for text in texts]
    return [seconds for seconds in parsed if seconds is not None and not math.isnan(seconds)]


def _format_number(cell: Any) -> Any:
    """Convert a number to its text form without `.0`, so that every source gives the same date."""
    if isinstance(cell, str):
        digits = cell.strip().removesuffix(".0")
        return digits if digits.isdecimal() else cell
    is_number = isinstance(cell, Real | Decimal) and not is_missing_value(cell)
    return str(cell).removesuffix(".0") if is_number else cell


def _parse_with_format(cell: Any, date_format: str | None) -> Any:
    """Return `cell` parsed by `date_format`, or unchanged if it does not match."""
    if date_format and isinstance(cell, str | int):
        with suppress(ValueError, re.error):
            return (
                float(cell)
                if date_format == UNIX_SECONDS
                else datetime.strptime(str(cell).strip(), date_format)
            )
    return cell


def _parse_compact_dates(batch: RawBatch, name: str, cells: DictionaryColumn) -> list[Any]:
    """Convert numerals such as `202403251230` to datetimes, if most numerals of that length are valid."""
    values = cells.values
    for length, compact_format in COMPACT_FORMATS.items():
        numerals = [
            cell for cell in values if isinstance(cell, str) and len(cell) == length and cell.isdecimal()
        ]
        datetimes = {}
        for numeral in numerals:
            if numeral.startswith(("19", "20")):
                with suppress(ValueError):
                    datetimes[numeral] = datetime.fromisoformat(f"{numeral[:8]}T{numeral[8:]}")
        if len(datetimes) <= len(numerals) / 2:
            continue
        example = next(iter(datetimes))
        if length == 10:
            raise batch.make_error(
                cells.find_first_row(values.index(example)),
                name,
                f"{name} is {example}, which may be a date and an hour, or Unix seconds",
                FORMAT_HINT.format(compact_format, UNIX_SECONDS),
            )
        if invalid := next((numeral for numeral in numerals if numeral not in datetimes), None):
            row = cells.find_first_row(values.index(invalid))
            raise make_cell_error(batch, name, row, invalid, f"a date such as {example}")
        values = [datetimes.get(cell, cell) if isinstance(cell, str) else cell for cell in values]
    return values


def _infer_field_order(batch: RawBatch, name: str, cells: DictionaryColumn) -> str:
    """Return a format with the column's day and month order, and record it for the following batches.

    A field above 12 is the day, and a `.` separator implies that the day is first. Without such a cell,
    the training data's order applies.
    """
    metadata = batch.metadata
    if name in metadata.date_formats:
        return metadata.date_formats[name]
    dates = [
        match for cell in cells.values if isinstance(cell, str) and (match := AMBIGUOUS_DATE.match(cell))
    ]
    decisive_dates = (match for match in dates if max(int(match[1]), int(match[3])) > 12 or match[2] == ".")
    if _may_start_with_year(dates):
        ambiguous, other_field, other_format = dates[0], "year", dates[0][2].join(("%y", "%m", "%d"))
    elif decisive := next(decisive_dates, None):
        return metadata.date_formats.setdefault(name, MONTH_FIRST if int(decisive[3]) > 12 else DAY_FIRST)
    elif unequal := next((match for match in dates if int(match[1]) != int(match[3])), None):
        ambiguous, other_field, other_format = unequal, "month", MONTH_FIRST
    else:
        return DAY_FIRST
    if training_format := metadata.get_training_format(name):
        return metadata.date_formats.setdefault(name, training_format)
    raise batch.make_error(
        cells.find_first_row(cells.values.index(ambiguous.string)),
        name,
        f"{name} is {ambiguous.string!r}, and no row shows whether the day or the {other_field} comes first",
        FORMAT_HINT.format(DAY_FIRST, other_format),
    )


def _may_start_with_year(dates: list[re.Match[str]]) -> bool:
    """Detect dates such as `24.03.15` in `%y.%m.%d` order, from the last field varying more than the first.

    A first field that is always the start or the end of a month is a day, however little it varies.
    """
    first_fields, middle_fields, last_fields = ({match[group] for match in dates} for group in (1, 3, 4))
    return (
        len(last_fields) > len(first_fields)
        and all(len(field) == 2 and 1 <= int(field) <= 31 for field in last_fields)
        and all(int(field) <= 12 for field in middle_fields)
        and any(12 < int(match[1]) < (28 if int(match[3]) == 2 else 30) for match in dates)
    )


def _parse_cell(cell: Any, field_order: str) -> float | None:
    if is_missing_value(cell) or (isinstance(cell, str) and cell.strip().casefold() in NUMERIC_NULL_VALUES):
        return math.nan
    with suppress(ValueError, OverflowError):
        if isinstance(cell, str):
            return _parse_text(cell.strip(), field_order)
        if isinstance(cell, np.datetime64):
            return float((cell - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
        if isinstance(cell, date | time) or hasattr(cell, "start_time"):  # A pandas Period has `start_time`.
            return _get_timestamp(getattr(cell, "start_time", cell))
        if isinstance(cell, timedelta):
            return cell.total_seconds()
        if isinstance(cell, Real) and math.isfinite(cell):
            return float(cell)
    return None


def _get_timestamp(value: date | time) -> float:
    if isinstance(value, time):
        value = datetime.combine(date(1970, 1, 1), value)
    instant = value if isinstance(value, datetime) else datetime.combine(value, time())
    seconds = (instant if instant.tzinfo else instant.replace(tzinfo=UTC)).timestamp()
    # Excel stores a time without a date as an offset from its epoch.
    is_time_only = 0 <= seconds - EXCEL_EPOCH < 2 * SECONDS_PER_DAY
    return seconds % SECONDS_PER_DAY if is_time_only else seconds


def _parse_text(text: str, field_order: str) -> float:
    """Parse a date, a time or both to Unix seconds. Raise ValueError if `text` is invalid."""
    if text[4:5] == "-":
        with suppress(ValueError):
            return _get_timestamp(datetime.fromisoformat(text))
    if len(text) > 80:
        raise ValueError
    if not isinstance(normalized := normalize_label(text), str):
        return _parse_numeric_date(normalized)
    if not (time_match := TIME_OF_DAY.search(normalized)):
        return _get_timestamp(_parse_calendar_date(normalized, field_order))
    date_text = normalized[: time_match.start()]
    midnight = _get_timestamp(_parse_calendar_date(date_text, field_order)) if date_text else 0
    return midnight + _parse_time_of_day(time_match)


def _parse_numeric_date(number: float) -> float:
    """Interpret `number` by magnitude: a year, an Excel serial date, YYYYMMDD, or Unix time in s or ms."""
    if 1000 <= number < 3000:
        return _get_timestamp(date(int(number), 1, 1))
    if 3000 <= number < 100_000:
        return EXCEL_EPOCH + round(number * SECONDS_PER_DAY, 3)
    if 1e7 <= number < 3e7:
        return _get_timestamp(date.fromisoformat(str(number)))
    if not 3e7 <= abs(number) < 1e14:
        raise ValueError
    return number / 1000 if abs(number) > 1e11 else number


def _parse_calendar_date(text: str, field_order: str) -> date:
    tokens = [
        token for token in re.findall(r"[0-9]+|[^\W0-9]+|:", text) if not IGNORED_TOKEN.fullmatch(token)
    ]
    months = [str(MONTH_NUMBERS[token]) for token in tokens if token in MONTH_NUMBERS]
    fields = [token for token in tokens if token not in MONTH_NUMBERS]
    if len(tokens) == 2 and any(len(field) == 4 for field in fields):  # A year and a month, without a day.
        year, month = sorted(fields + months, key=len, reverse=True)
        day = "1"
    elif len(months) == 1:
        year, day = fields if fields and len(fields[0]) == 4 else fields[::-1]
        month = months[0]
    else:
        year, month, day = first, second, last = fields
        if len(first) != 4 and not (field_order.startswith("%y") and len(last) == 2):
            is_day_first = field_order.find("%d") < field_order.find("%m")
            year, month, day = (last, second, first) if is_day_first else (last, first, second)
    return date(datetime.strptime(year, "%Y" if len(year) == 4 else "%y").year, int(month), int(day))


def _parse_time_of_day(match: re.Match[str]) -> float:
    """Return the seconds from midnight UTC of a `TIME_OF_DAY` match."""
    if (hour := int(match["hour"])) > 24:
        raise ValueError
    if meridiem := match["meridiem"] or match["korean_meridiem"]:
        hour = hour % 12 + 12 * (meridiem in ("p", "오후"))
    zone_hours = match["zone_hours"] or "+0"
    utc_offset = 3600 * int(zone_hours) + 60 * int(zone_hours[0] + (match["zone_minutes"] or "0"))
    second = float((match["second"] or "0").replace(",", "."))
    return 3600 * hour + 60 * int(match["minute"]) + second - utc_offset
