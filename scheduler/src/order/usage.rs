//! Live bytes, as nodes are run and taken back. They depend on which nodes have run, but not on
//! their order.

use crate::dag::Dag;

pub(super) struct Usage<'a> {
    dag: &'a Dag,
    /// By root: how many of its users have run.
    finished: Vec<usize>,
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

    pub fn effect(&self, node: usize) -> Effect {
        let dag = self.dag;
        let dies =
            |root: usize| self.finished[root] + 1 == dag.users[root].len() && !dag.kept[root];
        let (mut born, mut freed) = (0, 0);
        for &root in &dag.touches[node] {
            born += if self.finished[root] == 0 {
                dag.bytes[root]
            } else {
                0
            };
            freed += if dies(root) { dag.bytes[root] } else { 0 };
        }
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
        self.dag.touches[node]
            .iter()
            .for_each(|&root| self.finished[root] += 1);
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

pub(super) fn peak(dag: &Dag, order: &[usize]) -> usize {
    let mut usage = Usage::new(dag);
    order.iter().map(|&node| usage.run(node)).max().unwrap_or(0)
}
