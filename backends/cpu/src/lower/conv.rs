//! Convolutions and pools, whose images are channels-last.

use tindra_backend::Result;
use tindra_ir::op::{self, Padding, PoolOp, Window};
use tindra_ir::{DType, Dim, Graph, NodeId, Op, ValueId};

use super::chain::Chain;
use super::quantization::flip_of;
use super::segment::{Lowered, Lowering};
use super::view::{View, row_major, with_innermost};
use crate::kernels::conv::{Conv, Depthwise, Pool, Stencil};
use crate::kernels::convert::is_float;
use crate::kernels::gemm::WeightMatrix;
use crate::kernels::int8::QuantParams;

/// With fewer channels than this, a tap is too short a run, and a row of the kernel becomes one
/// tap.
const FEW_CHANNELS: usize = 12;

pub fn channels_last(rank: usize) -> Vec<usize> {
    with_innermost(&row_major(rank), &[1])
}

fn as_image(view: &View) -> View {
    view.permute(&channels_last(view.rank())).with_rank(1, 5)
}

/// The window with axes of size 1 before it, up to three.
pub fn stencil(window: &Window, kernel: &[usize]) -> Stencil {
    fn extended<T: Copy>(list: &[T], filler: T) -> Vec<T> {
        if list.is_empty() {
            Vec::new()
        } else {
            [&vec![filler; 3 - list.len()], list].concat()
        }
    }
    let mut window = window.clone();
    (window.strides, window.dilations) =
        (extended(&window.strides, 1), extended(&window.dilations, 1));
    if let Padding::Explicit(pads) = &mut window.padding {
        *pads = extended(pads, (0, 0));
    }
    Stencil {
        kernel: extended(kernel, 1)
            .try_into()
            .expect("there are one to three axes"),
        window,
    }
}

/// Whether a convolution may run by Winograd's algorithm.
pub fn suits_winograd(graph: &Graph, node: NodeId) -> bool {
    let Op::Conv(conv) = graph.op(node) else {
        return false;
    };
    let weights = graph
        .fact(graph.operands(node)[1])
        .shape()
        .unwrap_or_default();
    weights.len() == 4
        && weights.iter().all(|size| size.size().is_some())
        && ConvShape::new(conv, weights).suits_winograd()
}

/// What decides how a convolution is done.
pub struct ConvShape {
    groups: usize,
    filters: usize,
    /// The channels that each filter reads.
    depth: usize,
    kernel: Vec<usize>,
    pub stencil: Stencil,
}

impl ConvShape {
    pub fn new(conv: &op::Conv, weights: &[Dim]) -> Self {
        let sizes: Vec<usize> = weights.iter().filter_map(Dim::size).collect();
        let (kernel, stencil) = (sizes[2..].to_vec(), stencil(&conv.window, &sizes[2..]));
        Self {
            groups: conv.groups,
            filters: sizes[0],
            depth: sizes[1],
            kernel,
            stencil,
        }
    }

    pub fn is_depthwise(&self) -> bool {
        self.depth == 1 && self.filters == self.groups && self.filters > 1
    }

    pub fn suits_winograd(&self) -> bool {
        Conv::suits_winograd(&self.stencil, self.groups, self.depth, self.filters)
    }

    pub fn matrix(&self) -> WeightMatrix {
        let (taps, columns) = (self.kernel.iter().product(), self.filters / self.groups);
        let is_for_winograd = self.suits_winograd();
        WeightMatrix {
            groups: self.groups,
            k_len: self.depth * taps,
            columns,
            transposed_taps: Some(taps),
            is_for_winograd,
        }
    }

    /// The result's axes, from the outermost in memory.
    pub fn order(&self) -> Vec<usize> {
        channels_last(self.kernel.len() + 2)
    }

    pub fn name(&self) -> String {
        match self.is_depthwise() {
            true => "DepthwiseConv".to_owned(),
            false => format!(
                "Conv{}",
                self.kernel
                    .iter()
                    .map(usize::to_string)
                    .collect::<Vec<_>>()
                    .join("x")
            ),
        }
    }
}

impl Lowering<'_, '_> {
    /// `[batch, depth, height, width, channels]`.
    pub fn image(&mut self, value: ValueId) -> Result<View> {
        self.contiguous_along(value, 1).map(|view| as_image(&view))
    }

    /// A convolution's image, whose `padding` is 0 unless given. The shape's stencil may change to
    /// suit it.
    pub fn conv_image(
        &mut self,
        value: ValueId,
        shape: &mut ConvShape,
        padding: Option<View>,
    ) -> Result<View> {
        let (input, channels) = (self.view(value)?, shape.depth * shape.groups);
        self.expect_equal(&input.shape[1], &channels.into());
        let merged = match shape.groups == 1 && channels < FEW_CHANNELS {
            true => self.image_of_kernel_rows(&input, &mut shape.stencil, padding)?,
            false => None,
        };
        merged.map_or_else(|| self.image(value), Ok)
    }

    pub fn lower_conv(
        &mut self,
        conv: &op::Conv,
        operands: &[ValueId],
        chain: &Chain,
    ) -> Result<()> {
        let (graph, mut shape) = (self.graph, ConvShape::new(conv, self.shape(operands[1])));
        let (mut inputs, order) = (
            vec![self.conv_image(operands[0], &mut shape, None)?],
            shape.order(),
        );
        let (matrix, name) = (shape.matrix(), chain.name(graph, &shape.name()));
        let pixel = matrix.k_len * shape.groups / shape.stencil.taps();
        let zeros = self
            .compiler
            .constants
            .packer
            .store
            .allocate(pixel * size_of::<f32>())?;
        let epilogue = self.epilogue(chain, &order, &mut inputs)?;
        let (output, count) = (
            self.allocate_rows(chain.result, &order, order.len() - 1),
            inputs.len(),
        );

        let (constants, suits_winograd) = (&mut self.compiler.constants, shape.suits_winograd());
        if shape.is_depthwise() {
            let arranged = Depthwise::arrange(
                constants.packer.isa,
                &constants.floats(graph, operands[1])?,
                matrix.k_len,
            );
            let weights = constants.packer.store.copy(&arranged)?;
            self.emit(
                &name,
                Depthwise {
                    stencil: shape.stencil,
                    weights,
                    zeros,
                    epilogue,
                },
                inputs,
                output,
            );
        } else {
            let weights = constants.weights(graph, operands[1], matrix)?;
            self.emit(
                &name,
                Conv {
                    stencil: shape.stencil,
                    weights,
                    zeros,
                    epilogue,
                    suits_winograd,
                },
                inputs,
                output,
            );
        }
        if !suits_winograd {
            self.allow_overwriting_residual(&epilogue, count);
        }
        Ok(())
    }

    /// An image whose pixels are the overlapping runs that a row of the kernel covers, and the
    /// stencil to match.
    fn image_of_kernel_rows(
        &mut self,
        input: &View,
        stencil: &mut Stencil,
        padding: Option<View>,
    ) -> Result<Option<View>> {
        let image = as_image(input);
        let mut pads = Vec::new();
        for axis in 0..3 {
            pads.push(
                match (&stencil.window.padding, image.shape[1 + axis].size()) {
                    (Padding::Explicit(pads), _) => pads.get(axis).copied().unwrap_or_default(),
                    (_, Some(size)) => stencil
                        .window
                        .along(axis, size, stencil.kernel[axis])
                        .map(|along| (along.before, along.after))?,
                    (_, None) => return Ok(None),
                },
            );
        }
        let width = stencil.kernel[2];
        if width == 1 || stencil.window.dilation(2) != 1 {
            return Ok(None);
        }
        let (before, after) = std::mem::take(&mut pads[2]);
        let is_ready = before + after == 0
            && matches!(image.dtype, DType::F32 | DType::I8 | DType::U8)
            && image.merge(&[1, 2, 3]).is_some();
        let mut padded = image.clone();
        if !is_ready {
            let mut margins = vec![(Dim::from(0), Dim::from(0)); 5];
            margins[3] = (before.into(), after.into());
            let zero = padding.map_or_else(|| self.stored(&[0.0f32]), Ok)?;
            padded = self.padded(&image, &margins, &zero, &row_major(5));
        }
        padded.strides[3..].clone_from_slice(&[padded.shape[4].clone(), 1.into()]);
        padded.shape[3] = (&padded.shape[3] - (width - 1)).greater(&0.into());
        padded.shape[4] = &padded.shape[4] * width;
        (stencil.kernel[2], stencil.window.padding) = (1, Padding::Explicit(pads));
        Ok(Some(padded))
    }

    pub fn lower_pool(&mut self, pool: &op::Pool, node: NodeId) -> Lowered {
        let (input, result) = (self.graph.operands(node)[0], self.graph.results(node)[0]);
        let dtype = self.graph.fact(input).dtype();
        let (input, quant_params) = match (
            pool.op,
            flip_of(dtype),
            self.compiler.dequantized(input, node),
        ) {
            _ if pool.kernel.len() > 3 || !Pool::supports(pool.op) => return Ok(false),
            (PoolOp::Max, Some(flip), _) => (
                input,
                Some(QuantParams {
                    flip,
                    ..QuantParams::UNSIGNED
                }),
            ),
            _ if !is_float(dtype) => return Ok(false),
            (op, _, Some((bytes, quant_params))) if op != PoolOp::Max => {
                (bytes, Some(quant_params))
            }
            _ => (input, None),
        };
        let (image, order) = (self.image(input)?, channels_last(pool.kernel.len() + 2));
        let output = self.allocate_rows(result, &order, order.len() - 1);
        let (op, stencil) = (pool.op, stencil(&pool.window, &pool.kernel));
        self.emit(
            &format!(
                "{}{}",
                if quant_params.is_some() { "Int8" } else { "" },
                op.name()
            ),
            Pool {
                op,
                stencil,
                quant_params,
            },
            vec![image],
            output,
        );
        Ok(true)
    }

    /// The mean of each channel of a channels-last image of bytes, as a pool over all of it.
    pub fn lower_byte_mean(&mut self, axes: &[usize], node: NodeId) -> Lowered {
        // A plain sum of more would be slow, and then inexact.
        const MAX_PIXELS: usize = 1 << 16;
        let (input, result) = (self.graph.operands(node)[0], self.graph.results(node)[0]);
        let (Some((bytes, quant_params)), shape) =
            (self.compiler.dequantized(input, node), self.shape(input))
        else {
            return Ok(false);
        };
        let kernel: Vec<usize> = shape.iter().skip(2).filter_map(Dim::size).collect();
        let is_spatial = (3..=5).contains(&shape.len())
            && axes.len() + 2 == shape.len()
            && axes.iter().all(|&axis| axis >= 2);
        let pixels = kernel
            .iter()
            .fold(1usize, |pixels, &size| pixels.saturating_mul(size));
        if !is_spatial
            || kernel.len() != axes.len()
            || !(1..=MAX_PIXELS).contains(&pixels)
            || !self.view(bytes)?.is_contiguous_along(1)
        {
            return Ok(false);
        }
        let (image, output) = (
            self.image(bytes)?,
            self.fresh(DType::F32, &shape[..2], &[0, 1]),
        );
        let pool = Pool {
            op: PoolOp::Average,
            stencil: stencil(&Window::default(), &kernel),
            quant_params: Some(quant_params),
        };
        self.emit("Int8AveragePool", pool, vec![image], output.clone());
        self.define(
            result,
            output
                .reshape(self.shape(result))
                .expect("a dense buffer takes any shape"),
        )
    }
}
