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
    one("Optional", "type", |n| {
        let [input] = n.input_slots();
        let op = if input.is_given() {
            OptionalOp::Wrap
        } else {
            OptionalOp::Empty(n.declared_type("type")?)
        };
        n.pass(Op::Optional(op))
    })
    .ignoring("type"),
    one("OptionalGetElement", "", |n| {
        n.pass(Op::Optional(OptionalOp::GetElement))
    }),
    one("OptionalHasElement", "", |n| {
        let [input] = n.input_slots();
        if !input.is_given() {
            return Ok(n.number(DType::Bool, 0.0));
        }
        n.pass(Op::Optional(OptionalOp::HasElement))
    }),
    one("SequenceAt", "", |n| n.pass(Op::Sequence(SequenceOp::At))),
    one("SequenceConstruct", "", |n| {
        n.pass(Op::Sequence(SequenceOp::Construct(n.first_input().dtype())))
    }),
    one("SequenceEmpty", "dtype", |n| {
        let dtype = n.dtype("dtype")?.unwrap_or(DType::F32);
        n.pass(Op::Sequence(SequenceOp::Construct(dtype)))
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
    one("SplitToSequence", "axis keepdims", split).ignoring("keepdims"),
];

fn split<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([input], [mut split]) = n.required_and_optional();
    // Without lengths the IR drops the axis, so to keep it, ask for pieces of length 1.
    if split.is_none() && n.flag("keepdims", true) {
        split = Some(n.number(DType::I64, 1.0));
    }
    let op = Op::Sequence(SequenceOp::Split { axis: n.axis(0) });
    Ok(input.apply(op, split.as_slice()))
}
