"""A user's texts: one on each line of a file, or in each row of a CSV file."""

import csv
import io
from pathlib import Path

from fedmq.errors import InputError
from fedmq.learning.datasets.ag_news import text_of


def read_texts(path: Path) -> dict[str, str]:
    """The texts that are not blank, by their line or row numbers."""
    try:
        content = path.read_text("utf-8-sig")
        texts = content.split("\n")
        if path.suffix.lower() == ".csv":
            # A number in front is a class, as in AG News's own files.
            rows = csv.reader(io.StringIO(content))
            texts = [text_of(row[1:] if row and row[0].isdigit() else row) for row in rows]
    except OSError as error:
        raise InputError(f"The texts {path} cannot be read: {error.strerror}.") from None
    except (UnicodeDecodeError, csv.Error):
        raise InputError(
            f"{path} is not UTF-8 text; give a file with a text on each line."
        ) from None
    return {str(number): text for number, text in enumerate(texts, 1) if text.strip()}
