//! Convolutions of images of any rank.

use super::checks::{
    expect_bytes, expect_float, expect_number, expect_shape, of_rank, ranked, required, same_dtype,
    tensor_type, unify,
};
use super::properties::Schema;
use super::quantization::expect_parameter;
use super::window::check_kernel;
use super::{AxisWindow, Padding, Quantization, Window};
use crate::error::{Result, ensure};
use crate::{Bindings, DType, Dim, Fact, TensorType};

/// A convolution. Padding is zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conv {
    /// How the kernel moves.
    pub window: Window,
    /// The number of independent groups of channels.
    pub groups: usize,
}

impl Conv {
    /// A convolution in `groups` groups.
    pub fn new(window: Window, groups: usize) -> Self {
        Self { window, groups }
    }
}

/// The transpose of a convolution: each element of the image adds its multiple of the kernel to one
/// window of the result.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConvTranspose {
    /// How the kernel moves over the result. Padding is cut off it; the `Same` kinds leave
    /// `size * stride` elements.
    pub window: Window,
    /// The number of independent groups of channels.
    pub groups: usize,
    /// Further elements at the end of each spatial axis; none if the list is empty.
    pub output_padding: Vec<usize>,
    /// The size of each spatial axis, if the list is not empty. The padding is then whatever gives
    /// it, with an odd element at the start unless it is [`Padding::SameUpper`].
    pub output_shape: Vec<usize>,
}

impl ConvTranspose {
    /// The transpose of a convolution in `groups` groups.
    pub fn new(window: Window, groups: usize) -> Self {
        Self {
            window,
            groups,
            output_padding: Vec::new(),
            output_shape: Vec::new(),
        }
    }

    /// The result's size along a spatial axis, before and after the padding is cut off.
    pub(crate) fn sizes(&self, axis: usize, size: &Dim, kernel: &Dim) -> Result<(Dim, Dim)> {
        check_kernel(kernel)?;
        let stride = self.window.stride(axis);
        let span = (kernel - 1) * self.window.dilation(axis);
        let extra = self.output_padding.get(axis).copied().unwrap_or(0);
        let whole = (size - 1) * stride + span + 1 + extra;
        let kept = match (self.output_shape.get(axis), &self.window.padding) {
            (Some(&given), _) => given.into(),
            (None, Padding::Explicit(pads)) => pads
                .get(axis)
                .map_or(whole.clone(), |&(a, b)| &whole - a - b),
            (None, _) => size * stride,
        };
        ensure!(
            !kept.is_below(&0.into()),
            "the padding exceeds the size of {whole}"
        );
        Ok((whole, kept))
    }

    /// The geometry along a spatial axis, for an operator whose type rule has passed. It is that of
    /// the convolution: `input` is the size of this operator's result, and `output` is `size`.
    /// Fails if the padding exceeds the result.
    pub fn along(&self, axis: usize, size: usize, kernel: usize) -> Result<AxisWindow> {
        let (whole, kept) = self.sizes(axis, &size.into(), &kernel.into())?;
        let input = Bindings::new().size(&kept)?;
        let cut = Bindings::new().size(&(whole - kept).greater(&0.into()))?;
        let before = match &self.window.padding {
            Padding::Explicit(pads) if self.output_shape.is_empty() => {
                pads.get(axis).map_or(0, |pads| pads.0)
            }
            Padding::SameUpper => cut / 2,
            _ => cut - cut / 2,
        };
        Ok(AxisWindow {
            input,
            output: size,
            kernel,
            stride: self.window.stride(axis),
            dilation: self.window.dilation(axis),
            before,
            after: cut - before,
        })
    }
}

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Convolution<'a> {
    Conv(&'a Conv),
    ConvInteger(&'a Conv),
    ConvTranspose(&'a ConvTranspose),
}

impl Convolution<'_> {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::Conv(_) => Schema::new("Conv", 2..=3),
            Self::ConvInteger(_) => Schema::new("ConvInteger", 4..=4),
            Self::ConvTranspose(_) => Schema::new("ConvTranspose", 2..=3),
        }
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        Ok(vec![match self {
            Self::Conv(attributes) => conv(attributes, operands)?,
            Self::ConvInteger(attributes) => conv_integer(attributes, operands)?,
            Self::ConvTranspose(attributes) => conv_transpose(attributes, operands)?,
        }])
    }
}

/// The shapes of the image and of the weights, if the rank of either is known.
fn image_and_weights(window: &Window, operands: &[&Fact]) -> Result<Option<(Vec<Dim>, Vec<Dim>)>> {
    let [x, weights] = required(operands);
    let Some(rank) = weights.rank().or(x.rank()) else {
        return Ok(None);
    };
    ensure!(
        rank >= 3,
        "needs a batch, channels and a spatial axis, but the rank is {rank}"
    );
    let image = ranked("the image", x, rank)?;
    let weights = ranked("the weights", weights, rank)?;
    window.check(rank - 2)?;
    Ok(Some((image, weights)))
}

fn expect_groups(what: &str, count: &Dim, groups: usize) -> Result<()> {
    let divides = groups > 0 && count.size().is_none_or(|count| count % groups == 0);
    ensure!(divides, "{count} {what} cannot form {groups} groups");
    Ok(())
}

fn conv(conv: &Conv, operands: &[&Fact]) -> Result<Fact> {
    let dtype = expect_number(same_dtype(operands)?)?;
    let Some((image, weights)) = image_and_weights(&conv.window, operands)? else {
        return Ok(of_rank(dtype, None));
    };
    let filters = &weights[0];
    expect_groups("filters", filters, conv.groups)?;
    let channels = &weights[1] * conv.groups;
    unify(
        "the channels of the image and of the weights",
        &image[1],
        &channels,
    )?;
    if let Some(bias) = operands.get(2) {
        let biases = &ranked("the bias", bias, 1)?[0];
        unify("the numbers of filters and biases", filters, biases)?;
    }
    let mut shape = vec![image[0].clone(), filters.clone()];
    for axis in 2..image.len() {
        shape.push(conv.window.count(axis - 2, &image[axis], &weights[axis])?);
    }
    Ok(TensorType::new(dtype, shape).into())
}

fn conv_integer(attributes: &Conv, operands: &[&Fact]) -> Result<Fact> {
    let [x, weights, x_zero, weights_zero] = required(operands);
    expect_bytes(x, x_zero)?;
    expect_parameter("a zero point", &Quantization::along(1), x, x_zero)?;
    expect_bytes(weights, weights_zero)?;
    expect_parameter(
        "a zero point",
        &Quantization::along(0),
        weights,
        weights_zero,
    )?;
    let widened = |operand: &Fact| Fact::from(tensor_type(DType::I32, operand.shape()));
    conv(attributes, &[&widened(x), &widened(weights)])
}

fn conv_transpose(conv: &ConvTranspose, operands: &[&Fact]) -> Result<Fact> {
    let dtype = expect_float(same_dtype(operands)?)?;
    let Some((image, weights)) = image_and_weights(&conv.window, operands)? else {
        return Ok(of_rank(dtype, None));
    };
    for list in [&conv.output_padding, &conv.output_shape] {
        ensure!(
            list.is_empty() || list.len() == image.len() - 2,
            "{list:?} does not suit an image of shape {image:?}"
        );
    }
    let channels = unify(
        "the channels of the image and of the weights",
        &image[1],
        &weights[0],
    )?;
    expect_groups("channels", &channels, conv.groups)?;
    let filters = &weights[1] * conv.groups;
    if let Some(bias) = operands.get(2) {
        expect_shape("the bias", bias, std::slice::from_ref(&filters))?;
    }
    let mut shape = vec![image[0].clone(), filters];
    for axis in 2..image.len() {
        let (_, kept) = conv.sizes(axis - 2, &image[axis], &weights[axis])?;
        shape.push(kept);
    }
    Ok(TensorType::new(dtype, shape).into())
}
