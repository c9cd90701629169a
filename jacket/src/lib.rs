//! Conditions, `${ }` templates and the jacket: may this junction run now, again, or no more?
//!
//! Pure: the time and every fact are arguments.

mod expression;
mod jacket;
mod scope;
mod template;

pub use expression::Expression;
pub use jacket::{Jacket, JacketSpec, Lock, Retry};
pub use scope::{Scope, Vocabulary};
pub use template::{Template, Text};
