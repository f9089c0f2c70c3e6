//! A transposed convolution as a plain one with more filters.
//!
//! An output's *phase* is its position within a stride. The outputs of one phase all use the same
//! few elements of the kernel, so they are a plain convolution of the input. With stride 2 and the
//! kernel `[a, b, c, d]`, the even outputs use the taps `[c, a]` and the odd ones `[d, b]`. One
//! convolution computes all phases, which are then interleaved. No multiplication is wasted on the
//! zeros between strides, and nothing is scattered.

use tindra_backend::Result;
use tindra_ir::op::{ConvTranspose, Padding, Window};
use tindra_ir::{DType, Dim, Tensor, ValueId};

use super::conv::{channels_last, stencil};
use super::segment::{Lowered, Lowering};
use super::view::{View, position_in, row_major};
use crate::kernels::conv::{Conv, PhasedConv, Stencil};
use crate::kernels::convert::is_float;
use crate::kernels::epilogue::Epilogue;
use crate::kernels::gemm::{WeightMatrix, Weights};

/// The most that strides and dilations may enlarge the weights by.
const MAX_GROWTH: usize = 16;

/// Stands in for a dynamic size. It is so large that no padding crops all of the result.
const LARGE_SIZE: usize = 1 << 26;

/// The plain convolution along one spatial axis.
struct PlainAxis {
    /// The transposed convolution's stride, which is the number of phases.
    stride: usize,
    /// The transposed convolution's dilation and kernel size.
    dilation: usize,
    kernel: usize,
    /// The plain convolution's kernel size and padding.
    taps: usize,
    pads: (usize, usize),
    /// The plain convolution's outputs, for each phase.
    outputs: Dim,
    /// The interleaved outputs that come before the result's first.
    skipped: usize,
}

impl PlainAxis {
    /// `None` if the padding would depend on a size that only a request gives.
    fn new(
        op: &ConvTranspose,
        axis: usize,
        input_size: &Dim,
        kernel: usize,
        result_size: &Dim,
    ) -> Option<Self> {
        let stride = op.window.stride(axis);
        let dilation = op.window.dilation(axis);

        // A transposed convolution's padding crops its outputs. That is by the same number for any
        // size of input, unless the result's size is given.
        let size = match input_size.size() {
            Some(size) => size,
            None if op.output_shape.is_empty() => LARGE_SIZE,
            None => return None,
        };
        let cropped = op.along(axis, size, kernel).ok()?.before;
        let dilated_kernel = (kernel - 1) * dilation + 1;
        let taps = dilated_kernel.div_ceil(stride);

        // Without cropping, the plain convolution would pad by `taps - 1` at the start. Each whole
        // stride that is cropped takes one off that, and the rest is skipped after interleaving.
        let dropped = (cropped / stride).min(taps - 1);
        let pad_before = taps - 1 - dropped;
        let skipped = cropped - dropped * stride;

        // Pad the end until there are enough outputs.
        let outputs_unpadded = input_size - dropped;
        let outputs_needed = (result_size + skipped).div_ceil(&stride.into());
        let pad_after = (outputs_needed - &outputs_unpadded).fixed()?.max(0) as usize;
        Some(Self {
            stride,
            dilation,
            kernel,
            taps,
            pads: (pad_before, pad_after),
            outputs: outputs_unpadded + pad_after,
            skipped,
        })
    }

    /// The element of the original kernel that is this tap of this phase. There is none if the tap
    /// falls beyond the kernel, or into a gap that dilation leaves.
    fn kernel_index(&self, phase: usize, tap: usize) -> Option<usize> {
        let dilated_index = (self.taps - 1 - tap) * self.stride + phase;
        let index = dilated_index / self.dilation;
        (dilated_index.is_multiple_of(self.dilation) && index < self.kernel).then_some(index)
    }
}

/// The plain convolution that does the work of a transposed one.
struct PlainConv {
    axes: Vec<PlainAxis>,
    groups: usize,
    /// The input's channels, in all groups together.
    channels: usize,
    /// The transposed convolution's filters in each group. The plain one has them for each phase.
    group_filters: usize,
    /// The products over all axes of their strides, their taps and their original kernel sizes.
    phases: usize,
    taps: usize,
    kernel: usize,
}

impl PlainConv {
    /// The weights are `[channels, filters / groups, kernel…]`. `None` if an axis has no plain
    /// form, or if the weights would grow too much.
    fn new(
        op: &ConvTranspose,
        input_shape: &[Dim],
        weight_shape: &[usize],
        result_shape: &[Dim],
    ) -> Option<Self> {
        let mut axes = Vec::new();
        for k in 2..result_shape.len() {
            axes.push(PlainAxis::new(
                op,
                k - 2,
                &input_shape[k],
                weight_shape[k],
                &result_shape[k],
            )?);
        }
        let product =
            |of: fn(&PlainAxis) -> usize| axes.iter().map(of).fold(1, usize::saturating_mul);
        let phases = product(|axis| axis.stride);
        let taps = product(|axis| axis.taps);
        let kernel = product(|axis| axis.kernel);
        if phases.saturating_mul(taps) > MAX_GROWTH * kernel {
            return None;
        }
        Some(Self {
            axes,
            groups: op.groups,
            channels: weight_shape[0],
            group_filters: weight_shape[1],
            phases,
            taps,
            kernel,
        })
    }

    /// [`PlainAxis::kernel_index`] for all axes at once. The phase, the tap and the index each
    /// count through the axes in row-major order.
    fn kernel_index(&self, mut phase: usize, mut tap: usize) -> Option<usize> {
        let mut index = 0;
        let mut index_stride = 1;
        for axis in self.axes.iter().rev() {
            index += index_stride * axis.kernel_index(phase % axis.stride, tap % axis.taps)?;
            index_stride *= axis.kernel;
            phase /= axis.stride;
            tap /= axis.taps;
        }
        Some(index)
    }

    /// [`Self::kernel_index`] for each tap, and within that for each phase.
    fn kernel_indices(&self) -> impl Iterator<Item = Option<usize>> {
        (0..self.taps * self.phases).map(|k| self.kernel_index(k % self.phases, k / self.phases))
    }

    /// For each group, a matrix with a row for each tap and channel, and a column for each phase
    /// and filter.
    fn matrix(&self) -> WeightMatrix {
        WeightMatrix {
            groups: self.groups,
            k_len: self.taps * (self.channels / self.groups),
            columns: self.phases * self.group_filters,
            transposed_taps: None,
            is_for_winograd: false,
        }
    }

    /// Rearranges the `original` weights, `[group, channel, filter, kernel]`, to those matrices:
    /// `[group, tap, channel, phase, filter]`. A tap that the original kernel lacks has weight 0.
    fn weights(&self, original: &[f32]) -> Vec<f32> {
        let matrix = self.matrix();
        let channel_length = self.group_filters * self.kernel;
        let group_channels = self.channels / self.groups;
        let mut weights = Vec::with_capacity(matrix.groups * matrix.k_len * matrix.columns);
        for group in 0..self.groups {
            for tap in 0..self.taps {
                let index_by_phase: Vec<Option<usize>> = (0..self.phases)
                    .map(|phase| self.kernel_index(phase, tap))
                    .collect();
                for channel in group * group_channels..(group + 1) * group_channels {
                    let filters = &original[channel * channel_length..][..channel_length];
                    for index in &index_by_phase {
                        let weight = |filter: &[f32]| index.map_or(0.0, |index| filter[index]);
                        weights.extend(filters.chunks(self.kernel).map(weight));
                    }
                }
            }
        }
        weights
    }

    /// The `original` bias, with each group's part repeated for each phase.
    fn bias(&self, original: &[f32]) -> Vec<f32> {
        original
            .chunks(self.group_filters)
            .flat_map(|group| group.repeat(self.phases))
            .collect()
    }

    fn stencil(&self) -> Stencil {
        let mut window = Window::default();
        window.padding = Padding::Explicit(self.axes.iter().map(|axis| axis.pads).collect());
        let taps: Vec<usize> = self.axes.iter().map(|axis| axis.taps).collect();
        stencil(&window, &taps)
    }

    /// What it writes: `[batch, outputs…, group, phases…, filter]`.
    fn output_shape(&self, batch: &Dim) -> Vec<Dim> {
        let mut shape = vec![batch.clone()];
        shape.extend(self.axes.iter().map(|axis| axis.outputs.clone()));
        shape.push(self.groups.into());
        shape.extend(self.axes.iter().map(|axis| Dim::from(axis.stride)));
        shape.push(self.group_filters.into());
        shape
    }
}

impl Lowering<'_, '_> {
    pub fn lower_conv_transpose(
        &mut self,
        op: &ConvTranspose,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let graph = self.graph;
        let &[x, weights, ref bias @ ..] = operands else {
            return Ok(false);
        };
        let bias = bias.first().copied();
        let input_shape = self.shape(x);
        let weight_shape = self.fixed_shape(weights);
        let result_shape = self.shape(result);

        let is_packable = !weight_shape.contains(&0);
        // Interleaving takes two axes for each spatial one, and one more if there are groups. A
        // kernel's operand has at most eight.
        let highest_rank = if op.groups == 1 { 5 } else { 4 };
        if !is_packable
            || !is_float(graph.fact(result).dtype())
            || result_shape.len() > highest_rank
        {
            return Ok(false);
        }
        let Some(plain) = PlainConv::new(op, input_shape, &weight_shape, result_shape) else {
            return Ok(false);
        };

        // Pack the plain convolution's weights. Taps outside the image read one pixel of zeros.
        let mut blocks = Vec::new();
        let weights = if self.is_constant(weights) {
            let constants = &mut self.compiler.constants;
            let weights = Tensor::vector(plain.weights(&constants.floats(graph, weights)?));
            constants.packer.pack(&weights.into(), plain.matrix())?
        } else {
            self.computed_phase_weights(&plain, weights, &mut blocks)?
        };
        let store = &mut self.compiler.constants.packer.store;
        let zeros = store.allocate(plain.channels * size_of::<f32>())?;

        // Emit it.
        self.expect_equal(&input_shape[1], &plain.channels.into());
        let mut inputs = vec![self.image(x)?];
        if let Some(bias) = bias {
            inputs.push(self.phase_bias(&plain, bias)?);
        }
        let epilogue = Epilogue {
            has_bias: bias.is_some(),
            ..Epilogue::default()
        };
        let output_shape = plain.output_shape(&input_shape[0]);
        let output = self.new_buffer(DType::F32, &output_shape, &row_major(output_shape.len()));
        let pixels = output.merge(&[1 + plain.axes.len()]).expect("it is dense");
        let conv = Conv {
            stencil: plain.stencil(),
            weights,
            zeros,
            epilogue,
            suits_winograd: false,
        };
        let kernel = PhasedConv {
            conv,
            phases: plain.phases,
            has_tap: plain
                .kernel_indices()
                .map(|index| index.is_some())
                .collect(),
        };
        self.emit_weighted("ConvTranspose", kernel, blocks, inputs, vec![pixels]);

        // Interleave the phases, crop, and move the channels back to axis 1.
        let mut image = self.interleave_phases(&plain, &output)?;
        for (k, axis) in plain.axes.iter().enumerate() {
            image = image.slice(1 + k, &axis.skipped.into(), &result_shape[2 + k]);
        }
        let order = channels_last(result_shape.len());
        let inverse: Vec<usize> = (0..order.len())
            .map(|axis| position_in(&order, axis))
            .collect();
        self.define_checked(result, image.permute(&inverse))
    }

    /// Emits the steps that do for computed weights what [`PlainConv::weights`] does, and pack
    /// them.
    fn computed_phase_weights(
        &mut self,
        plain: &PlainConv,
        weights: ValueId,
        blocks: &mut Vec<View>,
    ) -> Result<Weights> {
        // Give each kernel one more element, a zero, and pick each phase's taps from it.
        let sizes = [
            plain.groups,
            plain.channels / plain.groups,
            plain.group_filters,
        ];
        let by_kernel = [&sizes[..], &[plain.kernel]].concat();
        let by_kernel: Vec<Dim> = by_kernel.into_iter().map(Dim::from).collect();
        let weights = self.view(weights)?;
        let weights = self.fit_or_copy(&weights, DType::F32, |view| view.reshape(&by_kernel))?;
        let margins = [0, 0, 0, 1].map(|after: usize| (Dim::from(0), Dim::from(after)));
        let zero = self.new_constant(&[0.0f32])?;
        let padded = self.padded(&weights, &margins, &zero, &row_major(4));
        let indices = plain
            .kernel_indices()
            .map(|index| index.unwrap_or(plain.kernel) as i64);
        let indices = self.new_constant(&indices.collect::<Vec<_>>())?;
        let picked = self.gather_along(&padded, 3, indices)?;

        // `[group, channel, filter, tap, phase]` becomes `[group, phase, filter, channel, tap]`.
        let by_phase = [&by_kernel[..3], &[plain.taps.into(), plain.phases.into()]].concat();
        let picked = self.fit_or_copy(&picked, DType::F32, |view| view.reshape(&by_phase))?;
        let matrix = WeightMatrix {
            transposed_taps: Some(plain.taps),
            ..plain.matrix()
        };
        self.pack_computed(&picked.permute(&[0, 4, 2, 1, 3]), matrix, blocks)
    }

    /// The bias, with each group's part repeated for each phase.
    fn phase_bias(&mut self, plain: &PlainConv, bias: ValueId) -> Result<View> {
        if self.is_constant(bias) {
            let bias = self.compiler.constants.floats(self.graph, bias)?;
            return self.new_constant(&plain.bias(&bias));
        }
        let bias = self.view(bias)?;
        self.expect_equal(&bias.count(), &(plain.groups * plain.group_filters).into());
        let by_group = [plain.groups, 1, plain.group_filters].map(Dim::from);
        let bias = self.fit_or_copy(&bias, DType::F32, |view| view.reshape(&by_group))?;
        let shape = [plain.groups, plain.phases, plain.group_filters].map(Dim::from);
        let repeated = self.new_buffer(DType::F32, &shape, &[0, 1, 2]);
        self.copy(&bias, &repeated);
        Ok(repeated.merge(&[]).expect("it is dense"))
    }

    /// Turns `[batch, outputs…, group, phases…, filter]` into `[batch, sizes…, channels]`,
    /// by merging each axis of outputs with its phases, and the groups with the filters.
    fn interleave_phases(&mut self, plain: &PlainConv, output: &View) -> Result<View> {
        let group_axis = 1 + plain.axes.len();
        let filter_axis = output.rank() - 1;
        let mut order = vec![0];
        let mut shape = vec![output.shape[0].clone()];
        for (k, axis) in plain.axes.iter().enumerate() {
            order.extend([1 + k, group_axis + 1 + k]);
            shape.push(&axis.outputs * axis.stride);
        }
        if plain.groups > 1 {
            order.push(group_axis);
        }
        order.push(filter_axis);
        shape.push((plain.groups * plain.group_filters).into());

        let as_image = |view: &View| {
            let image = view.reshape(&shape)?;
            image.is_contiguous_along(image.rank() - 1).then_some(image)
        };
        self.fit_or_copy(&output.permute(&order), DType::F32, as_image)
    }
}
