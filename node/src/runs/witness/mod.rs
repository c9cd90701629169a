//! Runs that outlive a host. `wvm_worklet::witness` has the rules, and these files carry them out.
//!
//! | File | Whose side |
//! | --- | --- |
//! | `confirming.rs` | The custodian's: it has a majority accept each effect, and says whether it still has the run |
//! | `voting.rs` | The witness's: it commits what it accepts and what it promises |
//! | `watching.rs` | The witness's: it asks the custodians in turn, and notices when none answers for the run |
//! | `taking.rs` | The taker's: it gathers the promises, and begins the new epoch |
//! | `restarts.rs` | The same for a resident, and the side of the host that it starts again on |

mod backoff;
mod confirming;
mod restarts;
mod taking;
mod voting;
mod watching;

pub(super) use voting::Witnessed;
