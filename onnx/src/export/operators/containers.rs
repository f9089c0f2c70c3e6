//! Sequences and optionals. In the IR any value counts as an optional that holds it; ONNX wants the
//! conversion said.

use tindra_ir::op::{OptionalOp, SequenceOp};
use tindra_ir::{DType, Tensor, Type};

use super::IrNode;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::export::scope::identity;
use crate::export::support::{Support, is_tiny};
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
pub fn converted(n: &IrNode<'_>, index: usize, wanted: &Type) -> Wire {
    let x = n.operand(index);
    let own = n.fact(index).ty();
    if is_optional(own) == is_optional(wanted) {
        x
    } else {
        conversion(n, x, own, wanted).add()
    }
}

pub fn spell_sequence<'a>(n: &IrNode<'a>, op: SequenceOp) -> Result<Draft<'a>> {
    // Only the kind of the wanted type matters: the first operand is taken out of any optional.
    let of_sequence = || n.node(op.name(), &[converted(n, 0, &Type::Sequence(DType::F32))]);
    let position = |index: usize| n.has(index).then(|| n.scalar(index));
    Ok(match op {
        SequenceOp::Construct(dtype) if !n.has(0) => n
            .node("SequenceEmpty", &[])
            .int("dtype", element_code(dtype).into()),
        SequenceOp::Construct(_) => n.pass(op.name()),
        SequenceOp::Insert => {
            let [_sequence, tensor, at] = n.positions();
            of_sequence().inputs([Some(n.operand(tensor)), position(at)])
        }
        SequenceOp::Erase | SequenceOp::At | SequenceOp::Length => {
            let [_sequence, at] = n.positions();
            of_sequence().inputs([position(at)])
        }
        SequenceOp::Split { axis } => {
            let [_x, lengths] = n.positions();
            let draft = n.pass(op.name()).int("axis", axis);
            draft.int("keepdims", n.has(lengths).into())
        }
        SequenceOp::Concat { axis, stack } => {
            of_sequence().int("axis", axis).flag("new_axis", stack)
        }
        other => return Err(unknown(other)),
    })
}

pub fn spell_optional<'a>(n: &IrNode<'a>, op: &OptionalOp) -> Result<Draft<'a>> {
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

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    let is_bf16 = dtype == DType::BF16;
    Some(match op_type {
        "Optional" | "OptionalGetElement" | "OptionalHasElement" if is_bf16 || is_tiny(dtype) => {
            Support::Since(28)
        }
        "SplitToSequence" if is_bf16 => Support::Since(24),
        "SequenceConstruct" | "SequenceInsert" | "SequenceErase" if is_bf16 => Support::Never,
        "SequenceAt" | "SequenceLength" | "ConcatFromSequence" if is_bf16 => Support::Never,
        _ => return None,
    })
}
