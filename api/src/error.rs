//! An answer that is not 2xx.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use tracing::error;
use wvm_node::runs::NotTaken;
use wvm_protocol::Problem;
use wvm_worklet::Refusal;

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub struct Error {
    pub status: StatusCode,
    pub problem: Problem,
}

impl Error {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self {
            status,
            problem: Problem { error: message.to_string(), reason: None, missing: Vec::new(), fetching: false },
        }
    }

    pub fn bad(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// Nothing was done, and the same request may succeed later.
    pub fn busy(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }
}

impl From<anyhow::Error> for Error {
    fn from(why: anyhow::Error) -> Self {
        error!("{why:#}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{why:#}"))
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { reason, message }: Refusal) -> Self {
        let mut error = Self::new(StatusCode::UNPROCESSABLE_ENTITY, message);
        error.problem.reason = Some(reason);
        error
    }
}

impl From<NotTaken> for Error {
    fn from(not_taken: NotTaken) -> Self {
        let error = not_taken.to_string();
        match not_taken {
            NotTaken::Refused(refusal) => refusal.into(),
            NotTaken::Busy(why) => Self::busy(why),
            NotTaken::Missing(missing) => {
                let mut error = Self::new(StatusCode::FAILED_DEPENDENCY, error);
                error.problem.missing = missing;
                error
            }
            NotTaken::Fetching(why) => {
                let mut error = Self::busy(why);
                error.problem.fetching = true;
                error
            }
            NotTaken::Fault(why) => why.into(),
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.status, Json(self.problem)).into_response()
    }
}
