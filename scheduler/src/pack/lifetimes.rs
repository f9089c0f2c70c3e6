//! All that packing can work out before it knows the sizes.

use std::ops::Range;

use super::{Buffer, Workspace};
use crate::Error;
use crate::lists::Lists;

/// Pairs of buffers alive together are listed only up to this many, so that time and memory stay
/// linear.
const BASE_PAIRS: usize = 250_000;
const PAIRS_PER_BUFFER: usize = 24;

/// The work that tuning may spend on a search, where the heuristics are more than 2% above the peak
/// of live bytes. It takes about ten milliseconds.
const TUNING_WORK: u64 = 4_000_000;
/// With more buffers than this, so short a search gains nothing.
const MOST_SEARCHED: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Event {
    Death(usize),
    Birth(usize),
}

#[derive(Clone, Debug)]
pub(crate) struct Lifetimes {
    /// By buffer: when it lives. No span is empty.
    spans: Vec<Range<usize>>,
    /// In order of time, deaths before births.
    pub(super) events: Vec<Event>,
    /// By buffer: those alive with it. `None` if there are too many.
    pub(super) neighbours: Option<Lists<u32>>,
    /// An order of placement that suited the nominal sizes, or nothing.
    pub(super) tuned: Vec<usize>,
}

impl Lifetimes {
    pub fn new(spans: Vec<Range<usize>>) -> Self {
        let mut timed = Vec::with_capacity(2 * spans.len());
        for (buffer, span) in spans.iter().enumerate() {
            timed.push((span.start, Event::Birth(buffer)));
            timed.push((span.end, Event::Death(buffer)));
        }
        timed.sort_unstable();
        let events: Vec<Event> = timed.into_iter().map(|(_, event)| event).collect();
        let neighbours = neighbours(&events);
        Self {
            spans,
            events,
            neighbours,
            tuned: Vec::new(),
        }
    }

    /// Numbers the distinct times from 0. An empty lifetime is put after all others.
    pub fn of(buffers: &[Buffer]) -> Result<Self, Error> {
        for (index, buffer) in buffers.iter().enumerate() {
            if buffer.lifetime.end < buffer.lifetime.start {
                return Err(Error::BackwardLifetime(index));
            }
        }
        // Two buffers are alive together exactly if they both are when one of them starts.
        let mut starts: Vec<u64> = buffers.iter().map(|buffer| buffer.lifetime.start).collect();
        starts.sort_unstable();
        starts.dedup();
        let rank = |time: u64| starts.partition_point(|&start| start < time);
        let mut spare_time = starts.len();
        let mut spans = Vec::with_capacity(buffers.len());
        for Buffer { lifetime, .. } in buffers {
            if lifetime.is_empty() {
                spans.push(spare_time..spare_time + 1);
                spare_time += 1;
            } else {
                spans.push(rank(lifetime.start)..rank(lifetime.end));
            }
        }
        Ok(Self::new(spans))
    }

    pub fn spans(&self) -> &[Range<usize>] {
        &self.spans
    }

    /// Finds a good order of placement for these sizes. Other sizes of the same network usually
    /// suit it too, and are then placed in one pass.
    pub fn tune(&mut self, sizes: &[usize], alignment: usize) {
        let mut workspace = Workspace::default();
        workspace.reset(sizes.len()).copy_from_slice(sizes);
        if self.neighbours.is_none() || workspace.place(self, alignment).is_err() {
            return;
        }
        if sizes.len() <= MOST_SEARCHED {
            let target = workspace.lower_bound() + workspace.lower_bound() / 50;
            workspace.search(self, target, TUNING_WORK);
        }
        // Lowest fit in this order gives each buffer at most its present offset.
        let mut order: Vec<usize> = (0..sizes.len()).collect();
        order.sort_by_key(|&buffer| workspace.offsets()[buffer]);
        self.tuned = order;
    }
}

/// By buffer: those alive with it, which is the interference graph. `None` if it is too large.
fn neighbours(events: &[Event]) -> Option<Lists<u32>> {
    let count = u32::try_from(events.len() / 2).ok()? as usize;
    let mut alive: Vec<u32> = Vec::new();
    let mut pairs = Vec::new();
    for &event in events {
        match event {
            Event::Death(buffer) => alive.retain(|&other| other as usize != buffer),
            Event::Birth(buffer) => {
                if pairs.len() + alive.len() > BASE_PAIRS + PAIRS_PER_BUFFER * count {
                    return None;
                }
                pairs.extend(alive.iter().map(|&other| (buffer as u32, other)));
                alive.push(buffer as u32);
            }
        }
    }
    let both_ways = pairs
        .iter()
        .flat_map(|&(a, b)| [(a as usize, b), (b as usize, a)]);
    Some(Lists::group(count, both_ways))
}
