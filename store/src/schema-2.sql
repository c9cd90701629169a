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

-- Each change that a step has begun on this host. `outcome` is that of its attempt, once that has ended.
CREATE TABLE audit (
    position INTEGER PRIMARY KEY,
    at INTEGER NOT NULL,
    stay TEXT NOT NULL,
    outcome TEXT,
    json TEXT NOT NULL
) STRICT;
CREATE INDEX audit_unended ON audit (stay) WHERE outcome IS NULL;

-- The stays that were in custody when the backup was made that this journal comes from.
CREATE TABLE restored (stay TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;

CREATE INDEX once_by_end ON once (keep_until);
