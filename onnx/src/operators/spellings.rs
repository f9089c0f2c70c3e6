//! The words by which attributes choose among alternatives, for import and export alike. The first
//! is the default.

use tindra_ir::op::{BinaryOp, Coordinates, Direction, PadMode, ResizeTarget, Rounding, UnaryOp};

type Choices<T> = &'static [(&'static str, T)];

pub const PAD_MODES: Choices<PadMode> = &[
    ("constant", PadMode::Constant),
    ("edge", PadMode::Edge),
    ("reflect", PadMode::Reflect),
    ("wrap", PadMode::Wrap),
];

pub const GRID_PADDINGS: Choices<PadMode> = &[
    ("zeros", PadMode::Constant),
    ("border", PadMode::Edge),
    ("reflection", PadMode::Reflect),
];

/// Only the private domain needs the last two.
pub const REDUCTIONS: Choices<Option<BinaryOp>> = &[
    ("none", None),
    ("add", Some(BinaryOp::Add)),
    ("mul", Some(BinaryOp::Mul)),
    ("max", Some(BinaryOp::Max)),
    ("min", Some(BinaryOp::Min)),
    ("sub", Some(BinaryOp::Sub)),
    ("div", Some(BinaryOp::Div)),
];

pub const DIRECTIONS: Choices<Direction> = &[
    ("forward", Direction::Forward),
    ("reverse", Direction::Reverse),
    ("bidirectional", Direction::Both),
];

pub const ASPECT_POLICIES: Choices<ResizeTarget> = &[
    ("stretch", ResizeTarget::Sizes),
    ("not_larger", ResizeTarget::SizesAtMost),
    ("not_smaller", ResizeTarget::SizesAtLeast),
];

pub const ROUNDINGS: Choices<Rounding> = &[
    ("round_prefer_floor", Rounding::HalfDown),
    ("round_prefer_ceil", Rounding::HalfUp),
    ("floor", Rounding::Down),
    ("ceil", Rounding::Up),
];

/// All but [`CROP_AND_RESIZE`], which takes a further attribute.
pub const COORDINATES: Choices<Coordinates> = &[
    ("half_pixel", Coordinates::HalfPixel),
    ("half_pixel_symmetric", Coordinates::HalfPixelSymmetric),
    ("pytorch_half_pixel", Coordinates::PytorchHalfPixel),
    ("tf_half_pixel_for_nn", Coordinates::HalfPixelForNearest),
    ("align_corners", Coordinates::AlignCorners),
    ("asymmetric", Coordinates::Asymmetric),
];

pub const CROP_AND_RESIZE: &str = "tf_crop_and_resize";

/// Marks a `MatMul` that [allows int8](tindra_ir::op::MatMul::allows_int8). Other tools pass over
/// attributes whose names start like this.
pub const ALLOWS_INT8: &str = "__allows_int8";

/// The attributes that the private domain allows on further operators, such as `ceil_mode` on
/// `Conv`.
pub const PRIVATE_ATTRIBUTES: &[&str] = &["ceil_mode", "cubic_coeff_a", "exclusive", "reverse"];

/// The activations without parameters that only the private domain has. They go by the IR's names.
pub const PRIVATE_ACTIVATIONS: &[UnaryOp] = {
    use UnaryOp::*;
    &[
        Abs, Neg, Sign, Reciprocal, Sqrt, Exp, Log, Erf, Sin, Cos, Silu, Gelu, GeluTanh, HardSwish,
        Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh, Expm1, Log1p, Floor, Ceil, Round,
    ]
};
