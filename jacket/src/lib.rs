//! Conditions, `${ }` templates and the jacket: may this junction run now, again, or no more?
//!
//! Pure: the time and every fact are arguments.

pub mod shape;

mod calendar;
mod expression;
mod jacket;
mod quick;
mod schedule;
mod scope;
mod template;
mod values;
mod wake;
mod zone;

pub use calendar::{Calendar, Period};
pub use expression::Expression;
pub use jacket::{Jacket, JacketSpec, Lock, Retry};
pub use schedule::{Missed, Schedule};
pub use scope::{Scope, Vocabulary};
pub use template::{Template, Text};
pub use wake::{ENDED, MESSAGE, TUPLE, Wake};
pub use zone::Zone;
