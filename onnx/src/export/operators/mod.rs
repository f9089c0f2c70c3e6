//! How each of the IR's operators is *spelled* in ONNX, that is, which nodes are written for it.
//! There is a file for each of the IR's families of operators, with up to two entry points:
//!
//! - `spell` adds any steps that it needs, and gives the last one as a [`Draft`], which then gets
//!   the node's name and results.
//! - `support` lists the element types that the family's ONNX operators take only from some opset
//!   on, or not at all.

mod attention;
mod cache;
mod containers;
mod control;
mod convolution;
mod custom;
mod elementwise;
mod features;
mod forest;
mod indexing;
mod linear;
mod movement;
mod node;
mod normalization;
mod pooling;
mod quantization;
mod random;
mod recurrent;
mod reduction;
mod resize;
mod sampling;
mod selection;
mod shaping;
mod text;

pub use linear::is_part_of_gemm;
pub use node::IrNode;
use tindra_ir::DType;
use tindra_ir::op::family::Family;

use super::OLDEST_OPSET;
use super::draft::Draft;
use super::support::{Support, is_tiny};
use crate::error::{Result, unexportable};

pub fn spell<'a>(n: &IrNode<'a>) -> Result<Draft<'a>> {
    match n.scope.graph.op(n.id).family() {
        Family::Attention(op) => Ok(attention::spell(n, op)),
        Family::Cache(op) => cache::spell(n, op),
        Family::Control(op) => control::spell(n, op),
        Family::Convolution(op) => convolution::spell(n, op),
        Family::Custom(op) => custom::spell(n, op),
        Family::Elementwise(op) => elementwise::spell(n, op),
        Family::Feature(op) => features::spell(n, op),
        Family::Forest(op) => forest::spell(n, op),
        Family::Map(op) => features::spell_map(n, op),
        Family::Text(op) => text::spell(n, op),
        Family::Indexing(op) => indexing::spell(n, op),
        Family::Linear(op) => linear::spell(n, op),
        Family::Movement(op) => movement::spell(n, op),
        Family::Normalization(op) => normalization::spell(n, op),
        Family::Optional(op) => containers::spell_optional(n, op),
        Family::Pooling(op) => pooling::spell(n, op),
        Family::Quantizing(op) => quantization::spell(n, op),
        Family::Random(op) => random::spell(n, op),
        Family::Recurrent(op) => recurrent::spell(n, op),
        Family::Reduction(op) => reduction::spell(n, op),
        Family::Resize(op) => resize::spell(n, op),
        Family::Sampling(op) => sampling::spell(n, op),
        Family::Selection(op) => selection::spell(n, op),
        Family::Sequence(op) => containers::spell_sequence(n, op),
        Family::Shaping(op) => shaping::spell(n, op),
        Family::Probe(_) => Err(unexportable!(
            "a probe's callback cannot be written; export the graph without it"
        )),
    }
}

/// How an ONNX operator can work on a type. Any family may use it as a step, so all are asked. An
/// opset that the operator needs whatever the type is for its spelling to demand.
pub fn support(op_type: &str, dtype: DType) -> Support {
    let families = [
        containers::support,
        convolution::support,
        elementwise::support,
        indexing::support,
        linear::support,
        movement::support,
        normalization::support,
        pooling::support,
        quantization::support,
        recurrent::support,
        reduction::support,
        sampling::support,
        selection::support,
        shaping::support,
    ];
    match families.iter().find_map(|support| support(op_type, dtype)) {
        Some(listed) => listed,
        None if is_tiny(dtype) => Support::Never,
        None => Support::Since(OLDEST_OPSET),
    }
}
