//! Operators that move or choose elements.

use tindra_ir::op::{BinaryOp, PadMode, resolve_pads};
use tindra_ir::{DType, Dim};

use super::Site;
use crate::error::Result;
use crate::export::draft::Draft;
use crate::operators::spellings::{PAD_MODES, REDUCTIONS};

pub fn reshape<'a>(n: &Site<'a>, zero_copies: bool) -> Draft<'a> {
    let is_never_zero = |size: &Dim| size.is_below(&0.into()) || Dim::from(0).is_below(size);
    let has_no_zero = n
        .fact(1)
        .elements()
        .is_some_and(|sizes| sizes.iter().all(is_never_zero));
    n.with_lists("Reshape")
        .when(!zero_copies && !has_no_zero, |reshape| {
            reshape.flag("allowzero", true).since(14)
        })
}

pub fn scatter(draft: Draft<'_>, combine: Option<BinaryOp>) -> Result<Draft<'_>> {
    let draft = match combine {
        None => return Ok(draft),
        Some(BinaryOp::Add | BinaryOp::Mul) => draft.since(16),
        Some(BinaryOp::Min | BinaryOp::Max) => draft.since(18),
        Some(_) => draft.private(),
    };
    draft.choice("reduction", REDUCTIONS, combine)
}

pub fn pad<'a>(n: &Site<'a>, mode: PadMode) -> Result<Draft<'a>> {
    let (pads, axes) = match n.has(3).then(|| pads_of_every_axis(n)) {
        Some(Some(pads)) => (n.ints(&pads), None),
        Some(None) => (n.list(1), Some(n.list(3))),
        None => (n.list(1), None),
    };
    let draft = n
        .node("Pad", &[n.operand(0), pads, n.scalar(2)])
        .inputs([axes]);
    let draft = draft
        .when(axes.is_some(), |pad| pad.since(18))
        .when(mode == PadMode::Wrap, |pad| pad.since(19));
    draft.choice("mode", PAD_MODES, mode)
}

fn pads_of_every_axis(n: &Site<'_>) -> Option<Vec<i64>> {
    let pads = resolve_pads(n.fact(0).rank()?, n.fact(1), Some(n.fact(3))).ok()??;
    pads.iter()
        .map(|(before, _)| before)
        .chain(pads.iter().map(|(_, after)| after))
        .map(Dim::fixed)
        .collect()
}

pub fn non_max_suppression<'a>(n: &Site<'a>) -> Draft<'a> {
    let mut inputs = n.operands();
    inputs[2] = n.indices(2);
    let are_f32 = inputs
        .iter()
        .enumerate()
        .all(|(index, input)| index == 2 || input.dtype == DType::F32);
    n.node("NonMaxSuppression", &inputs)
        .when(!are_f32, Draft::private)
}
