//! Moves a slice, or a gather of one index, up through the operators that treat its axis's rows
//! apart, so that the rows which it drops are never computed.
//!
//! A backward pass finds the values of which every reader wants the same rows. A sweep then
//! computes only those.

use smallvec::{SmallVec, smallvec};

use super::Stage;
use super::fold::Folder;
use super::pattern::is_elementwise;
use super::sweep::{Sweep, Values};
use crate::op::resolve_axis;
use crate::{Dim, Graph, NodeId, Op, Tensor, ValueId};

/// Which rows a node keeps.
struct Cut {
    rows: Rows,
    count: Dim,
    /// Whether a product is spared. Otherwise, moving the cut would gain less than the fusions that
    /// it parts.
    pays: bool,
}

enum Rows {
    One(i64),
    /// Start, end and step.
    Range([Dim; 3]),
}

#[derive(Clone, Copy, PartialEq)]
enum Demand {
    Nothing,
    Part { cut: usize, axis: usize },
    Whole,
}

/// For each operand, the axis along which the wanted rows lie, or `None` if it is read whole.
type Axes = SmallVec<[Option<usize>; 5]>;

struct Plan {
    cuts: Vec<Cut>,
    /// `Part` only for values whose producers can compute just that.
    demands: Vec<Demand>,
}

/// The graph with its cuts moved, or `None` if none is worth moving.
pub fn narrow(graph: &Graph, folder: &mut Folder<'_>) -> Option<Graph> {
    let plan = Plan::new(graph);
    plan.cuts.iter().any(|cut| cut.pays).then_some(())?;
    Sweep::run(
        graph,
        Stage::Narrow,
        folder,
        |sweep, graph, node, operands| plan.copy(sweep, graph, node, operands),
    )
}

impl Plan {
    fn new(graph: &Graph) -> Self {
        let initial = |value| {
            if graph.is_output(value) {
                Demand::Whole
            } else {
                Demand::Nothing
            }
        };
        let mut plan = Self {
            cuts: Vec::new(),
            demands: graph.values().map(initial).collect(),
        };
        for node in graph.nodes().rev() {
            let (cut, axes) = plan.pass_on(graph, node).unwrap_or_default();
            for (position, operand) in graph.operands(node).iter().enumerate() {
                let axis = axes
                    .get(position)
                    .copied()
                    .flatten()
                    .filter(|_| graph.producer(*operand).is_some());
                let wanted = axis.map_or(Demand::Whole, |axis| Demand::Part { cut, axis });
                let demand = &mut plan.demands[operand.index()];
                *demand = if *demand == Demand::Nothing || *demand == wanted {
                    wanted
                } else {
                    Demand::Whole
                };
            }
        }
        plan
    }

    /// The cut that a node makes or lets through, and where that falls on its operands.
    fn pass_on(&mut self, graph: &Graph, node: NodeId) -> Option<(usize, Axes)> {
        if let &[result] = graph.results(node)
            && let Demand::Part { cut, axis } = self.demands[result.index()]
            && let Some(axes) = operand_axes(graph, node, axis)
        {
            self.cuts[cut].pays |= matches!(graph.op(node), Op::MatMul(_) | Op::Attention(_));
            return Some((cut, axes));
        }
        graph
            .results(node)
            .iter()
            .for_each(|result| self.demands[result.index()] = Demand::Whole);
        let (cut, axis) = as_cut(graph, node)?;
        self.cuts.push(cut);
        Some((self.cuts.len() - 1, smallvec![Some(axis)]))
    }

    /// The cut and the axis, if only part of the value is computed.
    fn part(&self, value: ValueId) -> Option<(&Cut, usize)> {
        let Demand::Part { cut, axis } = self.demands[value.index()] else {
            return None;
        };
        self.cuts[cut].pays.then_some((&self.cuts[cut], axis))
    }

    fn copy(
        &self,
        sweep: &mut Sweep<'_, '_>,
        graph: &Graph,
        node: NodeId,
        copies: &[ValueId],
    ) -> Option<Values> {
        let (op, operands) = (graph.op(node), graph.operands(node));
        let Some((cut, axis)) = graph
            .results(node)
            .first()
            .and_then(|&result| self.part(result))
        else {
            return match operands.first().and_then(|&x| self.part(x)) {
                // This is the cut itself, and its work is done.
                Some(_) => {
                    Some(smallvec![sweep.reshape(
                        copies[0],
                        &graph.shape_of(graph.results(node)[0])?
                    )?])
                }
                None => sweep.copy(graph, node, copies),
            };
        };
        let mut narrowed = copies.to_vec();
        for ((copy, &operand), axis) in narrowed
            .iter_mut()
            .zip(operands)
            .zip(operand_axes(graph, node, axis)?)
        {
            if let (Some(axis), None) = (axis, self.part(operand)) {
                *copy = cut.apply(sweep, *copy, axis)?;
            }
        }
        if !op.only_reshapes() {
            return sweep.add_all(op, &narrowed);
        }
        let mut shape = graph.shape_of(graph.results(node)[0])?;
        shape[axis] = cut.count.clone();
        Some(smallvec![sweep.reshape(narrowed[0], &shape)?])
    }
}

impl Cut {
    fn apply(&self, sweep: &mut Sweep<'_, '_>, x: ValueId, axis: usize) -> Option<ValueId> {
        match &self.rows {
            Rows::One(index) => {
                let index = sweep.add_constant(Tensor::vector(vec![*index]))?;
                sweep.add(Op::Gather { axis: axis as i64 }, &[x, index])
            }
            Rows::Range(bounds) => sweep.slice(x, axis, bounds.clone()),
        }
    }
}

fn as_cut(graph: &Graph, node: NodeId) -> Option<(Cut, usize)> {
    let single = |value: &ValueId| match graph.fact(*value).elements()?.as_slice() {
        [element] if element.follows_from_inputs() => Some(element.clone()),
        _ => None,
    };
    let (rows, axis) = match (graph.op(node), graph.operands(node)) {
        (Op::Gather { axis }, [_, index]) => (Rows::One(single(index)?.fixed()?), *axis),
        (Op::Slice, [_, start, end, rest @ ..]) => {
            let optional = |position: usize, default: i64| {
                rest.get(position).map_or(Some(default.into()), single)
            };
            (
                Rows::Range([single(start)?, single(end)?, optional(1, 1)?]),
                optional(0, 0)?.fixed()?,
            )
        }
        _ => return None,
    };
    let (before, after) = (
        graph.fact(graph.operands(node)[0]).shape()?,
        graph.fact(graph.results(node)[0]).shape()?,
    );
    let axis = resolve_axis(axis, before.len()).ok()?;
    let count = if let Rows::One(_) = rows {
        1.into()
    } else {
        after[axis].clone()
    };
    let is_movable =
        before.iter().chain(after).all(Dim::follows_from_inputs) && !before[axis].is(1);
    is_movable.then_some((
        Cut {
            rows,
            count,
            pays: false,
        },
        axis,
    ))
}

/// Where the rows along `axis` of the node's result come from, if each depends only on its
/// counterparts.
fn operand_axes(graph: &Graph, node: NodeId, axis: usize) -> Option<Axes> {
    let (op, operands) = (graph.op(node), graph.operands(node));
    let shape = graph.fact(graph.results(node)[0]).shape()?;
    let rank = shape.len();
    let broadcast = |&operand: &ValueId| {
        let own = graph.fact(operand).shape()?;
        match (axis + own.len())
            .checked_sub(rank)
            .filter(|&aligned| !own[aligned].is(1))
        {
            Some(aligned) => (own[aligned] == shape[axis]).then_some(Some(aligned)),
            None => Some(None),
        }
    };
    let all_broadcast = || operands.iter().map(broadcast).collect::<Option<Axes>>();
    match op {
        Op::LayerNorm(norm) | Op::RmsNorm(norm) if axis < resolve_axis(norm.axis, rank).ok()? => {
            all_broadcast()
        }
        Op::Softmax { axis: summed } if axis != resolve_axis(*summed, rank).ok()? => {
            all_broadcast()
        }
        Op::MatMul(_)
            if operands
                .iter()
                .all(|&operand| graph.fact(operand).rank() >= Some(2)) =>
        {
            match rank - axis {
                1 => None,
                2 => Some(smallvec![broadcast(&operands[0])?, None]),
                _ => all_broadcast(),
            }
        }
        Op::Attention(_) if axis == 2 => Some(smallvec![
            broadcast(&operands[0])?,
            None,
            None,
            operands.get(3).map_or(Some(None), broadcast)?
        ]),
        Op::Transpose(permutation) => Some(smallvec![Some(*permutation.get(axis)?)]),
        Op::Reshape { .. } if shape.iter().all(Dim::follows_from_inputs) => {
            let own = graph.fact(operands[0]).shape()?;
            let outer: Dim = shape[..axis].iter().product();
            let is_same_axis =
                |&k: &usize| own[k] == shape[axis] && own[..k].iter().product::<Dim>() == outer;
            Some(smallvec![Some(
                (0..own.len())
                    .find(is_same_axis)
                    .filter(|_| !outer.is_unknown())?
            )])
        }
        _ if is_elementwise(op) => all_broadcast(),
        _ => None,
    }
}
