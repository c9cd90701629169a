//! Reads the bodies of requests, within a limit on each and on all together.

use std::{iter::successors, sync::Arc, time::Duration};

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt as _;
use http::StatusCode;
use http_body_util::{BodyExt as _, LengthLimitError, Limited};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use wvm_types::limits;

use crate::{Error, Result};

/// How long a body may stand still.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
#[error("this host has its limit of bytes on their way in: try again")]
struct NoRoom;

/// The bytes that the bodies of one kind of request may have between them.
pub struct Buffer(Arc<Semaphore>);

/// What one body has taken of a buffer, until this is dropped. It is nothing once the buffer has run out.
pub type Room = Arc<Mutex<Option<OwnedSemaphorePermit>>>;

impl Buffer {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(Semaphore::new(bytes)))
    }

    /// Has a body take room as it is read. So a slow sender holds only as much as it has sent.
    pub fn meter(&self, body: Body) -> (Body, Room) {
        let buffer = self.0.clone();
        let take = move |bytes: usize| buffer.clone().try_acquire_many_owned(bytes as u32).ok();
        let room = Room::new(Mutex::new(take(0)));
        let taken = room.clone();
        let chunks = body.into_data_stream().map(move |chunk| {
            let (chunk, mut taken) = (chunk?, taken.lock());
            let Some(mut so_far) = taken.take() else { return Ok(chunk) };
            so_far.merge(take(chunk.len()).ok_or_else(|| axum::Error::new(NoRoom))?);
            *taken = Some(so_far);
            Ok::<_, axum::Error>(chunk)
        });
        (Body::from_stream(chunks), room)
    }
}

pub async fn read(body: Body, what: &str, limit: usize) -> Result<Bytes> {
    read_up_to(body, limit, what, limit).await
}

async fn read_up_to(body: Body, most: usize, what: &str, limit: usize) -> Result<Bytes> {
    let mut body = Limited::new(body, most);
    let mut whole = BytesMut::new();
    let late = |_| Error::new(StatusCode::REQUEST_TIMEOUT, format!("nothing more of {what} came for {TIMEOUT:?}"));
    let error = loop {
        match timeout(TIMEOUT, body.frame()).await.map_err(late)? {
            Some(Ok(frame)) => whole.extend_from_slice(&frame.into_data().unwrap_or_default()),
            Some(Err(error)) => break error,
            None => return Ok(whole.freeze()),
        }
    };
    drop(whole);
    if error.is::<LengthLimitError>() {
        let why = format!("{what} is over the limit of {}", limits::size(limit));
        Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, why))
    } else if successors(error.source(), |it| (*it).source()).any(|it| it.is::<NoRoom>()) {
        // The rest is read and dropped, so that the sender is there for the answer.
        while let Ok(Some(Ok(_))) = timeout(TIMEOUT, body.frame()).await {}
        Err(Error::busy(NoRoom))
    } else {
        Err(Error::bad(format!("{what} was cut short: {error}")))
    }
}

/// `limit` is on the document: the body may be larger, since base64 is.
pub async fn read_json<T: DeserializeOwned>(body: Body, what: &str, limit: usize) -> Result<T> {
    serde_json::from_slice(&read_up_to(body, 2 * limit, what, limit).await?)
        .map_err(|why| Error::bad(format!("{what} cannot be read: {why}")))
}
