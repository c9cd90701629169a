//! Runs a worklet through real custody and the real sandbox, with made-up hosts, scripted adapters and a clock that jumps.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context as _, Result, bail};
use futures_util::FutureExt as _;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use wvm_adapters::{Prepared, catalogue};
use wvm_fleet::{Authority, Enrolment, clock, new_key};
use wvm_sandbox::Sandbox;
use wvm_types::{Capability, Digest, Effect, Fault, Name, Outcome, Selector, Signed, Signer, Span, Time};
use wvm_worklet::{
    Candidate, Decision, Report, Run, Verifier, World,
    custody::{Attempt, Custody, Failure, Input, Job, Next},
};

use super::{
    Worklet,
    script::{Script, mismatch},
};
use crate::{
    attempt::{Surroundings, attempt},
    config::Limits,
};

/// Enough for a wait of several days.
const TURNS: u32 = 1_000_000;

pub struct Rehearsal {
    pub report: Report,
    pub events: Vec<Value>,
    /// Calls that had no answer, and answers that had no call.
    pub surprises: Vec<String>,
}

struct Stage<'a> {
    script: &'a Script,
    authority: &'a Authority,
    hosts: BTreeMap<Name, Signer>,
    here: Name,
    now: Time,
    uses: Vec<u32>,
    events: Vec<Value>,
    surprises: Vec<String>,
    /// When the attempt under way must end, and how it is ended if it sleeps past that.
    limit: (Time, CancellationToken),
}

pub async fn rehearse(worklet: &Worklet, script: &Script, sandbox: &Sandbox) -> Result<Rehearsal> {
    let authority = Authority::new(clock::now())?;
    let enrol = |who: Enrolment| anyhow::Ok(authority.enrol(&who, new_key(), clock::now())?.signer);
    let hosts = script
        .hosts
        .iter()
        .map(|(name, labels)| Ok((name.clone(), enrol(Enrolment::host(name.clone(), labels.clone()))?)));
    let here = script
        .origin
        .as_ref()
        .or(script.hosts.keys().find(|host| !script.down.contains(host)))
        .context("every host is down")?;
    let charter = worklet.charter_for(script.params.clone(), Digest::of(b"test").into(), here.clone(), false);
    let mut stage = Stage {
        script,
        authority: &authority,
        hosts: hosts.collect::<Result<_>>()?,
        here: here.clone(),
        now: charter.issued,
        uses: vec![0; script.answer.len()],
        events: Vec::new(),
        surprises: Vec::new(),
        limit: Default::default(),
    };
    let (verifier, author) = (
        Verifier::new(authority.trust().clone()),
        enrol(Enrolment::operator("test".parse().map_err(anyhow::Error::msg)?, []))?,
    );
    let run = verifier.launch(author.sign(&charter), None, &stage)?;
    let ended = stage.play(run, (&verifier, worklet, sandbox)).await?;
    let unused =
        script.answer.iter().zip(&stage.uses).enumerate().filter(|(_, (it, uses))| **uses < it.times.unwrap_or(1));
    stage.surprises.extend(
        unused.map(|(index, (it, uses))| format!("answer {} (`{}`) was used {uses} times", index + 1, it.call)),
    );
    Ok(Rehearsal { report: ended.run().report(ended.situation()), events: stage.events, surprises: stage.surprises })
}

impl Stage<'_> {
    /// Takes a run, or a clone of one, to its end.
    async fn play(&mut self, run: Run, props: (&Verifier, &Worklet, &Sandbox)) -> Result<Custody> {
        let (verifier, worklet, sandbox) = props;
        let (mut custody, mut input) = (Custody::take(run, self), Input::Wake);
        for _ in 0..TURNS {
            input = match custody.handle(input, self).next {
                Next::Sleep(until) => (Input::Wake, self.now = until).0,
                Next::Claim(_) => Input::Claimed(true),
                Next::Lock(_) => Input::Locked(true),
                Next::Run(job) => Input::Ended(self.run(&job, worklet, sandbox).await),
                Next::Fork(clones) => {
                    let (here, start, mut end) = (self.here.clone(), self.now, self.now);
                    for clone in clones {
                        let back = Box::pin(self.play(clone, props)).await?;
                        custody
                            .adopt(back.run().last_clone().context("a clone came back empty")?.1.clone(), verifier)?;
                        (end, self.here, self.now) = (end.max(self.now), here.clone(), start);
                    }
                    (Input::Wake, self.now = end).0
                }
                Next::Count(until) => {
                    custody.count(&self.decisions(custody.run())?, verifier);
                    (Input::Wake, self.now = until).0
                }
                Next::Join(_) => bail!("a clone did not come back"),
                Next::Connect(host) if self.hosts.contains_key(&host) && !self.script.down.contains(&host) => {
                    Input::Connected
                }
                Next::Connect(_) => Input::NotSent("it is down, or not under [hosts]".into()),
                Next::Send(host) => {
                    let sender = std::mem::replace(&mut self.here, host);
                    match verifier.admit(&custody.run().envelope().encode(), &sender, self) {
                        Ok(run) => (Input::Wake, custody = Custody::take(run, self)).0,
                        Err(refusal) => (Input::Refused(refusal), self.here = sender).0,
                    }
                }
                Next::Report(_) | Next::Release => return Ok(custody),
            };
        }
        bail!(
            "the run is still waiting after {TURNS} turns: give the step a `wait`, or the worklet a shorter `expires`"
        )
    }

    /// The scripted reply, from as many people as it takes.
    fn decisions(&self, run: &Run) -> Result<Vec<Signed>> {
        let Some((asked, reply)) =
            run.awaited_approval().zip(run.due_step().and_then(|step| self.script.approval.get(step)))
        else {
            return Ok(Vec::new());
        };
        let (input, reason) = (reply.input.clone(), reply.denies.clone());
        let decision =
            Decision { run: run.id, point: run.point(), approve: reason.is_none(), input, reason, at: self.now };
        let sign = |number: usize| {
            let who = Enrolment::operator(
                format!("person-{number}").parse().map_err(anyhow::Error::msg)?,
                [asked.role.clone()],
            );
            Ok(self.authority.enrol(&who, new_key(), run.launched)?.signer.sign(&decision))
        };
        (1..=asked.quorum()).map(sign).collect()
    }

    async fn run(&mut self, job: &Job, worklet: &Worklet, sandbox: &Sandbox) -> Attempt {
        self.limit = ((self.now + job.timeout).min(job.deadline), CancellationToken::new());
        let overslept =
            Failure::new(Outcome::Timeout, format!("it was still running after {}, its `timeout`", job.timeout));
        let halt = self.limit.1.clone().cancelled_owned().map(|()| overslept);
        let module = sandbox.load(job.module, async {
            worklet.uploads.get(&job.module).cloned().ok_or("the module is missing".into())
        });
        attempt((sandbox, Limits::default().junction_memory.as_u64() as usize), module, job, self, halt).await
    }
}

impl World for Stage<'_> {
    fn now(&self) -> Time {
        self.now
    }

    fn signer(&self) -> &Signer {
        &self.hosts[&self.here]
    }

    fn facts(&self) -> Value {
        let mut facts =
            json!({"load1": 0.0, "load5": 0.0, "load15": 0.0, "memory_used_percent": 0.0, "cpus": 1, "roots": {}});
        self.script.facts.iter().for_each(|(name, value)| facts[name] = value.clone());
        (facts["name"], facts["labels"]) = (json!(self.here), json!(self.signer().identity.labels));
        facts
    }

    fn members(&self, selector: &Selector) -> Vec<Candidate> {
        let matching =
            self.hosts.values().map(|host| host.identity.clone()).filter(|identity| selector.matches(identity));
        matching.map(|identity| Candidate { alive: !self.script.down.contains(&identity.name), identity }).collect()
    }
}

impl Surroundings for Stage<'_> {
    fn prepare(&mut self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let found = self.script.answer.iter().zip(&mut self.uses).find(|(answer, uses)| {
            answer.call.covers(call)
                && answer.times.is_none_or(|times| **uses < times)
                && answer.host.as_ref().is_none_or(|host| *host == self.here)
                && answer.with.as_ref().is_none_or(|with| mismatch("", with, &args).is_none())
        });
        let Some((answer, uses)) = found else {
            let why = format!("no [[answer]] fits `{call}` on {} with {args}", self.here);
            self.surprises.extend((!self.surprises.contains(&why)).then(|| why.clone()));
            return Err(Fault::Failed(why));
        };
        *uses += 1;
        if let Some(why) = &answer.denies {
            return Err(Fault::Denied(why.clone()));
        }
        let changes = catalogue::always_changes(call) || call.adapter() == "exec";
        let effect = answer.effect.unwrap_or(if changes { Effect::Change } else { Effect::Read });
        let given = answer.gives.clone().unwrap_or(json!({"ok": true}));
        let result = answer.fails.clone().map_or(Ok(given.into()), |why| Err(Fault::Failed(why)));
        Ok(Prepared { effect, rehearsal: Value::Null, stoppable: true, perform: std::future::ready(result).boxed() })
    }

    async fn mark(&mut self, _: &Capability) -> Result<(), Fault> {
        Ok(())
    }

    async fn emit(&mut self, kind: &str, data: Value) -> Result<(), Fault> {
        self.events.push(json!({"type": kind, "data": data}));
        Ok(())
    }

    async fn sleep(&mut self, duration: Duration) {
        self.now = (self.now + Span::millis(duration.as_millis().try_into().unwrap_or(u32::MAX))).min(self.limit.0);
        if self.now == self.limit.0 {
            self.limit.1.cancel();
            std::future::pending::<()>().await;
        }
    }

    fn now(&self) -> Time {
        self.now
    }
}
