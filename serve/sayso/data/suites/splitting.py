"""Chooses the states of a suite's test part, so that a state's copies are all in one part.

It reads the table `chosen`, and makes the table `tested`. A `state` there is a seeded hash.
"""

import json
import sqlite3

from sayso.core.arguments import argument
from sayso.data.suites.suite import Notes

DEFAULT_FIT_SHARE = 0.8


def split(database: sqlite3.Connection, fit_share: float | None, notes: Notes) -> bool:
    """Follows the rows' own parts, and splits the rows that have none. Says whether any were picked.

    Of picked rows, only those drawn at random are like the rows to come, so only they are tested. A sample of the
    answers that were acted on lacks the hard ones. It can check the fit that acted, if nothing else is in the suite.
    """
    kinds = dict(database.execute("SELECT part, count(*) FROM chosen GROUP BY part").fetchall())
    tested = ("test", "acted" if kinds.keys() == {"acted"} else "random")
    database.execute("UPDATE chosen SET part = iif(part IN (?, ?), 'test', 'fit') WHERE part NOTNULL", tested)
    database.execute("CREATE TABLE tested (state PRIMARY KEY)")
    database.execute(
        "INSERT INTO tested SELECT state FROM chosen WHERE part NOTNULL GROUP BY state HAVING min(part) = 'test'"
    )
    [[moved]] = database.execute("SELECT count(*) FROM chosen WHERE part = 'test' AND state NOT IN tested")
    if moved:
        notes.warnings.append(f"Test rows moved to the fit part, which has the same state: {moved:,}.")
    if fit_share is None and kinds.keys() >= {"random", None}:
        notes.warnings.append(
            f"The {kinds[None]:,} rows that were not picked are only fitted on. If they are a random sample too, "
            f"{argument('fit_share', DEFAULT_FIT_SHARE)} lets some of them choose the threshold."
        )
    else:
        _stratify(database, DEFAULT_FIT_SHARE if fit_share is None else fit_share)
    return not kinds.keys() <= {None, "fit", "test"}


def _stratify(database: sqlite3.Connection, fit_share: float) -> None:
    """Each label gives its share of its states, and keeps at least one to be fitted on.

    Those with the lowest hashes go, so a suite that has grown tests nearly all the states that it tested before.
    """
    database.create_function("without_sets", 1, _without_sets)
    # With max, SQLite takes the other columns from the same row. So a state has the labels of its last copy.
    database.execute(
        "CREATE TABLE states AS SELECT state, labels AS whole, without_sets(labels) AS labels, max(place) "
        "FROM chosen WHERE state NOT IN (SELECT state FROM chosen WHERE part NOTNULL) GROUP BY state"
    )
    database.execute("CREATE INDEX by_labels ON states (labels, state)")
    before, fitted = 0, set[tuple[str, str]]()
    # In their own order, a later question's labels repeat in a cycle, so the same few could get every remainder.
    order = "(SELECT value FROM json_each(states.labels)), min(state)"
    for labels, count in database.execute(f"SELECT labels, count(*) FROM states GROUP BY labels ORDER BY {order}"):
        # Rounding the running total carries each label's remainder to the next.
        fit_states = round((before + count) * fit_share) - round(before * fit_share)
        before += count
        own = json.loads(labels).items()
        if fit_share and not fitted.issuperset(own):
            fit_states = max(fit_states, 1)
            fitted.update(own)
        database.execute(
            "INSERT INTO tested SELECT state FROM states WHERE labels = ? ORDER BY state LIMIT ?",
            [labels, count - fit_states],
        )
    if fit_share:
        # Each option of a set keeps a state too.
        database.execute(
            "DELETE FROM tested WHERE state IN (SELECT max(state) FROM states, json_tree(whole) "
            "WHERE typeof(key) = 'integer' GROUP BY path, atom HAVING min(state IN tested))"
        )


def _without_sets(labels: str) -> str:
    """Many sets occur only once. As groups of one, their order would choose the tested ones, and not their hashes."""
    return json.dumps({name: label for name, label in json.loads(labels).items() if isinstance(label, str)})
