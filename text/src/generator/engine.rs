//! Decides what each step of the model is for.
//!
//! A step either reads a chunk of one prompt, or gives one more token to every stream that is
//! answering. The two kinds take turns. Only the streams of the highest priority take part.
//!
//! One thread owns everything here, and hears of all else through one channel. It goes on listening
//! while a step runs on the host, so that it can keep deadlines, and stop a step that is in the
//! way.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use tindra::runtime::{self, Completion, Ticket};
use tindra::{RunOptions, backend};

use super::bounds::MOST_ADMITTED;
use super::decoder::{Decoder, Sharing};
use super::slots::Slots;
use super::stream::Stream;
use crate::{Error, Result};

/// The tokens in a chunk that holds up other streams' answers.
const SHORT_CHUNK: usize = 64;

pub(super) enum Event {
    Arrived(Box<Stream>),
    /// Some stream's caller has gone.
    Abandoned,
    Stepped(Box<Completion>),
    /// The generator has gone, and with it all generations.
    Closed,
}

/// Streams sort by these in the order in which they are served.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StreamId {
    priority: Reverse<i32>,
    arrival: u64,
}

struct Step {
    members: Vec<StreamId>,
    /// The tokens that it reads for each.
    rows: Vec<Vec<u32>>,
    ticket: Ticket,
}

struct Engine {
    decoder: Arc<Decoder>,
    /// The bytes that the caches may hold.
    budget: usize,
    /// It is less than the budget once a device has run out of memory, until no stream is left.
    room: usize,
    streams: BTreeMap<StreamId, Stream>,
    slots: Slots,
    running: Option<Step>,
    arrivals: u64,
    steps: u64,
    was_reading: bool,
    events: flume::Sender<Event>,
}

pub(super) fn no_thread(error: std::io::Error) -> Error {
    runtime::Error::Settings(format!("a thread cannot be started: {error}")).into()
}

/// Starts an engine's thread, and returns the way to it.
pub(super) fn start(decoder: Arc<Decoder>, budget: usize) -> Result<flume::Sender<Event>> {
    let (events, inbox) = flume::unbounded();
    let engine = Engine {
        slots: Slots::new(&decoder.caches),
        decoder,
        budget,
        room: budget,
        streams: BTreeMap::new(),
        running: None,
        arrivals: 0,
        steps: 0,
        was_reading: false,
        events: events.clone(),
    };
    let thread = std::thread::Builder::new().name("tindra-generate".to_owned());
    thread
        .spawn(move || engine.serve(&inbox))
        .map_err(no_thread)?;
    Ok(events)
}

impl Engine {
    fn serve(mut self, inbox: &flume::Receiver<Event>) {
        loop {
            let first = match self
                .streams
                .values()
                .filter_map(|stream| stream.deadline)
                .min()
            {
                Some(deadline) => inbox.recv_deadline(deadline).ok(),
                None => inbox.recv().ok(),
            };
            for event in first.into_iter().chain(inbox.drain()) {
                match event {
                    Event::Arrived(stream) => self.add(*stream),
                    Event::Abandoned => {}
                    Event::Stepped(completion) => self.finish_step(*completion),
                    Event::Closed => return,
                }
            }
            self.drop_unwanted();
            self.stop_step_if_in_the_way();
            while self.running.is_none() && !self.streams.is_empty() {
                if let Err(error) = self.start_step() {
                    let all: Vec<StreamId> = self.streams.keys().copied().collect();
                    self.fail(&all, &error);
                }
            }
        }
    }

    fn add(&mut self, stream: Stream) {
        if self.streams.is_empty() {
            self.room = self.budget;
        }
        self.arrivals += 1;
        let id = StreamId {
            priority: Reverse(stream.priority),
            arrival: self.arrivals,
        };
        self.streams.insert(id, stream);
    }

    fn drop_unwanted(&mut self) {
        let now = Instant::now();
        self.streams.retain(|_, stream| {
            let is_late = stream.deadline.is_some_and(|deadline| deadline <= now);
            if is_late {
                stream.fail(runtime::Error::Timeout.into());
            }
            !is_late && !stream.is_abandoned()
        });
    }

    /// A step that is stopped leaves the caches as they were.
    fn stop_step_if_in_the_way(&self) {
        let Some(step) = &self.running else {
            return;
        };
        let is_wanted = step.members.iter().any(|id| self.streams.contains_key(id));
        let first = self.streams.keys().next();
        let is_overtaken = first.is_some_and(|id| id.priority < step.members[0].priority);
        if !is_wanted || is_overtaken {
            step.ticket.cancel();
        }
    }

    /// The first streams, as many as there is room for, and the bytes that they leave. A stream
    /// that loses its place reads its tokens again later, unless its slot has lasted.
    fn admit(&self) -> (Vec<StreamId>, usize) {
        let mut admitted = Vec::new();
        let mut spare = self.room;
        for (&id, stream) in self.streams.iter().take(MOST_ADMITTED) {
            let bytes = self.decoder.caches.bytes(stream.tokens.len());
            if bytes > spare && !admitted.is_empty() {
                break;
            }
            spare = spare.saturating_sub(bytes);
            admitted.push(id);
        }
        (admitted, spare)
    }

    fn start_step(&mut self) -> Result<()> {
        let (admitted, spare) = self.admit();
        self.slots.keep_owners(&admitted);
        let priority = admitted[0].priority;
        let urgent = admitted.into_iter().filter(|id| id.priority == priority);
        let is_answering =
            |id: &StreamId| self.slots.length(*id) == Some(self.streams[id].tokens.len() - 1);
        let (answering, reading): (Vec<_>, Vec<_>) = urgent.partition(is_answering);

        self.was_reading = !reading.is_empty() && (answering.is_empty() || !self.was_reading);
        let (members, most_tokens) = if self.was_reading {
            self.give_slot(reading[0])?;
            let chunk = match self.decoder.can_split_prompts {
                false => usize::MAX,
                true if answering.is_empty() => self.decoder.bounds.chunk,
                true => self.decoder.bounds.chunk.min(SHORT_CHUNK),
            };
            (vec![reading[0]], chunk)
        } else {
            (self.batch(answering), 1)
        };

        let lengths: Vec<usize> = members
            .iter()
            .filter_map(|&id| self.slots.length(id))
            .collect();
        let unread = |(id, &length): (&StreamId, &usize)| {
            let tokens = &self.streams[id].tokens[length..];
            tokens[..tokens.len().min(most_tokens)].to_vec()
        };
        let rows: Vec<Vec<u32>> = members.iter().zip(&lengths).map(unread).collect();
        let mut context = self.decoder.inputs(&rows, &lengths)?;
        context.set_state(self.slots.state_for(&members, spare)?);

        let options = RunOptions::new()
            .with_priority(priority.0)
            .with_wait_for_room(true);
        let events = self.events.clone();
        let report = move |completion| _ = events.send(Event::Stepped(Box::new(completion)));
        let ticket = self
            .decoder
            .model
            .network()
            .submit_with(context, &options, report);
        self.running = Some(Step {
            members,
            rows,
            ticket,
        });
        Ok(())
    }

    fn give_slot(&mut self, id: StreamId) -> Result<()> {
        let (None, Some(stream)) = (self.slots.length(id), self.streams.get_mut(&id)) else {
            return Ok(());
        };
        // The last token is read in any case, for its logits.
        let reusable = if self.decoder.can_split_prompts {
            stream.tokens.len() - 1
        } else {
            0
        };
        let reused = self.slots.assign(id, &stream.tokens[..reusable])?;
        stream.reused_tokens.get_or_insert(reused);
        Ok(())
    }

    /// The stream that has waited longest, and those that can share its step.
    fn batch(&self, mut answering: Vec<StreamId>) -> Vec<StreamId> {
        answering.sort_by_key(|id| self.streams[id].last_step);
        let length = self.slots.length(answering[0]);
        match self.decoder.sharing {
            Sharing::None => answering.truncate(1),
            Sharing::EqualLengths => answering.retain(|&id| self.slots.length(id) == length),
            Sharing::Any => {}
        }
        answering.truncate(self.decoder.bounds.batch);
        answering
    }

    fn finish_step(&mut self, completion: Completion) {
        let Some(step) = self.running.take() else {
            return;
        };
        let outcome = match completion.into_result() {
            Ok(context) => self.advance(&step, context),
            Err(runtime::Error::Cancelled) => Ok(()),
            Err(error) if is_out_of_memory(&error) && self.slots.len() > 1 => {
                self.room = self.slots.bytes().min(self.room) / 2;
                self.slots = Slots::new(&self.decoder.caches);
                Ok(())
            }
            Err(error) => Err(error.into()),
        };
        if let Err(error) = outcome {
            self.fail(&step.members, &error);
        }
    }

    fn advance(&mut self, step: &Step, mut context: tindra::Context) -> Result<()> {
        if let Some(state) = context.take_state() {
            self.slots.commit(state, &step.rows);
        }
        self.steps += 1;
        for (id, logits) in step
            .members
            .iter()
            .zip(Decoder::logits(&context, step.members.len())?)
        {
            let Some(stream) = self.streams.get_mut(id) else {
                continue;
            };
            stream.last_step = self.steps;
            let has_read_all = self.slots.length(*id) == Some(stream.tokens.len());
            if has_read_all && !stream.advance(logits) {
                self.streams.remove(id);
            }
        }
        Ok(())
    }

    /// The caches may have gone with a device, so the other streams read their tokens again.
    fn fail(&mut self, ids: &[StreamId], error: &Error) {
        for stream in ids.iter().filter_map(|id| self.streams.remove(id)) {
            stream.fail(error.clone());
        }
        self.slots = Slots::new(&self.decoder.caches);
    }
}

fn is_out_of_memory(error: &runtime::Error) -> bool {
    match error {
        runtime::Error::Device { cause, .. } => matches!(cause, backend::Error::OutOfMemory { .. }),
        _ => matches!(error, runtime::Error::OutOfMemory { .. }),
    }
}
