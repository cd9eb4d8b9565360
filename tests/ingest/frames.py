"""What was read, as a DataFrame of text and numbers."""

import pandas as pd

from gpan.ingest import events
from gpan.ingest.ids import Ids
from gpan.ingest.table import as_text


class Read:
    def __init__(self, found):
        self.rows, self.dropped, self.notes = found.rows, found.dropped, found.notes
        self.table = pd.DataFrame(
            {
                role: as_text(c.values).take(c.codes).to_pylist() if isinstance(c, Ids) else c
                for role, c in found.columns.items()
                if role not in found.extra_roles
            }
        )


def read_events(*arguments, **options):
    return Read(events.read_events(*arguments, **options))
