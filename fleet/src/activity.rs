//! When bytes last moved, so that a transfer times out only when it stands still.

use std::{
    convert::Infallible,
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, sleep_until},
};

/// The most that a body hands over at a time. It is the size of a frame of HTTP/2.
const CHUNK: usize = 16 * 1024;

/// A socket, or a tunnel through a relay.
pub trait Wire: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Wire for T {}

#[derive(Clone)]
pub(crate) struct Activity(Arc<Mutex<Instant>>);

impl Activity {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }

    pub fn note(&self) {
        *self.0.lock() = Instant::now();
    }

    pub fn latest(&self) -> Instant {
        *self.0.lock()
    }

    /// Ends once nothing has been noted for this long, counted from now at the earliest.
    pub async fn silence(&self, length: Duration) {
        let mut due = Instant::now() + length;
        while Instant::now() < due {
            sleep_until(due).await;
            due = self.latest() + length;
        }
    }

    /// Notes each read of a wire.
    pub fn watch<W: Wire>(&self, wire: W) -> Watched<W> {
        Watched { wire, reads: self.clone() }
    }

    /// Notes each chunk of a body as the receiver makes room for it.
    pub fn pace(&self, body: Bytes) -> Paced {
        Paced { rest: body, progress: self.clone() }
    }
}

pub(crate) struct Watched<W> {
    wire: W,
    reads: Activity,
}

impl<W: Wire> AsyncRead for Watched<W> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.wire).poll_read(cx, buffer);
        if read.is_ready() {
            self.reads.note();
        }
        read
    }
}

impl<W: Wire> AsyncWrite for Watched<W> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.wire).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.wire).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.wire.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.wire).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.wire).poll_shutdown(cx)
    }
}

pub(crate) struct Paced {
    rest: Bytes,
    progress: Activity,
}

impl Body for Paced {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.progress.note();
        let length = self.rest.len().min(CHUNK);
        Poll::Ready((length > 0).then(|| Ok(Frame::data(self.rest.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.rest.len() as u64)
    }
}
