//! Loom's models of a call: its sender, whoever stops it, and the link's thread, in every order.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};

use loom::thread;
use tindra_backend::{Error, Result};
use tindra_ir::{Constant, Tensor};
use tokio_stream::Stream;

use super::calls::Calls;
use crate::stop::StopSignal;
use crate::wire::proto::{Request, request::Kind};
use crate::wire::{Outbox, OutboxStream, OutgoingMessage, Packer, Urgency};

const ID: u64 = 1;

#[derive(Debug, PartialEq)]
enum Sent {
    Head,
    Chunk,
    Cancel,
}

/// Sends a request and one chunk as a run does, and gives the ways in which the call ends.
fn send(calls: &Arc<Calls<()>>, stop: &StopSignal) -> mpsc::Receiver<Result<()>> {
    let mut packer = Packer::default();
    let (end, ends) = mpsc::channel();
    let hooked = calls.clone();
    packer.weight(&Constant::from(Tensor::scalar(1f32)));
    let message = OutgoingMessage::new(ID, Request { id: ID, kind: None }, packer);
    calls.send(
        ID,
        Urgency::Priority(0),
        Ok(message),
        Box::new(move |answer| end.send(answer).unwrap()),
    );
    stop.on_set(Box::new(move || hooked.cancel(ID)));
    ends
}

fn take(outgoing: &mut OutboxStream<Request>) -> Option<Sent> {
    let Poll::Ready(request) =
        Pin::new(outgoing).poll_next(&mut Context::from_waker(Waker::noop()))
    else {
        return None;
    };
    Some(match request?.kind {
        Some(Kind::Chunk(_)) => Sent::Chunk,
        Some(Kind::Cancel(_)) => Sent::Cancel,
        _ => Sent::Head,
    })
}

/// A table of calls, its stream, and a stop that another thread sets.
fn stopping() -> (
    Arc<Calls<()>>,
    OutboxStream<Request>,
    Arc<StopSignal>,
    thread::JoinHandle<()>,
) {
    let (outbox, outgoing) = Outbox::open();
    let calls = Arc::new(Calls::new(outbox));
    let stop = Arc::new(StopSignal::default());
    let hooked = stop.clone();
    (calls, outgoing, stop, thread::spawn(move || hooked.set()))
}

#[test]
fn a_stopped_call_is_never_sent_or_is_cancelled_last() {
    loom::model(|| {
        let (calls, mut outgoing, stop, stopper) = stopping();
        let link = thread::spawn(move || ([take(&mut outgoing), take(&mut outgoing)], outgoing));
        let ends = send(&calls, &stop);
        stopper.join().unwrap();
        let (early, mut outgoing) = link.join().unwrap();
        let sent: Vec<_> = early
            .into_iter()
            .flatten()
            .chain(std::iter::from_fn(|| take(&mut outgoing)))
            .collect();
        match (&sent[..], &ends.try_iter().collect::<Vec<_>>()[..]) {
            ([], [Err(Error::Stopped)])
            | ([Sent::Head, Sent::Cancel] | [Sent::Head, Sent::Chunk, Sent::Cancel], []) => {}
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn a_call_ends_once_among_its_reply_a_stop_and_a_loss() {
    loom::model(|| {
        let (calls, mut outgoing, stop, stopper) = stopping();
        let replied = calls.clone();
        let link = thread::spawn(move || {
            let is_heard = take(&mut outgoing).is_some();
            if is_heard {
                replied.end(ID, || Ok(()));
            }
            replied.lose(&Error::Lost(String::new()));
            is_heard
        });
        let ends = send(&calls, &stop);
        stopper.join().unwrap();
        match (
            link.join().unwrap(),
            &ends.try_iter().collect::<Vec<_>>()[..],
        ) {
            (true, [Ok(())]) | (false, [Err(Error::Stopped | Error::Lost(_))]) => {}
            other => panic!("{other:?}"),
        }
    });
}
