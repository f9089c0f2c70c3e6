//! Lowers an order's peak by searching the *stretch* around it: a run of consecutive nodes.
//! The *height* at a position is the bytes that are live while the node there runs.
//!
//! Reordering a stretch changes nothing outside it, because live bytes depend only on the set of
//! nodes that have run. For the same reason the search remembers sets that lead nowhere, so a
//! stretch of n nodes has at most 2ⁿ states.

use std::collections::HashSet;
use std::ops::Range;

use super::usage::Usage;
use crate::dag::{Dag, positions};
use crate::lists::Lists;
use crate::pack::scramble;

/// The lengths of stretch to try, each with the work allowed for it. A unit of work is one look at
/// a node or an operand. The first entry allows for every state of 12 steps and their joins.
const STRETCHES: [(usize, usize); 3] = [(24, 400_000), (80, 200_000), (400, 400_000)];

/// The work allowed in all: a fixed part for small graphs, which must get the optimum, and a part
/// for each node.
const BASE_WORK: usize = 4_000_000;
const WORK_PER_NODE: usize = 100;

/// In a graph too large to search whole, a gain below `peak / LEAST_GAIN` is not worth the
/// time.
const LEAST_GAIN: usize = 256;

/// Returns the peak of the improved order.
pub(super) fn lower_peak(dag: &Dag, order: &mut [usize]) -> usize {
    let mut search = OrderSearch {
        dag,
        usage: Usage::new(dag),
        cursor: 0,
        positions: positions(order),
        visited: HashSet::new(),
        work_left: BASE_WORK + WORK_PER_NODE * order.len(),
    };
    let mut heights: Vec<usize> = order.iter().map(|&node| search.usage.run(node)).collect();
    search.cursor = order.len();

    // Each round brings every height below a limit, until one of them cannot be lowered.
    loop {
        let peak = heights.iter().copied().max().unwrap_or(0);
        search.work_left = search.work_left.saturating_sub(order.len());
        if peak == 0 {
            return 0;
        }
        let limit = if order.len() > STRETCHES[0].0 {
            peak - peak / LEAST_GAIN
        } else {
            peak
        };
        for position in 0..order.len() {
            if heights[position] >= limit && !search.lower(order, &mut heights, position, limit) {
                return heights.iter().copied().max().unwrap_or(0);
            }
        }
    }
}

struct OrderSearch<'a> {
    dag: &'a Dag,
    /// The state after the first `cursor` nodes of the order.
    usage: Usage<'a>,
    cursor: usize,
    positions: Vec<usize>,
    /// The sets of nodes that the search has reached, each as the XOR of its nodes' hashes. A
    /// collision could only lose an order, never admit a wrong one.
    visited: HashSet<u64>,
    work_left: usize,
}

impl OrderSearch<'_> {
    /// Brings the height at `position` below `limit`, by reordering ever longer stretches around
    /// it. Returns whether that worked.
    fn lower(
        &mut self,
        order: &mut [usize],
        heights: &mut [usize],
        position: usize,
        limit: usize,
    ) -> bool {
        let excess = heights[position] - limit;
        for (length, work) in STRETCHES {
            let length = length.min(order.len());
            let start = position
                .saturating_sub(length / 2)
                .min(order.len() - length);
            let stretch = start..start + length;
            if self.avoidable(order, stretch.clone(), position) > excess
                && self.rewrite(order, heights, stretch, limit, work)
            {
                return true;
            }
            if length == order.len() {
                break;
            }
        }
        false
    }

    /// The most that reordering `stretch` could take off the height at `position`. Mostly this is
    /// nothing, because every buffer alive there is used both by an ancestor and by a descendant;
    /// then there is no need to search.
    fn avoidable(&mut self, order: &[usize], stretch: Range<usize>, position: usize) -> usize {
        let dag = self.dag;
        let pinned = self.pinned(order, stretch.clone(), position);
        let is_pinned = |at: &usize| !stretch.contains(at) || pinned[at - stretch.start];

        // Only a buffer that a movable node touches can change its lifetime.
        let movable = stretch.clone().filter(|at| !is_pinned(at));
        let mut roots: Vec<usize> = movable
            .flat_map(|at| dag.touches[order[at]].iter().copied())
            .collect();
        roots.sort_unstable();
        roots.dedup();

        let offers = &dag.offers[order[position]];
        let mut avoidable = 0;
        for root in roots {
            self.work_left = self.work_left.saturating_sub(dag.users[root].len());
            // Data that is kept counts as used after the last node.
            let final_use = dag.kept[root].then_some(usize::MAX);
            let uses = dag.users[root]
                .iter()
                .map(|&node| self.positions[node])
                .chain(final_use);
            let is_live = surround(uses.clone(), position);
            let must_be_live = surround(uses.filter(is_pinned), position);
            let overwritable = offers.iter().any(|offer| offer.target == root);
            if is_live && (!must_be_live || overwritable) {
                avoidable += dag.bytes[root];
            }
        }
        avoidable
    }

    /// By index in `stretch`: whether the node must stay on its side of `position`, because it is
    /// the node there, an ancestor of it or a descendant.
    fn pinned(&mut self, order: &[usize], stretch: Range<usize>, position: usize) -> Vec<bool> {
        let dag = self.dag;
        let mut pinned = vec![false; stretch.len()];
        pinned[position - stretch.start] = true;
        // Pins the node at `at` if an edge links it to a pinned node within `between`.
        let mut visit = |at: usize, edges: &Lists<usize>, between: Range<usize>| {
            let linked = &edges[order[at]];
            self.work_left = self.work_left.saturating_sub(1 + linked.len());
            pinned[at - stretch.start] = linked
                .iter()
                .map(|&node| self.positions[node])
                .any(|other| between.contains(&other) && pinned[other - stretch.start]);
        };
        for at in (stretch.start..position).rev() {
            visit(at, &dag.successors, at..position + 1);
        }
        for at in position + 1..stretch.end {
            visit(at, &dag.predecessors, position..at);
        }
        pinned
    }

    /// Reorders `stretch` to stay below `limit`, if that can be done.
    fn rewrite(
        &mut self,
        order: &mut [usize],
        heights: &mut [usize],
        stretch: Range<usize>,
        limit: usize,
        work: usize,
    ) -> bool {
        self.seek(order, stretch.start);
        let allowed = work.min(self.work_left);
        let mut left = allowed;
        let found = self.explore(&order[stretch.clone()], limit, &mut left);
        self.work_left -= allowed - left;
        let Some(nodes) = found else { return false };
        self.cursor = stretch.end;
        for (position, node) in stretch.zip(nodes) {
            order[position] = node;
            self.positions[node] = position;
            heights[position] = self.usage.run(node);
        }
        true
    }

    /// Runs or takes back nodes until `usage` is the state just before `position`.
    fn seek(&mut self, order: &[usize], position: usize) {
        if position >= self.cursor {
            for &node in &order[self.cursor..position] {
                self.usage.run(node);
            }
        } else {
            for &node in order[position..self.cursor].iter().rev() {
                self.usage.undo(node);
            }
        }
        self.cursor = position;
    }

    /// Searches depth-first for an order of `nodes` that stays below `limit`. Leaves `usage` as it
    /// found it.
    fn explore(&mut self, nodes: &[usize], limit: usize, work: &mut usize) -> Option<Vec<usize>> {
        let mut frontier = Frontier::new(self.dag, nodes, &self.positions, self.cursor, work);
        // The nodes that have run, by their index in `nodes`, and the hash of their set.
        let mut path = Vec::with_capacity(nodes.len());
        let mut set = 0u64;
        // The moves still to try at each depth, best last, with a `None` beneath those of each
        // depth.
        let mut moves: Vec<Option<usize>> = Vec::new();
        self.visited.clear();
        self.push_moves(nodes, &frontier.ready, limit, &mut moves, work);
        while path.len() < nodes.len() && *work > 0 {
            if let Some(index) = moves.pop().flatten() {
                let next_set = set ^ scramble(index as u64);
                if self.visited.insert(next_set) {
                    set = next_set;
                    self.usage.run(nodes[index]);
                    frontier.run(index);
                    path.push(index);
                    self.push_moves(nodes, &frontier.ready, limit, &mut moves, work);
                }
            } else {
                // No move is left at this depth, so backtrack.
                let Some(index) = path.pop() else { break };
                set ^= scramble(index as u64);
                self.usage.undo(nodes[index]);
                frontier.undo(index);
            }
        }
        for &index in path.iter().rev() {
            self.usage.undo(nodes[index]);
        }
        if path.len() < nodes.len() {
            return None;
        }
        Some(path.into_iter().map(|index| nodes[index]).collect())
    }

    /// Opens a new depth in `moves`, with the `ready` nodes that stay below `limit`.
    fn push_moves(
        &self,
        nodes: &[usize],
        ready: &[usize],
        limit: usize,
        moves: &mut Vec<Option<usize>>,
        work: &mut usize,
    ) {
        moves.push(None);
        let first = moves.len();
        for &index in ready {
            *work = work.saturating_sub(1 + self.dag.touches[nodes[index]].len());
            let effect = self.usage.effect(nodes[index]);
            if effect.during >= limit {
                continue;
            }
            if effect.after <= self.usage.live {
                // Running it now raises no later height, so there is no need to try anything else.
                moves.truncate(first);
                moves.push(Some(index));
                return;
            }
            moves.push(Some(index));
        }
        // The node that stood first in the old order is popped first.
        moves[first..].sort_unstable_by(|a, b| b.cmp(a));
    }
}

/// Whether a buffer that is used at these positions is live at `position`.
fn surround(mut uses: impl Iterator<Item = usize> + Clone, position: usize) -> bool {
    uses.clone().any(|at| at <= position) && uses.any(|at| at >= position)
}

/// The nodes of a stretch that can run next, by their index in it.
struct Frontier {
    successors: Lists<usize>,
    /// How many of each node's predecessors have yet to run.
    waiting: Vec<usize>,
    ready: Vec<usize>,
}

impl Frontier {
    fn new(
        dag: &Dag,
        nodes: &[usize],
        positions: &[usize],
        start: usize,
        work: &mut usize,
    ) -> Self {
        let mut edges = Vec::new();
        let mut waiting = vec![0; nodes.len()];
        for (index, &node) in nodes.iter().enumerate() {
            *work = work.saturating_sub(1 + dag.predecessors[node].len());
            for &predecessor in &dag.predecessors[node] {
                // A predecessor before the stretch has run already.
                if let Some(before) = positions[predecessor].checked_sub(start) {
                    edges.push((before, index));
                    waiting[index] += 1;
                }
            }
        }
        let ready = (0..nodes.len())
            .filter(|&index| waiting[index] == 0)
            .collect();
        Self {
            successors: Lists::group(nodes.len(), edges.iter().copied()),
            waiting,
            ready,
        }
    }

    fn run(&mut self, index: usize) {
        self.ready.retain(|&other| other != index);
        for &successor in &self.successors[index] {
            self.waiting[successor] -= 1;
            if self.waiting[successor] == 0 {
                self.ready.push(successor);
            }
        }
    }

    fn undo(&mut self, index: usize) {
        for &successor in &self.successors[index] {
            self.waiting[successor] += 1;
        }
        self.ready.retain(|&other| self.waiting[other] == 0);
        self.ready.push(index);
    }
}
