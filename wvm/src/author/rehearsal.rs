//! Runs a worklet through real custody and the real sandbox, on a [`TestEnv`] whose clock jumps.

use anyhow::{Context as _, Result, bail};
use serde_json::Value;
use wvm_fleet::Enrolment;
use wvm_sandbox::Sandbox;
use wvm_types::{Digest, Name, Span, Time, to_json};
use wvm_worklet::{
    Decision, Mandate, Report, Run, Site as _, VerifiedResident, World as _,
    custody::{Custody, Input, Next, Phase, Wait},
    topics::{self, RecordChange, TopicRecord},
    wire::{Parcel, Snapshot},
};

use super::{Worklet, env::TestEnv, script::Script};

/// Enough for several days of a condition that is looked at every second.
const TURNS: u32 = 1_000_000;

pub struct Rehearsal {
    pub report: Report,
    pub events: Vec<Value>,
    /// Calls that had no answer, and answers that had no call.
    pub surprises: Vec<String>,
}

/// The run, or a copy of it, on one host.
struct Task {
    host: Name,
    custody: Custody,
    input: Input,
    due: Time,
    /// Whether a topic record makes it due at once.
    is_waiting: bool,
}

struct TestFleet<'a> {
    env: TestEnv<'a>,
    tasks: Vec<Task>,
    worklet: &'a Worklet,
    sandbox: &'a Sandbox,
}

pub async fn rehearse(worklet: &Worklet, script: &Script, sandbox: &Sandbox) -> Result<Rehearsal> {
    let mut fleet = TestFleet { env: TestEnv::new(script)?, tasks: Vec::new(), worklet, sandbox };
    let (id, origin) = (Digest::of(b"test").into(), fleet.env.here.clone());
    let author = fleet.env.enrol(&Enrolment::operator("test".parse().map_err(anyhow::Error::msg)?, []))?;
    let charter = author.sign(&worklet.charter(
        script.params.clone(),
        fleet.env.now,
        Mandate::Once { id, origin, dry_run: false },
    ));
    fleet.take(fleet.env.verifier().launch(charter, None, &fleet.env)?);
    for _ in 0..TURNS {
        let first = fleet.tasks.iter().enumerate().min_by_key(|(_, task)| task.due).map(|(index, _)| index);
        let task = fleet.tasks.remove(first.context("the run was lost")?);
        if let Some(ended) = fleet.play(task).await?.filter(|it| it.run().id == id && it.run().verdict().is_some()) {
            let (events, surprises) = fleet.env.finish();
            return Ok(Rehearsal { report: ended.run().report(ended.situation()), events, surprises });
        }
    }
    bail!("the run is still waiting after {TURNS} turns: give the step a `wait`, or the worklet a shorter `expires`")
}

impl TestFleet<'_> {
    fn take(&mut self, run: Run) {
        let (host, custody) = (self.env.here.clone(), Custody::take(run, &self.env));
        self.tasks.push(Task { host, custody, input: Input::Wake, due: self.env.now, is_waiting: false });
    }

    /// Says whether the topic record is new.
    fn post(&mut self, host: &Name, topic_record: TopicRecord) -> bool {
        let is_new = self.env.post(host, topic_record);
        if is_new {
            self.rouse(host);
        }
        is_new
    }

    fn rouse(&mut self, host: &Name) {
        for task in self.tasks.iter_mut().filter(|task| task.is_waiting && task.host == *host) {
            task.due = task.due.min(self.env.now);
        }
    }

    fn send_resident(&mut self, custody: &Custody, to: Name) -> Result<Input> {
        let (run, sender) = (custody.run(), self.env.signer().identity.clone());
        let (id, work) = run.resident().zip(custody.phase().work()).context("it is no resident")?;
        let topic_records =
            topics::MOVING_PREFIXES.iter().flat_map(|prefix| self.env.topic_records(&topics::resident(id), prefix));
        let topic_records = topic_records.map(|(key, body)| (key, i64::MAX, body.into())).collect();
        let snapshot = Snapshot {
            envelope: run.envelope().clone(),
            branch: run.branch().cloned(),
            id,
            work: to_json(work).into(),
            topic_records,
        };
        self.env.here = to.clone();
        Ok(match self.env.verifier().admit_resident(snapshot, &sender, &self.env) {
            Ok(VerifiedResident { run, work, topic_records }) => {
                topic_records.into_iter().for_each(|topic_record| self.env.perform(RecordChange::Put(topic_record)));
                let custody = Custody::recover(run, Phase::Working(Box::new(work)), None, &self.env);
                // The one that left must first hear that it has been taken.
                let due = self.env.now + Span::millis(1);
                (
                    Input::Acknowledged,
                    self.tasks.push(Task { host: to, custody, input: Input::Wake, due, is_waiting: false }),
                )
                    .0
            }
            Err(refusal) => Input::Refused(refusal),
        })
    }

    /// One turn. Gives the custody if it has been released.
    async fn play(&mut self, Task { host, mut custody, input, due, .. }: Task) -> Result<Option<Custody>> {
        (self.env.here, self.env.now) = (host.clone(), due);
        let (next, run, mut until) = (custody.handle(input, &self.env).next, custody.run(), None);
        for change in custody.record_changes() {
            self.env.perform(change.clone());
            self.rouse(&host);
        }
        let topic_record =
            |key: String, body: Vec<u8>| TopicRecord { topic: topics::run(run.id), key, body, keep_until: due };
        let input = match next {
            Next::Sleep(time) => {
                until = Some(time);
                Input::Wake
            }
            Next::Wait(wait) => {
                let decisions = self.decisions(run)?.into_iter();
                let new =
                    decisions.filter(|(key, body)| self.post(&host, topic_record(key.clone(), body.clone()))).count();
                until = Some(if new > 0 { due } else { self.end_of(&wait) });
                Input::Wake
            }
            Next::Claim(_) => Input::Claimed(true),
            Next::Survey(hosts) => {
                Input::Surveyed(hosts.into_iter().filter(|it| self.env.is_up(it)).map(|it| (it, 0.0)).collect())
            }
            Next::Lock(_) => Input::Locked(true),
            Next::Run(job) => Input::Ended(self.env.run(*job, self.worklet, self.sandbox).await),
            Next::Fork(copies) => {
                for copy in copies {
                    self.take(copy);
                }
                Input::Wake
            }
            Next::Post(topic_record) => {
                self.post(&host, topic_record);
                Input::Wake
            }
            Next::Recall(hosts) => {
                for other in hosts.iter().chain([&host]) {
                    self.post(other, topic_record(topics::recall(run.fork_point(), &host), Vec::new()));
                }
                Input::Wake
            }
            Next::Connect(other) if self.env.is_up(&other) => Input::Connected,
            Next::Connect(_) => Input::NotSent("it is down, or not under [hosts]".into()),
            Next::Send(other) if run.resident().is_some() => self.send_resident(&custody, other)?,
            Next::Send(other) => {
                self.env.here = other;
                match self.env.verifier().admit(Parcel::Whole(run.envelope().clone()), &host, &self.env) {
                    Ok(run) => {
                        self.take(run);
                        Input::Acknowledged
                    }
                    Err(refusal) => Input::Refused(refusal),
                }
            }
            Next::Report(other) => {
                if let Some((_, topic_record)) = run.result_for_parent().filter(|(home, _)| **home == other) {
                    self.post(&other, topic_record);
                }
                Input::Acknowledged
            }
            Next::Release => return Ok(Some(custody)),
        };
        let due = until.unwrap_or_default().max(self.env.now);
        self.tasks.push(Task { host, custody, input, due, is_waiting: until.is_some() });
        Ok(None)
    }

    /// The first moment at which a wait may be over without a topic record.
    fn end_of(&self, wait: &Wait) -> Time {
        let tick = (!wait.watches.is_empty()).then(|| self.env.now + Span::seconds(1));
        tick.into_iter().chain(self.env.next_event()).fold(wait.until, Time::min)
    }

    /// The scripted reply, from as many people as it takes, as the keys and bodies of topic records.
    fn decisions(&self, run: &Run) -> Result<Vec<(String, Vec<u8>)>> {
        let reply = run.due_step().and_then(|step| self.env.script.approval.get(step));
        let Some((asked, reply)) = run.awaited_approval().zip(reply) else { return Ok(Vec::new()) };
        let (input, reason, at) = (reply.input.clone(), reply.denies.clone(), self.env.now);
        let decision = Decision { run: run.id, point: run.point(), approve: reason.is_none(), input, reason, at };
        let sign = |number: usize| {
            let name: Name = format!("person-{number}").parse().map_err(anyhow::Error::msg)?;
            let person = self.env.enrol(&Enrolment::operator(name.clone(), [asked.role.clone()]))?;
            Ok((format!("{}{name}", topics::decisions(run.point())), to_json(&person.sign(&decision))))
        };
        (1..=asked.quorum()).map(sign).collect()
    }
}
