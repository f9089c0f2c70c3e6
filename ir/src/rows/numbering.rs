//! Indices that hold their own row's number.
//!
//! PyTorch exports `x[arange(batch), i]`, which the masks of many transformers use, as a gather
//! whose indices are made from `Range(0, batch)`. Such indices differ from those of a lone row, but
//! each still reads its own row of `x`.

use super::{Content, Layout, Proof};
use crate::op::{BinaryOp, resolve_axis};
use crate::rewrite::non_negative_start;
use crate::{DType, Dim, NodeId, Op, ValueId};

/// How a tensor's elements tell their row.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Numbering {
    /// Each is the row's number.
    Row,
    /// Each is the row's number times this.
    Scaled(Dim),
    /// Each is the row's number times this, plus a shared number from 0 up to but without it.
    Flattened(Dim),
    /// The last axis holds coordinates, of which the first is the row's number.
    Coordinates,
}

impl Proof<'_> {
    /// The content of the result of a `Range`, or of a node that reads numbered rows.
    pub(super) fn follow_numbering(&self, node: NodeId) -> Option<Content> {
        let op = self.graph.op(node);
        let operands = self.graph.operands(node);
        let numbered = |numbering| Some(Content::Numbered(self.carry_rows(node, 0)?, numbering));
        match (op, operands) {
            (Op::Range, &[start, limit, step]) => {
                let counts_rows = self.number(start)?.is(0)
                    && self.number(limit)? == self.batch
                    && self.number(step)?.is(1);
                counts_rows.then(|| Content::Numbered(Layout::along(0), Numbering::Row))
            }
            (Op::Binary(op), &[a, b]) => {
                let either = self.arithmetic(*op, a, b);
                numbered(either.or_else(|| self.arithmetic(*op, b, a))?)
            }
            (Op::Concat { axis }, [first, others @ ..]) => {
                let shape = self.shape(*first)?;
                let is_last_axis = resolve_axis(*axis, shape.len()).ok()? == shape.len() - 1;
                let is_first_coordinate =
                    *self.numbering(*first)? == Numbering::Row && shape.last()?.is(1);
                let are_plain = others.iter().all(|&x| self.numbering(x).is_none());
                numbered(Numbering::Coordinates)
                    .filter(|_| is_last_axis && is_first_coordinate && are_plain)
            }
            (Op::Gather { axis }, &[x, indices]) => self.gather(x, indices, *axis),
            (Op::GatherNd { batch_dims: 0 }, &[x, indices]) => self.gather_nd(x, indices),
            _ => {
                let only_moves = op.only_reshapes() || matches!(op, Op::Expand | Op::Transpose(_));
                let widens = matches!(op, Op::Cast(cast) if cast.to == DType::I64);
                let numbering = self.numbering(*operands.first()?)?;
                let is_kept = (only_moves || widens) && *numbering != Numbering::Coordinates;
                numbered(numbering.clone()).filter(|_| is_kept)
            }
        }
    }

    fn numbering(&self, value: ValueId) -> Option<&Numbering> {
        match self.content(value) {
            Content::Numbered(_, numbering) => Some(numbering),
            _ => None,
        }
    }

    /// The one element of an integer tensor.
    fn number(&self, value: ValueId) -> Option<Dim> {
        match &self.graph.fact(value).elements()?[..] {
            [only] => Some(self.unified(only)),
            _ => None,
        }
    }

    /// The two steps of `row * length + position`.
    fn arithmetic(&self, op: BinaryOp, numbered: ValueId, shared: ValueId) -> Option<Numbering> {
        if !matches!(self.content(shared), Content::Shared) {
            return None;
        }
        match (op, self.numbering(numbered)?) {
            (BinaryOp::Mul, Numbering::Row) => Some(Numbering::Scaled(self.number(shared)?)),
            (BinaryOp::Add, Numbering::Scaled(length)) => {
                let count: Dim = self.shape(shared)?.iter().product();
                let end = non_negative_start(self.graph, shared)? + count;
                let stays_in_row = end.is_at_most(length);
                stays_in_row.then(|| Numbering::Flattened(length.clone()))
            }
            _ => None,
        }
    }

    /// Whether each row of `x` is `length` consecutive positions along `axis`.
    fn has_rows_of(&self, x: ValueId, axis: usize, length: &Dim) -> bool {
        let has_layout =
            matches!(self.content(x), Content::Rows(own) if *own == Layout::along(axis));
        let has_size = |shape: Vec<Dim>| shape[axis] == length * &self.batch;
        has_layout && self.shape(x).is_some_and(has_size)
    }

    fn gather(&self, x: ValueId, indices: ValueId, gathered: i64) -> Option<Content> {
        let gathered = resolve_axis(gathered, self.graph.fact(x).rank()?).ok()?;
        let (layout, length) = match self.content(indices) {
            Content::Numbered(layout, Numbering::Row) => (layout, 1.into()),
            Content::Numbered(layout, Numbering::Flattened(length)) => (layout, length.clone()),
            _ => return None,
        };
        let layout = Layout {
            axis: gathered + layout.axis,
            outer: layout.outer.clone(),
        };
        self.has_rows_of(x, gathered, &length)
            .then_some(Content::Rows(layout))
    }

    fn gather_nd(&self, x: ValueId, indices: ValueId) -> Option<Content> {
        let Content::Numbered(layout, Numbering::Coordinates) = self.content(indices) else {
            return None;
        };
        self.has_rows_of(x, 0, &1.into())
            .then(|| Content::Rows(layout.clone()))
    }
}
