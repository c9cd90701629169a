-- Version 3 of the journal. The code calls a `stay` a custody key, `mail` topic records, and `news` run updates.

-- `checksums.rs` says what each covers. A row of an earlier version has none.
ALTER TABLE custody ADD COLUMN checksum INTEGER;
ALTER TABLE news ADD COLUMN checksum INTEGER;
ALTER TABLE pages ADD COLUMN checksum INTEGER;
ALTER TABLE leases ADD COLUMN checksum INTEGER;
ALTER TABLE mail ADD COLUMN checksum INTEGER;
ALTER TABLE members ADD COLUMN checksum INTEGER;
ALTER TABLE gauges ADD COLUMN checksum INTEGER;
ALTER TABLE gauge_state ADD COLUMN checksum INTEGER;
ALTER TABLE events ADD COLUMN checksum INTEGER;
ALTER TABLE outbox ADD COLUMN checksum INTEGER;
ALTER TABLE bindings ADD COLUMN checksum INTEGER;
ALTER TABLE tuples ADD COLUMN checksum INTEGER;
ALTER TABLE dead_letters ADD COLUMN checksum INTEGER;
ALTER TABLE audit ADD COLUMN checksum INTEGER;

-- The value of `journal.clock_steps` when the times in `phase` were right, and how far the clock had been set back
-- during the custody.
ALTER TABLE custody ADD COLUMN clock_steps INTEGER NOT NULL DEFAULT 0;
ALTER TABLE custody ADD COLUMN set_back INTEGER NOT NULL DEFAULT 0;

-- The host that launched a run, for as long as this host has not seen the run end. A row of an earlier version has none until
-- it is next written.
ALTER TABLE runs ADD COLUMN unended_origin TEXT;
CREATE INDEX unended_runs ON runs (unended_origin, over) WHERE unended_origin IS NOT NULL;

-- How a run ended and the hosts that it had a step on, for lists. `hosts` has a comma on each side of each name. A run that
-- has not ended has neither, nor has a row of an earlier version.
ALTER TABLE runs ADD COLUMN status TEXT;
ALTER TABLE runs ADD COLUMN hosts TEXT;

-- The one row about the journal itself. `id` is the host's incarnation.
-- `clock_steps` is the sum of the steps of this host's clock, in milliseconds.
CREATE TABLE journal (
    id INTEGER NOT NULL,
    commits INTEGER NOT NULL,
    clock_steps INTEGER NOT NULL
) STRICT;
INSERT INTO journal VALUES (random(), 0, 0);

-- What the journal has lost. A row that was set aside has its table in `source`, and its columns in `content`, in
-- hexadecimal with commas between them.
CREATE TABLE losses (
    position INTEGER PRIMARY KEY,
    at INTEGER NOT NULL,
    source TEXT NOT NULL,
    run TEXT,
    reason TEXT NOT NULL,
    content TEXT
) STRICT;
CREATE INDEX losses_by_run ON losses (run) WHERE run IS NOT NULL;

-- Every host's parts of each incident, as `json`. The other columns are worked out from that, for lists. `hosts` has a comma
-- on each side of each name. `repair_ms` is there if the incident was repaired with no person's help.
CREATE TABLE incidents (
    id TEXT PRIMARY KEY,
    subject TEXT NOT NULL,
    opened INTEGER NOT NULL,
    closed INTEGER,
    needs_person INTEGER NOT NULL,
    repair_ms INTEGER,
    due INTEGER,
    hosts TEXT NOT NULL,
    checksum INTEGER,
    json TEXT NOT NULL
) STRICT;
CREATE INDEX incidents_by_time ON incidents (opened, id, closed, needs_person, repair_ms, hosts);
CREATE INDEX open_incidents ON incidents (subject) WHERE closed IS NULL;
CREATE INDEX closed_incidents ON incidents (closed) WHERE closed IS NOT NULL;
CREATE INDEX due_incidents ON incidents (due) WHERE due IS NOT NULL;

-- The entries of other hosts' audit logs. `author` is a host's name and incarnation, and `position` is the entry's there.
CREATE TABLE audit_copies (
    author TEXT NOT NULL,
    position INTEGER NOT NULL,
    at INTEGER NOT NULL,
    outcome TEXT,
    json TEXT NOT NULL,
    checksum INTEGER,
    UNIQUE (author, position)
) STRICT;
CREATE INDEX audit_copies_by_time ON audit_copies (at);
CREATE INDEX audit_copies_unended ON audit_copies (author) WHERE outcome IS NULL;
