//! Signs the charter of one run, and launches it on one host at most.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Result, ensure};
use http::StatusCode;
use wvm_author::{Uploads, Worklet};
use wvm_fleet::{Link, clock};
use wvm_protocol::{RunQuery, new_run_id, routes};
use wvm_types::{Digest, Name, Object, Outcome, RunId, Signed, Span, text::join};
use wvm_worklet::{Charter, Mandate, Report};

use super::{Operator, Trouble, call_uploading};

const LAUNCH_TRIES: u32 = 3;

struct Launch<'a> {
    id: RunId,
    is_urgent: bool,
    uploads: &'a Uploads,
    wait: Option<Span>,
}

/// A run that has been launched, now or by an earlier request with the same key.
pub struct Launched {
    pub run: Report,
    /// What the operator should know of it.
    pub warning: Option<String>,
}

pub struct RerunChoices {
    pub from: Option<String>,
    /// Without it, the new run is dry if the earlier one was.
    pub dry_run: Option<bool>,
    pub key: Option<String>,
}

fn id_for(key: Option<&str>, dry_run: bool) -> RunId {
    key.map_or_else(new_run_id, |key| Digest::of_parts(&[b"key", key.as_bytes(), &[dry_run.into()]]).into())
}

impl Operator {
    /// The run that a key has launched already, if it has.
    async fn launched_by(&self, key: Option<&str>, dry_run: bool) -> Result<Option<Launched>, Trouble> {
        if key.is_none() {
            return Ok(None);
        }
        match self.report(id_for(key, dry_run)).await {
            Err(Trouble::Refused(StatusCode::NOT_FOUND, _)) => Ok(None),
            found => {
                let run = found?;
                let warning =
                    format!("this key launched {} at {}, and nothing is launched now", run.name, run.launched);
                Ok(Some(Launched { run, warning: Some(warning) }))
            }
        }
    }

    /// Launches a worklet, unless the same key has launched a run before.
    pub async fn launch_once(
        &self,
        worklet: &Worklet,
        params: &Object,
        key: Option<&str>,
        dry_run: bool,
    ) -> Result<Launched, Trouble> {
        if let Some(earlier) = self.launched_by(key, dry_run).await? {
            return Ok(earlier);
        }
        let run = self.launch(worklet, params, (id_for(key, dry_run), dry_run), None).await?;
        Ok(Launched { run, warning: None })
    }

    /// Signs a charter for the first host that answers, and launches it there. The host may `wait` for the run's end.
    pub async fn launch(
        &self,
        worklet: &Worklet,
        params: &Object,
        (id, dry_run): (RunId, bool),
        wait: Option<Span>,
    ) -> Result<Report, Trouble> {
        let launch = Launch { id, is_urgent: worklet.plan.is_urgent(), uploads: &worklet.uploads, wait };
        self.sign_and_launch(launch, |origin| worklet.charter_for(params.clone(), id, origin, dry_run)).await
    }

    /// Launches an earlier run's worklet again, in the same way.
    pub async fn rerun(&self, of: RunId, RerunChoices { from, dry_run, key }: RerunChoices) -> Result<Launched> {
        let (earlier, _) = self.verified(of).await?;
        let dry_run = dry_run.unwrap_or(earlier.is_dry());
        ensure!(
            dry_run || !earlier.is_dry() || from.is_none(),
            "run {of} was a dry run and changed nothing, so a real one must begin at the first step"
        );
        if let Some(launched) = self.launched_by(key.as_deref(), dry_run).await? {
            return Ok(launched);
        }
        let rerun = Arc::new(earlier.prepare_rerun(from.as_deref()).map_err(anyhow::Error::msg)?);
        let undone =
            earlier.visits().filter(|it| it.outcome == Outcome::Undone && rerun.earlier.contains_key(&it.step));
        let undone = BTreeSet::from_iter(undone.map(|it| &it.step));
        let warning = (!undone.is_empty())
            .then(|| format!("these steps were undone, and are not done again: {}", join(undone, ", ")));

        let id = id_for(key.as_deref(), dry_run);
        let launch = Launch { id, is_urgent: earlier.plan.is_urgent(), uploads: &Uploads::new(), wait: None };
        let charter_for =
            |origin| earlier.charter_of_rerun(rerun.clone(), clock::now(), Mandate::Once { id, origin, dry_run });
        Ok(Launched { run: self.sign_and_launch(launch, charter_for).await?, warning })
    }

    async fn sign_and_launch(
        &self,
        Launch { id, is_urgent, uploads, wait }: Launch<'_>,
        charter_for: impl Fn(Name) -> Charter,
    ) -> Result<Report, Trouble> {
        let charter_for = &charter_for;
        let launch = |link: Link| async move {
            let charter: Signed = self.signer().sign(&charter_for(link.peer.name.clone()));
            let request = routes::LAUNCH.query(&RunQuery { wait, ..RunQuery::default() }).json(&charter);
            let mut result = call_uploading(&link, &request, is_urgent, uploads).await;
            // Once it may have been launched, it goes to no other host. Asking the same one again is safe.
            for _ in 1..LAUNCH_TRIES {
                if matches!(result, Err(Trouble::Unknown(_))) {
                    result = call_uploading(&link, &request, is_urgent, uploads).await.or(result);
                }
            }
            result
        };
        self.first_that_answers(launch).await.map_err(|trouble| match trouble {
            Trouble::Unknown(why) => {
                Trouble::Unknown(format!("run {id} may have been launched ({why}): ask `wvm status {id}`"))
            }
            other => other,
        })
    }
}
