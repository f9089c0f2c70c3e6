//! Resizing.

use tindra_ir::op::{Coordinates, Interpolation, Resize, ResizeTarget};

use super::IrNode;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::operators::spellings::{ASPECT_POLICIES, COORDINATES, CROP_AND_RESIZE, ROUNDINGS};

pub fn spell<'a>(n: &IrNode<'a>, resize: &Resize) -> Result<Draft<'a>> {
    let [x, target, region] = n.positions();
    // ONNX's inputs are `(x, region, scales, sizes)`, with only one of the last two.
    let draft = n
        .node("Resize", &[n.operand(x)])
        .inputs([n.has(region).then(|| n.operand(region))]);
    let draft = match resize.target {
        ResizeTarget::Scales => draft.inputs([Some(n.operand(target))]),
        ResizeTarget::Sizes => draft.inputs([None, Some(n.list(target))]),
        policy => {
            let draft = draft.inputs([None, Some(n.list(target))]).since(18);
            draft.choice("keep_aspect_ratio_policy", ASPECT_POLICIES, policy)?
        }
    };
    let draft = match resize.interpolation {
        Interpolation::Nearest(rounding) => {
            draft
                .text("mode", "nearest")
                .choice("nearest_mode", ROUNDINGS, rounding)?
        }
        Interpolation::Linear => draft.text("mode", "linear"),
        Interpolation::Cubic(coefficient) => draft
            .text("mode", "cubic")
            .float("cubic_coeff_a", coefficient),
        other => return Err(unknown(other)),
    };
    let mode = "coordinate_transformation_mode";
    let draft = match resize.coordinates {
        Coordinates::CropAndResize(outside) => draft
            .text(mode, CROP_AND_RESIZE)
            .float("extrapolation_value", outside),
        symmetric @ Coordinates::HalfPixelSymmetric => {
            draft.since(19).choice(mode, COORDINATES, symmetric)?
        }
        other => draft.choice(mode, COORDINATES, other)?,
    };
    let draft = draft.when(resize.antialias || !resize.axes.is_empty(), |draft| {
        draft.since(18)
    });
    Ok(draft
        .ints("axes", &resize.axes)
        .flag("antialias", resize.antialias)
        .flag("exclude_outside", resize.exclude_outside))
}
