//! Lowers an order's peak by searching the stretch around it.
//!
//! Reordering a stretch changes nothing outside it, because live bytes depend only on the set of
//! nodes that have run. For the same reason the search remembers sets that lead nowhere, so a
//! stretch of n nodes has at most 2ⁿ states.

use std::collections::HashSet;
use std::ops::Range;

use super::usage::Usage;
use crate::dag::{Dag, positions};
use crate::pack::scramble;

/// The lengths of stretch to try, each with the work allowed for it. Work counts looks at a node or
/// an operand. The first has room for every state of 12 steps and their joins.
const STRETCHES: [(usize, usize); 3] = [(24, 400_000), (80, 200_000), (400, 400_000)];

/// The work allowed in all: a fixed part for small graphs, which must get the optimum, and a part
/// for each node.
const BASE_WORK: usize = 4_000_000;
const WORK_PER_NODE: usize = 100;

/// In a graph too large to search whole, a gain below this fraction of the peak is not worth the
/// time.
const LEAST_GAIN: usize = 256;

/// Returns the peak of the improved order.
pub(super) fn lower_peak(dag: &Dag, order: &mut [usize]) -> usize {
    let mut search = Search {
        dag,
        usage: Usage::new(dag),
        cursor: 0,
        positions: positions(order),
        dead_ends: HashSet::new(),
        work_left: BASE_WORK + WORK_PER_NODE * order.len(),
    };
    let mut heights: Vec<usize> = order.iter().map(|&node| search.usage.run(node)).collect();
    search.cursor = order.len();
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
            if heights[position] < limit {
                continue;
            }
            let mut tried = 0;
            let lowered = STRETCHES.iter().any(|&(length, work)| {
                let length = length.min(order.len());
                let start = position
                    .saturating_sub(length / 2)
                    .min(order.len() - length);
                let stretch = start..start + length;
                std::mem::replace(&mut tried, length) < length
                    && search.avoidable(order, stretch.clone(), position)
                        > heights[position] - limit
                    && search.rewrite(order, &mut heights, stretch, limit, work)
            });
            if !lowered {
                return heights.iter().copied().max().unwrap_or(0);
            }
        }
    }
}

struct Search<'a> {
    dag: &'a Dag,
    /// The state after the first `cursor` nodes of the order.
    usage: Usage<'a>,
    cursor: usize,
    positions: Vec<usize>,
    /// Hashes of sets of nodes. A collision could only lose an order, never admit a wrong one.
    dead_ends: HashSet<u64>,
    work_left: usize,
}

impl Search<'_> {
    /// The most that reordering `stretch` could take off the height at `position`. Mostly this is
    /// nothing, because every buffer alive there is used both by an ancestor and by a descendant;
    /// then there is no need to search.
    fn avoidable(&mut self, order: &[usize], stretch: Range<usize>, position: usize) -> usize {
        let (dag, positions) = (self.dag, &self.positions);
        // By index in the stretch: whether the node must stay on its side of `position`.
        let mut bound = vec![false; stretch.len()];
        bound[position - stretch.start] = true;
        let before = (stretch.start..position)
            .rev()
            .map(|at| (at, &dag.successors, at..position + 1));
        let after = (position + 1..stretch.end).map(|at| (at, &dag.predecessors, position..at));
        for (at, edges, between) in before.chain(after) {
            self.work_left = self.work_left.saturating_sub(1 + edges[order[at]].len());
            let linked = edges[order[at]].iter().map(|&node| positions[node]);
            bound[at - stretch.start] = linked
                .filter(|at| between.contains(at))
                .any(|at| bound[at - stretch.start]);
        }
        let loose = stretch.clone().filter(|at| !bound[at - stretch.start]);
        let mut roots: Vec<usize> = loose
            .flat_map(|at| dag.touches[order[at]].iter().copied())
            .collect();
        roots.sort_unstable();
        roots.dedup();
        let is_bound = |at: &usize| !stretch.contains(at) || bound[at - stretch.start];
        let mut avoidable = 0;
        for root in roots {
            self.work_left = self.work_left.saturating_sub(dag.users[root].len());
            let users = dag.users[root]
                .iter()
                .map(|&node| positions[node])
                .chain(dag.kept[root].then_some(usize::MAX));
            let alive =
                users.clone().any(|at| at <= position) && users.clone().any(|at| at >= position);
            let mut fixed = users.filter(is_bound);
            let forced = fixed.clone().any(|at| at <= position) && fixed.any(|at| at >= position);
            let overwritable = dag.offers[order[position]]
                .iter()
                .any(|offer| offer.target == root);
            avoidable += if alive && (!forced || overwritable) {
                dag.bytes[root]
            } else {
                0
            };
        }
        avoidable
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

    fn seek(&mut self, order: &[usize], position: usize) {
        for &node in order.get(self.cursor..position).unwrap_or_default() {
            self.usage.run(node);
        }
        for &node in order
            .get(position..self.cursor)
            .unwrap_or_default()
            .iter()
            .rev()
        {
            self.usage.undo(node);
        }
        self.cursor = position;
    }

    /// Depth-first search, which leaves `usage` as it found it.
    fn explore(&mut self, nodes: &[usize], limit: usize, work: &mut usize) -> Option<Vec<usize>> {
        let mut frontier = Frontier::new(self.dag, nodes, &self.positions, self.cursor, work);
        let (mut path, mut set) = (Vec::with_capacity(nodes.len()), 0u64);
        // The moves still to try at each depth, best last, with a `None` beneath those of each
        // depth.
        let mut moves: Vec<Option<usize>> = Vec::new();
        self.dead_ends.clear();
        self.push_moves(nodes, &frontier.ready, limit, &mut moves, work);
        while path.len() < nodes.len() && *work > 0 {
            if let Some(index) = moves.pop().flatten() {
                if self.dead_ends.insert(set ^ scramble(index as u64)) {
                    set ^= scramble(index as u64);
                    self.usage.run(nodes[index]);
                    frontier.run(index);
                    path.push(index);
                    self.push_moves(nodes, &frontier.ready, limit, &mut moves, work);
                }
            } else {
                let Some(index) = path.pop() else { break };
                set ^= scramble(index as u64);
                self.usage.undo(nodes[index]);
                frontier.undo(index);
            }
        }
        path.iter()
            .rev()
            .for_each(|&index| self.usage.undo(nodes[index]));
        (path.len() == nodes.len()).then(|| path.into_iter().map(|index| nodes[index]).collect())
    }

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
        moves[first..].sort_unstable_by(|a, b| b.cmp(a));
    }
}

/// The nodes of a stretch that can run next, by their index in it.
struct Frontier {
    successors: crate::lists::Lists<usize>,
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
            for before in dag.predecessors[node]
                .iter()
                .filter_map(|&before| positions[before].checked_sub(start))
            {
                edges.push((before, index));
                waiting[index] += 1;
            }
        }
        let ready = (0..nodes.len())
            .filter(|&index| waiting[index] == 0)
            .collect();
        Self {
            successors: crate::lists::Lists::group(nodes.len(), edges.iter().copied()),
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
        self.successors[index]
            .iter()
            .for_each(|&successor| self.waiting[successor] += 1);
        self.ready.retain(|&other| self.waiting[other] == 0);
        self.ready.push(index);
    }
}
