//! Learns how many rows are worth joining, from the times of earlier runs.
//!
//! Runs are grouped in *levels*: level `n` has up to `2^n` rows. Only runs that had to queue are
//! measured, since a run on an idle host has all the threads to itself and would look too good.

use std::collections::HashMap;
use std::time::Duration;

use super::RowKind;

/// A level must take at most this share of a lower one's time for a row, or it is not worth the
/// latency and the memory.
const WORTHWHILE: f64 = 0.97;
/// The search ends after so many levels without a gain.
const LOOKAHEAD: usize = 2;
/// A level's first run pays for planning and for fresh memory, so it takes two to know it.
const RUNS_TO_KNOW: u32 = 2;
/// One choice in so many measures the level that has gone longest without, in case times changed.
const RETRIAL_INTERVAL: u64 = 32;
/// The weight of a new time in a level's moving average.
const SMOOTHING: f64 = 0.25;
/// Everything is forgotten beyond this many kinds, so that memory stays bounded.
const MOST_KINDS: usize = 1024;

/// The measured times of one version of a network.
#[derive(Default)]
pub(crate) struct Gains(HashMap<RowKind, Levels>);

#[derive(Default)]
struct Levels {
    levels: Vec<Level>,
    choices: u64,
}

#[derive(Clone, Copy, Default)]
struct Level {
    seconds_per_row: f64,
    runs: u32,
    /// The number of choices when it was last measured.
    measured_at: u64,
}

fn level_of(rows: usize) -> usize {
    (usize::BITS - rows.saturating_sub(1).leading_zeros()) as usize
}

impl Gains {
    fn levels(&mut self, kind: &RowKind) -> &mut Levels {
        if !self.0.contains_key(kind) {
            if self.0.len() == MOST_KINDS {
                self.0.clear();
            }
            self.0.insert(kind.clone(), Levels::default());
        }
        self.0.get_mut(kind).expect("it has just been inserted")
    }

    /// The most rows to run now, when the first waiter has `least` and all have `available`.
    pub(crate) fn choose(&mut self, kind: &RowKind, least: usize, available: usize) -> usize {
        let level = self
            .levels(kind)
            .choose(level_of(least), level_of(available));
        1usize.checked_shl(level as u32).unwrap_or(usize::MAX)
    }

    /// How long so many rows should take, going by the best level up to theirs that is known.
    pub(crate) fn estimate(&self, kind: &RowKind, rows: usize) -> Option<Duration> {
        let levels = self.0.get(kind)?.levels.iter().take(level_of(rows) + 1);
        let known = levels.filter(|level| level.runs >= RUNS_TO_KNOW);
        let best = known.map(|level| level.seconds_per_row).reduce(f64::min)?;
        Duration::try_from_secs_f64(best * rows as f64).ok()
    }

    pub(crate) fn record(&mut self, kind: &RowKind, rows: usize, time: Duration) {
        // A loom model must take the same path each time, so it stays with the first trial.
        if !cfg!(loom) {
            let seconds_per_row = time.as_secs_f64() / rows as f64;
            self.levels(kind).record(level_of(rows), seconds_per_row);
        }
    }
}

impl Levels {
    fn get(&self, level: usize) -> Level {
        self.levels.get(level).copied().unwrap_or_default()
    }

    fn choose(&mut self, lowest: usize, highest: usize) -> usize {
        self.choices += 1;
        let mut best = lowest;
        let mut stalest = lowest;
        for level in lowest + 1..=highest {
            if level > best + LOOKAHEAD {
                break;
            }
            // A level that is not known yet gets a trial.
            let mut compared = [level, best].into_iter();
            if let Some(unknown) = compared.find(|&level| self.get(level).runs < RUNS_TO_KNOW) {
                return unknown;
            }
            if self.get(level).seconds_per_row < WORTHWHILE * self.get(best).seconds_per_row {
                best = level;
            }
            if self.get(level).measured_at < self.get(stalest).measured_at {
                stalest = level;
            }
        }
        if self.choices.is_multiple_of(RETRIAL_INTERVAL) {
            stalest
        } else {
            best
        }
    }

    fn record(&mut self, level: usize, seconds_per_row: f64) {
        if self.levels.len() <= level {
            self.levels.resize(level + 1, Level::default());
        }
        let level = &mut self.levels[level];
        let earlier = level.seconds_per_row;
        level.seconds_per_row = match level.runs {
            0 => seconds_per_row,
            1 => earlier.min(seconds_per_row),
            // A time that is far too long, as that of a run that was overtaken, tells little. It is
            // forgotten at once if it came first, and otherwise counts as twice the usual.
            _ if seconds_per_row < earlier / 4.0 => seconds_per_row,
            _ => earlier + SMOOTHING * (seconds_per_row.min(2.0 * earlier + 1e-9) - earlier),
        };
        level.runs = level.runs.saturating_add(1);
        level.measured_at = self.choices;
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The size that is chosen most often out of `available` rows, and how often in 320 times.
    fn settle(gains: &mut Gains, available: usize, micros: fn(u64) -> u64) -> (usize, usize) {
        let kind = RowKind {
            sizes: Default::default(),
            demands: Default::default(),
        };
        let mut counts = HashMap::<usize, usize>::new();
        for turn in 0..3200 {
            let rows = gains.choose(&kind, 1, available).min(available);
            gains.record(&kind, rows, Duration::from_micros(micros(rows as u64)));
            *counts.entry(rows).or_default() += usize::from(turn >= 3200 - 320);
        }
        counts.into_iter().max_by_key(|&(_, count)| count).unwrap()
    }

    #[test]
    fn batches_grow_as_far_as_they_gain() {
        let settled = |available, micros| settle(&mut Gains::default(), available, micros);
        assert_eq!(settled(200, |rows| 1000 * rows).0, 1);
        assert_eq!(settled(13, |rows| 1000 + rows).0, 13);
        // Beyond 8 rows, this one falls out of a cache.
        let (rows, times) = settled(200, |rows| 1000 + rows * if rows > 8 { 900 } else { 100 });
        assert_eq!(rows, 8);
        assert!(times >= 310, "trials took {} of 320 runs", 320 - times);
    }

    #[test]
    fn one_slow_batch_does_not_make_later_ones_look_late() {
        let kind = RowKind {
            sizes: Default::default(),
            demands: Default::default(),
        };
        let mut gains = Gains::default();
        gains.record(&kind, 2, Duration::from_secs(3600));
        assert_eq!(gains.estimate(&kind, 2), None);
        for (rows, seconds) in [(2, 3600), (1, 1), (1, 1)] {
            gains.record(&kind, rows, Duration::from_secs(seconds));
        }
        assert_eq!(gains.estimate(&kind, 2), Some(Duration::from_secs(2)));
    }

    #[test]
    fn the_choice_follows_times_that_change() {
        let mut gains = Gains::default();
        assert_eq!(settle(&mut gains, 16, |rows| 1000 * rows).0, 1);
        assert_eq!(settle(&mut gains, 16, |rows| 1000 + 10 * rows).0, 16);
        assert_eq!(settle(&mut gains, 16, |rows| 100 * rows * rows).0, 1);
    }
}
