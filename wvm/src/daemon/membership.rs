//! What this host says of itself to the fleet, and draining it.

use std::sync::atomic::Ordering;

use anyhow::{Context as _, Result};
use wvm_fleet::SwimInput;
use wvm_store::Write;
use wvm_types::Time;
use wvm_worklet::topics::{self, RecordChange, TopicRecord};

use super::Node;

impl Node {
    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    /// While a host is drained, its residents leave if they can, and it is passed over wherever there is a choice.
    pub async fn drain(&self, is_on: bool) -> Result<()> {
        let change = match is_on {
            true => RecordChange::Put(TopicRecord {
                topic: topics::DRAIN.into(),
                key: topics::DRAIN.into(),
                body: Vec::new(),
                keep_until: Time::from_millis(i64::MAX),
            }),
            false => RecordChange::Remove(topics::DRAIN.into(), String::new()),
        };
        self.journal.commit(vec![Write::ChangeRecords(change)]).await?;
        self.is_draining.store(is_on, Ordering::Relaxed);
        self.names.review_exports();
        self.announce_member_record().await?;
        self.journal.touch(topics::NAMES).await
    }

    /// Tells the fleet how this host now stands.
    pub async fn announce_member_record(&self) -> Result<()> {
        let settings = self.settings();
        let flags = wvm_fleet::MemberFlags { draining: self.is_draining(), ..settings.flags.clone() };
        let renewal = SwimInput::Renew(Box::new(settings.credentials.signer.clone()), settings.peers.clone(), flags);
        self.swim.send(renewal).await.ok().context("membership has stopped")
    }
}
