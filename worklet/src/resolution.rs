//! An operator's way out for a run that is in doubt, or whose custodian is gone: a new epoch (promise 3).

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use wvm_types::{Digest, Document, Kind, Name, Outcome, RunId, Signed, Time, limits};

use crate::{ControlStep, Entry, Rank, Reason, Record, Refusal, Run, Verifier, World};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Resolution {
    pub run: RunId,
    /// The digest of the trail that the run is to go on from.
    pub point: Digest,
    /// The host that takes it over.
    pub host: Name,
    /// Whether to make the stop that is due again. If not, it has failed.
    pub retry: bool,
    pub at: Time,
}

impl Document for Resolution {
    const PURPOSE: &str = "resolution";
    const SIGNED_BY: Kind = Kind::Operator;
}

impl Resolution {
    fn output(&self, operator: &Name) -> serde_json::Value {
        json!({"by": operator, "retry": self.retry, "epoch": self.at.as_millis()})
    }
}

pub(crate) const STEP: &str = "(resolved)";

impl Verifier {
    /// The resolution and the operator who signed it, if it lets `host` take this run over at `time`.
    fn resolution(&self, run: &Run, signed: &Signed, host: &Name, time: Time) -> Result<(Resolution, Name), Refusal> {
        let (resolution, signer) = self.trust.open::<Resolution>(signed)?;
        signer.valid_at(time.max(run.launched))?;
        if resolution.point != run.point() || resolution.host != *host || run.verdict().is_some() {
            return Err(Reason::Unauthorized.because("the run is not where the resolution says: look at it again"));
        }
        if resolution.at.as_millis() <= run.epoch()
            || resolution.at > time + limits::CLOCK_SKEW
            || resolution.at.as_millis() >= Rank::EPOCHS
        {
            return Err(Reason::Clock.because(format!(
                "the clock of {signer} said {}, which does not fit {time} on {host}",
                resolution.at
            )));
        }
        Ok((resolution, signer.name.clone()))
    }

    pub(crate) fn check_resolution(&self, run: &Run, entry: &Entry, host: &Name) -> Result<(), Refusal> {
        let signed = entry
            .signatures
            .first()
            .ok_or_else(|| Reason::Unauthorized.because(format!("no operator gave {host} the run")))?;
        let (resolution, operator) = self.resolution(run, signed, host, entry.record.ended)?;
        if entry.record.output != resolution.output(&operator) || entry.state != run.signed_state {
            return Err(Reason::Unauthorized.because(format!("{host} did more than the resolution says")));
        }
        Ok(())
    }

    /// Takes a run over on this host, in a new epoch.
    pub fn resolve(&self, mut run: Run, signed: Signed, world: &dyn World) -> Result<Run, Refusal> {
        let (me, now) = (&world.signer().identity.name, world.now());
        let (resolution, operator) = self.resolution(&run, &signed, me, now)?;
        let taken = Record {
            host: Some(me.clone()),
            control: Some(ControlStep::Resolution),
            output: resolution.output(&operator),
            notes: vec!["work may be repeated: a host that had the run goes on with it until it hears of this".into()],
            ..Record::new(STEP, Outcome::Ok, now)
        };
        run.append(taken, (None, vec![signed]), world);
        for stop in if resolution.retry { Vec::new() } else { run.route.stops_on_hosts() } {
            let error = Some(format!("how it ended is unknown, and {operator} gave it up"));
            let given_up = Record::new(run.name_of(&stop), Outcome::Interrupted, now);
            run.append(
                Record {
                    undo: stop.undoes.is_some(),
                    host: stop.host,
                    control: stop.control,
                    error,
                    is_unaccounted: stop.control.is_none(),
                    ..given_up
                },
                (None, Vec::new()),
                world,
            );
        }
        Ok(run)
    }
}
