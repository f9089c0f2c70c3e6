//! Operators that move elements by a pattern.

use tindra_ir::op::family::Movement;
use tindra_ir::op::{PadMode, resolve_pads};
use tindra_ir::{DType, Dim, Fact};

use super::IrNode;
use crate::error::Result;
use crate::export::draft::Draft;
use crate::export::support::{Support, is_tiny};
use crate::operators::spellings::PAD_MODES;

pub fn spell<'a>(n: &IrNode<'a>, op: Movement<'_>) -> Result<Draft<'a>> {
    Ok(match op {
        Movement::Transpose(permutation) => n.pass("Transpose").counts("perm", permutation),
        Movement::Expand => n.with_lists("Expand"),
        Movement::Slice => n.with_lists("Slice"),
        Movement::Concat { axis } => n.pass("Concat").int("axis", axis),
        Movement::Pad(mode) => pad(n, mode)?,
        Movement::Tile => n.with_lists("Tile"),
    })
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    Some(match op_type {
        "Transpose" | "Pad" if is_tiny(dtype) => Support::Since(21),
        "Concat" | "Expand" | "Slice" | "Tile" if is_tiny(dtype) => Support::widened(dtype),
        _ => return None,
    })
}

fn pad<'a>(n: &IrNode<'a>, mode: PadMode) -> Result<Draft<'a>> {
    let [x, pads, value, axes] = n.positions();
    // The `axes` input needs opset 18, which known pads can do without.
    let (pads, axes) = if !n.has(axes) {
        (n.list(pads), None)
    } else if let Some(every) = pads_of_every_axis(n.fact(x), n.fact(pads), n.fact(axes)) {
        (n.ints(&every), None)
    } else {
        (n.list(pads), Some(n.list(axes)))
    };
    n.node("Pad", &[n.operand(x), pads, n.scalar(value)])
        .inputs([axes])
        .when(axes.is_some(), |pad| pad.since(18))
        .when(mode == PadMode::Wrap, |pad| pad.since(19))
        .choice("mode", PAD_MODES, mode)
}

fn pads_of_every_axis(x: &Fact, pads: &Fact, axes: &Fact) -> Option<Vec<i64>> {
    let pads = resolve_pads(x.rank()?, pads, Some(axes)).ok()??;
    let before = pads.iter().map(|(before, _)| before);
    let after = pads.iter().map(|(_, after)| after);
    before.chain(after).map(Dim::fixed).collect()
}
