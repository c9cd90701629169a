//! What one host does with a run while it is the custodian.
//!
//! The driver calls [`Custody::handle`], commits if told to, performs [`Next`] and feeds the result
//! back. A crash at any point resumes from the last commit with [`Custody::recover`].

mod amend;
mod children;
mod clock;
mod decide;
mod ending;
mod gate;
mod job;
mod join;
mod lock;
mod mailbox;
mod placement;
mod program;
mod reboot;
mod resident;
pub(crate) mod rounds;
mod travel;
mod witnessed;
mod work;

use serde::{Deserialize, Serialize};
use wvm_types::{Name, Outcome, Signed, Span, Time};

use self::{ending::Ending, lock::Holding};
use crate::{
    ControlStep, Halt, Refusal, Replayed, Run, Site, Situation, Stage, Unproven, Watch,
    route::Stop,
    topics::{self, RecordChange, TopicRecord},
    verifier::check_host,
    witness::Position,
};

pub use job::{Attempt, Failure, Job, Permit, Success, Watchdog};
pub use lock::{LockKey, LockRequest, Slots};
pub use mailbox::{Reply, receipt};
pub use placement::{Arrival, Moved, Placement};
pub use resident::{Order, Verb};
pub use rounds::Past;
pub use travel::Travel;
pub use witnessed::Confirm;
pub use work::Work;

/// In what a run waits for, this stands between its next attempt and the error of its last.
pub const AFTER_A_FAILURE: &str = ", after: ";

/// The part of custody that is committed beside the envelope.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Phase {
    /// The current stop is on this host.
    Working(Box<Work>),
    /// It is on another, which has not acknowledged the run.
    Sending(Travel),
    /// It waits here for people to decide, for hosts to say their load, for its route function, or for a majority of its
    /// keepers or witnesses.
    Asking {
        since: Time,
    },
    /// Its clones are out, or are about to be.
    Joining {
        since: Time,
        forked: bool,
        /// The hosts of the wave whose clones wait for room.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        held_back: Vec<Name>,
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
    /// The answer to [`Next::AskKeepers`]: the grants of a majority for one slot, or what the run waits for.
    Granted(Result<Vec<Signed>, String>),
    Ended(Attempt),
    /// The answer to [`Next::Survey`], from the hosts that gave one.
    Surveyed(Vec<(Name, f64)>),
    /// The answer to [`Next::AskProgram`].
    Replayed(Result<Replayed, Unproven>),
    Connected,
    /// The envelope certainly was not taken: there was no connection, or the receiver said "not now".
    NotSent(String),
    /// The same, but the receiver is there and is fetching the modules, so the time does not count against `reach`.
    Fetching(String),
    /// It was sent and nothing came back.
    Unanswered(String),
    Acknowledged,
    Refused(Refusal),
}

pub enum Next {
    /// Wake at this time, or sooner if a host is back or a topic record comes for the run.
    Sleep(Time),
    /// Unless it holds a lock, the custody may be committed and dropped meanwhile, and recovered afterwards.
    Wait(Wait),
    /// Commit, in one transaction with this visit key, unless the key is there already.
    Claim(String),
    /// Commit a lease before answering.
    Lock(LockRequest),
    /// Ask the several keepers of the run's lock for a slot, and give back whatever is short of a majority.
    AskKeepers,
    Run(Box<(Job, Watchdog)>),
    /// Take each of these, and commit them in one transaction with this custody.
    Fork(Vec<Run>),
    /// Ask these hosts for their load. One may be this host.
    Survey(Vec<Name>),
    /// Run the route function to the end of the trail, to learn what comes next.
    /// What has changed is committed with its answer, which spares a hop one
    /// commit, so commit meanwhile if the function is slow.
    AskProgram,
    /// Commit this topic record.
    Post(TopicRecord),
    /// Post the [recall](topics::recall) of the present wave here, and if they answer on these hosts.
    Recall(Vec<Name>),
    Connect(Name),
    /// Send the envelope, or all that a resident is, over the connection just made.
    Send(Name),
    /// Send the final report, or a clone's entry. The host may be this one.
    Report(Name),
    Release,
}

/// Wake at `until`, on a topic record of one of the topics, or when one of the watches is no longer false.
#[derive(Clone, Debug)]
pub struct Wait {
    pub until: Time,
    pub topics: Vec<String>,
    pub watches: Vec<Watch>,
}

impl Wait {
    fn or_until(mut self, watch: Watch) -> Self {
        self.topics.extend(watch.event_topics());
        self.watches.extend(watch.drifts().then_some(watch));
        self
    }
}

pub struct Turn {
    /// Whether the custody must be committed before `next` is performed.
    pub commit: bool,
    /// What its witnesses must have accepted by then. Call [`Custody::note_confirmed`] once a majority has.
    pub confirm: Option<Confirm>,
    pub next: Next,
}

pub struct Custody {
    run: Run,
    phase: Phase,
    situation: Situation,
    cancelled: bool,
    revoked: bool,
    /// Whether a delivery of the current envelope may have arrived.
    in_doubt: bool,
    holding: Holding,
    /// The key of a visit that was claimed here, and that an edit put off before it began.
    given_back: Option<String>,
    record_changes: Vec<RecordChange>,
    /// How far the clock has been set back while this host has had the run.
    set_back: Span,
    /// How much of it a majority of its witnesses is known to have accepted.
    confirmed: Option<Position>,
    /// Whether a replay here has borne out how another host says that the program ended.
    is_end_replayed: bool,
    /// The position of the last topic record with a clone's entry that it has read.
    joined_until: i64,
    dirty: bool,
}

impl Custody {
    /// Takes a run that was launched here or delivered here. Commit it, with its claim, before anything else.
    pub fn take(run: Run, site: &dyn Site) -> Self {
        let mut custody = Self::new(run, Phase::Released, site);
        custody.depart(site);
        custody.dirty = false;
        custody
    }

    /// Resumes from a commit.
    pub fn recover(run: Run, phase: Phase, waiting_for: Option<String>, site: &dyn Site) -> Self {
        let mut custody = Self::new(run, phase, site);
        custody.situation.waiting_for = waiting_for;
        custody.in_doubt = match &custody.phase {
            Phase::Sending(travel) => travel.maybe_sent,
            Phase::Working(work) => work.placement.is_in_doubt(),
            _ => false,
        };
        custody.dirty = true;
        custody
    }

    fn new(run: Run, phase: Phase, site: &dyn Site) -> Self {
        let stage = if matches!(phase, Phase::Working(_) | Phase::Asking { .. } | Phase::Joining { .. }) {
            Stage::Arrived
        } else {
            Stage::Leaving
        };
        let custodian = site.signer().identity.name.clone();
        let situation = Situation { stage, custodian, in_doubt: false, waiting_for: None };
        Self {
            run,
            phase,
            situation,
            cancelled: false,
            revoked: false,
            in_doubt: false,
            holding: Holding::No,
            given_back: None,
            record_changes: Vec::new(),
            set_back: Span::ZERO,
            confirmed: None,
            is_end_replayed: false,
            joined_until: 0,
            dirty: false,
        }
    }

    pub fn run(&self) -> &Run {
        &self.run
    }

    pub fn into_run(self) -> Run {
        self.run
    }

    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    pub fn situation(&self) -> &Situation {
        &self.situation
    }

    /// The visit key to commit with it, if its stop is on this host.
    pub fn claim(&self) -> Option<String> {
        self.run.visit_key().filter(|_| matches!(self.phase, Phase::Working(_)) && self.run.stays.is_none())
    }

    /// A visit key to forget in the next commit, before any claim in it.
    pub fn given_back(&self) -> Option<&String> {
        self.given_back.as_ref()
    }

    /// What the next commit is to do to the topic records. Doing it again changes nothing.
    pub fn record_changes(&self) -> &[RecordChange] {
        &self.record_changes
    }

    /// A wait until this time, or until a topic record comes for the run.
    pub fn wait(&self, until: Time) -> Wait {
        let resident = self.run.resident().or_else(|| self.run.route.called().and(self.run.due_resident()));
        let topics = self.run.cancellations().map(|(topic, _)| topic).chain(resident.map(topics::resident));
        Wait { until, topics: topics.collect(), watches: Vec::new() }
    }

    pub fn handle(&mut self, mut input: Input, site: &dyn Site) -> Turn {
        let before = self.situation.clone();
        self.revoked = site.is_revoked(&self.run);
        self.cancelled = self.cancelled
            || self.revoked
            || self.is_disowned(site)
            || self.run.cancellations().any(|(topic, key)| !site.topic_records(&topic, &key).is_empty());
        if !matches!(input, Input::Replayed(_)) {
            self.given_back = None;
            self.record_changes.clear();
        }
        let length = self.run.trail.len();
        let is_diverted = self.amend_on(&mut input, site);
        let next = match (self.run.route.stop(), self.phase.clone()) {
            _ if is_diverted => self.depart(site),
            // Witnesses are never offered an entry that a crash could still take back.
            _ if self.run.is_witnessed() && self.run.trail.len() > length && matches!(input, Input::Wake) => {
                Next::Sleep(site.now())
            }
            _ if self.has_gone(site) || self.is_recalled(site) => Next::Release,
            (Some(stop), Phase::Working(work)) => self.work(&stop, *work, input, site),
            (Some(stop), Phase::Sending(travel)) => self.send(&stop, travel, input, site),
            (Some(stop), Phase::Asking { since }) => match stop.control {
                Some(ControlStep::Survey) => self.survey(&stop, since, input, site),
                Some(ControlStep::Lock) => self.gather_grants(&stop, since, input, site),
                Some(ControlStep::Verdict) => self.check_end(&stop, since, input, site),
                Some(ControlStep::Program) => self.follow_program(&stop, since, input, site),
                _ => self.ask(&stop, since, site),
            },
            (Some(stop), Phase::Joining { since, forked, held_back }) => {
                self.join(&stop, (since, forked), held_back, site)
            }
            (None, Phase::Reporting { since, owed }) => self.report(since, owed, &input, site),
            _ => Next::Release,
        };
        let changed = std::mem::take(&mut self.dirty) || self.situation != before || !self.record_changes.is_empty();
        let commit = changed && !matches!(next, Next::Claim(_) | Next::Fork(_) | Next::AskProgram | Next::Release);
        Turn { commit, confirm: self.needs_confirming(&next), next }
    }

    /// Why the run may not go on with this stop, if it may not. Only the grace running out stops an undo.
    fn halt(&self, now: Time) -> Option<(Halt, String)> {
        if self.cancelled && !self.run.is_undoing() {
            let why = if self.revoked { "whoever launched the run was revoked" } else { "the run was cancelled" };
            Some((Halt::Cancelled, why.to_owned()))
        } else if now < self.run.deadline() {
            None
        } else if self.run.is_undoing() {
            Some((Halt::Expired, format!("the time for undoing ran out at {}", self.run.deadline())))
        } else {
            Some((Halt::Expired, format!("the run expired at {}", self.run.expires)))
        }
    }

    /// Enters the phase for the run's current stop. A step that has no host fails here.
    fn depart(&mut self, site: &dyn Site) -> Next {
        use ControlStep::{Approval, Lock, Survey, Verdict};
        let (me, now) = (&site.signer().identity.name, site.now());
        (self.dirty, self.in_doubt, self.holding) = (true, false, Holding::No);
        self.situation = Situation { stage: Stage::Leaving, custodian: me.clone(), in_doubt: false, waiting_for: None };
        loop {
            self.amend(false, site);
            match self.run.route.stop() {
                None => return self.report(now, self.owed(site), &Input::Wake, site),
                Some(Stop { control: Some(ControlStep::Join), .. }) => {
                    self.phase = Phase::Joining { since: now, forked: false, held_back: Vec::new() };
                    self.situation.stage = Stage::Arrived;
                    return Next::Sleep(now);
                }
                Some(Stop { host: None, control: Some(Approval | Survey | Lock | Verdict), .. }) => {
                    (self.phase, self.situation.stage) = (Phase::Asking { since: now }, Stage::Arrived);
                    return Next::Sleep(now);
                }
                Some(Stop { control: Some(ControlStep::Program), .. }) => {
                    self.phase = Phase::Asking { since: now };
                    self.situation.stage = Stage::Arrived;
                    return Next::AskProgram;
                }
                Some(stop @ Stop { control: Some(ControlStep::Guard | ControlStep::Branch), .. }) => {
                    let mut work = Work::since(now);
                    let ending = self.settle(&stop, &mut work, now);
                    self.sign(&stop, work, ending, site);
                }
                // Another host may have chosen this one, and there is no delivery at which to refuse.
                Some(stop)
                    if stop.host.as_ref() == Some(me)
                        && let Err(refusal) = check_host(&self.run, &stop, &site.signer().identity) =>
                {
                    self.sign(&stop, Work::since(now), Ending::failure(Outcome::Denied, refusal), site);
                }
                Some(Stop { host: Some(host), .. }) if host == *me => {
                    self.phase = Phase::Working(Box::new(Work::since(now)));
                    self.situation.stage = Stage::Arrived;
                    return self.run.visit_key().map_or(Next::Release, Next::Claim);
                }
                Some(stop @ Stop { host: Some(_), .. }) if let Some((halt, why)) = self.halt(now) => {
                    self.sign(&stop, Work::since(now), self.not_begun(halt, why), site);
                }
                Some(Stop { host: Some(host), .. }) => {
                    let addressee = site.incarnation_of(&host);
                    self.phase = Phase::Sending(Travel { since: now, maybe_sent: site.is_linked(&host), addressee });
                    return Next::Connect(host);
                }
                Some(stop) => {
                    let why = self.run.choose(stop.step, site).err().unwrap_or_else(|| "no host matched".into());
                    let (mut work, mut ending) = (Work::since(now), Ending::failure(Outcome::Unreachable, why));
                    if self.run.route.withheld && self.run.plan.steps[stop.step].target.reads_results() {
                        ending = work.excuse(ending);
                    }
                    self.sign(&stop, work, ending, site);
                }
            }
        }
    }
}
