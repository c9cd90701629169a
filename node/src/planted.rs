//! Mistakes that the simulator plants in a host, to show that its checkers would find them.
//!
//! Without the feature `planted-bugs`, [`Env::has`](crate::Env::has) is a constant false, and none of them is compiled.

#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Bug {
    /// Takes a request that was not answered for one that was not sent.
    SilenceMeansNo,
    /// Acknowledges a worklet before committing it.
    AcknowledgeFirst,
    /// Begins a change without committing its mark.
    UnsavedMark,
    /// Goes on before an undo has taken effect.
    HastyUndo,
    /// Keeps the leases of locks in memory alone.
    UnsavedLease,
    /// Runs the junctions of a dry run in earnest.
    WetRun,
    /// Does not wake a parked run at its time.
    NoAlarm,
    /// Leaves the calls of an attempt that failed out of its record.
    ForgottenCalls,
    /// Acknowledges events before committing them.
    AcknowledgeEventsFirst,
    /// Takes a parcel of events out of the outbox although it was not acknowledged.
    DroppedParcel,
    /// Keeps what rules remember in memory alone.
    UnsavedRuleState,
    /// Never swaps member records once it has found the fleet.
    NoSwaps,
    /// Never compares the replicated map with another host's.
    NoComparing,
    /// Begins a change of a run with witnesses without telling them.
    UnwitnessedMark,
    /// As a witness, accepts what comes from an epoch that it has promised to end.
    WitnessAcceptsOldEpoch,
    /// Votes as a witness although it has been rebuilt since the launch.
    RebuiltWitnessVotes,
    /// Takes the word of other hosts for what a route function has asked.
    NoReplay,
}
