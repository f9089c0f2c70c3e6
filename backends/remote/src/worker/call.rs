//! One open request, which is answered exactly once.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use super::session::Session;
use crate::stop::Stop;
use crate::wire::proto::{Failure, Reply, failure::Code, reply};
use crate::wire::{Letter, Packer, Rank};

/// A reply, with the tensors that follow it and whatever pays for them meanwhile.
pub struct Answer {
    pub kind: reply::Kind,
    pub packer: Packer,
    pub held: Option<Box<dyn Any + Send>>,
}

impl From<reply::Kind> for Answer {
    fn from(kind: reply::Kind) -> Self {
        Self {
            kind,
            packer: Packer::default(),
            held: None,
        }
    }
}

pub fn letter(id: u64, answer: Result<Answer, Failure>) -> Letter<Reply> {
    let Answer { kind, packer, held } =
        answer.unwrap_or_else(|failure| reply::Kind::Failure(failure).into());
    held.into_iter().fold(
        Letter::new(
            id,
            Reply {
                id,
                kind: Some(kind),
            },
            packer,
        ),
        Letter::holding,
    )
}

/// Dropping it unanswered, as a panic does, reports a failure.
pub struct Call {
    pub session: Arc<Session>,
    pub stop: Arc<Stop>,
    pub arrived: Instant,
    id: u64,
    rank: Rank,
    is_answered: bool,
}

impl Call {
    pub fn new(session: Arc<Session>, id: u64, rank: Rank, stop: Arc<Stop>) -> Self {
        Self {
            session,
            stop,
            arrived: Instant::now(),
            id,
            rank,
            is_answered: false,
        }
    }

    pub fn answer(mut self, answer: Result<Answer, Failure>) {
        self.post(answer);
    }

    fn post(&mut self, answer: Result<Answer, Failure>) {
        self.is_answered = true;
        let rank = if answer.is_ok() {
            self.rank
        } else {
            Rank::Control
        };
        self.session
            .end_call(self.id, rank, letter(self.id, answer));
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if !self.is_answered {
            self.post(Err(Failure::new(
                Code::Failed,
                "the worker failed while serving the request",
            )));
        }
    }
}
