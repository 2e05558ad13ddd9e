"""`--trainer`: the layout that each trainer needs, what it would misread, and the lines for its config."""

from tokenmill.formats.trainers.config import config_lines
from tokenmill.formats.trainers.table import TRAINERS
