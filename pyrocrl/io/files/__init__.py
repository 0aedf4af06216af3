"""Data files as people save them: `read` opens any of them, and `write_csv` writes a table that is safe to open."""

from pyrocrl.io.files.reading import read
from pyrocrl.io.files.records import Data, Request
from pyrocrl.io.files.writing import write_csv

__all__ = ["Data", "Request", "read", "write_csv"]
