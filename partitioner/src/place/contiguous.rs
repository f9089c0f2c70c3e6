//! The best cut of a linear order into one stretch for each device, by dynamic programming.
//!
//! A state is how many devices of each kind have been given a stretch, and where the last stretch
//! ends.

use std::ops::Range;

use super::problem::{Kind, Problem};

/// The most places at which a stretch may end. Longer orders are cut only at well-chosen places.
const MOST_ENDS: usize = 1024;
const FEWEST_ENDS: usize = 64;
/// Roughly the most steps to spend on the table of loads, and on the programme.
const MOST_STEPS: usize = 30_000_000;
/// With more combinations of kinds than this, devices are used in the order given.
const MOST_STATES: usize = 256;

/// By group: its device. `None` if no such cut respects the capacities and what each device can
/// run.
pub(super) fn cut(problem: &Problem, order: &[usize]) -> Option<Vec<usize>> {
    let states = states(problem);
    let moves: usize = states.iter().map(Vec::len).sum();
    let most_ends = (MOST_STEPS / (order.len() * problem.kinds.len()).max(1))
        .min((4 * MOST_STEPS / moves.max(1)).isqrt());
    let ends = ends(
        problem,
        order,
        most_ends
            .max(4 * problem.kind_of.len())
            .clamp(FEWEST_ENDS, MOST_ENDS),
    );

    // By state and end: the least busiest load, the sum of squared loads to break ties, and the
    // step that led there.
    let mut best = vec![vec![((f64::INFINITY, 0.0), (0, 0, 0)); ends.len()]; states.len()];
    best[0][0].0 = (0.0, 0.0);
    for start in 0..ends.len() {
        let loads: Vec<Vec<f64>> = problem
            .kinds
            .iter()
            .map(|kind| loads(problem, kind, order, &ends[start..]))
            .collect();
        for (state, moves) in states.iter().enumerate() {
            let (busiest, squares): (f64, f64) = best[state][start].0;
            for &(device, next) in moves.iter().filter(|_| busiest.is_finite()) {
                for (entry, load) in best[next][start..]
                    .iter_mut()
                    .zip(&loads[problem.kind_of[device]])
                {
                    let score = (busiest.max(*load), squares + load * load);
                    if score < entry.0 {
                        *entry = (score, (state, start, device));
                    }
                }
            }
        }
    }

    let (mut state, mut end) = (states.len() - 1, ends.len() - 1);
    best[state][end].0.0.is_finite().then_some(())?;
    let mut devices = vec![0; order.len()];
    while state > 0 {
        let (previous, start, device) = best[state][end].1;
        order[ends[start]..ends[end]]
            .iter()
            .for_each(|&group| devices[group] = device);
        (state, end) = (previous, start);
    }
    Some(devices)
}

/// By state: each device that can come next, with the later state that it leads to.
fn states(problem: &Problem) -> Vec<Vec<(usize, usize)>> {
    let mut by_kind = vec![Vec::new(); problem.kinds.len()];
    problem
        .kind_of
        .iter()
        .enumerate()
        .for_each(|(device, &kind)| by_kind[kind].push(device));
    let count = |by_kind: &[Vec<usize>]| {
        by_kind
            .iter()
            .fold(1usize, |count, kind| count.saturating_mul(kind.len() + 1))
    };
    if count(&by_kind) > MOST_STATES {
        by_kind = vec![(0..problem.kind_of.len()).collect()];
    }
    // A state's digits, in mixed radix, count the devices used of each kind.
    let moves = |state: usize| {
        let (mut moves, mut stride) = (Vec::new(), 1);
        for devices in &by_kind {
            moves.extend(
                devices
                    .get(state / stride % (devices.len() + 1))
                    .map(|&device| (device, state + stride)),
            );
            stride *= devices.len() + 1;
        }
        moves
    };
    (0..count(&by_kind)).map(moves).collect()
}

/// The positions at which a stretch may start or end, ascending from 0 to the order's length: all
/// of them, or else the cheapest to cut at in each of about `most` windows of equal weight.
fn ends(problem: &Problem, order: &[usize], most: usize) -> Vec<usize> {
    if order.len() <= most {
        return (0..=order.len()).collect();
    }
    let (mut seen, mut crossing) = (vec![0; problem.nets.len()], 0.0);
    let mut costs = vec![0.0];
    for &group in order {
        for &net in &problem.nets_of[group] {
            let transfer: f64 = problem.kinds.iter().map(|kind| kind.transfers[net]).sum();
            crossing += transfer * change(&mut seen[net], problem.nets[net].len());
        }
        costs.push(crossing);
    }
    let cheapest = |window: Range<usize>| window.min_by(|&a, &b| costs[a].total_cmp(&costs[b]));
    let total: f64 = order.iter().map(|&group| problem.least_time(group)).sum();
    let (mut ends, mut start, mut weight) = (vec![0], 1, 0.0);
    for position in 1..order.len() {
        weight += problem.least_time(order[position - 1]);
        if weight > 2.0 * total / most as f64 || position - start > 2 * order.len() / most {
            ends.extend(cheapest(start..position + 1));
            (start, weight) = (position + 1, 0.0);
        }
    }
    ends.push(order.len());
    ends
}

/// Counts one more of a net's groups as inside. Gives 1 if the net starts to cross, and -1 if it
/// ceases to.
fn change(inside: &mut usize, groups: usize) -> f64 {
    *inside += 1;
    f64::from(i8::from(*inside == 1) - i8::from(*inside == groups))
}

/// The load of a stretch from the first of `ends` to each of them, as far as it fits.
fn loads(problem: &Problem, kind: &Kind, order: &[usize], ends: &[usize]) -> Vec<f64> {
    let mut inside = vec![0; problem.nets.len()];
    let (mut load, mut size) = (0.0, 0.0);
    let mut loads = vec![0.0];
    for block in ends.windows(2) {
        for &group in &order[block[0]..block[1]] {
            load += kind.times[group];
            size += problem.sizes[group];
            for &net in &problem.nets_of[group] {
                load += kind.transfers[net] * change(&mut inside[net], problem.nets[net].len());
            }
        }
        if size > kind.capacity || load.is_infinite() {
            break;
        }
        loads.push(load);
    }
    loads
}
