//! Which element types ONNX's operators take, and from which opset on. The IR's operators take
//! more.

use tindra_ir::DType::{self, *};

use super::OLDEST_OPSET;

pub enum Support {
    Since(i64),
    /// The result is the same if it is computed in this type, and converted back.
    Through(DType),
    None,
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

/// How an operator can work on a type. What every type needs of the operator is for its spelling to
/// say.
pub fn of(op_type: &str, dtype: DType) -> Support {
    use Support::{Since, Through};
    let is_tiny = first_opset(dtype) > OLDEST_OPSET;
    let is_short = matches!(dtype, I8 | U8 | I16 | U16);
    match (op_type, dtype) {
        ("Cast" | "BitCast" | "Identity" | "Shape" | "Reshape" | "DequantizeLinear", _) => {
            Since(OLDEST_OPSET)
        }
        ("Flatten" | "Squeeze" | "Unsqueeze" | "Transpose" | "Pad", _) if is_tiny => Since(21),
        ("IsNaN", F8E4M3FN | F8E4M3FNUZ | F8E5M2 | F8E5M2FNUZ) => Since(20),
        ("Optional" | "OptionalGetElement" | "OptionalHasElement", _)
            if is_tiny || dtype == BF16 =>
        {
            Since(28)
        }
        (
            "Concat" | "Expand" | "Gather" | "GatherElements" | "GatherND" | "ScatterElements"
            | "ScatterND" | "Slice" | "Tile" | "Where",
            _,
        ) if is_tiny => Through(if dtype.is_float() { F32 } else { I32 }),
        _ if is_tiny => Support::None,

        ("Add" | "Sub" | "Mul" | "Div", _) if is_short => Since(14),
        ("MatMul" | "ReduceSum" | "ReduceProd" | "CumSum" | "CumProd" | "PRelu", _) if is_short => {
            Through(I32)
        }
        ("Relu", _) if dtype.is_signed_integer() => Since(14),
        ("Neg" | "Relu", U8 | U16 | U32) => Through(I64),
        ("BitShift", _) if dtype.is_signed_integer() => Since(28),
        ("ReduceMin" | "ReduceMax", Bool) => Since(20),
        ("CumSum", F16 | BF16) => Since(14),
        ("Range", F16 | BF16) => Since(27),
        ("QuantizeLinear", F16 | BF16) => Since(19),
        ("LeakyRelu" | "PRelu" | "LessOrEqual" | "GreaterOrEqual" | "Where", BF16) => Since(16),
        (
            "Sin"
            | "Cos"
            | "Tan"
            | "Asin"
            | "Acos"
            | "Atan"
            | "Sinh"
            | "Cosh"
            | "Asinh"
            | "Acosh"
            | "Atanh"
            | "HardSwish"
            | "HardSigmoid"
            | "Softplus"
            | "Elu"
            | "Round"
            | "Conv"
            | "ConvTranspose"
            | "MaxPool"
            | "AveragePool"
            | "GlobalAveragePool"
            | "LpPool"
            | "GridSample"
            | "RoiAlign"
            | "MaxRoiPool"
            | "RNN"
            | "GRU"
            | "LSTM"
            | "Det"
            | "InstanceNormalization",
            BF16,
        ) => Since(22),
        ("TopK" | "SplitToSequence", BF16) => Since(24),
        ("Unique", BF16) => Since(28),

        ("Neg" | "Relu", U64)
        | ("Pow" | "ReduceMean", I8 | U8 | I16 | U16)
        | ("Pow", U32 | U64)
        | ("ReduceMin" | "ReduceMax", I16 | U16)
        | ("Range", I8 | U8 | U16 | U32 | U64)
        | ("MaxPool", I16 | U16 | I32 | U32 | I64 | U64)
        | ("NonMaxSuppression", F16 | BF16 | F64)
        | ("QuantizeLinear", F64)
        | (
            "SequenceConstruct" | "SequenceInsert" | "SequenceErase" | "SequenceAt"
            | "SequenceLength" | "ConcatFromSequence",
            BF16,
        ) => Support::None,
        ("Conv", _) if !dtype.is_float() => Support::None,
        _ => Since(OLDEST_OPSET),
    }
}
