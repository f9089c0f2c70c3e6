//! The caller's end of a generation.

use std::fmt;

use super::Generator;
use super::engine::Event;
use crate::{Error, Result};

/// An answer that is being generated. It iterates over one [`Piece`] for each token, and ends after
/// an error or a piece that [finishes](Piece::finish) it. Dropping it cancels the rest.
#[must_use]
pub struct Generation {
    generator: Generator,
    /// `None` once it has ended.
    pieces: Option<flume::Receiver<Result<Piece>>>,
}

/// One token of an answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// The token that was picked.
    pub token: u32,
    /// The text that has become certain. It is empty while a character is incomplete, or a stop
    /// string may have begun.
    pub text: String,
    /// Why the answer ends, if it does so here.
    pub finish: Option<Finish>,
    /// How many of the prompt's tokens were in a cache already.
    pub reused_tokens: usize,
    /// The model's own logits, [if asked for](super::GenerateOptions::with_logits).
    pub logits: Vec<f32>,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it, it reached a stop string, or its JSON is complete.
    Stop,
    /// It has the most tokens allowed, or fills the context.
    Length,
}

impl Generation {
    pub(super) fn new(generator: Generator, pieces: flume::Receiver<Result<Piece>>) -> Self {
        Self {
            generator,
            pieces: Some(pieces),
        }
    }

    /// As [`Iterator::next`], under any async runtime.
    pub async fn next_async(&mut self) -> Option<Result<Piece>> {
        let received = self.pieces.as_ref()?.recv_async().await;
        Some(self.accept(received))
    }

    /// Waits for the rest of the text.
    pub fn text(self) -> Result<String> {
        self.map(|piece| Ok(piece?.text)).collect()
    }

    fn accept(&mut self, received: Result<Result<Piece>, flume::RecvError>) -> Result<Piece> {
        let piece = received.unwrap_or_else(|_| Err(Error::from(tindra::runtime::Error::ShutDown)));
        if !piece.as_ref().is_ok_and(|piece| piece.finish.is_none()) {
            self.pieces = None;
        }
        piece
    }
}

impl Iterator for Generation {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        let received = self.pieces.as_ref()?.recv();
        Some(self.accept(received))
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        // The engine tells by the channel which generation has gone.
        if self.pieces.take().is_some() {
            _ = self.generator.0.events.send(Event::Abandoned);
        }
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation")
            .field("has_ended", &self.pieces.is_none())
            .finish_non_exhaustive()
    }
}
