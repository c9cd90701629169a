//! Who is in the fleet and how they reach each other: identities, mutual TLS and membership.

pub mod clock;
pub mod files;
pub mod tls;

mod authority;
mod card;
mod credentials;
mod link;
mod membership;
mod swim;

pub use authority::{Authority, Enrolment, Invitation, new_key};
pub use card::{Member, Wishes};
pub use credentials::Credentials;
pub use link::{Link, LinkError, Links, Reply};
pub use membership::Membership;
pub use swim::{CARDS_PATH, GOSSIP_BYTES, GOSSIP_PATH, Swim, SwimInput};
