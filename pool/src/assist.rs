//! Working on other threads' pieces, and lingering for their next loop.
//!
//! A request's loops come close together, so a thread that has helped spins for a while before it
//! leaves. Meanwhile it ignores anything less urgent than what it helped: that is how an urgent
//! request keeps every thread between loops.

use std::sync::Arc;
use std::time::Duration;

use crate::clock::Instant;
use crate::fork::End;
use crate::shared::{NOBODY, Shared};
use crate::sync::{Spinner, has_passed};

/// How long a thread spins for the next loop. A wake-up costs up to half of this.
const LINGER: Duration = Duration::from_micros(100);

/// How long it waits, before that, for the last piece of the current loop.
const LAST_PIECE: Duration = Duration::from_micros(300);

/// A recruiter wakes at most this many, and each of those wakes more, so nobody makes a long run of
/// system calls.
const RECRUITS_AT_ONCE: usize = 2;

/// Wakes workers for the `unclaimed` pieces that the caller will not start at once, if there are
/// places for them.
#[inline]
pub(crate) fn recruit(shared: &Arc<Shared>, unclaimed: impl FnOnce() -> usize) {
    if shared.can_recruit() {
        let wanted = unclaimed().saturating_sub(1).min(RECRUITS_AT_ONCE);
        if wanted > 0 {
            shared.lock().recruit(wanted);
        }
    }
}

/// Helps, from `place`, with loops more urgent than `own`, until none comes or the place is wanted
/// for something as urgent. A worker with nothing of its own passes [`NOBODY`], and lingers even
/// before it has helped.
pub(crate) fn assist(shared: &Arc<Shared>, place: usize, own: i64, deadline: Option<Instant>) {
    let mut helped = NOBODY;
    let (mut linger, mut last_piece) = (Spinner::new(), Spinner::new());
    loop {
        let (demand, top) = (shared.demand(place), shared.top());
        let loyalty = helped.min(top);
        let mut any_open = false;
        let mut best = None;
        // Starting beside our own place spreads helpers over equal loops.
        for other in (place + 1..shared.boards.len()).chain(0..place) {
            let board = &shared.boards[other];
            let Some(priority) = board
                .open_priority()
                .filter(|&p| p > demand.max(own) && p >= loyalty)
            else {
                continue;
            };
            any_open = true;
            if board.unclaimed() > 0 && best.is_none_or(|(_, best)| priority > best) {
                best = Some((other, priority));
            }
        }

        if let Some((other, priority)) = best {
            let board = &shared.boards[other];
            recruit(shared, || board.unclaimed());
            let end = if (place ^ other) & 1 == 1 {
                End::Back
            } else {
                End::Front
            };
            let got_pieces = board.help(place, end, || {
                shared.demand(place) < priority && shared.top() <= priority && !has_passed(deadline)
            });
            if has_passed(deadline) {
                return;
            }
            if got_pieces {
                helped = priority;
                (linger, last_piece) = (Spinner::new(), Spinner::new());
                continue;
            }
        }

        let place_is_wanted = demand != NOBODY && demand >= loyalty;
        let has_own_work = own != NOBODY && loyalty <= own;
        if place_is_wanted || has_own_work {
            return;
        }
        let awaits_last_piece = any_open && last_piece.spin(LAST_PIECE);
        if !awaits_last_piece && !linger.spin(LINGER) {
            return;
        }
    }
}
