//! Finds where each message ends in a listener's stream of bytes.

use anyhow::{Result, ensure};
use tokio::io::{AsyncBufRead, AsyncBufReadExt as _, AsyncReadExt as _};
use wvm_gauges::Packager;
use wvm_types::limits;

/// A longer message is cut.
const MESSAGE_BYTES: usize = limits::EVENT_BYTES;

/// A message ends with a newline or a NUL. One of syslog may instead start with its length, as in RFC 6587.
pub struct Framing {
    is_syslog: bool,
    /// XML in UTF-16 has NULs of its own.
    ends_at_nul: bool,
    /// Whether this sender has ended a message with a NUL, as Python's `SysLogHandler` does.
    has_sent_nul: bool,
}

impl Framing {
    pub fn of(format: Option<&Packager>) -> Self {
        Self {
            is_syslog: matches!(format, Some(Packager::Syslog)),
            ends_at_nul: !matches!(format, Some(Packager::Xml)),
            has_sent_nul: false,
        }
    }

    /// There is none once the stream has ended.
    pub async fn next(&mut self, stream: &mut (impl AsyncBufRead + Unpin)) -> Result<Option<Vec<u8>>> {
        let mut message = Vec::new();
        while self.is_syslog && message.len() < 9 && stream.fill_buf().await?.first().is_some_and(u8::is_ascii_digit) {
            message.push(stream.read_u8().await?);
        }
        if let Ok(length) = String::from_utf8_lossy(&message).parse()
            && stream.fill_buf().await?.starts_with(b" ")
        {
            message.push(stream.read_u8().await?);
            if stream.fill_buf().await?.starts_with(b"<") {
                return counted(stream, length).await.map(Some);
            }
        }
        loop {
            let buffered = stream.fill_buf().await?;
            if buffered.is_empty() {
                return Ok(Some(message).filter(|message| !message.is_empty()));
            }
            let end = self.end_in(buffered);
            let length = end.map_or(buffered.len(), |end| end + 1);
            message.extend(&buffered[..length.min(MESSAGE_BYTES - message.len())]);
            stream.consume(length);
            if end.is_some() {
                return Ok(Some(message));
            }
        }
    }

    /// The place of the byte that ends the message. A sender of syslog that ends its messages with NULs may have newlines
    /// within them, as in a traceback.
    fn end_in(&mut self, bytes: &[u8]) -> Option<usize> {
        let is_nul = |byte: &u8| *byte == 0 && self.ends_at_nul;
        let first = bytes.iter().position(|byte| *byte == b'\n' || is_nul(byte))?;
        let rest = &bytes[first..];
        let goes_on = self.is_syslog && (self.has_sent_nul || !rest.starts_with(b"\n<") && rest.contains(&0));
        let end = if goes_on { first + rest.iter().position(is_nul)? } else { first };
        self.has_sent_nul |= bytes[end] == 0;
        Some(end)
    }
}

async fn counted(stream: &mut (impl AsyncBufRead + Unpin), length: u64) -> Result<Vec<u8>> {
    let mut message = stream.take(length);
    let mut kept = Vec::new();
    (&mut message).take(MESSAGE_BYTES as u64).read_to_end(&mut kept).await?;
    tokio::io::copy(&mut message, &mut tokio::io::sink()).await?;
    ensure!(message.limit() == 0, "the last message was cut short");
    Ok(kept)
}
