"""On-disk layouts: one module a format, with its writer, its reader and how to recognise it."""

from tokenmill.formats.detect import StoredDataset, choose_split, find_dataset
from tokenmill.formats.open import open_split
from tokenmill.formats.table import FORMATS, format_of
