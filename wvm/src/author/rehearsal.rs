//! Runs a worklet through real custody and the real sandbox, on a [`Stage`] whose clock jumps.

use anyhow::{Context as _, Result, bail};
use serde_json::Value;
use wvm_fleet::Enrolment;
use wvm_sandbox::Sandbox;
use wvm_types::{Digest, Name, Span, Time, to_json};
use wvm_worklet::{
    Decision, Mandate, Report, Run, Site as _, Traveller, World as _,
    custody::{Custody, Input, Next, Phase, Wait},
    mail::{self, Chore, Letter},
    wire::{Luggage, Parcel},
};

use super::{Worklet, script::Script, stage::Stage};

/// Enough for several days of a condition that is looked at every second.
const TURNS: u32 = 1_000_000;

pub struct Rehearsal {
    pub report: Report,
    pub events: Vec<Value>,
    /// Calls that had no answer, and answers that had no call.
    pub surprises: Vec<String>,
}

/// The run, or a copy of it, on one host.
struct Actor {
    host: Name,
    custody: Custody,
    input: Input,
    due: Time,
    /// Whether a letter makes it due at once.
    is_waiting: bool,
}

struct Troupe<'a> {
    stage: Stage<'a>,
    actors: Vec<Actor>,
    worklet: &'a Worklet,
    sandbox: &'a Sandbox,
}

pub async fn rehearse(worklet: &Worklet, script: &Script, sandbox: &Sandbox) -> Result<Rehearsal> {
    let mut troupe = Troupe { stage: Stage::new(script)?, actors: Vec::new(), worklet, sandbox };
    let (id, origin) = (Digest::of(b"test").into(), troupe.stage.here.clone());
    let author = troupe.stage.enrol(&Enrolment::operator("test".parse().map_err(anyhow::Error::msg)?, []))?;
    let charter = author.sign(&worklet.charter(
        script.params.clone(),
        troupe.stage.now,
        Mandate::Once { id, origin, dry_run: false },
    ));
    troupe.take(troupe.stage.verifier().launch(charter, None, &troupe.stage)?);
    for _ in 0..TURNS {
        let first = troupe.actors.iter().enumerate().min_by_key(|(_, actor)| actor.due).map(|(index, _)| index);
        let actor = troupe.actors.remove(first.context("the run was lost")?);
        if let Some(ended) = troupe.play(actor).await?.filter(|it| it.run().id == id && it.run().verdict().is_some()) {
            let (events, surprises) = troupe.stage.finish();
            return Ok(Rehearsal { report: ended.run().report(ended.situation()), events, surprises });
        }
    }
    bail!("the run is still waiting after {TURNS} turns: give the step a `wait`, or the worklet a shorter `expires`")
}

impl Troupe<'_> {
    fn take(&mut self, run: Run) {
        let (host, custody) = (self.stage.here.clone(), Custody::take(run, &self.stage));
        self.actors.push(Actor { host, custody, input: Input::Wake, due: self.stage.now, is_waiting: false });
    }

    /// Says whether the letter is new.
    fn post(&mut self, host: &Name, letter: Letter) -> bool {
        let is_new = self.stage.post(host, letter);
        if is_new {
            self.rouse(host);
        }
        is_new
    }

    fn rouse(&mut self, host: &Name) {
        for actor in self.actors.iter_mut().filter(|actor| actor.is_waiting && actor.host == *host) {
            actor.due = actor.due.min(self.stage.now);
        }
    }

    fn emigrate(&mut self, custody: &Custody, to: Name) -> Result<Input> {
        let (run, sender) = (custody.run(), self.stage.signer().identity.clone());
        let (id, work) = run.resident().zip(custody.phase().work()).context("it is no resident")?;
        let letters = mail::BELONGINGS.iter().flat_map(|prefix| self.stage.letters(&mail::resident(id), prefix));
        let letters = letters.map(|(key, body)| (key, i64::MAX, body.into())).collect();
        let luggage = Luggage {
            envelope: run.envelope().clone(),
            branch: run.branch().cloned(),
            id,
            work: to_json(work).into(),
            letters,
        };
        self.stage.here = to.clone();
        Ok(match self.stage.verifier().admit_resident(luggage, &sender, &self.stage) {
            Ok(Traveller { run, work, letters }) => {
                letters.into_iter().for_each(|letter| self.stage.perform(Chore::Put(letter)));
                let custody = Custody::recover(run, Phase::Working(Box::new(work)), None, &self.stage);
                // The one that left must first hear that it has been taken.
                let due = self.stage.now + Span::millis(1);
                (
                    Input::Acknowledged,
                    self.actors.push(Actor { host: to, custody, input: Input::Wake, due, is_waiting: false }),
                )
                    .0
            }
            Err(refusal) => Input::Refused(refusal),
        })
    }

    /// One turn. Gives the custody if it has been released.
    async fn play(&mut self, Actor { host, mut custody, input, due, .. }: Actor) -> Result<Option<Custody>> {
        (self.stage.here, self.stage.now) = (host.clone(), due);
        let (next, run, mut until) = (custody.handle(input, &self.stage).next, custody.run(), None);
        for chore in custody.chores() {
            self.stage.perform(chore.clone());
            self.rouse(&host);
        }
        let letter = |key: String, body: Vec<u8>| Letter { topic: mail::run(run.id), key, body, keep_until: due };
        let input = match next {
            Next::Sleep(time) => (Input::Wake, until = Some(time)).0,
            Next::Wait(wait) => {
                let decisions = self.decisions(run)?.into_iter();
                let new = decisions.filter(|(key, body)| self.post(&host, letter(key.clone(), body.clone()))).count();
                (Input::Wake, until = Some(if new > 0 { due } else { self.end_of(&wait) })).0
            }
            Next::Claim(_) => Input::Claimed(true),
            Next::Survey(hosts) => {
                Input::Surveyed(hosts.into_iter().filter(|it| self.stage.is_up(it)).map(|it| (it, 0.0)).collect())
            }
            Next::Lock(_) => Input::Locked(true),
            Next::Run(job) => Input::Ended(self.stage.run(*job, self.worklet, self.sandbox).await),
            Next::Fork(copies) => (Input::Wake, copies.into_iter().for_each(|copy| self.take(copy))).0,
            Next::Post(letter) => (Input::Wake, self.post(&host, letter)).0,
            Next::Recall(hosts) => {
                for other in hosts.iter().chain([&host]) {
                    self.post(other, letter(mail::recall(run.fork_point(), &host), Vec::new()));
                }
                Input::Wake
            }
            Next::Connect(other) if self.stage.is_up(&other) => Input::Connected,
            Next::Connect(_) => Input::NotSent("it is down, or not under [hosts]".into()),
            Next::Send(other) if run.resident().is_some() => self.emigrate(&custody, other)?,
            Next::Send(other) => {
                self.stage.here = other;
                match self.stage.verifier().admit(Parcel::Whole(run.envelope().clone()), &host, &self.stage) {
                    Ok(run) => (Input::Acknowledged, self.take(run)).0,
                    Err(refusal) => Input::Refused(refusal),
                }
            }
            Next::Report(other) => {
                if let Some((_, letter)) = run.homecoming().filter(|(home, _)| **home == other) {
                    self.post(&other, letter);
                }
                Input::Acknowledged
            }
            Next::Release => return Ok(Some(custody)),
        };
        let due = until.unwrap_or_default().max(self.stage.now);
        self.actors.push(Actor { host, custody, input, due, is_waiting: until.is_some() });
        Ok(None)
    }

    /// The first moment at which a wait may be over without a letter.
    fn end_of(&self, wait: &Wait) -> Time {
        let tick = (!wait.watches.is_empty()).then(|| self.stage.now + Span::seconds(1));
        tick.into_iter().chain(self.stage.next_event()).fold(wait.until, Time::min)
    }

    /// The scripted reply, from as many people as it takes, as the keys and bodies of letters.
    fn decisions(&self, run: &Run) -> Result<Vec<(String, Vec<u8>)>> {
        let reply = run.due_step().and_then(|step| self.stage.script.approval.get(step));
        let Some((asked, reply)) = run.awaited_approval().zip(reply) else { return Ok(Vec::new()) };
        let (input, reason, at) = (reply.input.clone(), reply.denies.clone(), self.stage.now);
        let decision = Decision { run: run.id, point: run.point(), approve: reason.is_none(), input, reason, at };
        let sign = |number: usize| {
            let name: Name = format!("person-{number}").parse().map_err(anyhow::Error::msg)?;
            let person = self.stage.enrol(&Enrolment::operator(name.clone(), [asked.role.clone()]))?;
            Ok((format!("{}{name}", mail::decisions(run.point())), to_json(&person.sign(&decision))))
        };
        (1..=asked.quorum()).map(sign).collect()
    }
}
