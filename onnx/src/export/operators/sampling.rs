//! Operators that read an image between its elements.

use tindra_ir::DType;
use tindra_ir::op::{
    Coordinates, GridSample, Interpolation, Resize, ResizeTarget, RoiMode, RoiPool,
};

use super::Site;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::operators::spellings::{
    ASPECT_POLICIES, COORDINATES, CROP_AND_RESIZE, GRID_PADDINGS, ROUNDINGS,
};

const USUAL_CUBIC: f32 = -0.75;

pub fn resize<'a>(n: &Site<'a>, resize: &Resize) -> Result<Draft<'a>> {
    let draft = n
        .node("Resize", &[n.operand(0)])
        .inputs([n.has(2).then(|| n.operand(2))]);
    let draft = match resize.target {
        ResizeTarget::Scales => draft.inputs([Some(n.operand(1))]),
        ResizeTarget::Sizes => draft.inputs([None, Some(n.list(1))]),
        policy => draft.inputs([None, Some(n.list(1))]).since(18).choice(
            "keep_aspect_ratio_policy",
            ASPECT_POLICIES,
            policy,
        )?,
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

pub fn grid_sample<'a>(n: &Site<'a>, sample: &GridSample) -> Result<Draft<'a>> {
    // ONNX Runtime wants one type for the image and the grid, and has `f64` only from opset 20 on.
    let types = [0, 1].map(|index| n.fact(index).dtype());
    let wider = if types.contains(&DType::F64) {
        DType::F64
    } else {
        DType::F32
    };
    let is_mixed = types[0].is_float() && types[0] != types[1];
    let inputs = [0, 1].map(|index| {
        n.cast(
            n.operand(index),
            if is_mixed { wider } else { types[index] },
        )
    });
    let is_plain = n.fact(0).rank() == Some(4) && wider == DType::F32;
    let draft = n
        .node("GridSample", &inputs)
        .since(if is_plain { 16 } else { 20 });
    let prefix = if n.opset < 20 { "bi" } else { "" };
    let draft = match sample.interpolation {
        Interpolation::Nearest(_) => draft.text("mode", "nearest"),
        Interpolation::Linear => draft.text("mode", &format!("{prefix}linear")),
        Interpolation::Cubic(coefficient) => draft
            .text("mode", &format!("{prefix}cubic"))
            .when(coefficient != USUAL_CUBIC, |draft| {
                draft.float("cubic_coeff_a", coefficient).private()
            }),
        other => return Err(unknown(other)),
    };
    let draft = draft.flag("align_corners", sample.align_corners).choice(
        "padding_mode",
        GRID_PADDINGS,
        sample.padding,
    )?;
    Ok(draft.when(inputs[0].dtype != types[0], |draft| {
        n.casting(draft.add(), types[0])
    }))
}

pub fn roi_pool<'a>(n: &Site<'a>, pool: &RoiPool) -> Result<Draft<'a>> {
    let (x, regions) = (n.operand(0), n.operand(1));
    let mode = match pool.mode {
        RoiMode::AlignAverage => "avg",
        RoiMode::AlignMax => "max",
        RoiMode::Max => {
            let images = n.apply(
                "Unsqueeze",
                &[n.cast(n.operand(2), regions.dtype), n.ints(&[1])],
            );
            let draft = n.node(
                "MaxRoiPool",
                &[x, n.node("Concat", &[images, regions]).int("axis", 1).add()],
            );
            return Ok(draft
                .counts("pooled_shape", &pool.bins)
                .float("spatial_scale", pool.scale));
        }
        other => return Err(unknown(other)),
    };
    let draft = n
        .node("RoiAlign", &[x, regions, n.indices(2)])
        .text("mode", mode)
        .float("spatial_scale", pool.scale);
    let draft = draft
        .count("output_height", pool.bins[0])
        .count("output_width", pool.bins[1]);
    let coordinates = if pool.half_pixel {
        "half_pixel"
    } else {
        "output_half_pixel"
    };
    Ok(draft.count("sampling_ratio", pool.samples).when(
        pool.half_pixel || n.opset >= 16,
        |draft| {
            draft
                .text("coordinate_transformation_mode", coordinates)
                .since(16)
        },
    ))
}
