//! A resident as a whole: packing it for a move or a checkpoint, and taking one in.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use bytes::Bytes;
use http::Method;
use rusqlite::Connection;
use tracing::info;
use wvm_adapters::{Operation, catalogue};
use wvm_fleet::{Link, SwimInput, clock};
use wvm_types::{Capability, Digest, Identity, RunId, Signed, Time, limits, to_json};
use wvm_worklet::{
    Reason, Refusal, Summons, Traveller,
    custody::{Input, Reply, Work},
    mail::{self, Chore, Letter},
    wire::Luggage,
};

use super::{
    Held, NotTaken,
    courier::outcome,
    intake::{Answer, REMEMBER_REFUSAL, settle},
};
use crate::{
    daemon::{Node, peers::TRANSFER},
    journal::{self, custody, once, runs},
};

pub const ARRIVALS_PATH: &str = "/peer/v1/arrivals";

/// As it stood at its last commit.
fn pack(db: &Connection, id: RunId) -> Result<Option<Vec<u8>>> {
    let db = db.unchecked_transaction()?;
    let Some((stay, ..)) = custody::resident(&db, id)? else { return Ok(None) };
    let (custody::Stored { branch, phase, envelope, .. }, topic) = (custody::load(&db, &stay)?, mail::resident(id));
    let work = phase.work().context("the resident has no work")?;
    if has_gone(&db, id, work.abode.moves)? {
        return Ok(None);
    }
    let letters = mail::BELONGINGS.iter().map(|prefix| journal::mail::pack(&db, (&topic, prefix), clock::now()));
    let (mut letters, mut bytes) = (Vec::from_iter(letters.collect::<Result<Vec<_>>>()?.into_iter().flatten()), 0);
    for (.., body) in
        letters.iter_mut().filter(|(key, _, body)| key.starts_with(mail::RECEIPTS) && body.len() > limits::KIB / 4)
    {
        bytes += body.len();
        if bytes > limits::MAILBOX_BYTES {
            let error = Some("it was handled, and its reply was too large to be taken along".into());
            *body = to_json(&Reply { output: Default::default(), error, ..serde_json::from_slice(body)? }).into();
        }
    }
    Ok(Some(Luggage { envelope, branch, id, work: to_json(work).into(), letters }.encode()))
}

/// Whether a resident that is still in custody has ended, or been taken by another host.
pub(super) fn has_gone(db: &Connection, id: RunId, moves: u32) -> Result<bool> {
    let has = |key: &str| journal::mail::first(db, &mail::resident(id), key).map(|it| it.is_some());
    Ok(has(mail::END)? || has(&mail::moved(moves))?)
}

impl Held {
    pub(super) async fn emigrate(&self, link: Option<Link>) -> Input {
        let Some((link, id)) = link.zip(self.run().resident()) else {
            return Input::NotSent("there is no connection".into());
        };
        match self.node.journal.scan(move |db| pack(db, id)?.context("the resident is not in the journal")).await {
            Ok(luggage) => outcome(link.request(Method::POST, ARRIVALS_PATH, luggage.into(), TRANSFER).await),
            Err(why) => Input::NotSent(format!("{why:#}")),
        }
    }
}

impl Node {
    pub async fn checkpoint(&self, id: RunId) -> Result<Option<Vec<u8>>> {
        self.journal.scan(move |db| pack(db, id)).await
    }

    /// Takes a resident from `sender`. The same try always gets the same answer.
    pub async fn arrive(self: Arc<Self>, bytes: Bytes, sender: Arc<Identity>) -> Result<(), NotTaken> {
        let luggage = Luggage::decode(&bytes)?;
        let passage = serde_json::from_slice::<Work>(&luggage.work).ok().and_then(|work| work.passage());
        let key = format!("passage/{}/{}/{}", sender.name, luggage.id, passage.unwrap_or_default());
        self.take_in(key, || self.verifier.admit_resident(luggage, &sender, &self.world())).await
    }

    /// Commits a summons for a resident of this host, or else starts the copy that it makes. Gives that resident.
    pub async fn summon(self: Arc<Self>, signed: Signed, checkpoint: Bytes) -> Result<RunId, NotTaken> {
        let (summons, signer) = self.trust.open::<Summons>(&signed).map_err(Refusal::from)?;
        let now = clock::now();
        signer.valid_at(now).map_err(Refusal::from)?;
        if now.since(summons.at).max(summons.at.since(now)) > limits::CLOCK_SKEW {
            return Err(Reason::Clock
                .because(format!("the summons was signed at {}, and it is {now} on {}", summons.at, self.name))
                .into());
        }
        info!(resident = %summons.resident, by = %signer.name, "summons: {:?}", summons.verb);
        if summons.host.is_some() && summons.checkpoint.is_some() {
            let key = format!("copy/{}", signed.digest());
            return self
                .take_in(key, || self.verifier.admit_copy(&signed, &checkpoint, &self.world()))
                .await
                .map(|()| signed.digest().into());
        }
        let saved = summons.checkpoint.map(|_| (mail::CHECKPOINT.to_owned(), checkpoint.to_vec()));
        let letters = saved.into_iter().chain([(mail::SUMMONS.into(), to_json(&signed))]).collect();
        match self.write_to(summons.resident, Some(signed.digest()), letters).await? {
            true => Ok(summons.resident),
            false => Err(Reason::Unauthorized
                .because(format!("{} does not have that resident: `wvm residents` lists them", self.name))
                .into()),
        }
    }

    /// Commits letters for a resident, once for each `order`, and says whether it is here.
    pub(super) async fn write_to(
        &self,
        id: RunId,
        order: Option<Digest>,
        letters: Vec<(String, Vec<u8>)>,
    ) -> Result<bool, NotTaken> {
        let write = self.journal.write(move |db| {
            let (Some((.., keep_until)), topic) = (custody::resident(db, id)?, mail::resident(id)) else {
                return Ok(Ok(false));
            };
            if journal::mail::first(db, &topic, mail::LEAVING)?.is_some() {
                return Ok(Err(NotTaken::Busy("the resident is moving: try again".into())));
            }
            if let Some(key) = order.map(|order| format!("summons/{order}")) {
                if once::answer(db, &key)?.is_some() {
                    return Ok(Ok(true));
                } else if journal::mail::first(db, &topic, mail::SUMMONS)?.is_some() {
                    return Ok(Err(NotTaken::Busy(
                        "the resident has yet to carry out an earlier order: try again".into(),
                    )));
                }
                once::settle(db, &key, b"", clock::now() + REMEMBER_REFUSAL)?;
            }
            letters.into_iter().try_for_each(|(key, body)| {
                journal::mail::replace(db, &Letter { topic: topic.clone(), key, body, keep_until })
            })?;
            Ok(Ok(true))
        });
        write.await?.inspect(|_| self.ring(&mail::resident(id)))
    }

    async fn take_in(
        self: &Arc<Self>,
        key: String,
        verify: impl FnOnce() -> Result<Traveller, Refusal>,
    ) -> Result<(), NotTaken> {
        let answer: Answer = match self.journal.look(|db| once::answer(db, &key))? {
            Some(earlier) => serde_json::from_slice(&earlier).map_err(anyhow::Error::from)?,
            None => match self.prepare_for(verify()).await {
                Ok((held, letters)) => self.house(held, letters, key).await?,
                Err(NotTaken::Refused(refusal)) => {
                    let keep_until = clock::now() + REMEMBER_REFUSAL;
                    self.journal.write(move |db| settle(db, &key, Some(refusal), keep_until)).await?
                }
                Err(other) => return Err(other),
            },
        };
        answer.map_or(Ok(()), |refusal| Err(refusal.into()))
    }

    /// A host that would deny its calls refuses it, so that it stays where it can work.
    async fn prepare_for(
        self: &Arc<Self>,
        verified: Result<Traveller, Refusal>,
    ) -> Result<(Held, Vec<Letter>), NotTaken> {
        let Traveller { run, work, letters } = verified?;
        let refuse = |why: String| NotTaken::from(Reason::Unauthorized.because(why));
        if self.is_draining() {
            return Err(refuse(format!("{} is being drained", self.name)));
        }
        let mut needs = run.resident_step().map_or(Ok(Vec::new()), |step| step.needs(&run.params)).map_err(refuse)?;
        needs.retain(|need| catalogue::operation(need).is_none_or(Operation::takes_a_grant));
        needs.extend(run.export().map(|(name, _)| Capability::on_name(("names", "bind"), name)));
        needs
            .iter()
            .try_for_each(|need| self.settings().adapters.permits(&run.signer, need))
            .map_err(|why| refuse(why.to_string()))?;
        Ok((self.fetch_for(Held::take_in(self, run, work).map_err(NotTaken::Busy)?).await?, letters))
    }

    async fn house(&self, held: Held, letters: Vec<Letter>, key: String) -> Result<Answer, NotTaken> {
        let (id, moves) = (
            held.run().resident().context("it is no resident")?,
            held.custody.phase().abode().map_or(0, |it| it.moves),
        );
        let (mut commit, parting) = (held.to_commit(Some(format!("resident/{id}/{moves}"))), held.parting());
        let stale =
            [mail::LEAVING, mail::SUMMONS, mail::CHECKPOINT].map(|key| Chore::Remove(mail::resident(id), key.into()));
        commit.chores = stale.into_iter().chain(letters.into_iter().map(Chore::Put)).collect();
        let write = self.journal.write(move |db| match once::answer(db, &key)? {
            Some(earlier) => Ok(Some((serde_json::from_slice(&earlier)?, false))),
            // It left here a moment ago, and what it left behind has yet to be cleared away.
            None if custody::resident(db, id)?.is_some() => Ok(None),
            None => {
                let taken = commit.apply(db)?;
                taken.then(|| runs::record(db, &parting)).transpose()?;
                let refusal =
                    (!taken).then(|| Reason::Replayed.because("this host has had that move of the resident before"));
                Ok(Some((settle(db, &key, refusal, commit.keep_until)?, taken)))
            }
        });
        let (answer, taken) =
            write.await?.ok_or_else(|| NotTaken::Busy(format!("{} still holds the resident", self.name)))?;
        if taken {
            info!(resident = %id, worklet = %held.run().plan.name, "took a resident in");
            held.start();
        }
        Ok(answer)
    }

    pub fn is_draining(&self) -> bool {
        is_draining(&self.journal)
    }

    /// While a host is drained, its residents leave if they can, and it is passed over wherever there is a choice.
    pub async fn drain(&self, is_on: bool) -> Result<()> {
        let chore = match is_on {
            true => Chore::Put(Letter {
                topic: mail::DRAIN.into(),
                key: mail::DRAIN.into(),
                body: Vec::new(),
                keep_until: Time::from_millis(i64::MAX),
            }),
            false => Chore::Remove(mail::DRAIN.into(), String::new()),
        };
        self.journal.write(move |db| journal::mail::perform(db, &chore)).await?;
        self.ring(mail::DRAIN);
        self.names.review_exports();
        self.show_card().await?;
        self.stir(mail::NAMES).await
    }

    /// Tells the fleet how this host now stands.
    pub async fn show_card(&self) -> Result<()> {
        let settings = self.settings();
        let wishes = wvm_fleet::Wishes { draining: self.is_draining(), ..settings.wishes.clone() };
        let renewal = SwimInput::Renew(Box::new(settings.credentials.signer.clone()), settings.peers.clone(), wishes);
        self.swim.send(renewal).await.ok().context("membership has stopped")
    }
}

pub fn is_draining(journal: &journal::Journal) -> bool {
    journal.look(|db| journal::mail::first(db, mail::DRAIN, mail::DRAIN)).is_ok_and(|letter| letter.is_some())
}
