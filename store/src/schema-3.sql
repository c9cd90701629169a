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
