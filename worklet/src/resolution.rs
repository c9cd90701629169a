//! An operator's way out for a run that is in doubt, or whose custodian is gone: a new epoch (promise 3).

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use wvm_types::{Digest, Document, Kind, Name, Outcome, RunId, Signed, Time, is_default, limits};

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
    /// Whether a run with witnesses is to go on without them, and so without their promises.
    #[serde(default, skip_serializing_if = "is_default")]
    pub force: bool,
}

impl Document for Resolution {
    const PURPOSE: &str = "resolution";
    const SIGNED_BY: Kind = Kind::Operator;
}

impl Resolution {
    fn output(&self, operator: &Name) -> serde_json::Value {
        let mut output = json!({"by": operator, "retry": self.retry, "epoch": self.at.as_millis()});
        if self.force {
            output["force"] = true.into();
        }
        output
    }
}

pub(crate) const STEP: &str = "(resolved)";

impl Verifier {
    /// The resolution and the operator who signed it, if it lets `host` take this run over at `time`.
    pub fn resolution(
        &self,
        run: &Run,
        signed: &Signed,
        host: &Name,
        time: Time,
    ) -> Result<(Resolution, Name), Refusal> {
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

    /// Refuses to resolve a run with witnesses in an epoch that they have not promised, unless the operator forces it.
    fn check_promised(&self, run: &Run, resolution: &Resolution, promises: &[Signed]) -> Result<(), Refusal> {
        let needs_promises = run.is_witnessed() && !resolution.force;
        if needs_promises && self.promised_epoch(run, promises, &resolution.host)? != resolution.at.as_millis() {
            return Err(Reason::Unauthorized.because("the witnesses promised another epoch than the resolution's"));
        }
        Ok(())
    }

    pub(crate) fn check_resolution(&self, run: &Run, entry: &Entry, host: &Name) -> Result<(), Refusal> {
        let (signed, promises) = entry
            .signatures
            .split_first()
            .ok_or_else(|| Reason::Unauthorized.because(format!("no operator gave {host} the run")))?;
        let (resolution, operator) = self.resolution(run, signed, host, entry.record.ended)?;
        if entry.record.output != resolution.output(&operator) || entry.state != run.signed_state {
            return Err(Reason::Unauthorized.because(format!("{host} did more than the resolution says")));
        }
        self.check_promised(run, &resolution, promises)
    }

    /// Takes a run over on this host, in a new epoch. `promises` are those of its witnesses, if it has any.
    pub fn resolve(
        &self,
        mut run: Run,
        signed: Signed,
        promises: Vec<Signed>,
        world: &dyn World,
    ) -> Result<Run, Refusal> {
        let (me, now) = (&world.signer().identity.name, world.now());
        let (resolution, operator) = self.resolution(&run, &signed, me, now)?;
        self.check_promised(&run, &resolution, &promises)?;
        let note = match (run.is_witnessed(), resolution.force) {
            (true, false) => "a majority of its witnesses has fenced off the hosts that had the run",
            (true, true) => "it goes on without its witnesses, so it may be at work twice, and no host takes it over",
            (false, _) => "work may be repeated: a host that had the run goes on with it until it hears of this",
        };
        let taken = Record {
            host: Some(me.clone()),
            control: Some(ControlStep::Resolution),
            output: resolution.output(&operator),
            notes: vec![note.into()],
            ..Record::new(STEP, Outcome::Ok, now)
        };
        run.append(taken, (None, [signed].into_iter().chain(promises).collect()), world);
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
