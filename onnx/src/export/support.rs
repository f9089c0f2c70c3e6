//! What ONNX's opsets allow. What each operator takes is listed beside its spelling.

use tindra_ir::DType::{self, *};

use super::OLDEST_OPSET;

/// How an ONNX operator can work on an element type.
pub enum Support {
    /// It takes the type from this opset on.
    Since(i64),
    /// The result is the same if it is computed in this type, and converted back.
    Through(DType),
    /// No opset allows it, so the node goes in the private domain.
    Never,
}

impl Support {
    /// For an operator that only moves the elements of a [tiny](is_tiny) type.
    pub fn widened(tiny: DType) -> Self {
        Self::Through(if tiny.is_float() { F32 } else { I32 })
    }
}

/// The version of the file format that came with an opset.
pub fn ir_version(opset: i64) -> i64 {
    match opset {
        ..=14 => 7,
        15..=18 => 8,
        19..=20 => 9,
        21..=22 => 10,
        23 => 11,
        24 => 12,
        25..=27 => 13,
        _ => 14,
    }
}

/// The first opset that has the type at all.
pub fn first_opset(dtype: DType) -> i64 {
    match dtype {
        F8E4M3FN | F8E4M3FNUZ | F8E5M2 | F8E5M2FNUZ => 19,
        I4 | U4 => 21,
        F4E2M1 => 23,
        F8E8M0 => 24,
        I2 | U2 => 25,
        _ => OLDEST_OPSET,
    }
}

/// Whether this is a float of 8 bits or fewer, or an integer under a byte. Few operators take one.
pub fn is_tiny(dtype: DType) -> bool {
    first_opset(dtype) > OLDEST_OPSET
}
