//! Sizes, ranges, and the same elements under another shape.

use tindra_ir::DType::{self, BF16, F16, I8, U8, U16, U32, U64};
use tindra_ir::Dim;
use tindra_ir::op::Dims;
use tindra_ir::op::family::Shaping;

use super::IrNode;
use crate::error::Result;
use crate::export::OLDEST_OPSET;
use crate::export::draft::Draft;
use crate::export::support::{Support, is_tiny};

pub fn spell<'a>(n: &IrNode<'a>, op: Shaping<'_>) -> Result<Draft<'a>> {
    Ok(match op {
        Shaping::Constant(_) => unreachable!("a constant is an initializer, not a node"),
        Shaping::Dims(sizes) => dims(n, sizes)?,
        Shaping::Identity => n.identity(),
        Shaping::Shape => n.pass("Shape"),
        Shaping::Range => {
            let [start, limit, step] = n.positions();
            n.node("Range", &[n.scalar(start), n.scalar(limit), n.scalar(step)])
        }
        Shaping::Reshape { zero_copies } => reshape(n, zero_copies),
        Shaping::Flatten { axis } => n.pass("Flatten").int("axis", axis),
        Shaping::Squeeze => with_axes(n, "Squeeze"),
        Shaping::Unsqueeze => with_axes(n, "Unsqueeze"),
    })
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    Some(match (op_type, dtype) {
        ("Identity" | "Shape" | "Reshape", _) => Support::Since(OLDEST_OPSET),
        ("Flatten" | "Squeeze" | "Unsqueeze", _) if is_tiny(dtype) => Support::Since(21),
        ("Range", F16 | BF16) => Support::Since(27),
        ("Range", I8 | U8 | U16 | U32 | U64) => Support::Never,
        _ => return None,
    })
}

fn dims<'a>(n: &IrNode<'a>, dims: &Dims) -> Result<Draft<'a>> {
    let pieces = n.scope.sizes.borrow_mut().pieces(n, dims.elements())?;
    if dims.shape().is_empty() {
        Ok(n.node("Squeeze", &[pieces[0], n.ints(&[0])]))
    } else {
        Ok(n.join(&pieces))
    }
}

fn reshape<'a>(n: &IrNode<'a>, zero_copies: bool) -> Draft<'a> {
    let [_x, shape] = n.positions();
    let is_never_zero = |size: &Dim| size.is_below(&0.into()) || Dim::from(0).is_below(size);
    let sizes = n.fact(shape).elements();
    let has_no_zero = sizes.is_some_and(|sizes| sizes.iter().all(is_never_zero));
    let draft = n.with_lists("Reshape");
    if zero_copies || has_no_zero {
        draft
    } else {
        draft.flag("allowzero", true).since(14)
    }
}

fn with_axes<'a>(n: &IrNode<'a>, op_type: &str) -> Draft<'a> {
    let [_x, axes] = n.positions();
    // ONNX reads an empty list as no list.
    if n.known_ints(axes).is_some_and(|axes| axes.is_empty()) {
        return n.identity();
    }
    n.with_lists(op_type)
}
