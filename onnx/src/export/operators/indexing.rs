//! Operators that move elements where a tensor of indices says.

use tindra_ir::DType;
use tindra_ir::op::BinaryOp;
use tindra_ir::op::family::Indexing;

use super::IrNode;
use crate::error::Result;
use crate::export::draft::Draft;
use crate::export::support::{Support, is_tiny};
use crate::operators::spellings::REDUCTIONS;

pub fn spell<'a>(n: &IrNode<'a>, op: Indexing) -> Result<Draft<'a>> {
    let [x, indices, updates] = n.positions();
    Ok(match op {
        Indexing::Gather { axis } => n.pass("Gather").int("axis", axis),
        Indexing::GatherNd { batch_dims } => {
            let inputs = [n.operand(x), n.indices(indices)];
            n.node("GatherND", &inputs).count("batch_dims", batch_dims)
        }
        Indexing::GatherElements { axis } => n.pass("GatherElements").int("axis", axis),
        Indexing::ScatterElements { axis, combine } => {
            with_reduction(n.pass("ScatterElements").int("axis", axis), combine)?
        }
        Indexing::ScatterNd { combine } => {
            let inputs = [n.operand(x), n.indices(indices), n.operand(updates)];
            with_reduction(n.node("ScatterND", &inputs), combine)?
        }
    })
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    Some(match op_type {
        "Gather" | "GatherElements" | "GatherND" if is_tiny(dtype) => Support::widened(dtype),
        "ScatterElements" | "ScatterND" if is_tiny(dtype) => Support::widened(dtype),
        _ => return None,
    })
}

fn with_reduction(draft: Draft<'_>, combine: Option<BinaryOp>) -> Result<Draft<'_>> {
    let draft = match combine {
        None => return Ok(draft),
        Some(BinaryOp::Add | BinaryOp::Mul) => draft.since(16),
        Some(BinaryOp::Min | BinaryOp::Max) => draft.since(18),
        Some(_) => draft.private(),
    };
    draft.choice("reduction", REDUCTIONS, combine)
}
