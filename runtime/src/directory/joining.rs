//! Which waiters go along with one that starts, and what becomes of them when their batch ends.
//!
//! A batch counts as one running request, in the place of its first member. Every member holds its
//! version of the network until the batch ends.

use std::sync::Arc;

use super::{Directory, RunReport};
use crate::Outcome;
use crate::clock::Instant;
use crate::request::HostRequest;

/// How far down the queue to look, which also bounds a batch's members.
const MOST_EXAMINED: usize = 256;
/// The most bytes of inputs to join. A batch that is larger gains nothing from being one.
const MOST_BYTES: usize = 16 << 20;

/// How a request left its batch.
pub(crate) enum Departure {
    Succeeded,
    /// It was cancelled or expired, and has been counted as such.
    Stopped,
    /// The batch failed, which may be another member's fault.
    RunsAlone,
}

impl Directory {
    /// Takes the waiters that should run together with `leader` out of the queue. That has already
    /// left it.
    pub(super) fn take_followers(&mut self, leader: &HostRequest) -> Vec<Arc<HostRequest>> {
        let (&Ok(max_rows), Some(rows)) = (&leader.deployment.max_rows, leader.joinable_rows())
        else {
            return Vec::new();
        };
        let (_, entry, at) = self.locate(leader.network, &leader.deployment);
        let version = &mut entry.versions[at];
        let peers = version.waiters.values().take(MOST_EXAMINED);
        let alike: Vec<_> = peers
            .take_while(|waiter| waiter.priority == leader.priority)
            .filter_map(|waiter| Some((waiter, waiter.joinable_rows()?)))
            .filter(|(_, theirs)| theirs.kind == rows.kind)
            .collect();
        if alike.is_empty() {
            return Vec::new();
        }

        let counts = alike.iter().map(|(_, theirs)| theirs.count);
        let available = counts.fold(rows.count, usize::saturating_add);
        let available = available.min(max_rows);
        let worthwhile = version.gains.choose(&rows.kind, rows.count, available);

        let mut followers = Vec::new();
        let mut count = rows.count;
        let mut bytes = rows.bytes;
        let mut deadline = leader.deadline;
        for (waiter, theirs) in alike {
            count += theirs.count;
            bytes += theirs.bytes;
            deadline = deadline.into_iter().chain(waiter.deadline).min();
            // Company must not make a request miss its deadline.
            let is_late = deadline.is_some_and(|deadline| {
                let left = deadline.saturating_duration_since(Instant::now());
                let needed = version.gains.estimate(&rows.kind, count);
                needed.is_some_and(|needed| needed > left)
            });
            if count > worthwhile.min(available) || bytes > MOST_BYTES || is_late {
                break;
            }
            followers.push(waiter.clone());
        }
        for follower in &followers {
            self.dequeue(follower);
        }
        followers
    }

    /// Gives the place of the batch that `carrier` ran to whoever is next.
    pub(crate) fn end_batch<'a>(
        &mut self,
        carrier: &HostRequest,
        report: &RunReport,
        members: impl Iterator<Item = (&'a Arc<HostRequest>, Departure)>,
    ) {
        self.vacate(carrier, report);
        for (member, departure) in members {
            match departure {
                Departure::RunsAlone => {
                    // It was admitted once, so it returns to its place even if the queue is full.
                    member.keep_alone();
                    self.enqueue(member);
                    continue;
                }
                Departure::Succeeded => self.count(member.network, Outcome::Succeeded),
                Departure::Stopped => {}
            }
            self.release_after_run(member, report);
        }
        self.start_waiters();
    }
}
