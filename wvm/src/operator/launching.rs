//! Signs the charter of one run, and launches it on one host at most.

use std::sync::Arc;

use wvm_author::{Uploads, Worklet};
use wvm_fleet::{Link, clock};
use wvm_protocol::{RunQuery, new_run_id, routes};
use wvm_types::{Name, Object, RunId, Signed, Span};
use wvm_worklet::{Charter, Mandate, Report, Rerun, Run};

use super::{Operator, Trouble, call_uploading};

const LAUNCH_TRIES: u32 = 3;

struct Launch<'a> {
    id: RunId,
    is_urgent: bool,
    uploads: &'a Uploads,
    wait: Option<Span>,
}

impl Operator {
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
    pub async fn rerun(&self, earlier: &Run, rerun: Rerun, dry_run: bool) -> Result<Report, Trouble> {
        let id = new_run_id();
        let rerun = Arc::new(rerun);
        let launch = Launch { id, is_urgent: earlier.plan.is_urgent(), uploads: &Uploads::new(), wait: None };
        let charter_for =
            |origin| earlier.charter_of_rerun(rerun.clone(), clock::now(), Mandate::Once { id, origin, dry_run });
        self.sign_and_launch(launch, charter_for).await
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
