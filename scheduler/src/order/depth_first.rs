//! Post-order walks from the sinks, with an explicit stack.

use std::cmp::Reverse;

use crate::dag::Dag;
use crate::lists::Lists;
use crate::{Error, StepId};

/// A topological order that visits each node's operands left to right. Fails for a cycle.
pub(super) fn left_to_right(dag: &Dag) -> Result<Vec<usize>, Error> {
    // Steps on a cycle may lead to no sink, so every other node is tried too.
    post_order(&dag.predecessors, sinks(dag).chain(0..dag.nodes()))
        .map_err(|step| Error::Cycle(StepId(step)))
}

/// Visits operands in descending order of the bytes that computing them needs beyond their result,
/// as Sethi–Ullman numbering does. That is optimal on trees. Shared operands are counted once for
/// each reader, so on other graphs the needs are estimates.
pub(super) fn largest_need_first(dag: &Dag, topological: &[usize]) -> Vec<usize> {
    // By node: the most bytes that computing it and its operands needs, beyond its own result.
    let mut surplus = vec![0usize; dag.nodes()];
    let mut operands = Vec::new();
    for &node in topological {
        sort_by_surplus(&dag.predecessors[node], &surplus, &mut operands);
        // The results of the earlier operands are held while each later one is computed.
        let mut held = 0usize;
        let mut need = 0;
        for &operand in &operands {
            held = held.saturating_add(dag.result_bytes[operand]);
            need = need.max(held.saturating_add(surplus[operand]));
        }
        let while_running = held.saturating_add(dag.scratch_bytes[node]);
        let before_running = need.saturating_sub(dag.result_bytes[node]);
        surplus[node] = while_running.max(before_running);
    }

    let mut predecessors = Lists::default();
    for node in 0..dag.nodes() {
        sort_by_surplus(&dag.predecessors[node], &surplus, &mut operands);
        predecessors.push(operands.iter().copied());
    }
    let mut roots: Vec<usize> = sinks(dag).collect();
    roots.sort_by_key(|&node| Reverse(surplus[node]));
    post_order(&predecessors, roots.into_iter()).unwrap_or_else(|_| topological.to_vec())
}

/// Fills `sorted` with `nodes`, the largest surplus first.
fn sort_by_surplus(nodes: &[usize], surplus: &[usize], sorted: &mut Vec<usize>) {
    sorted.clear();
    sorted.extend(nodes);
    sorted.sort_by_key(|&node| Reverse(surplus[node]));
}

fn sinks(dag: &Dag) -> impl Iterator<Item = usize> {
    (0..dag.nodes()).filter(|&node| dag.successors[node].is_empty())
}

/// Lists all that `roots` wait for, each node after its predecessors.
///
/// Fails with the lowest node of a cycle. That is a step, since joins are numbered after steps.
fn post_order(
    predecessors: &Lists<usize>,
    roots: impl Iterator<Item = usize>,
) -> Result<Vec<usize>, usize> {
    #[derive(Clone, Copy, PartialEq)]
    enum Visit {
        New,
        Open,
        Done,
    }
    let mut visits = vec![Visit::New; predecessors.len()];
    let mut order = Vec::with_capacity(predecessors.len());
    let mut stack = Vec::new();
    for root in roots {
        if visits[root] == Visit::New {
            visits[root] = Visit::Open;
            stack.push((root, predecessors[root].iter()));
        }
        while let Some((node, operands)) = stack.last_mut() {
            let Some(&operand) = operands.next() else {
                visits[*node] = Visit::Done;
                order.push(*node);
                stack.pop();
                continue;
            };
            match visits[operand] {
                Visit::New => {
                    visits[operand] = Visit::Open;
                    stack.push((operand, predecessors[operand].iter()));
                }
                Visit::Open => {
                    // The operand is on the stack, and forms a cycle with all above it.
                    let path = stack.iter().rev().map(|(node, _)| *node);
                    let cycle = path.take_while(|&node| node != operand);
                    return Err(cycle.fold(operand, usize::min));
                }
                Visit::Done => {}
            }
        }
    }
    Ok(order)
}
