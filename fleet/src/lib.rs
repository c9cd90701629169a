//! Who is in the fleet and how they reach each other: identities, mutual TLS, membership and the name tree.

pub mod clock;
pub mod files;
pub mod tls;

mod authority;
mod binding;
mod card;
mod credentials;
mod link;
mod membership;
mod swim;
mod tree;

pub use authority::{Authority, Enrolment, Invitation, RENEW_WITHIN, new_key};
pub use binding::{Author, Binding, Bound, HostBinding, Meaning};
pub use card::{Member, Wishes};
pub use credentials::Credentials;
pub use link::{Link, LinkError, Links, Reply};
pub use membership::Membership;
pub use swim::{CARDS_PATH, GOSSIP_BYTES, GOSSIP_PATH, Swim, SwimInput};
pub use tree::Tree;
pub use wvm_types::{Entry, Found, Sort};
