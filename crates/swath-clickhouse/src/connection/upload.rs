//! The one way that rows cross the wire, for `load` and `simulate` alike.

use std::io::{self, Read};

use futures_util::{StreamExt, stream};
use swath_core::Result;
use tokio::sync::mpsc;

use super::Client;

const PIECES_AHEAD: usize = 4;

/// Rows in pieces, which are made on another thread as the server takes them, in bounded memory.
pub struct Upload(Box<dyn Iterator<Item = io::Result<Vec<u8>>> + Send>);

impl Upload {
    /// Large enough that handing a piece over costs little.
    pub const PIECE: usize = 1 << 19;

    pub fn made(pieces: impl Iterator<Item = Vec<u8>> + Send + 'static) -> Self {
        Self(Box::new(pieces.map(Ok)))
    }

    pub fn read(mut reader: impl Read + Send + 'static) -> Self {
        Self(Box::new(std::iter::from_fn(move || {
            let mut piece = Vec::with_capacity(Self::PIECE);
            let read = reader.by_ref().take(Self::PIECE as u64).read_to_end(&mut piece);
            read.map(|count| (count > 0).then_some(piece)).transpose()
        })))
    }

    fn stream(self) -> impl stream::Stream<Item = io::Result<Vec<u8>>> {
        let (sender, mut pieces) = mpsc::channel(PIECES_AHEAD);
        let maker = tokio::task::spawn_blocking(move || {
            for piece in self.0 {
                let has_failed = piece.is_err();
                if sender.blocking_send(piece).is_err() || has_failed {
                    return;
                }
            }
        });
        // A maker that panicked must not look like one that finished.
        let end = stream::once(async { Ok(maker.await.map(|()| Vec::new())?) });
        stream::poll_fn(move |context| pieces.poll_recv(context)).chain(end)
    }
}

impl Client {
    /// Sends an insert with its rows, and returns how many the server has acknowledged. If a proxy
    /// gives up on the reply, the outcome is looked up.
    pub async fn upload(&self, insert: &str, format: &str, rows: Upload) -> Result<u64> {
        // In the body, since it may be too long for a URL.
        let statement = stream::iter([Ok(format!("{insert} FORMAT {format}\n").into_bytes())]);
        self.send(reqwest::Body::wrap_stream(statement.chain(rows.stream()))).await
    }
}
