//! Working on other threads' pieces, and lingering for their next loop.
//!
//! A request's loops come close together, so a thread that has helped spins for a while before it
//! leaves. Meanwhile it ignores anything less urgent than what it helped: that is how an urgent
//! request keeps every thread between loops.

use std::sync::Arc;
use std::time::Duration;

use crate::clock::Instant;
use crate::fork::ClaimEnd;
use crate::shared::{NO_PRIORITY, SharedPool};
use crate::sync::{Spinner, has_passed};

/// How long a thread spins for the next loop. A wake-up costs up to half of this.
const LINGER: Duration = Duration::from_micros(100);

/// How long it waits, before that, for the last piece of the current loop.
const LAST_PIECE: Duration = Duration::from_micros(300);

/// A thread wakes at most this many helpers, and each of those wakes more, so nobody makes a long
/// run of system calls.
const MAX_WAKE_UPS_AT_ONCE: usize = 2;

/// Wakes workers for the `unclaimed` pieces that the caller will not start at once, if there are
/// places for them.
#[inline]
pub(crate) fn wake_helpers(shared: &Arc<SharedPool>, unclaimed: impl FnOnce() -> usize) {
    if shared.can_wake_helper() {
        let wanted = unclaimed().saturating_sub(1).min(MAX_WAKE_UPS_AT_ONCE);
        if wanted > 0 {
            shared.lock().wake_helpers(wanted);
        }
    }
}

/// Runs pieces of other threads' loops from `place`, if those are more urgent than `own_priority`.
///
/// It returns when no such loop comes for a while, when something as urgent waits for the place, or
/// when `deadline` passes. A worker with no task of its own passes [`NO_PRIORITY`], and lingers
/// even before it has helped.
pub(crate) fn assist(
    shared: &Arc<SharedPool>,
    place: usize,
    own_priority: i64,
    deadline: Option<Instant>,
) {
    let mut last_helped = NO_PRIORITY;
    let mut linger = Spinner::new();
    let mut last_piece = Spinner::new();
    loop {
        let waiting = shared.highest_waiting(place);
        // Stay with the priority that we last helped, for as long as anything as urgent is running.
        let followed = last_helped.min(shared.highest_running());
        let is_worth_helping =
            |priority| priority > waiting.max(own_priority) && priority >= followed;
        let found = find_loop(shared, place, is_worth_helping);

        if let Some((owner, priority)) = found.most_urgent {
            let got_pieces = help_with_loop(shared, place, owner, priority, deadline);
            if has_passed(deadline) {
                return;
            }
            if got_pieces {
                last_helped = priority;
                linger = Spinner::new();
                last_piece = Spinner::new();
                continue;
            }
        }

        // There was nothing to do. Leave if there is a better use for the place.
        let place_is_wanted = waiting != NO_PRIORITY && waiting >= followed;
        let has_own_work = own_priority != NO_PRIORITY && followed <= own_priority;
        if place_is_wanted || has_own_work {
            return;
        }
        // Otherwise spin: first until the open loop ends, and then for the next one.
        let awaits_last_piece = found.any_open && last_piece.spin(LAST_PIECE);
        if !awaits_last_piece && !linger.spin(LINGER) {
            return;
        }
    }
}

/// What a helper sees among the loops that are worth helping.
struct FoundLoops {
    /// Whether one is open, even if all its pieces are claimed.
    any_open: bool,
    /// The place and the priority of the most urgent one that has unclaimed pieces.
    most_urgent: Option<(usize, i64)>,
}

/// Looks at the loops that are open in every place but `place`.
fn find_loop(
    shared: &SharedPool,
    place: usize,
    is_worth_helping: impl Fn(i64) -> bool,
) -> FoundLoops {
    let mut any_open = false;
    let mut most_urgent = None;
    // Starting beside our own place spreads helpers over equally urgent loops.
    for owner in (place + 1..shared.loop_slots.len()).chain(0..place) {
        let slot = &shared.loop_slots[owner];
        let Some(priority) = slot.open_priority() else {
            continue;
        };
        if !is_worth_helping(priority) {
            continue;
        }
        any_open = true;
        if slot.unclaimed() > 0 && most_urgent.is_none_or(|(_, highest)| priority > highest) {
            most_urgent = Some((owner, priority));
        }
    }
    FoundLoops {
        any_open,
        most_urgent,
    }
}

/// Runs pieces of the loop in the place `owner`, until none is left, something outranks its
/// `priority`, or `deadline` passes. Tells whether it ran any.
fn help_with_loop(
    shared: &Arc<SharedPool>,
    place: usize,
    owner: usize,
    priority: i64,
    deadline: Option<Instant>,
) -> bool {
    let slot = &shared.loop_slots[owner];
    wake_helpers(shared, || slot.unclaimed());
    // The owner claims from the front. Places of the other parity claim from the back.
    let end = if place % 2 == owner % 2 {
        ClaimEnd::Front
    } else {
        ClaimEnd::Back
    };
    let carry_on = || {
        shared.highest_waiting(place) < priority
            && shared.highest_running() <= priority
            && !has_passed(deadline)
    };
    slot.help(place, end, carry_on)
}
