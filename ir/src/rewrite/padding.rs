use super::sweep::{Node, Sweep};
use crate::op::{PadMode, Padding, resolve_pads};
use crate::{Graph, Op, ValueId};

/// Removes a `Pad` that neither adds nor removes.
pub fn nothing_added(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    pads(sweep, node.result)?
        .iter()
        .all(|&pair| pair == (0, 0))
        .then(|| node.operands[0])
}

/// Makes zeros around an image part of the convolution's own padding. That of a pool is not zeros.
pub fn into_convolution(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (Op::Conv(conv), [padded, weights @ ..]) = (node.op, node.operands) else {
        return None;
    };
    let (Op::Pad(PadMode::Constant), &[image, _, fill, ..]) = sweep.definition(*padded)? else {
        return None;
    };
    let (Padding::Explicit(own), pads) = (&conv.window.padding, pads(sweep, *padded)?) else {
        return None;
    };
    let [(0, 0), (0, 0), spatial @ ..] = pads.as_slice() else {
        return None;
    };
    if sweep.fact(fill).scalar()? != 0.0 || conv.window.ceil_mode {
        return None;
    }
    let sum = |(axis, &(before, after)): (usize, &(usize, usize))| {
        let own = own.get(axis).copied().unwrap_or_default();
        (before.saturating_add(own.0), after.saturating_add(own.1))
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
    let pads = resolve_pads(
        graph.fact(x).rank()?,
        graph.fact(pads),
        axes.first().map(|&axes| graph.fact(axes)),
    );
    pads.ok()??
        .iter()
        .map(|(before, after)| before.size().zip(after.size()))
        .collect()
}
