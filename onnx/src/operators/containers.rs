//! Sequences and optionals.

use tindra_ir::op::{OptionalOp, SequenceOp};
use tindra_ir::{DType, Op};

use super::{Operator, one};
use crate::error::Result;
use crate::import::{Node, Term};

pub const TABLE: &[Operator] = &[
    one("ConcatFromSequence", "axis new_axis", |n| {
        n.pass(Op::Sequence(SequenceOp::Concat {
            axis: n.required("axis", Node::int),
            stack: n.flag("new_axis", false),
        }))
    }),
    one("Optional", "type", |n| match n.optional(0) {
        Some(_) => n.pass(Op::Optional(OptionalOp::Wrap)),
        None => n.pass(Op::Optional(OptionalOp::Empty(n.declared_type("type")?))),
    }),
    one("OptionalGetElement", "", |n| {
        n.pass(Op::Optional(OptionalOp::GetElement))
    }),
    one("OptionalHasElement", "", |n| match n.optional(0) {
        Some(_) => n.pass(Op::Optional(OptionalOp::HasElement)),
        None => Ok(n.number(DType::Bool, 0.0)),
    }),
    one("SequenceAt", "", |n| n.pass(Op::Sequence(SequenceOp::At))),
    one("SequenceConstruct", "", |n| {
        n.pass(Op::Sequence(SequenceOp::Construct(n.input(0).dtype())))
    }),
    one("SequenceEmpty", "dtype", |n| {
        n.pass(Op::Sequence(SequenceOp::Construct(
            n.dtype("dtype")?.unwrap_or(DType::F32),
        )))
    }),
    one("SequenceErase", "", |n| {
        n.pass(Op::Sequence(SequenceOp::Erase))
    }),
    one("SequenceInsert", "", |n| {
        n.pass(Op::Sequence(SequenceOp::Insert))
    }),
    one("SequenceLength", "", |n| {
        n.pass(Op::Sequence(SequenceOp::Length))
    }),
    one("SplitToSequence", "axis keepdims", split),
];

fn split<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let lengths = n
        .optional(1)
        .or_else(|| n.flag("keepdims", true).then(|| n.number(DType::I64, 1.0)));
    Ok(n.input(0).apply(
        Op::Sequence(SequenceOp::Split { axis: n.axis(0) }),
        lengths.as_slice(),
    ))
}
