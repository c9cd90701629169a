use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{TrustError, limits, text::clip};

/// A host's final no to a worklet, with the reason for programs and the message for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    Malformed,
    TooLarge,
    /// A format that this release does not know.
    Version,
    /// A signature, a certificate or the chain of the trail does not hold.
    Forged,
    /// Signed truly, but outside what the charter allows.
    Unauthorized,
    Expired,
    Clock,
    Replayed,
    /// It is of an epoch that an operator or a takeover has ended.
    Superseded,
    /// It is a delta, and this host no longer has what comes before. The whole envelope may still be taken.
    Abridged,
    Budget,
    Module,
    /// A reason from a later release.
    #[serde(other)]
    Other,
}

impl Reason {
    pub fn because(self, message: impl ToString) -> Refusal {
        Refusal { reason: self, message: clip(&message.to_string(), limits::ERROR_BYTES) }
    }
}

impl From<TrustError> for Refusal {
    fn from(error: TrustError) -> Self {
        let reason = match error {
            TrustError::Unreadable | TrustError::Stranger | TrustError::Forged(_) => Reason::Forged,
            TrustError::OutOfDate { .. } => Reason::Expired,
            TrustError::WrongSigner { .. } | TrustError::Revoked { .. } | TrustError::Powerless { .. } => {
                Reason::Unauthorized
            }
            TrustError::Unknown(..) => Reason::Version,
        };
        reason.because(error)
    }
}
