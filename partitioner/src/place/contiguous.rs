//! The best cut of a linear order into one stretch for each device, by dynamic programming.
//!
//! A state is how many devices of each kind have been given a stretch, and where the last stretch
//! ends.

use std::ops::Range;

use super::problem::{DeviceKind, Problem};

/// The most places at which a stretch may end. Longer orders are cut only at well-chosen places.
const MOST_ENDS: usize = 1024;
const FEWEST_ENDS: usize = 64;
/// Roughly the most steps to spend on the table of loads, and on the dynamic program.
const MOST_STEPS: usize = 30_000_000;
/// With more combinations of kinds than this, devices are used in the order given.
const MOST_STATES: usize = 256;

/// The best way found to cover a prefix of the order with the devices of one state.
#[derive(Clone, Copy)]
struct PrefixCut {
    /// The busiest load, and the sum of squared loads to break ties. Lower is better.
    score: (f64, f64),
    /// The state before the last stretch.
    previous_state: usize,
    /// Where the last stretch starts, as an index among the ends.
    start: usize,
    /// The device of the last stretch.
    device: usize,
}

impl PrefixCut {
    const UNREACHED: Self = Self {
        score: (f64::INFINITY, 0.0),
        previous_state: 0,
        start: 0,
        device: 0,
    };

    fn is_reached(&self) -> bool {
        self.score.0.is_finite()
    }
}

/// By group: its device. `None` if no such cut respects the capacities and what each device can
/// run.
pub(super) fn cut(problem: &Problem, order: &[usize]) -> Option<Vec<usize>> {
    let states = states(problem);
    let transitions: usize = states.iter().map(Vec::len).sum();
    let ends = ends(
        problem,
        order,
        affordable_ends(problem, order.len(), transitions),
    );

    // By state and end. Each entry is extended by every stretch that can start there.
    let mut best = vec![vec![PrefixCut::UNREACHED; ends.len()]; states.len()];
    best[0][0].score = (0.0, 0.0);
    for start in 0..ends.len() {
        let loads_by_kind: Vec<Vec<f64>> = problem
            .kinds
            .iter()
            .map(|kind| loads(problem, kind, order, &ends[start..]))
            .collect();
        for (state, transitions) in states.iter().enumerate() {
            if !best[state][start].is_reached() {
                continue;
            }
            let (busiest, squares) = best[state][start].score;
            for &(device, next_state) in transitions {
                let loads = &loads_by_kind[problem.kind_of[device]];
                for (entry, &load) in best[next_state][start..].iter_mut().zip(loads) {
                    let score = (busiest.max(load), squares + load * load);
                    if score < entry.score {
                        *entry = PrefixCut {
                            score,
                            previous_state: state,
                            start,
                            device,
                        };
                    }
                }
            }
        }
    }

    // Trace the stretches back from the state that has used all devices on the whole order.
    let mut state = states.len() - 1;
    let mut end = ends.len() - 1;
    if !best[state][end].is_reached() {
        return None;
    }
    let mut devices = vec![0; order.len()];
    while state > 0 {
        let last = best[state][end];
        for &group in &order[ends[last.start]..ends[end]] {
            devices[group] = last.device;
        }
        state = last.previous_state;
        end = last.start;
    }
    Some(devices)
}

/// How many ends keep the work near [`MOST_STEPS`].
fn affordable_ends(problem: &Problem, groups: usize, transitions: usize) -> usize {
    // The table of loads takes ends * groups * kinds steps, and the program ends² * transitions.
    let for_loads = MOST_STEPS / (groups * problem.kinds.len()).max(1);
    let for_program = (4 * MOST_STEPS / transitions.max(1)).isqrt();
    let for_devices = 4 * problem.kind_of.len();
    for_loads
        .min(for_program)
        .max(for_devices)
        .clamp(FEWEST_ENDS, MOST_ENDS)
}

/// By state: each device that can come next, with the later state that it leads to.
fn states(problem: &Problem) -> Vec<Vec<(usize, usize)>> {
    let mut by_kind = vec![Vec::new(); problem.kinds.len()];
    for (device, &kind) in problem.kind_of.iter().enumerate() {
        by_kind[kind].push(device);
    }
    let state_count = |by_kind: &[Vec<usize>]| {
        let radices = by_kind.iter().map(|devices| devices.len() + 1);
        radices.fold(1, usize::saturating_mul)
    };
    if state_count(&by_kind) > MOST_STATES {
        by_kind = vec![(0..problem.kind_of.len()).collect()];
    }

    // A state's digits, in mixed radix, count the devices used of each kind.
    let transitions = |state: usize| {
        let mut transitions = Vec::new();
        let mut stride = 1;
        for devices in &by_kind {
            let radix = devices.len() + 1;
            let used = state / stride % radix;
            if let Some(&device) = devices.get(used) {
                transitions.push((device, state + stride));
            }
            stride *= radix;
        }
        transitions
    };
    (0..state_count(&by_kind)).map(transitions).collect()
}

/// The positions at which a stretch may start or end, ascending from 0 to the order's length: all
/// of them, or else the cheapest to cut at in each of about `most` windows of equal weight.
fn ends(problem: &Problem, order: &[usize], most: usize) -> Vec<usize> {
    if order.len() <= most {
        return (0..=order.len()).collect();
    }

    // By position: the cost of the transfers that a cut there would need.
    let mut seen = vec![0; problem.nets.len()];
    let mut crossing = 0.0;
    let mut costs = vec![0.0];
    for &group in order {
        for &net in &problem.nets_of[group] {
            let transfer: f64 = problem.kinds.iter().map(|kind| kind.transfers[net]).sum();
            crossing += transfer * enter_net(&mut seen[net], problem.nets[net].len());
        }
        costs.push(crossing);
    }

    // A window closes once it has enough time or enough groups in it.
    let cheapest = |window: Range<usize>| window.min_by(|&a, &b| costs[a].total_cmp(&costs[b]));
    let total: f64 = order.iter().map(|&group| problem.least_time(group)).sum();
    let mut ends = vec![0];
    let mut start = 1;
    let mut weight = 0.0;
    for position in 1..order.len() {
        weight += problem.least_time(order[position - 1]);
        if weight > 2.0 * total / most as f64 || position - start > 2 * order.len() / most {
            ends.extend(cheapest(start..position + 1));
            start = position + 1;
            weight = 0.0;
        }
    }
    ends.push(order.len());
    ends
}

/// Counts one more of a net's groups as inside. Gives 1 if the net starts to cross, and -1 if it
/// ceases to.
fn enter_net(inside: &mut usize, groups: usize) -> f64 {
    *inside += 1;
    let starts = *inside == 1;
    let ceases = *inside == groups;
    f64::from(i8::from(starts) - i8::from(ceases))
}

/// The load of a stretch from the first of `ends` to each of them, as far as it fits.
fn loads(problem: &Problem, kind: &DeviceKind, order: &[usize], ends: &[usize]) -> Vec<f64> {
    let mut inside = vec![0; problem.nets.len()];
    let mut load = 0.0;
    let mut size = 0.0;
    let mut loads = vec![0.0];
    for block in ends.windows(2) {
        for &group in &order[block[0]..block[1]] {
            load += kind.times[group];
            size += problem.sizes[group];
            for &net in &problem.nets_of[group] {
                load += kind.transfers[net] * enter_net(&mut inside[net], problem.nets[net].len());
            }
        }
        if size > kind.capacity || load.is_infinite() {
            break;
        }
        loads.push(load);
    }
    loads
}
