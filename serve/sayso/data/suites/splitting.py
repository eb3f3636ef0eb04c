"""Chooses the states of a suite's test part, so that a state's copies are all in one part.

Each function reads the table `chosen`, and makes the table `tested`. A `state` there is a seeded hash.
"""

import json
import sqlite3

DEFAULT_FIT_SHARE = 0.8
_TESTED = "CREATE TABLE tested (state PRIMARY KEY)"


def stratify(database: sqlite3.Connection, fit_share: float) -> None:
    """Each label gives its share of its states, and keeps at least one to be fitted on.

    Those with the lowest hashes go, so a suite that has grown tests nearly all the states that it tested before.
    """
    database.execute(_TESTED)
    # With max, SQLite takes the other columns from the same row. So a state has the labels of its last copy.
    database.execute("CREATE TABLE states AS SELECT state, labels, max(place) FROM chosen GROUP BY state")
    database.execute("CREATE INDEX by_labels ON states (labels, state)")
    before, fitted = 0, set[tuple[str, str]]()
    for labels, count in database.execute("SELECT labels, count(*) FROM states GROUP BY labels ORDER BY labels"):
        # Rounding the running total carries each label's remainder to the next.
        fit_states = round((before + count) * fit_share) - round(before * fit_share)
        before, own = before + count, json.loads(labels).items()
        if fit_share and not fitted.issuperset(own):
            fit_states = max(fit_states, 1)
            fitted.update(own)
        database.execute(
            "INSERT INTO tested SELECT state FROM states WHERE labels = ? ORDER BY state LIMIT ?",
            [labels, count - fit_states],
        )


def follow_column(database: sqlite3.Connection) -> int:
    """Tests the states that the user's column has only in the test part. Returns how many test rows that leaves out."""
    database.execute(_TESTED)
    database.execute("INSERT INTO tested SELECT state FROM chosen GROUP BY state HAVING min(part) = 'test'")
    [[moved]] = database.execute("SELECT count(*) FROM chosen WHERE part = 'test' AND state NOT IN tested")
    return int(moved)
