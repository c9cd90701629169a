//! Sends a run's clones out, keeps the entries that they bring back, and calls back those that are not needed.

use anyhow::Result;
use futures_util::future::join_all;
use wvm_protocol::peer::{self, Recall};
use wvm_store::Write;
use wvm_types::Name;
use wvm_worklet::{
    Reason, Run,
    custody::Input,
    topics::{self, REMEMBER, TopicRecord},
};

use super::{HeldRun, NotTaken, RunManager};
use crate::QUESTION;

impl HeldRun {
    /// The copies and the fact that they were made share one commit, so a crash neither loses nor repeats them. They wait
    /// in `copies` meanwhile, so that a caller which gives this up can release them: the commit may still be made.
    pub(super) async fn fork(&self, clones: Vec<Run>, copies: &mut Vec<Self>) {
        self.manager.certified_world().await;
        // The run has been acknowledged, so what it leaves here cannot be refused.
        let take_all = || clones.iter().map(|run| Self::take_regardless(&self.manager, run.clone())).collect();
        *copies = self.retry_forever(|| std::future::ready(take_all())).await;
        let writes = || {
            let of_copies = copies.iter().map(|copy| Write::Optional(copy.first_writes()));
            of_copies.chain(self.writes(self.row(), None)).collect()
        };
        let claims = self.retry_forever(|| self.manager.journal.commit(writes())).await.optional;
        for (copy, claimed) in copies.drain(..).zip(claims) {
            copy.start_with(if claimed { Input::Wake } else { Input::Claimed(false) });
        }
    }

    /// The trail says already that these visits are lost, so a host that misses this only does needless work.
    pub(super) async fn recall(&self, mut hosts: Vec<Name>) {
        let (manager, recall) = (self.manager.clone(), Recall { run: self.run().id, wave: self.run().fork_point() });
        self.retry_forever(|| manager.recall(recall, &manager.name)).await;
        hosts.retain(|host| *host != manager.name);
        self.manager.env.spawn("recalling clones", async move {
            join_all(hosts.iter().map(|host| manager.peers.ask(host, peer::RECALL.json(&recall), QUESTION))).await
        });
    }
}

impl RunManager {
    pub async fn recall(&self, Recall { run, wave }: Recall, sender: &Name) -> Result<()> {
        let (topic, key) = (topics::run(run), topics::recall(wave, sender));
        self.journal
            .post(TopicRecord { topic, key, body: Vec::new(), keep_until: self.env.now() + REMEMBER })
            .await
            .map(drop)
    }

    /// Keeps the entry at the end of a clone's envelope, for the run that waits for it here.
    pub async fn take_back(&self, clone: &Run) -> Result<(), NotTaken> {
        let result_for_parent =
            clone.result_for_parent().filter(|(host, _)| **host == self.name && clone.verdict().is_none());
        let (_, topic_record) =
            result_for_parent.ok_or_else(|| Reason::Unauthorized.because("this is not a clone that left this host"))?;
        Ok(self.post_result(topic_record).await?)
    }

    /// Posts the [homecoming](Run::result_for_parent) of a clone or a child.
    pub(super) async fn post_result(&self, topic_record: TopicRecord) -> Result<()> {
        self.journal
            .post(TopicRecord { keep_until: topic_record.keep_until.max(self.env.now()) + REMEMBER, ..topic_record })
            .await
            .map(drop)
    }
}
