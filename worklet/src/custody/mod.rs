//! What one host does with a run while it is the custodian.
//!
//! The driver calls [`Custody::handle`], commits if told to, performs [`Next`] and feeds the result
//! back. A crash at any point resumes from the last commit with [`Custody::recover`].

mod decide;
mod join;
mod lock;
mod travel;
mod work;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Name, Outcome, Signed, Time, limits, text::clip};

use self::lock::Holding;
use crate::{Calls, Errand, Halt, Record, Refusal, Run, Situation, Stage, World, approval::Tally, route::Stop};

pub use lock::LockRequest;
pub use travel::Travel;
pub use work::{Attempt, Failure, Job, Success, Work};

/// The part of custody that is committed beside the envelope.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Phase {
    /// The current stop is on this host.
    Working(Work),
    /// It is on another, which has not acknowledged the run.
    Sending(Travel),
    /// It waits here for people to decide.
    Asking {
        since: Time,
    },
    /// Its clones are out, or are about to be.
    Joining {
        since: Time,
        forked: bool,
    },
    /// It has ended, and these hosts have not acknowledged that: its origin and its keeper, or the host that a clone left.
    Reporting {
        since: Time,
        owed: Vec<Name>,
    },
    Released,
}

#[derive(Debug)]
pub enum Input {
    /// Time has passed, or nothing has happened yet.
    Wake,
    /// The answer to [`Next::Claim`]: false if this host has had that visit before.
    Claimed(bool),
    /// The answer to [`Next::Lock`].
    Locked(bool),
    Ended(Attempt),
    Connected,
    /// The envelope certainly was not taken: there was no connection, or the receiver said "not now".
    NotSent(String),
    /// It was sent and nothing came back.
    Unanswered(String),
    Acknowledged,
    Refused(Refusal),
}

pub enum Next {
    /// Wake at this time, or when the run is cancelled.
    Sleep(Time),
    /// Commit, in one transaction with this visit key, unless the key is there already.
    Claim(String),
    /// Commit a lease before answering.
    Lock(LockRequest),
    Run(Box<Job>),
    /// Give [`Custody::count`] the decisions when another has come, at this time, or when the run is cancelled.
    Count(Time),
    /// Take each of these clones, and commit them in one transaction with this custody.
    Fork(Vec<Run>),
    /// Wake when an entry has come back and been adopted, or at this time.
    Join(Option<Time>),
    Connect(Name),
    /// Send the envelope over the connection just made.
    Send(Name),
    /// Send the final report, or a clone's entry. The host may be this one.
    Report(Name),
    Release,
}

pub struct Turn {
    /// Whether the custody must be committed before `next` is performed.
    pub commit: bool,
    pub next: Next,
}

pub struct Custody {
    run: Run,
    phase: Phase,
    situation: Situation,
    cancelled: bool,
    /// Whether a delivery of the current envelope may have arrived.
    in_doubt: bool,
    holding: Holding,
    tally: Option<Tally>,
    dirty: bool,
}

/// How a stop ended.
struct Ending {
    outcome: Outcome,
    error: Option<String>,
    halt: Option<Halt>,
    output: Value,
    state: Option<Value>,
    signatures: Vec<Signed>,
}

impl Ending {
    fn failure(outcome: Outcome, error: impl ToString) -> Self {
        Self { outcome, error: Some(error.to_string()), ..Self::success(Value::Null) }
    }

    fn success(output: Value) -> Self {
        Self { outcome: Outcome::Ok, error: None, halt: None, output, state: None, signatures: Vec::new() }
    }

    fn not_begun(stop: &Stop, halt: Halt, why: String) -> Self {
        let outcome = if stop.undoes.is_some() { Outcome::Timeout } else { Outcome::Skipped };
        Self { halt: Some(halt), ..Self::failure(outcome, why) }
    }
}

impl Custody {
    /// Takes a run that was launched here or delivered here. Commit it, with its claim, before anything else.
    pub fn take(run: Run, world: &dyn World) -> Self {
        let mut custody = Self::new(run, Phase::Released, world);
        custody.depart(world);
        custody.dirty = false;
        custody
    }

    /// Resumes from a commit.
    pub fn recover(run: Run, phase: Phase, world: &dyn World) -> Self {
        let mut custody = Self::new(run, phase, world);
        custody.in_doubt = matches!(&custody.phase, Phase::Sending(travel) if travel.maybe_sent);
        custody.dirty = true;
        custody
    }

    fn new(run: Run, phase: Phase, world: &dyn World) -> Self {
        let stage = if matches!(phase, Phase::Working(_) | Phase::Asking { .. } | Phase::Joining { .. }) {
            Stage::Arrived
        } else {
            Stage::Leaving
        };
        let custodian = world.signer().identity.name.clone();
        let situation = Situation { stage, custodian, in_doubt: false, waiting_for: None };
        Self {
            run,
            phase,
            situation,
            cancelled: false,
            in_doubt: false,
            holding: Holding::No,
            tally: None,
            dirty: false,
        }
    }

    pub fn run(&self) -> &Run {
        &self.run
    }

    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    pub fn situation(&self) -> &Situation {
        &self.situation
    }

    /// The visit key to commit with it, if its stop is on this host.
    pub fn claim(&self) -> Option<String> {
        self.run.visit_key().filter(|_| matches!(self.phase, Phase::Working(_)))
    }

    /// Notes an operator's cancellation, which takes effect at the next turn.
    pub fn cancel(&mut self) {
        self.cancelled = true;
    }

    pub fn handle(&mut self, input: Input, world: &dyn World) -> Turn {
        let before = self.situation.clone();
        let next = match (self.run.route.stop(), self.phase.clone()) {
            (Some(stop), Phase::Working(work)) => self.work(&stop, work, input, world),
            (Some(stop), Phase::Sending(travel)) => self.send(&stop, travel, input, world),
            (Some(stop), Phase::Asking { since }) => self.ask(&stop, since, world),
            (Some(stop), Phase::Joining { since, forked }) => self.join(&stop, (since, forked), world),
            (None, Phase::Reporting { since, owed }) => self.report(since, owed, &input, world),
            _ => Next::Release,
        };
        let changed = std::mem::take(&mut self.dirty) || self.situation != before;
        Turn { commit: changed && !matches!(next, Next::Claim(_) | Next::Fork(_) | Next::Release), next }
    }

    /// Why the run may not go on with this stop, if it may not. Only the grace running out stops an undo.
    fn halt(&self, stop: &Stop, now: Time) -> Option<(Halt, String)> {
        if self.cancelled && stop.undoes.is_none() {
            Some((Halt::Cancelled, "the run was cancelled".to_owned()))
        } else if now < self.run.deadline() {
            None
        } else if stop.undoes.is_some() {
            Some((Halt::Expired, format!("the time for undoing ran out at {}", self.run.deadline())))
        } else {
            Some((Halt::Expired, format!("the run expired at {}", self.run.expires)))
        }
    }

    /// Signs the end of a stop into the trail, and sets out for the next.
    fn conclude(&mut self, stop: &Stop, work: Work, ending: Ending, world: &dyn World) -> Next {
        self.sign(stop, work, ending, world);
        self.depart(world)
    }

    fn sign(&mut self, stop: &Stop, work: Work, mut ending: Ending, world: &dyn World) {
        let undo = stop.undoes.is_some();
        let (mut logs, mut calls) = (work.logs, work.calls);
        let mut notes = work.notes;
        if self.run.branch().is_some() && ending.state.take().is_some() {
            notes.push("its changes to the state were dropped, since clones run side by side: use its output".into());
        }
        // The other clones of a wave will want as much room.
        let share = self.run.clones_out().len().max(1);
        let growth = wvm_types::to_json(&(&ending.state, &ending.output, &logs)).len();
        let too_large = self.run.envelope.size() + share * growth > limits::TRAIL_BYTES;
        let is_last = self.run.plan.steps[stop.step].next.places().all(|place| place == self.run.plan.steps.len())
            && self.run.route.pending().count() <= 1
            && ending.outcome == Outcome::Ok;
        if too_large || !undo && !is_last && self.run.trail.len() + share >= limits::VISITS {
            (ending.output, ending.state, logs) = (Value::Null, None, Vec::new());
            if undo {
                calls = Calls::default();
            } else {
                let (bytes, visits) = (limits::size(limits::TRAIL_BYTES), limits::VISITS);
                let why = format!(
                    "the trail has reached its limit of {bytes} or {visits} visits: return less from each step"
                );
                ending = Ending { halt: Some(Halt::Full), ..Ending::failure(Outcome::Failed, why) };
            }
        }
        let record = Record {
            step: self.run.name_of(stop).to_owned(),
            host: stop.host.clone(),
            outcome: if undo && ending.outcome == Outcome::Ok { Outcome::Undone } else { ending.outcome },
            output: ending.output,
            error: ending.error.map(|error| clip(&error, limits::ERROR_BYTES)),
            undo,
            errand: stop.errand,
            halt: ending.halt,
            started: work.since,
            ended: world.now(),
            attempts: work.attempts,
            calls,
            logs,
            notes,
        };
        self.run.append(record, (ending.state, ending.signatures), world);
    }

    /// Enters the phase for the run's current stop. A step that has no host fails here.
    fn depart(&mut self, world: &dyn World) -> Next {
        let (me, now) = (&world.signer().identity.name, world.now());
        (self.dirty, self.in_doubt, self.holding) = (true, false, Holding::No);
        self.situation = Situation { stage: Stage::Leaving, custodian: me.clone(), in_doubt: false, waiting_for: None };
        loop {
            match self.run.route.stop() {
                None => return self.report(now, self.owed(me), &Input::Wake, world),
                Some(Stop { errand: Some(Errand::Join), .. }) => {
                    self.phase = Phase::Joining { since: now, forked: false };
                    self.situation.stage = Stage::Arrived;
                    return Next::Sleep(now);
                }
                Some(Stop { errand: Some(Errand::Approval), .. }) => {
                    (self.phase, self.situation.stage) = (Phase::Asking { since: now }, Stage::Arrived);
                    return Next::Sleep(now);
                }
                Some(stop @ Stop { errand: Some(Errand::Guard | Errand::Branch), .. }) => {
                    let mut work = Work::since(now);
                    let ending = self.settle(&stop, &mut work, now);
                    self.sign(&stop, work, ending, world);
                }
                Some(Stop { host: Some(host), .. }) if host == *me => {
                    self.phase = Phase::Working(Work::since(now));
                    self.situation.stage = Stage::Arrived;
                    return self.run.visit_key().map_or(Next::Release, Next::Claim);
                }
                Some(stop @ Stop { host: Some(_), .. }) if let Some((halt, why)) = self.halt(&stop, now) => {
                    self.sign(&stop, Work::since(now), Ending::not_begun(&stop, halt, why), world);
                }
                Some(Stop { host: Some(host), .. }) => {
                    self.phase = Phase::Sending(Travel { since: now, maybe_sent: world.is_linked(&host) });
                    return Next::Connect(host);
                }
                Some(stop) => {
                    let why = self.run.choose(stop.step, world).err().unwrap_or_else(|| "no host matched".into());
                    let (mut work, mut ending) = (Work::since(now), Ending::failure(Outcome::Unreachable, why));
                    if self.run.route.withheld && self.run.plan.steps[stop.step].target.reads_results() {
                        ending = work.excuse(ending);
                    }
                    self.sign(&stop, work, ending, world);
                }
            }
        }
    }
}
