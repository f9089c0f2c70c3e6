//! Convolutions.
//!
//! The kernels take every image as `[batch, depth, height, width, channels]`, with contiguous
//! channels. An image with fewer spatial axes has sizes of 1 in front of them. A *tap* is one
//! position in a convolution's window, and a *stencil* is the window with its size.

use tindra_backend::Result;
use tindra_ir::op::{self, Padding, Window};
use tindra_ir::{DType, Dim, Graph, NodeId, Op, ValueId};

use super::chain::Chain;
use super::segment::Lowering;
use super::sensitivity::{Sensitivity, is_trained};
use super::view::{View, row_major, with_innermost};
use crate::kernels::conv::{Conv, Depthwise, Stencil};
use crate::kernels::gemm::WeightMatrix;
use crate::memory::StoreBlock;

/// With fewer channels than this, a tap is too short a run of memory, and a whole row of the window
/// becomes one tap.
const FEW_CHANNELS: usize = 12;

/// Two of the axes of an image as the kernels take it.
const WIDTH: usize = 3;
const CHANNELS: usize = 4;

/// The width among a window's three axes.
const WINDOW_WIDTH: usize = 2;

/// The order that puts the channels of `[batch, channels, spatial axes…]` innermost.
pub fn channels_last(rank: usize) -> Vec<usize> {
    with_innermost(&row_major(rank), &[1])
}

/// `[batch, channels, spatial axes…]` as `[batch, depth, height, width, channels]`.
pub fn as_image(view: &View) -> View {
    view.permute(&channels_last(view.rank())).with_rank(1, 5)
}

/// A window of this `kernel` size, with axes of size 1 in front so that it has three.
pub fn stencil(window: &Window, kernel: &[usize]) -> Stencil {
    /// An empty list means the default along every axis, and stays empty.
    fn to_three_axes<T: Copy>(list: &[T], filler: T) -> Vec<T> {
        if list.is_empty() {
            Vec::new()
        } else {
            [&vec![filler; 3 - list.len()], list].concat()
        }
    }
    let mut window = window.clone();
    window.strides = to_three_axes(&window.strides, 1);
    window.dilations = to_three_axes(&window.dilations, 1);
    if let Padding::Explicit(pads) = &mut window.padding {
        *pads = to_three_axes(pads, (0, 0));
    }
    let kernel = to_three_axes(kernel, 1)
        .try_into()
        .expect("there are one to three axes");
    Stencil { kernel, window }
}

/// The padding before and after each spatial axis of an image. `None` if it depends on a size that
/// only a request gives.
fn explicit_pads(stencil: &Stencil, image: &View) -> Result<Option<Vec<(usize, usize)>>> {
    let mut pads = Vec::new();
    for axis in 0..3 {
        if let Padding::Explicit(given) = &stencil.window.padding {
            pads.push(given.get(axis).copied().unwrap_or_default());
        } else if let Some(size) = image.shape[1 + axis].size() {
            let along = stencil.window.along(axis, size, stencil.kernel[axis])?;
            pads.push((along.before, along.after));
        } else {
            return Ok(None);
        }
    }
    Ok(Some(pads))
}

/// Whether a node is a convolution that may run by Winograd's algorithm.
pub fn suits_winograd(graph: &Graph, node: NodeId) -> bool {
    let (Op::Conv(conv), &[_x, weights, ..]) = (graph.op(node), graph.operands(node)) else {
        return false;
    };
    let weight_shape = graph.fact(weights).shape().unwrap_or_default();
    weight_shape.len() == 4
        && weight_shape.iter().all(|size| size.size().is_some())
        && ConvShape::new(conv, weight_shape).suits_winograd()
}

/// What decides how a convolution is done.
pub struct ConvShape {
    groups: usize,
    /// In all groups together.
    filters: usize,
    /// The channels that each filter reads.
    group_channels: usize,
    /// The window's size, as the model gives it.
    kernel: Vec<usize>,
    pub stencil: Stencil,
    /// Whether the sums must be those of the plain algorithm.
    is_plain: bool,
}

impl ConvShape {
    /// The weights have a fixed shape, `[filters, group channels, kernel…]`.
    pub fn new(conv: &op::Conv, weight_shape: &[Dim]) -> Self {
        let sizes: Vec<usize> = weight_shape.iter().filter_map(Dim::size).collect();
        let kernel = &sizes[2..];
        Self {
            groups: conv.groups,
            filters: sizes[0],
            group_channels: sizes[1],
            kernel: kernel.to_vec(),
            stencil: stencil(&conv.window, kernel),
            is_plain: false,
        }
    }

    /// Whether each of several channels has one filter to itself.
    pub fn is_depthwise(&self) -> bool {
        // The depthwise kernel has one running sum, which would drift over more taps.
        let has_few_taps = self.kernel.iter().copied().fold(1, usize::saturating_mul) <= 4096;
        self.group_channels == 1 && self.filters == self.groups && self.filters > 1 && has_few_taps
    }

    pub fn suits_winograd(&self) -> bool {
        !self.is_plain
            && Conv::suits_winograd(
                &self.stencil,
                self.groups,
                self.group_channels,
                self.filters,
            )
    }

    /// The weights as a GEMM's: for each group, a matrix with a column for each filter.
    pub fn matrix(&self) -> WeightMatrix {
        let taps = self.kernel.iter().product();
        WeightMatrix {
            groups: self.groups,
            k_len: self.group_channels * taps,
            columns: self.filters / self.groups,
            transposed_taps: Some(taps),
            is_for_winograd: self.suits_winograd(),
        }
    }

    /// The result's axes, from the outermost in memory.
    pub fn order(&self) -> Vec<usize> {
        channels_last(self.kernel.len() + 2)
    }

    /// Its name in a profile, such as `Conv3x3`.
    pub fn name(&self) -> String {
        if self.is_depthwise() {
            return "DepthwiseConv".to_owned();
        }
        let sizes: Vec<String> = self.kernel.iter().map(usize::to_string).collect();
        format!("Conv{}", sizes.join("x"))
    }
}

impl Lowering<'_, '_> {
    /// A value as `[batch, depth, height, width, channels]`, with contiguous channels.
    pub fn image(&mut self, value: ValueId) -> Result<View> {
        let view = self.contiguous_along(value, 1)?;
        Ok(as_image(&view))
    }

    /// The input of a convolution as an image. If it has few channels, the shape's stencil may
    /// change with it: see [`Self::image_of_window_rows`].
    pub fn conv_image(
        &mut self,
        value: ValueId,
        shape: &mut ConvShape,
        padding: Option<View>,
    ) -> Result<View> {
        let input = self.view(value)?;
        let channels = shape.group_channels * shape.groups;
        self.expect_equal(&input.shape[1], &channels.into());
        if shape.groups == 1
            && channels < FEW_CHANNELS
            && let Some(image) = self.image_of_window_rows(&input, &mut shape.stencil, padding)?
        {
            return Ok(image);
        }
        self.image(value)
    }

    /// Emits the step of a chain whose head is a float convolution.
    pub fn lower_conv(&mut self, conv: &op::Conv, chain: &Chain) -> Result<()> {
        let graph = self.graph;
        let &[x, weights, ..] = graph.operands(chain.head()) else {
            unreachable!("a convolution has an input and weights");
        };
        let mut shape = ConvShape::new(conv, self.shape(weights));
        shape.is_plain = shape.suits_winograd() && self.needs_plain_sums(chain, weights)?;
        let mut inputs = vec![self.conv_image(x, &mut shape, None)?];

        // Taps that fall outside the image read one pixel of zeros.
        let matrix = shape.matrix();
        let pixel_length = matrix.k_len * shape.groups / shape.stencil.taps();
        let store = &mut self.compiler.constants.packer.store;
        let zeros = store.allocate(pixel_length * size_of::<f32>())?;

        let order = shape.order();
        let epilogue = self.epilogue(chain, &order, &mut inputs)?;
        let input_count = inputs.len();
        let output = self.allocate_rows(chain.result, &order, order.len() - 1);

        let name = chain.name(graph, &shape.name());
        let suits_winograd = shape.suits_winograd();
        let is_computed = !self.is_constant(weights);
        let mut blocks = Vec::new();
        if shape.is_depthwise() {
            let weights = if is_computed {
                let weights = self.view(weights)?;
                blocks.push(self.arrange_computed(&weights, matrix.groups, matrix.k_len)?);
                StoreBlock::placeholder(0)
            } else {
                let constants = &mut self.compiler.constants;
                let weights = constants.floats(graph, weights)?;
                let arranged = Depthwise::arrange(constants.packer.isa, &weights, matrix.k_len);
                constants.packer.store.copy(&arranged)?
            };
            let kernel = Depthwise {
                stencil: shape.stencil,
                weights,
                zeros,
                epilogue,
            };
            self.emit_weighted(&name, kernel, blocks, inputs, vec![output]);
        } else {
            let weights = if is_computed {
                let weights = self.view(weights)?;
                self.pack_computed(&weights, matrix, &mut blocks)?
            } else {
                self.compiler.constants.weights(graph, weights, matrix)?
            };
            let kernel = Conv {
                stencil: shape.stencil,
                weights,
                zeros,
                epilogue,
                suits_winograd,
            };
            self.emit_weighted(&name, kernel, blocks, inputs, vec![output]);
        }

        // What Winograd's algorithm cannot do is done again the plain way, which needs the residual
        // a second time.
        if !suits_winograd && !is_computed {
            self.allow_overwriting_residual(&epilogue, input_count);
        }
        Ok(())
    }

    /// Whether Winograd's rounding could show: in what reads the result, or because the weights
    /// were chosen so that sums are exact.
    fn needs_plain_sums(&mut self, chain: &Chain, weights: ValueId) -> Result<bool> {
        let is_compared = self.compiler.sensitivity(chain.result) >= Sensitivity::Compared;
        if is_compared || !self.compiler.options.optimize() {
            return Ok(true);
        }
        // Weights that are computed are looked at by each request.
        let is_constant = self.is_constant(weights);
        Ok(is_constant && !is_trained(self.graph, &mut self.compiler.constants, weights)?)
    }

    /// Makes each row of the window a single tap, if that is possible, and changes `stencil` to
    /// match.
    ///
    /// Neighbouring pixels lie side by side. So a 7×7 window on 3 channels is also a 7×1 window
    /// on 21 channels, in an image whose pixels overlap. The padding at the ends of the rows must
    /// then exist in memory. It is filled with `padding`, or with 0 if that is not given.
    fn image_of_window_rows(
        &mut self,
        input: &View,
        stencil: &mut Stencil,
        padding: Option<View>,
    ) -> Result<Option<View>> {
        let mut image = as_image(input);
        let Some(mut pads) = explicit_pads(stencil, &image)? else {
            return Ok(None);
        };
        let window_width = stencil.kernel[WINDOW_WIDTH];
        if window_width == 1 || stencil.window.dilation(WINDOW_WIDTH) != 1 {
            return Ok(None);
        }

        // Copy the image, unless its rows are contiguous and need no padding or conversion.
        let (left, right) = std::mem::take(&mut pads[WINDOW_WIDTH]);
        let has_kernel_type = matches!(image.dtype, DType::F32 | DType::I8 | DType::U8);
        let has_contiguous_rows = image.merge(&[1, 2, WIDTH]).is_some();
        if left + right > 0 || !has_kernel_type || !has_contiguous_rows {
            let mut margins = vec![(Dim::from(0), Dim::from(0)); 5];
            margins[WIDTH] = (left.into(), right.into());
            let filler = match padding {
                Some(padding) => padding,
                None => self.new_constant(&[0.0f32])?,
            };
            image = self.padded(&image, &margins, &filler, &row_major(5));
        }

        // A new pixel starts at each old one that has a whole row of the window after it.
        image.strides[WIDTH] = image.shape[CHANNELS].clone();
        image.strides[CHANNELS] = 1.into();
        image.shape[WIDTH] = (&image.shape[WIDTH] - (window_width - 1)).greater(&0.into());
        image.shape[CHANNELS] = &image.shape[CHANNELS] * window_width;
        stencil.kernel[WINDOW_WIDTH] = 1;
        stencil.window.padding = Padding::Explicit(pads);
        Ok(Some(image))
    }
}
