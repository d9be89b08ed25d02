"""One delimited text file as rows of cells: its encoding, header and unfinished last line."""

import codecs
import csv
import difflib
import logging
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path

from fedmq.data_settings import DataSettings
from fedmq.learning.userdata.errors import DataError
from fedmq.learning.userdata.names import column_key, tidy

log = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # the line on which it starts, and its cells
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_DECIMALS = re.compile(r"[+-]?[0-9]*[.,]([0-9]+)")
_HEADER_WITHIN = 100  # rows
_SUMMARIES = {"total", "totals", "subtotal", "grand total", "sum"}
_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def _read_text(path: Path, encoding: str | None) -> str:
    # Read at once, so that a logger that appends meanwhile cannot change what we see.
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    marked = next((name for mark, name in _MARKS if data.startswith(mark)), encoding)
    for name in [marked] if marked else ["utf-8", "cp1252"]:
        try:
            # The incremental decoder leaves out a last character that is half written.
            text = codecs.getincrementaldecoder(name)().decode(data)
        except UnicodeError:
            continue
        text = text.lstrip("\ufeff").rstrip("\0\x1a")  # a power cut pads a file with NULs
        if "\0" not in text[:1000]:
            return text
    raise DataError(f"Cannot read {path} as text; save it as CSV in UTF-8, or set data.encoding.")


def _is_word(cell: str) -> bool:
    return bool(cell.strip("0123456789+-., "))


class CsvFile:
    """`header` is the row that best matches the `required` columns; what is above it is a title."""

    def __init__(self, path: Path, required: Sequence[str], settings: DataSettings) -> None:
        self.path, self._settings = path, settings
        self._text = _read_text(path, settings.encoding)
        self._ends_open = not self._text.endswith(("\n", "\r"))
        wanted = set(map(column_key, required))
        candidates = [
            (
                len(wanted.intersection(keys)),
                sum(map(_is_word, keys)),
                -line,
                -rank,
                delimiter,
                cells,
            )
            for rank, delimiter in enumerate(settings.delimiter or ",;\t|")
            for line, cells in self._first_rows(delimiter)
            for keys in [list(map(column_key, cells))]
        ]
        *_, line, _, self.delimiter, cells = max(candidates, default=(0, 0, 0, 0, ",", []))
        self._header_line = -line
        self.header = list(map(tidy, cells))
        self.keys = list(map(column_key, cells))
        # A logger has just begun this file, and not finished the header.
        self.is_new = not re.search("[\r\n]", self._text.lstrip())
        if not self.is_new:
            self._require(required)

    def _require(self, columns: Sequence[str]) -> None:
        for name in columns:
            if column_key(name) not in self.keys:
                problem = f"{self.path} has no column {name!r}"
                nearest = difflib.get_close_matches(name, self.header, n=1, cutoff=0.75)
                mend = "check data.label, data.time and data.delimiter"
                found = f"row {self._header_line} has {', '.join(self.header[:20])}"
                # In a file without a header, these "names" are a sample.
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"{found}."
                raise DataError(f"{problem}; {hint}", f"{problem}; {mend}.")

    def place(self, line: int, column: int | None = None) -> str:
        if column is None:
            return f"{self.path}, row {line}"
        return f"{self.path}, row {line}, column {self.header[column] or column + 1!r}"

    def _first_rows(self, delimiter: str) -> list[Row]:
        rows: list[Row] = []
        try:
            rows.extend(islice(self._parse(delimiter), _HEADER_WITHIN))
        except DataError:
            return rows  # the wrong delimiter, or a fault that `rows` will report
        return rows

    def _parse(self, delimiter: str) -> Iterator[Row]:
        # The extra line is an empty row, unless an open quote swallows it.
        lines = chain((match[0] for match in _LINE.finditer(self._text)), ["\n"])
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        line, row = 1, (0, list[str]())
        try:
            for cells in reader:
                if row[0]:
                    yield row
                row, line = (line, cells), reader.line_num + 1
        except csv.Error:
            raise DataError(f"{self.place(line)}: a quote is never closed.") from None
        if row[1] and not (self._ends_open and row[0] == reader.line_num - 1):
            raise DataError(f"{self.place(row[0])}: a quote is never closed.")
        if row[1]:
            yield row[0], row[1][:-1]  # the last line was cut inside quotes

    def rows(self, used: Collection[int]) -> Iterator[Row]:
        """The rows of data, each as wide as the header. Only `used` columns need be whole."""
        width = len(self.header)
        while width and not self.header[width - 1]:
            width -= 1
        above: deque[list[str]] = deque(maxlen=200)
        for row, following in pairwise(chain(self._parse(self.delimiter), [None])):
            assert row is not None
            line, cells = row
            if line <= self._header_line or not self._is_data(cells, width):
                continue
            is_open = following is None and self._ends_open
            if is_open and not self._keeps_open_line(row, width, above, used):
                continue
            if 0 not in used and cells[0].strip(" :").casefold() in _SUMMARIES:
                # Its other cells are numbers, so nothing else would tell it from a sample.
                log.warning("%s sums up other rows; it is left out.", self.place(line))
                continue
            if len(cells) < width or "".join(cells[width:]).strip():
                raise DataError(
                    f"{self.place(line)} has {len(cells)} cells, but the header names {width}; "
                    "mend the row or set data.delimiter."
                )
            above.append(cells)
            yield line, cells[:width]

    def _is_data(self, cells: list[str], width: int) -> bool:
        """Not blank, not a comment, and not the header again (a logger has restarted)."""
        if not "".join(cells).strip():
            return False
        if cells[0].startswith("#") and sum(map(bool, cells)) < width:
            return len(cells) == width and any(cells[1:])
        first = cells[0].strip("\ufeff ").casefold()
        return first != self.keys[0] or list(map(column_key, cells[1:width])) != self.keys[1:width]

    def _keeps_open_line(
        self, row: Row, width: int, above: Collection[list[str]], used: Collection[int]
    ) -> bool:
        """Whether to read a last line that has no line break. Where there is doubt, it warns."""
        line, cells = row
        last = width - 1
        is_full = len(cells) >= width
        if is_full and (len(cells) > width or last not in used):
            return True
        if is_full and _looks_whole(cells[last].strip(), {each[last].strip() for each in above}):
            return True
        is_log = self._settings.time or self._settings.window
        keeps = is_full and not is_log
        outcome = "is read as it stands" if keeps else "is left out until it has one"
        log.warning(
            "%s has no line break, so it may be cut short; it %s.", self.place(line), outcome
        )
        return keeps


def _looks_whole(cell: str, above: set[str]) -> bool:
    """A number with the decimals of all those above it, or a word above that begins no other."""
    if decimals := _DECIMALS.fullmatch(cell):
        others = [_DECIMALS.fullmatch(other) for other in above]
        return {len(other[1]) if other else 0 for other in others} == {len(decimals[1])}
    return cell[-1:].isalpha() and [other for other in above if other.startswith(cell)] == [cell]
