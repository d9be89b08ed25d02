"""Users' own data: tables, sensor logs, image folders and arrays.

Each device describes its `Source` in aggregate, the server `agree`s on one `Schema` from the
descriptions, and each device loads its samples under that schema.
"""

from fedmq.learning.userdata.agreement import agree
from fedmq.learning.userdata.errors import DataError
from fedmq.learning.userdata.schema import Description, Schema
from fedmq.learning.userdata.source import Part, Source, open_source, read_for_prediction

__all__ = [
    "DataError",
    "Description",
    "Part",
    "Schema",
    "Source",
    "agree",
    "open_source",
    "read_for_prediction",
]
