-- Version 2 of the journal.

-- The events that no schema took. `total` is the size of this row and all before it, as they first came.
CREATE TABLE dead_letters (
    position INTEGER PRIMARY KEY,
    identity TEXT NOT NULL UNIQUE,
    type TEXT NOT NULL,
    total INTEGER NOT NULL,
    json TEXT NOT NULL
) STRICT;
CREATE INDEX dead_letters_by_total ON dead_letters (total);
