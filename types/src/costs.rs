//! Counts the costly things that the present thread has done. They do not vary with the machine, as times do, so a test
//! whose hosts share one thread can assert them.

use std::cell::Cell;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Costs {
    pub signatures: usize,
    pub verifications: usize,
    pub hashed_bytes: usize,
    /// Transactions of the journal that wrote something.
    pub commits: usize,
    /// Reads of the journal, outside its commits.
    pub reads: usize,
}

thread_local! {
    static COSTS: Cell<Costs> = Cell::default();
}

impl Costs {
    pub fn note(add: impl FnOnce(&mut Self)) {
        let mut costs = COSTS.get();
        add(&mut costs);
        COSTS.set(costs);
    }

    /// The counts since the last call.
    pub fn take() -> Self {
        COSTS.take()
    }
}
