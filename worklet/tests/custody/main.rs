//! The decisions of custody, one input at a time, with no daemon, sleep or port.

#![expect(clippy::unwrap_used)]

mod children;
mod clock;
mod rig;
mod travel;
mod work;
