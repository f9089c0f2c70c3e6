//! Live bytes, as nodes are run and taken back. They depend on which nodes have run, but not on
//! their order.

use crate::dag::Dag;

pub(super) struct Usage<'a> {
    dag: &'a Dag,
    /// By root: how many of its users have run.
    finished: Vec<usize>,
    /// The bytes that are live between two nodes.
    pub live: usize,
}

/// The live bytes while a node runs, and afterwards.
#[derive(Clone, Copy)]
pub(super) struct Effect {
    pub during: usize,
    pub after: usize,
}

impl<'a> Usage<'a> {
    pub fn new(dag: &'a Dag) -> Self {
        Self {
            dag,
            finished: vec![0; dag.bytes.len()],
            live: 0,
        }
    }

    /// What running `node` next would do.
    pub fn effect(&self, node: usize) -> Effect {
        let dag = self.dag;
        let dies =
            |root: usize| self.finished[root] + 1 == dag.users[root].len() && !dag.kept[root];
        let mut born = 0;
        let mut freed = 0;
        for &root in &dag.touches[node] {
            if self.finished[root] == 0 {
                born += dag.bytes[root];
            }
            if dies(root) {
                freed += dag.bytes[root];
            }
        }
        // A result that is written in place needs no bytes of its own.
        let shared: usize = dag
            .granted(node, dies)
            .map(|offer| dag.bytes[offer.target])
            .sum();
        Effect {
            during: self.live + born - shared,
            after: self.live + born - freed,
        }
    }

    /// Returns the live bytes while `node` runs.
    pub fn run(&mut self, node: usize) -> usize {
        let effect = self.effect(node);
        for &root in &self.dag.touches[node] {
            self.finished[root] += 1;
        }
        self.live = effect.after;
        effect.during
    }

    /// Takes back the node that ran last.
    pub fn undo(&mut self, node: usize) {
        let dag = self.dag;
        for &root in &dag.touches[node] {
            if self.finished[root] == dag.users[root].len() && !dag.kept[root] {
                self.live += dag.bytes[root];
            }
            self.finished[root] -= 1;
            if self.finished[root] == 0 {
                self.live -= dag.bytes[root];
            }
        }
    }
}

/// The most bytes live at once under `order`.
pub(super) fn peak(dag: &Dag, order: &[usize]) -> usize {
    let mut usage = Usage::new(dag);
    order.iter().map(|&node| usage.run(node)).max().unwrap_or(0)
}
