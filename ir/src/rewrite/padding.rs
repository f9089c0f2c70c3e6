//! Removes `Pad` nodes, or merges them into convolutions.

use super::sweep::{NodeView, Sweep};
use crate::op::{PadMode, Padding, resolve_pads};
use crate::{Graph, Op, ValueId};

/// Removes a `Pad` that neither adds nor removes.
pub fn nothing_added(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let pads = pads(sweep, node.result)?;
    let adds_nothing = pads.iter().all(|&pair| pair == (0, 0));
    adds_nothing.then(|| node.operands[0])
}

/// Makes zeros around an image part of the convolution's own padding. That of a pool is not zeros.
pub fn into_convolution(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::Conv(conv), [padded, weights @ ..]) = (node.op, node.operands) else {
        return None;
    };
    let (Op::Pad(PadMode::Constant), &[image, _, fill, ..]) = sweep.definition(*padded)? else {
        return None;
    };
    let Padding::Explicit(own) = &conv.window.padding else {
        return None;
    };
    // The batch and the channels must not be padded.
    let pads = pads(sweep, *padded)?;
    let [(0, 0), (0, 0), spatial @ ..] = pads.as_slice() else {
        return None;
    };
    if sweep.fact(fill).scalar()? != 0.0 || conv.window.ceil_mode {
        return None;
    }
    let sum = |(axis, &(before, after)): (usize, &(usize, usize))| {
        let (own_before, own_after) = own.get(axis).copied().unwrap_or_default();
        (
            before.saturating_add(own_before),
            after.saturating_add(own_after),
        )
    };
    let mut conv = conv.clone();
    conv.window.padding = Padding::Explicit(spatial.iter().enumerate().map(sum).collect());
    sweep.add(Op::Conv(conv), &[&[image], weights].concat())
}

/// What a `Pad` adds before and after each axis, if that is fixed and nowhere negative.
fn pads(graph: &Graph, padded: ValueId) -> Option<Vec<(usize, usize)>> {
    let (Op::Pad(_), &[x, pads, _, ref axes @ ..]) = graph.definition(padded)? else {
        return None;
    };
    let rank = graph.fact(x).rank()?;
    let axes = axes.first().map(|&axes| graph.fact(axes));
    let pads = resolve_pads(rank, graph.fact(pads), axes).ok()??;
    pads.iter()
        .map(|(before, after)| before.size().zip(after.size()))
        .collect()
}
