//! All that packing can work out before it knows the sizes.

use std::ops::Range;

use super::{Buffer, Workspace};
use crate::Error;
use crate::lists::Lists;

/// Pairs of buffers alive together are listed only up to this many, so that time and memory stay
/// linear.
const BASE_PAIRS: usize = 250_000;
const PAIRS_PER_BUFFER: usize = 24;

/// The search that tuning may add where the heuristics are more than 2% off: about ten
/// milliseconds, which can get somewhere with up to so many buffers.
const TUNING_WORK: u64 = 4_000_000;
const MOST_SEARCHED: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Event {
    Death(usize),
    Birth(usize),
}

#[derive(Clone, Debug)]
pub(crate) struct Lifetimes {
    /// None is empty.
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
        let ends = spans.iter().enumerate();
        let ends = ends.flat_map(|(buffer, span)| {
            [
                (span.start, Event::Birth(buffer)),
                (span.end, Event::Death(buffer)),
            ]
        });
        let mut timed: Vec<_> = ends.collect();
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
        if let Some(index) = buffers
            .iter()
            .position(|buffer| buffer.lifetime.end < buffer.lifetime.start)
        {
            return Err(Error::BackwardLifetime(index));
        }
        // Two buffers are alive together exactly if they both are when one of them starts.
        let mut starts: Vec<u64> = buffers.iter().map(|buffer| buffer.lifetime.start).collect();
        starts.sort_unstable();
        starts.dedup();
        let rank = |time: u64| starts.partition_point(|&start| start < time);
        let mut spare = starts.len();
        let span = |buffer: &Buffer| {
            if buffer.lifetime.is_empty() {
                spare += 1;
                return spare - 1..spare;
            }
            rank(buffer.lifetime.start)..rank(buffer.lifetime.end)
        };
        Ok(Self::new(buffers.iter().map(span).collect()))
    }

    pub fn spans(&self) -> &[Range<usize>] {
        &self.spans
    }

    /// Finds a good order of placement for these sizes. Other sizes of the same network usually
    /// suit it too, and are then placed in one pass.
    pub fn tune(&mut self, sizes: &[usize], alignment: usize) {
        let mut workspace = Workspace::default();
        workspace.reset(sizes.len()).copy_from_slice(sizes);
        if self.neighbours.is_some() && workspace.place(self, alignment).is_ok() {
            if sizes.len() <= MOST_SEARCHED {
                workspace.search(
                    self,
                    workspace.lower_bound() + workspace.lower_bound() / 50,
                    TUNING_WORK,
                );
            }
            let mut order: Vec<usize> = (0..sizes.len()).collect();
            // Lowest fit in this order gives each buffer at most its present offset.
            order.sort_by_key(|&buffer| workspace.offsets()[buffer]);
            self.tuned = order;
        }
    }
}

fn neighbours(events: &[Event]) -> Option<Lists<u32>> {
    let count = u32::try_from(events.len() / 2).ok()? as usize;
    let (mut alive, mut pairs) = (Vec::<u32>::new(), Vec::new());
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
    Some(Lists::group(
        count,
        pairs
            .iter()
            .flat_map(|&(a, b)| [(a as usize, b), (b as usize, a)]),
    ))
}
