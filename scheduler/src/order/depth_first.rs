//! Post-order walks from the sinks, with an explicit stack.

use std::cmp::Reverse;

use crate::dag::Dag;
use crate::lists::Lists;
use crate::{Error, StepId};

pub(super) fn left_to_right(dag: &Dag) -> Result<Vec<usize>, Error> {
    // Steps on a cycle may lead to no sink, so every other node is tried too.
    post_order(&dag.predecessors, sinks(dag).chain(0..dag.nodes()))
        .map_err(|step| Error::Cycle(StepId(step)))
}

/// Visits operands in descending order of the bytes that computing them needs beyond their result,
/// which is optimal on trees. Shared operands are counted once for each reader, so on other graphs
/// the needs are estimates.
pub(super) fn hungriest_first(dag: &Dag, topological: &[usize]) -> Vec<usize> {
    let mut surplus = vec![0usize; dag.nodes()];
    let sorted = |nodes: &[usize], surplus: &[usize], into: &mut Vec<usize>| {
        into.clear();
        into.extend(nodes);
        into.sort_by_key(|&node| Reverse(surplus[node]));
    };
    let mut operands = Vec::new();
    for &node in topological {
        sorted(&dag.predecessors[node], &surplus, &mut operands);
        let (mut held, mut need) = (0usize, 0);
        for &operand in &operands {
            held = held.saturating_add(dag.result_bytes[operand]);
            need = need.max(held.saturating_add(surplus[operand]));
        }
        let while_running = held.saturating_add(dag.scratch_bytes[node]);
        surplus[node] = while_running.max(need.saturating_sub(dag.result_bytes[node]));
    }
    let mut predecessors = Lists::default();
    for node in 0..dag.nodes() {
        sorted(&dag.predecessors[node], &surplus, &mut operands);
        predecessors.push(operands.iter().copied());
    }
    sorted(&sinks(dag).collect::<Vec<_>>(), &surplus, &mut operands);
    post_order(&predecessors, operands.into_iter()).unwrap_or_else(|_| topological.to_vec())
}

fn sinks(dag: &Dag) -> impl Iterator<Item = usize> {
    (0..dag.nodes()).filter(|&node| dag.successors[node].is_empty())
}

/// Fails with the lowest node of a cycle, which is a step, as joins are numbered after them.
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
            match operands.next().map(|&operand| (operand, visits[operand])) {
                Some((operand, Visit::New)) => {
                    visits[operand] = Visit::Open;
                    stack.push((operand, predecessors[operand].iter()));
                }
                Some((operand, Visit::Open)) => {
                    let cycle = stack
                        .iter()
                        .rev()
                        .map(|(node, _)| *node)
                        .take_while(|&node| node != operand);
                    return Err(cycle.fold(operand, usize::min));
                }
                Some((_, Visit::Done)) => {}
                None => {
                    visits[*node] = Visit::Done;
                    order.push(*node);
                    stack.pop();
                }
            }
        }
    }
    Ok(order)
}
