//! Every fixed limit, by name. `docs/limits.md` lists them for users.

use serde_json::Value;

use crate::{Rate, Span};

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

// Files that people write.
pub const FILE_BYTES: usize = MIB;
pub const REPLAY_BYTES: usize = 256 * MIB;
pub const NAME_BYTES: usize = 63;
pub const LABELS: usize = 32;
pub const CAPABILITY_BYTES: usize = KIB;
pub const EXPRESSION_BYTES: usize = 2 * KIB;
pub const EXPRESSION_DEPTH: u16 = 32;
/// What the parser may make before it expands a macro.
pub const EXPRESSION_NODES: usize = 500;
pub const STEPS: usize = 2000;
pub const ATTEMPTS: u32 = 1000;
pub const LIST_ITEMS: usize = 256;
pub const PRIORITY: i8 = 100;
pub const GAUGE_PARTS: usize = 1000;
pub const LONGEST_SPAN: Span = Span::days(3660);

// A run.
pub const CHARTER_BYTES: usize = 2 * MIB;
pub const PARAMS_BYTES: usize = 256 * KIB;
pub const DECISION_BYTES: usize = 16 * KIB;
pub const QUORUM: usize = 32;
pub const STATE_BYTES: usize = MIB;
pub const OUTPUT_BYTES: usize = MIB;
pub const JSON_DEPTH: usize = 48;
pub const ERROR_BYTES: usize = 2 * KIB;
pub const VISITS: usize = 4096;
/// The most that a charter's `max_edits` can be, and how many refused ones a trail records.
pub const EDITS: usize = 256;
pub const EDITS_REFUSED: usize = 16;
/// Those that a host keeps for one run.
pub const AMENDMENTS: usize = EDITS + EDITS_REFUSED;
pub const CHILDREN: usize = 64;
pub const GENERATIONS: usize = 4;
/// The manifests of a worklet's children, and of theirs.
pub const BUNDLED: usize = 256;
/// The hosts that are asked for their load.
pub const SURVEYED: usize = 16;
pub const INTERESTS: usize = 16;
/// The hosts that a step visits at once. More than this go in batches.
pub const CLONES: usize = 256;
/// The envelopes of the clones that a run has out at once.
pub const CLONES_BYTES: usize = 128 * MIB;
/// A run that grows past this stops and undoes. The rest of the envelope is room for that.
pub const TRAIL_BYTES: usize = 8 * MIB;
pub const ENVELOPE_BYTES: usize = 24 * MIB;
pub const WITNESSES: usize = 9;
pub const KEEPERS: usize = 9;
/// The slots of a lock with several keepers, which a run tries one by one.
pub const NUMBERED_SLOTS: u32 = 256;
/// How often witnesses take one run over.
pub const TAKEOVERS: usize = 500;
pub const SHORTEST_TAKEOVER_AFTER: Span = Span::seconds(1);
/// How long a host may take to go down, and how long to come back, unless its step says.
pub const REBOOT: Span = Span::minutes(10);
pub const CLOCK_SKEW: Span = Span::minutes(5);
/// How often an attempt that may be repeated is started again after the daemon died in it.
pub const RESUMES: u32 = 3;
/// How many missed rounds in a row `missed = "all"` makes up for.
pub const ROUNDS_MADE_UP: u32 = 1000;

// The route function of a program. Every host must give it the same fuel and memory, so neither is a setting.
/// About one unit for each WebAssembly instruction, over the whole run.
pub const ROUTE_FUEL: u64 = 2_000_000_000;
/// Versions of the engine count fuel differently, so a host that only checks a route allows this much.
pub const ROUTE_FUEL_TO_CHECK: u64 = 4 * ROUTE_FUEL;
pub const ROUTE_MEMORY_BYTES: usize = 64 * MIB;
/// Its calls of the host burn no fuel. Each counts against this instead, by its bytes and by [`ROUTE_CALL_BYTES`] more.
pub const ROUTE_HOST_BYTES: usize = 256 * MIB;
pub const ROUTE_CALL_BYTES: usize = 256;
/// The patterns of all the answers that its approvals ask for.
pub const ROUTE_PATTERNS: usize = 64;
/// The route functions that compute at once on a host, and those that it keeps suspended.
pub const ROUTES_RUNNING: usize = 16;
pub const ROUTES_SUSPENDED: usize = 32;

// One attempt of a junction.
/// The most that a host's `limits.module_size` can be.
pub const MODULE_BYTES: usize = 64 * MIB;
pub const SCRIPT_BYTES: usize = 128 * KIB;
/// The WASI streams and timers that an instance holds at once.
pub const WASI_HANDLES: usize = 10_000;
pub const TABLE_ELEMENTS: usize = 100_000;
pub const LOG_BYTES: usize = 16 * KIB;
pub const CALLS: usize = 10_000;
pub const CALLS_RECORDED: usize = 64;
pub const CALL_BYTES: usize = 2 * MIB;
pub const EVENTS_EMITTED: usize = 100;

// Adapters.
pub const FILE_READ_BYTES: usize = 512 * KIB;
pub const DIRECTORY_ENTRIES: usize = 5000;
pub const LINES: usize = 1000;
/// The lines that a probe's own call takes at once. They share one commit, which writes each window that they have changed.
pub const PROBE_LINES: usize = 5000;
/// A line or a record of a log. The rest of an event is room for its attributes.
pub const LINE_BYTES: usize = EVENT_BYTES - KIB;
pub const SECRET_BYTES: usize = 8 * KIB;
pub const CAPTURE_BYTES: usize = 64 * KIB;
pub const SCRAPE_BYTES: usize = 16 * MIB;
pub const HASHED_BYTES: usize = 16 * MIB;
/// The files that one pattern may match, and the rotated files that one cursor goes on following.
pub const FOLLOWED_FILES: usize = 2000;
pub const ROTATED_FILES: usize = 1000;
/// The entries of folders that one call of `files.follow` looks through.
pub const SCANNED_ENTRIES: usize = 200_000;
/// The logs that a host keeps open between calls, so that it can finish one that is deleted.
pub const OPEN_LOGS: usize = 2048;
/// How long a call waits for a job of systemd, which applies the unit's own timeouts.
pub const SYSTEMD_JOB: Span = Span::minutes(60);
pub const PROCESSES: usize = 1000;

// A host.
pub const RUNS_HELD: usize = 10_000;
/// The runs and residents that one host watches as a witness.
pub const RUNS_WITNESSED: usize = 20_000;
pub const RUNS_PARKED: usize = 1_000_000;
pub const BYTES_HELD: usize = 512 * MIB;
pub const JUNCTIONS_RUNNING: usize = 128;
/// Instances beyond those of steps, so that busy steps do not blind the probes.
pub const JUNCTIONS_SPARE: usize = 32;
/// How many modules are compiled at once, and the memory that each compiler may take.
pub const COMPILERS: usize = 3;
pub const COMPILER_BYTES: usize = 1024 * MIB;
/// The room that a journal keeps for when the disk is full.
pub const RESERVE_BYTES: usize = 8 * MIB;
/// How many runs of one worklet rules may bring to a host whose disk is full.
pub const RULE_RUNS_ON_A_FULL_DISK: Rate = Rate { count: 10, per: Span::minutes(1) };
/// The same for a worklet without a `priority`, once only the part of the reserve that is kept for cleaning is left.
pub const RULE_RUNS_ON_THE_LAST_RESERVE: Rate = Rate { count: 1, per: Span::minutes(60) };
pub const CONNECTIONS: usize = 4096;
/// The connections to other hosts that are kept open.
pub const LINKS: usize = 1024;
pub const REQUESTS: usize = 2048;
/// The bodies of the requests of one kind: those of operators, those of hosts, or urgent ones.
pub const BUFFER_BYTES: usize = 128 * MIB;
pub const JOURNAL_QUEUE: usize = 4096;
pub const MEMBERS: usize = 20_000;
/// Revocations and freezes.
pub const DIRECTIVES: usize = 10_000;
pub const PAGE: usize = 1000;
pub const PAGE_BYTES: usize = 16 * MIB;

// Names, messages and tuples.
pub const PATH_BYTES: usize = KIB;
pub const PATH_LEVELS: usize = 16;
pub const ALIAS_TARGETS: usize = 32;
pub const ALIAS_DEPTH: usize = 16;
/// The places that one lookup may come to.
pub const LOOKUP_STEPS: usize = 1_000_000;
/// The cancellations, resolutions and amendments that hosts pass on to those that missed them.
pub const BROADCASTS: u32 = 10_000;
/// The runs on other hosts that one host looks for when a member goes down or starts again.
pub const RUNS_LOOKED_FOR: u32 = 1000;
/// Those of the fleet, and of one signer.
pub const BINDINGS: usize = 200_000;
pub const BINDINGS_SIGNED: usize = 20_000;
pub const MAILBOX: usize = 1000;
pub const MAILBOX_BYTES: usize = 8 * MIB;
pub const MESSAGE_WAIT: Span = Span::minutes(5);
/// How long after a message was handled a repeat of it is recognised.
pub const RECEIPT_KEPT: Span = Span::minutes(10);
pub const RECIPIENTS: usize = 1000;
pub const TUPLE_BYTES: usize = 64 * KIB;
pub const OWN_TUPLE_BYTES: usize = 16 * MIB;
pub const STORE_BYTES: usize = 256 * MIB;
pub const SNAPSHOT_BYTES: usize = 48 * MIB;
/// Each is an entry in the trail of the resident's run.
pub const MOVES: u32 = 4000;

// Gauges and events.
pub const GAUGES: usize = 1000;
pub const DEPLOYMENT_BYTES: usize = 8 * MIB;
pub const EVENT_BYTES: usize = 64 * KIB;
pub const INGEST_BYTES: usize = 8 * MIB;
pub const INGEST_EVENTS: usize = 20_000;
pub const INGEST_REQUESTS: usize = 64;
/// Of all bodies that are on their way in, or being read.
pub const INGEST_BUFFER_BYTES: usize = 64 * MIB;
pub const EVENTS_KEPT: usize = 100_000;
pub const SAMPLES_KEPT: usize = 100;
pub const SAMPLE_BYTES_KEPT: usize = 256 * KIB;
pub const PROBE_EVENTS: usize = 10_000;
/// Those of one rule or operator.
pub const KEYS: usize = 100_000;
pub const KEYS_BYTES: usize = 128 * MIB;
pub const KEY_QUEUE: usize = 256;
pub const PANES: i64 = 600;
pub const AGGREGATES: usize = 32;
pub const BURST: usize = 1000;
/// The steps of a sequence, and the events that a run cites.
pub const CAUSES: usize = 16;
pub const GRAPH_DEPTH: usize = 64;
pub const GRAPH_WAYS: usize = 1000;
/// The events that wait for one operator, and for one subscriber.
pub const QUEUE_BYTES: usize = 16 * MIB;
pub const SUBSCRIBER_BYTES: usize = 4 * MIB;
pub const OUTBOX_BYTES: usize = 64 * MIB;
pub const SUBSCRIBERS: usize = 64;
pub const SWITCHES: usize = 2000;
pub const LONGEST_SILENCE: Span = Span::days(30);
pub const OPERATOR_TIMEOUT: Span = Span::seconds(10);
pub const KEY_BYTES: usize = 256;
pub const KEY_EPISODES: usize = 64;
/// The records of rules' keys that hosts keep for each other: how many, and the size of one.
pub const HOST_RECORDS: u32 = 20_000;
pub const HOST_RECORD_BYTES: usize = 64 * KIB;
/// What one host keeps in its part of an incident: entries of the timeline, and runs.
pub const INCIDENT_ENTRIES: usize = 40;
pub const INCIDENT_RUNS: usize = 20;
/// The hosts that an incident names, and the hosts that have a part in it.
pub const INCIDENT_HOSTS: usize = 32;
pub const INCIDENT_TEXT_BYTES: usize = 320;
pub const INCIDENT_SAMPLE_BYTES: usize = KIB;
/// How many keys of one rule get an incident of their own on one host within [`STORM_WINDOW`].
pub const RULE_INCIDENTS: usize = 500;
/// How many incidents of one group are announced one by one within that time.
pub const STORM_NOTICES: usize = 5;
pub const STORM_WINDOW: Span = Span::minutes(10);
/// The arguments of one change in the audit log.
pub const AUDIT_ARGUMENTS_BYTES: usize = 4 * KIB;
/// The rows that a hub copies to the hosts that would take its place.
pub const HUB_COPY_BYTES: usize = 16 * MIB;
pub const RATE_COUNT: u32 = 1_000_000;
pub const SHORTEST_PERIOD: Span = Span::millis(50);

// Schemas and the events that name them.
pub const SCHEMAS: usize = 1000;
pub const BUNDLE_BYTES: usize = 4 * MIB;
pub const BUNDLE_FILES: usize = 128;
pub const BUNDLES_COMPILED: usize = 256;
pub const SCHEMA_STATES: usize = 200_000;
pub const SCHEMA_DEPTH: u32 = 64;
pub const XML_DEPTH: u32 = 40;
pub const EVENT_PARTS: usize = 1000;
pub const EVENT_BUNDLES: usize = 32;
pub const TABLE_BYTES: usize = 64 * KIB;
/// For one part: steps, nodes and eight bytes of text count one each.
pub const XSLT_WORK: usize = 4_000_000;
pub const XSLT_DEPTH: usize = 400;
pub const PROCESSOR_TIMEOUT: Span = Span::seconds(1);
/// The events that wait to be validated.
pub const UNREAD_BYTES: usize = 32 * MIB;
/// What a dead letter keeps of a line that cannot be read.
pub const EXCERPT_BYTES: usize = 8 * KIB;
pub const DEAD_LETTERS: usize = 10_000;
pub const DEAD_LETTER_BYTES: usize = 64 * MIB;
/// Those of one artifact in an OCI registry.
pub const ARTIFACT_FILES: usize = 1024;
pub const ARTIFACT_BYTES: usize = 128 * MIB;

/// Refuses `what` if it is larger than `limit` bytes.
pub fn check_size(what: &str, bytes: usize, limit: usize) -> Result<(), String> {
    if bytes > limit {
        return Err(format!("{what} is {bytes} bytes, over the limit of {}", size(limit)));
    }
    Ok(())
}

/// No fewer bytes than its JSON has, unless it is nested deeper than `room`. It is much quicker than writing that.
pub(crate) fn most_bytes(value: &Value, room: usize) -> Option<usize> {
    let quoted = |text: &str| 6 * text.len() + 4;
    match value {
        Value::Array(_) | Value::Object(_) if room == 0 => None,
        Value::Array(items) => items.iter().try_fold(3, |sum, item| Some(sum + most_bytes(item, room - 1)?)),
        Value::Object(fields) => {
            fields.iter().try_fold(3, |sum, (key, field)| Some(sum + quoted(key) + most_bytes(field, room - 1)?))
        }
        Value::String(text) => Some(quoted(text)),
        _ => Some(32),
    }
}

/// Refuses JSON that is too large, or so deep that a document around it could not be read back.
pub fn check_json(what: &str, value: &Value, limit: usize) -> Result<(), String> {
    match most_bytes(value, JSON_DEPTH) {
        None => Err(format!("{what} is nested deeper than the limit of {JSON_DEPTH} levels")),
        Some(bytes) if bytes <= limit => Ok(()),
        Some(_) => check_size(what, crate::to_json(value).len(), limit),
    }
}

/// A limit in the unit it was stated in.
pub fn size(bytes: usize) -> String {
    match bytes {
        _ if bytes.is_multiple_of(MIB) => format!("{} MiB", bytes / MIB),
        _ if bytes.is_multiple_of(KIB) => format!("{} KiB", bytes / KIB),
        _ => format!("{bytes} bytes"),
    }
}

/// The files in a host's `wvm.d`.
pub const FRAGMENTS: usize = 256;
/// Tokens for many hosts: how many one host keeps, and how often one can be used.
pub const TOKENS: usize = 1000;
pub const TOKEN_USES: u32 = 10_000;
/// Policies: the signatures of all of them, the size of one, and how many of its versions a signer stands by.
pub const POLICY_SIGNATURES: usize = 1000;
pub const POLICY_BYTES: usize = 64 * KIB;
pub const POLICY_VERSIONS: usize = 8;
/// Folders that are applied: how many a fleet has, the TOML files in one, and how deep those may lie.
pub const FOLDERS: usize = 256;
pub const FOLDER_FILES: usize = 5000;
pub const FOLDER_DEPTH: usize = 12;
/// The capabilities that one question about grants may name.
pub const NEEDS_ASKED: usize = 4096;
/// Relays: how many a host that dials out uses, how many such hosts one serves, and the tunnels to each and in all.
pub const RELAYS: usize = 2;
pub const RELAYED_HOSTS: usize = 1000;
pub const TUNNELS_TO_A_HOST: usize = 256;
pub const TUNNELS: usize = 2048;
