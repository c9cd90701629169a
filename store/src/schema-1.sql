-- Version 1 of the journal. A released version is never edited: a later one migrates it.
-- Times are milliseconds since 1970.

-- The runs that this host must move on. A run that comes back before its last hand-over was
-- acknowledged has two rows, told apart by `leg`, the length of its trail on arrival. `branch` is the
-- host that a clone is for. `stay` is the run's id and those three, with `/` between.
CREATE TABLE custody (
    stay TEXT PRIMARY KEY,
    run TEXT NOT NULL,
    leg INTEGER NOT NULL,
    branch TEXT,
    resident TEXT,
    step TEXT,
    waiting_for TEXT,
    phase TEXT NOT NULL,
    envelope BLOB NOT NULL,
    -- JSON: what is asked of a resident without opening its envelope.
    profile TEXT
) STRICT;
CREATE INDEX custody_with_export ON custody (resident) WHERE profile ->> 'export' IS NOT NULL;
CREATE INDEX custody_by_resident ON custody (resident) WHERE resident IS NOT NULL;

-- The stays that are in no task's hands until `wake`, or until one of their topics is stirred.
CREATE TABLE parked (
    stay TEXT PRIMARY KEY,
    wake INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX parked_by_wake ON parked (wake);

CREATE TABLE waits (
    topic TEXT NOT NULL,
    stay TEXT NOT NULL,
    PRIMARY KEY (topic, stay)
) STRICT, WITHOUT ROWID;
CREATE INDEX waits_by_stay ON waits (stay);

-- Letters for runs. The worklet crate's `mail` lists the topics and keys.
CREATE TABLE mail (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    topic TEXT NOT NULL,
    key TEXT NOT NULL,
    keep_until INTEGER NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (topic, key)
) STRICT;

-- The earlier parts of long trails. An `envelope` that is a sequel follows the page of its `after`,
-- and so does a page, back to the first, which has the charter.
CREATE TABLE pages (
    run TEXT NOT NULL,
    head TEXT NOT NULL,
    page BLOB NOT NULL,
    PRIMARY KEY (run, head)
) STRICT;

-- Every run that this host knows of. `rank` orders what different hosts know of one.
CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    launched INTEGER NOT NULL,
    rank INTEGER NOT NULL,
    -- When it ended, or else the last moment at which it can be at work.
    over INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX runs_by_launch ON runs (launched, id);

CREATE TABLE news (
    run TEXT PRIMARY KEY,
    situation TEXT NOT NULL,
    envelope BLOB NOT NULL
) STRICT;

-- Things that may happen only once, with the answer that was given: a delivery, a launch, a
-- visit, the use of an invitation.
CREATE TABLE once (
    key TEXT PRIMARY KEY,
    answer BLOB NOT NULL,
    keep_until INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The runs that other hosts launched from a rule's template, counted against its bounds.
-- `at` is the launcher's word, and `arrived` this host's.
CREATE TABLE launches (
    run TEXT PRIMARY KEY,
    rule TEXT NOT NULL,
    launcher_and_key TEXT NOT NULL,
    at INTEGER NOT NULL,
    arrived INTEGER NOT NULL,
    keep_until INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX launches_by_key ON launches (rule, launcher_and_key, at);
CREATE INDEX launches_by_arrival ON launches (rule, arrived);

-- The slots of fleet-wide locks that this host has given out.
CREATE TABLE leases (
    run TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    slots INTEGER NOT NULL,
    lapses INTEGER NOT NULL
) STRICT;

CREATE TABLE members (
    name TEXT PRIMARY KEY,
    card TEXT NOT NULL,
    alive INTEGER NOT NULL
) STRICT;

CREATE TABLE gauges (
    name TEXT PRIMARY KEY,
    deployment TEXT NOT NULL
) STRICT;

-- What the parts of gauges remember. `part` is `rule/ID` or `shadow/ID`; or `probe/ID/`, `stream/ID/`
-- or `pattern/ID/` and the digest of its definition.
CREATE TABLE gauge_state (
    gauge TEXT NOT NULL,
    part TEXT NOT NULL,
    row TEXT NOT NULL,
    json BLOB NOT NULL,
    PRIMARY KEY (gauge, part, row)
) STRICT, WITHOUT ROWID;

CREATE TABLE events (
    position INTEGER PRIMARY KEY,
    identity TEXT NOT NULL UNIQUE,
    type TEXT NOT NULL,
    arrived INTEGER NOT NULL,
    json TEXT NOT NULL
) STRICT;
CREATE INDEX events_by_type ON events (type);
CREATE INDEX events_by_arrival ON events (arrived);

-- Lists of events for other hosts. A position starts from the time in microseconds and never goes
-- back, so a receiver tells a repeat by it even after this journal has been made anew.
CREATE TABLE outbox (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    host TEXT NOT NULL,
    count INTEGER NOT NULL,
    json TEXT NOT NULL
) STRICT;
CREATE INDEX outbox_by_host ON outbox (host, position);

-- The last position of each host's outbox that this one has taken.
CREATE TABLE inbox (
    host TEXT PRIMARY KEY,
    position INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The latest signed binding for each signer, author and name.
CREATE TABLE bindings (
    key TEXT PRIMARY KEY,
    signed TEXT NOT NULL
) STRICT;

-- `position` orders the changes to a store on this host, and starts from the time in microseconds. Of two
-- writes on different hosts, the greater `stamp` and `writer` stands. Without `json` it was deleted.
CREATE TABLE tuples (
    store TEXT NOT NULL,
    key TEXT NOT NULL,
    position INTEGER NOT NULL,
    stamp INTEGER NOT NULL,
    writer TEXT NOT NULL,
    expires INTEGER,
    json TEXT,
    UNIQUE (store, key)
) STRICT;
CREATE INDEX tuples_by_position ON tuples (store, position);
CREATE INDEX tuples_by_expiry ON tuples (expires) WHERE expires IS NOT NULL;

-- A mirror also has how far it has taken its owner's changes and given its own, and when it last did.
CREATE TABLE stores (
    name TEXT PRIMARY KEY,
    position INTEGER NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL DEFAULT 0,
    is_mirrored INTEGER NOT NULL DEFAULT 0,
    owner TEXT,
    taken INTEGER NOT NULL DEFAULT 0,
    given INTEGER NOT NULL DEFAULT 0,
    reconciled INTEGER
) STRICT, WITHOUT ROWID;

CREATE TRIGGER tuple_added AFTER INSERT ON tuples BEGIN
    UPDATE stores SET bytes = bytes + 64 + octet_length(new.key) + coalesce(octet_length(new.json), 0) WHERE name = new.store;
END;
CREATE TRIGGER tuple_removed AFTER DELETE ON tuples BEGIN
    UPDATE stores SET bytes = bytes - 64 - octet_length(old.key) - coalesce(octet_length(old.json), 0) WHERE name = old.store;
END;
CREATE TRIGGER tuple_emptied AFTER UPDATE OF json ON tuples BEGIN
    UPDATE stores SET bytes = bytes - coalesce(octet_length(old.json), 0) WHERE name = old.store;
END;
