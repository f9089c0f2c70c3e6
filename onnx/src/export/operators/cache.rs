//! The operators on caches. ONNX has none like them, so they are written in the private domain.

use tindra_ir::op::CacheOp;

use super::IrNode;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;

pub fn spell<'a>(n: &IrNode<'a>, op: CacheOp) -> Result<Draft<'a>> {
    let draft = n.pass(n.scope.graph.op(n.id).name()).private();
    Ok(match op {
        CacheOp::Attend(attention) => draft
            .float("scale", attention.scale)
            .flag("nan_to_zero", attention.nan_to_zero)
            .flag("is_causal", attention.is_causal)
            .count("window", attention.window.unwrap_or(0))
            .float("softcap", attention.softcap.unwrap_or(0.0)),
        CacheOp::Read | CacheOp::Write => draft,
        other => return Err(unknown(other)),
    })
}
