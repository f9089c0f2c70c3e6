/// How scales and zero points are spread over a quantized tensor.
///
/// A scale or zero point of one element serves the whole tensor. Otherwise, without blocks, it is a
/// vector with an element for each position along `axis`. With blocks it has the tensor's shape,
/// except that along `axis` each of its elements serves `block` positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quantization {
    /// The axis along which the parameters vary.
    pub axis: i64,
    /// The length of a block; 0 for none.
    pub block: usize,
    /// As [`Cast::saturate`](super::Cast::saturate), when quantizing to 8-bit floats. Integers
    /// always saturate.
    pub saturate: bool,
}

impl Quantization {
    /// Parameters for the whole tensor, or for each position along `axis`.
    pub fn along(axis: i64) -> Self {
        Self::blocked(axis, 0)
    }

    /// Parameters for each `block` positions along `axis`.
    pub fn blocked(axis: i64, block: usize) -> Self {
        Self {
            axis,
            block,
            saturate: true,
        }
    }
}
