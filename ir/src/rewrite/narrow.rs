//! Moves a slice, or a gather of one index, up through the operators that treat its axis's rows
//! apart, so that the rows which it drops are never computed.
//!
//! A backward pass finds the values of which every reader wants the same rows. A sweep then
//! computes only those.

use smallvec::{SmallVec, smallvec};

use super::Phase;
use super::fold::ConstantFolder;
use super::pattern::is_elementwise;
use super::sweep::{Sweep, Values};
use crate::op::resolve_axis;
use crate::{Dim, Graph, NodeId, Op, Tensor, ValueId};

/// A slice, or a gather of one index: which rows it keeps, and how many.
struct Cut {
    rows: Rows,
    count: Dim,
    /// Whether moving it spares work in a matrix product. Otherwise it would gain less than it
    /// loses by coming between nodes that could be fused.
    is_worthwhile: bool,
}

enum Rows {
    One(i64),
    /// Start, end and step.
    Range([Dim; 3]),
}

/// What a value's readers need of it.
#[derive(Clone, Copy, PartialEq)]
enum Demand {
    Nothing,
    /// The rows along `axis` that the cut with this index keeps.
    Part {
        cut: usize,
        axis: usize,
    },
    Whole,
}

impl Demand {
    /// What satisfies both of two readers.
    fn merge(self, other: Self) -> Self {
        if self == Self::Nothing || self == other {
            other
        } else {
            Self::Whole
        }
    }
}

/// For each operand, the axis along which the wanted rows lie, or `None` if it is read whole.
type Axes = SmallVec<[Option<usize>; 5]>;

struct NarrowingPlan {
    cuts: Vec<Cut>,
    /// `Part` only for values whose producers can compute just that.
    demands: Vec<Demand>,
}

/// The graph with its cuts moved, or `None` if none is worth moving.
pub fn narrow(graph: &Graph, folder: &mut ConstantFolder<'_>) -> Option<Graph> {
    let plan = NarrowingPlan::new(graph);
    if !plan.cuts.iter().any(|cut| cut.is_worthwhile) {
        return None;
    }
    Sweep::run(
        graph,
        Phase::Narrow,
        folder,
        |sweep, graph, node, operands| plan.copy(sweep, graph, node, operands),
    )
}

impl NarrowingPlan {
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
                let wanted = match axes.get(position) {
                    // The graph's inputs come whole.
                    Some(&Some(axis)) if graph.producer(*operand).is_some() => {
                        Demand::Part { cut, axis }
                    }
                    _ => Demand::Whole,
                };
                let demand = &mut plan.demands[operand.index()];
                *demand = demand.merge(wanted);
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
            self.cuts[cut].is_worthwhile |=
                matches!(graph.op(node), Op::MatMul(_) | Op::Attention(_));
            return Some((cut, axes));
        }
        // The node lets no cut through, so it computes everything. But it may be a cut itself.
        for result in graph.results(node) {
            self.demands[result.index()] = Demand::Whole;
        }
        let (cut, axis) = as_cut(graph, node)?;
        self.cuts.push(cut);
        Some((self.cuts.len() - 1, smallvec![Some(axis)]))
    }

    /// The cut and the axis, if only part of the value is computed.
    fn part(&self, value: ValueId) -> Option<(&Cut, usize)> {
        let Demand::Part { cut, axis } = self.demands[value.index()] else {
            return None;
        };
        self.cuts[cut]
            .is_worthwhile
            .then_some((&self.cuts[cut], axis))
    }

    /// Copies a node so that it computes only the rows that are needed. `copies` are its operands
    /// in the new graph.
    fn copy(
        &self,
        sweep: &mut Sweep<'_, '_>,
        graph: &Graph,
        node: NodeId,
        copies: &[ValueId],
    ) -> Option<Values> {
        let op = graph.op(node);
        let operands = graph.operands(node);
        let results = graph.results(node);
        let part_of_first = |values: &[ValueId]| self.part(*values.first()?);
        let Some((cut, axis)) = part_of_first(results) else {
            if part_of_first(operands).is_none() {
                return sweep.copy(graph, node, copies);
            }
            // This is the cut itself, and its work is done.
            let shape = graph.shape_of(results[0])?;
            return Some(smallvec![sweep.reshape(copies[0], &shape)?]);
        };

        // Cut those operands that were computed whole.
        let mut narrowed = copies.to_vec();
        for (position, axis) in operand_axes(graph, node, axis)?.into_iter().enumerate() {
            if let Some(axis) = axis
                && self.part(operands[position]).is_none()
            {
                narrowed[position] = cut.apply(sweep, copies[position], axis)?;
            }
        }
        if !op.only_reshapes() {
            return sweep.add_all(op, &narrowed);
        }

        // A reshape lists its sizes, one of which has changed.
        let mut shape = graph.shape_of(results[0])?;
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

/// The cut that a node makes, and its axis, if it is one that can be moved.
fn as_cut(graph: &Graph, node: NodeId) -> Option<(Cut, usize)> {
    let bound = |&value: &ValueId| graph.single_element(value).filter(Dim::follows_from_inputs);
    let bound_or = |value: Option<&ValueId>, default: i64| match value {
        Some(value) => bound(value),
        None => Some(default.into()),
    };
    let (data, rows, axis) = match (graph.op(node), graph.operands(node)) {
        (Op::Gather { axis }, [data, index]) => (data, Rows::One(bound(index)?.fixed()?), *axis),
        (Op::Slice, [data, start, end, axis_and_step @ ..]) => {
            let axis = bound_or(axis_and_step.first(), 0)?.fixed()?;
            let step = bound_or(axis_and_step.get(1), 1)?;
            (data, Rows::Range([bound(start)?, bound(end)?, step]), axis)
        }
        _ => return None,
    };

    let before = graph.fact(*data).shape()?;
    let after = graph.fact(graph.results(node)[0]).shape()?;
    let axis = resolve_axis(axis, before.len()).ok()?;
    if !before.iter().chain(after).all(Dim::follows_from_inputs) || before[axis].is(1) {
        return None;
    }
    let count = match rows {
        Rows::One(_) => 1.into(),
        Rows::Range(_) => after[axis].clone(),
    };
    let cut = Cut {
        rows,
        count,
        is_worthwhile: false,
    };
    Some((cut, axis))
}

/// For each operand, the axis that becomes `axis` of the node's result. `None` if a row of the
/// result depends on other rows than its counterparts, so that no cut can pass.
fn operand_axes(graph: &Graph, node: NodeId, axis: usize) -> Option<Axes> {
    let operands = graph.operands(node);
    let shape = graph.fact(graph.results(node)[0]).shape()?;
    let rank = shape.len();
    // Broadcasting aligns axes from the back. An operand that lacks the axis, or has size 1 along
    // it, is read whole.
    let broadcast = |&operand: &ValueId| {
        let own = graph.fact(operand).shape()?;
        match (axis + own.len()).checked_sub(rank) {
            Some(aligned) if !own[aligned].is(1) => {
                (own[aligned] == shape[axis]).then_some(Some(aligned))
            }
            _ => Some(None),
        }
    };
    let all_broadcast = || operands.iter().map(broadcast).collect::<Option<Axes>>();
    let is_matrix = |operand: ValueId| graph.fact(operand).rank() >= Some(2);

    match (graph.op(node), operands) {
        (Op::LayerNorm(norm) | Op::RmsNorm(norm), _)
            if axis < resolve_axis(norm.axis, rank).ok()? =>
        {
            all_broadcast()
        }
        (Op::Softmax { axis: summed }, _) if axis != resolve_axis(*summed, rank).ok()? => {
            all_broadcast()
        }
        (Op::MatMul(_), &[a, b]) if is_matrix(a) && is_matrix(b) => match rank - axis {
            // The columns.
            1 => None,
            // The rows, which are those of `a`.
            2 => Some(smallvec![broadcast(&a)?, None]),
            _ => all_broadcast(),
        },
        // Each query is independent of the others, but reads all keys and values.
        (Op::Attention(_), [query, _key, _value, mask @ ..]) if axis == 2 => {
            let mut axes: Axes = smallvec![broadcast(query)?, None, None];
            if let [mask] = mask {
                axes.push(broadcast(mask)?);
            }
            Some(axes)
        }
        (Op::Transpose(permutation), _) => Some(smallvec![Some(*permutation.get(axis)?)]),
        (Op::Reshape { .. }, &[data, _]) if shape.iter().all(Dim::follows_from_inputs) => {
            let own_axis = axis_before_reshape(graph.fact(data).shape()?, shape, axis)?;
            Some(smallvec![Some(own_axis)])
        }
        (op, _) if is_elementwise(op) => all_broadcast(),
        _ => None,
    }
}

/// The axis that a reshape keeps as `axis`: it has the same size, and the axes before it have as
/// many elements together.
fn axis_before_reshape(before: &[Dim], after: &[Dim], axis: usize) -> Option<usize> {
    let outer: Dim = after[..axis].iter().product();
    if outer.is_unknown() {
        return None;
    }
    (0..before.len())
        .find(|&k| before[k] == after[axis] && before[..k].iter().product::<Dim>() == outer)
}
