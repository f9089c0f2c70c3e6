//! Sequences and optionals. In the IR any value counts as an optional that holds it; ONNX wants the
//! conversion said.

use tindra_ir::op::{OptionalOp, SequenceOp};
use tindra_ir::{DType, Tensor, Type};

use super::Site;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::export::scope::identity;
use crate::export::types;
use crate::export::writer::{Wire, Writer};
use crate::file::element_code;
use crate::proto::Kind;

fn is_optional(ty: &Type) -> bool {
    matches!(ty, Type::Optional(_))
}

/// The node that turns a value of one type into the same value of the other.
pub fn conversion<'w>(writer: &'w Writer, x: Wire, from: &Type, to: &Type) -> Draft<'w> {
    match (is_optional(from), is_optional(to)) {
        (false, true) => writer.node("Optional", &[x]).since(15),
        (true, false) => writer.node("OptionalGetElement", &[x]).since(15),
        _ => identity(writer, x, from),
    }
}

/// An operand, in or out of an optional as `wanted` is.
pub fn converted(n: &Site<'_>, index: usize, wanted: &Type) -> Wire {
    let (x, own) = (n.operand(index), n.fact(index).ty());
    if is_optional(own) == is_optional(wanted) {
        x
    } else {
        conversion(n, x, own, wanted).add()
    }
}

pub fn sequence<'a>(n: &Site<'a>, op: SequenceOp) -> Result<Draft<'a>> {
    let of_sequence = || n.node(op.name(), &[converted(n, 0, &Type::Sequence(DType::F32))]);
    let position = |index: usize| n.has(index).then(|| n.scalar(index));
    Ok(match op {
        SequenceOp::Construct(dtype) if !n.has(0) => n
            .node("SequenceEmpty", &[])
            .int("dtype", element_code(dtype).into()),
        SequenceOp::Construct(_) => n.pass(op.name()),
        SequenceOp::Insert => of_sequence().inputs([Some(n.operand(1)), position(2)]),
        SequenceOp::Erase | SequenceOp::At | SequenceOp::Length => {
            of_sequence().inputs([position(1)])
        }
        SequenceOp::Split { axis } => n
            .pass(op.name())
            .int("axis", axis)
            .int("keepdims", n.has(1).into()),
        SequenceOp::Concat { axis, stack } => {
            of_sequence().int("axis", axis).flag("new_axis", stack)
        }
        other => return Err(unknown(other)),
    })
}

pub fn optional<'a>(n: &Site<'a>, op: &OptionalOp) -> Result<Draft<'a>> {
    let graph = n.scope.graph;
    let result = graph.fact(graph.results(n.id)[0]).ty();
    Ok(match (op, result) {
        (OptionalOp::Empty(_), Type::Optional(held)) => {
            let draft = n
                .node("Optional", &[])
                .since(if held.dtype() == DType::BF16 { 28 } else { 15 });
            draft.attribute("type", Kind::Type, |attribute| {
                attribute.tp = Some(Box::new(types::declare(held)))
            })
        }
        (OptionalOp::Wrap | OptionalOp::GetElement, _) => {
            conversion(n, n.operand(0), n.fact(0).ty(), result)
        }
        (OptionalOp::HasElement, _) if is_optional(n.fact(0).ty()) => n.pass(op.name()).since(15),
        (OptionalOp::HasElement, _) => n.node("Identity", &[n.literal(Tensor::scalar(true))]),
        (other, _) => return Err(unknown(other)),
    })
}
