//! What holds of an operator whatever its operands are.

use super::{Body, Op};

impl Op {
    /// The operator's name, which for element-wise ones is the function's.
    pub fn name(&self) -> &str {
        match self {
            Self::Constant(_) => "Constant",
            Self::Dims(_) => "Dims",
            Self::Identity => "Identity",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Where => "Where",
            Self::Cast(_) => "Cast",
            Self::Shape => "Shape",
            Self::Range => "Range",
            Self::Reshape { .. } => "Reshape",
            Self::Flatten { .. } => "Flatten",
            Self::Squeeze => "Squeeze",
            Self::Unsqueeze => "Unsqueeze",
            Self::Transpose(_) => "Transpose",
            Self::Expand => "Expand",
            Self::Slice => "Slice",
            Self::Concat { .. } => "Concat",
            Self::Gather { .. } => "Gather",
            Self::GatherNd { .. } => "GatherND",
            Self::Reduce(reduce) => reduce.op.name(),
            Self::MatMul(_) => "MatMul",
            Self::Conv(_) => "Conv",
            Self::Pool(pool) => pool.op.name(),
            Self::Softmax { .. } => "Softmax",
            Self::LayerNorm(_) => "LayerNorm",
            Self::RmsNorm(_) => "RmsNorm",
            Self::Attention(_) => "Attention",
            Self::DynamicQuantize => "DynamicQuantize",
            Self::MatMulInteger => "MatMulInteger",
            Self::BitCast(_) => "BitCast",
            Self::Quantize(_) => "Quantize",
            Self::Dequantize(_) => "Dequantize",
            Self::ConvInteger(_) => "ConvInteger",
            Self::If { .. } => "If",
            Self::GatherElements { .. } => "GatherElements",
            Self::ScatterElements { .. } => "ScatterElements",
            Self::ScatterNd { .. } => "ScatterND",
            Self::Pad(_) => "Pad",
            Self::Tile => "Tile",
            Self::ArgExtreme { greatest: true, .. } => "ArgMax",
            Self::ArgExtreme { .. } => "ArgMin",
            Self::TopK { .. } => "TopK",
            Self::Unique { .. } => "Unique",
            Self::NonZero => "NonZero",
            Self::NonMaxSuppression { .. } => "NonMaxSuppression",
            Self::ArgMaxPool { .. } => "ArgMaxPool",
            Self::ConvTranspose(_) => "ConvTranspose",
            Self::Resize(_) => "Resize",
            Self::GridSample(_) => "GridSample",
            Self::RoiPool(_) => "RoiPool",
            Self::Recurrent(layer) => layer.cell.name(),
            Self::Cumulate(cumulate) => cumulate.op.name(),
            Self::Det => "Det",
            Self::Dft { .. } => "DFT",
            Self::Random(_) => "Random",
            Self::Loop { .. } => "Loop",
            Self::Sequence(op) => op.name(),
            Self::Optional(op) => op.name(),
            Self::Custom(custom) => custom.name(),
            Self::Probe(_) => "Probe",
        }
    }

    /// Whether running the node matters beyond its results, so that it may be neither removed,
    /// merged nor folded.
    pub fn has_effect(&self) -> bool {
        match self {
            Self::Probe(_) | Self::Random(_) => true,
            Self::Custom(custom) => custom.operator().has_effect(),
            _ => self.bodies().iter().any(|body| body.has_effect()),
        }
    }

    /// Whether the result is the first operand's elements, in the same order.
    pub fn only_reshapes(&self) -> bool {
        matches!(
            self,
            Self::Identity
                | Self::Reshape { .. }
                | Self::Flatten { .. }
                | Self::Squeeze
                | Self::Unsqueeze
        )
    }

    /// Whether no operand may be a sequence or an optional.
    pub fn takes_only_tensors(&self) -> bool {
        let takes_any = matches!(
            self,
            Self::Identity | Self::Sequence(_) | Self::Optional(_) | Self::Custom(_)
        );
        !takes_any && self.bodies().is_empty()
    }

    /// The graphs nested in this operator.
    pub fn bodies(&self) -> Vec<&Body> {
        match self {
            Self::If { then, otherwise } => vec![then, otherwise],
            Self::Loop { body, .. } => vec![body],
            _ => Vec::new(),
        }
    }

    /// The graphs nested in this operator, for replacing.
    pub fn bodies_mut(&mut self) -> Vec<&mut Body> {
        match self {
            Self::If { then, otherwise } => vec![then, otherwise],
            Self::Loop { body, .. } => vec![body],
            _ => Vec::new(),
        }
    }
}
