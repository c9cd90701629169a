//! Who is in the fleet and how they reach each other: identities, mutual TLS, membership and the name tree.

pub mod clock;
pub mod files;
pub mod tls;

mod activity;
mod authority;
mod binding;
mod credentials;
mod link;
mod membership;
mod record;
mod relay;
mod swim;
mod tree;

pub use activity::Wire;
pub use authority::{Authority, Enrolment, Invitation, RENEW_WITHIN, new_key};
pub use binding::{Author, Binding, Bound, HostBinding, Meaning};
pub use credentials::Credentials;
pub use link::{Link, LinkError, Links, Reply, STREAM_WINDOW};
pub use membership::Membership;
pub use record::{Member, MemberFlags, RelayedAddress, prefer_listening};
pub use relay::{Relay, answer_relay};
pub use swim::{Announcement, GOSSIP_BYTES, GOSSIP_PATH, MEMBER_RECORDS_PATH, Moment, Outgoing, Swim, SwimInput};
pub use tree::Tree;
pub use wvm_types::{Entry, Found, Sort};
