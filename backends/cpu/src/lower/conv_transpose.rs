//! A transposed convolution as a plain one with more filters: one set for each position within a
//! stride, which are then interleaved. No product is wasted on the zeros between strides, and
//! nothing is scattered.

use tindra_ir::op::{ConvTranspose, Padding, Window};
use tindra_ir::{DType, Dim, Tensor, ValueId};

use super::conv::{channels_last, stencil};
use super::segment::{Lowered, Lowering};
use super::view::row_major;
use crate::kernels::conv::Conv;
use crate::kernels::convert::is_float;
use crate::kernels::epilogue::Epilogue;
use crate::kernels::gemm::WeightMatrix;

/// The most that strides and dilations may enlarge the weights by.
const MAX_GROWTH: usize = 16;

/// The plain convolution along one axis.
struct Axis {
    stride: usize,
    dilation: usize,
    kernel: usize,
    taps: usize,
    pads: (usize, usize),
    /// Its outputs, and the interleaved elements before the first that is kept.
    outputs: Dim,
    skipped: usize,
}

impl Axis {
    fn new(op: &ConvTranspose, axis: usize, size: &Dim, kernel: usize, kept: &Dim) -> Option<Self> {
        let (stride, dilation) = (op.window.stride(axis), op.window.dilation(axis));
        // Unless the result's size is given, the padding is the same for any size that leaves
        // something.
        let before = op
            .along(
                axis,
                size.size()
                    .or(op.output_shape.is_empty().then_some(1 << 26))?,
                kernel,
            )
            .ok()?
            .before;
        let taps = ((kernel - 1) * dilation + 1).div_ceil(stride);
        let dropped = (before / stride).min(taps - 1);
        let (skipped, unpadded) = (before - dropped * stride, size - dropped);
        let after = ((kept + skipped).div_ceil(&stride.into()) - &unpadded)
            .fixed()?
            .max(0) as usize;
        Some(Self {
            stride,
            dilation,
            kernel,
            taps,
            pads: (taps - 1 - dropped, after),
            outputs: unpadded + after,
            skipped,
        })
    }
}

/// The digits of `number` in mixed radices, the most significant first.
fn digits(mut number: usize, radices: impl DoubleEndedIterator<Item = usize>) -> Vec<usize> {
    let mut digits: Vec<usize> = radices
        .rev()
        .map(|radix| (number % radix, number /= radix).0)
        .collect();
    digits.reverse();
    digits
}

/// For each position within the strides and each tap, the element of the original kernel that
/// serves it.
fn kernel_elements(axes: &[Axis], phases: usize, taps: usize) -> Vec<Option<usize>> {
    let element = |index: usize| {
        let phase = digits(index / taps, axes.iter().map(|axis| axis.stride));
        let tap = digits(index % taps, axes.iter().map(|axis| axis.taps));
        axes.iter().enumerate().try_fold(0, |element, (k, axis)| {
            let reach = (axis.taps - 1 - tap[k]) * axis.stride + phase[k];
            (reach % axis.dilation == 0 && reach / axis.dilation < axis.kernel)
                .then(|| element * axis.kernel + reach / axis.dilation)
        })
    };
    (0..phases * taps).map(element).collect()
}

impl Lowering<'_, '_> {
    pub fn lower_conv_transpose(
        &mut self,
        op: &ConvTranspose,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let (graph, own, shape, groups) = (
            self.graph,
            self.shape(operands[0]),
            self.shape(result),
            op.groups,
        );
        let sizes: Vec<usize> = self
            .shape(operands[1])
            .iter()
            .filter_map(Dim::size)
            .collect();
        let is_packable = operands[1..]
            .iter()
            .all(|&operand| self.is_constant(operand))
            && !sizes.contains(&0);
        if !is_packable
            || !is_float(graph.fact(result).dtype())
            || shape.len() > 4 + usize::from(groups == 1)
        {
            return Ok(false);
        }
        let along = |k: usize| Axis::new(op, k - 2, &own[k], sizes[k], &shape[k]);
        let Some(axes) = (2..shape.len()).map(along).collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        let product = |of: fn(&Axis) -> usize| axes.iter().map(of).fold(1, usize::saturating_mul);
        let (phases, taps, kernel) = (
            product(|axis| axis.stride),
            product(|axis| axis.taps),
            product(|axis| axis.kernel),
        );
        if phases.saturating_mul(taps) > MAX_GROWTH * kernel {
            return Ok(false);
        }

        let (depth, filters, elements) = (
            sizes[0] / groups,
            sizes[1],
            kernel_elements(&axes, phases, taps),
        );
        let constants = &mut self.compiler.constants;
        let (original, columns) = (constants.floats(graph, operands[1])?, phases * filters);
        let mut lines = Vec::with_capacity(groups * taps * depth * columns);
        for (group, tap, channel) in (0..groups * taps * depth)
            .map(|line| (line / depth / taps, line / depth % taps, line % depth))
        {
            let of_channel =
                &original[(group * depth + channel) * filters * kernel..][..filters * kernel];
            for element in (0..phases).map(|phase| elements[phase * taps + tap]) {
                lines.extend(
                    of_channel
                        .chunks(kernel)
                        .map(|weights| element.map_or(0.0, |element| weights[element])),
                );
            }
        }
        let matrix = WeightMatrix {
            groups,
            k_len: taps * depth,
            columns,
            transposed_taps: None,
            is_for_winograd: false,
        };
        let weights = constants
            .packer
            .pack(&Tensor::vector(lines).into(), matrix)?;
        let zeros = constants
            .packer
            .store
            .allocate(sizes[0] * size_of::<f32>())?;
        let bias = operands
            .get(2)
            .map(|&bias| constants.floats(graph, bias))
            .transpose()?;

        self.expect_equal(&own[1], &sizes[0].into());
        let mut inputs = vec![self.image(operands[0])?];
        if let Some(bias) = &bias {
            inputs.push(
                self.stored(
                    &bias
                        .chunks(filters)
                        .flat_map(|of_group| of_group.repeat(phases))
                        .collect::<Vec<_>>(),
                )?,
            );
        }
        let mut window = Window::default();
        window.padding = Padding::Explicit(axes.iter().map(|axis| axis.pads).collect());
        let stencil = stencil(
            &window,
            &axes.iter().map(|axis| axis.taps).collect::<Vec<_>>(),
        );
        let epilogue = Epilogue {
            has_bias: bias.is_some(),
            ..Epilogue::default()
        };

        // The convolution writes [batch, outputs..., group, phases..., filter].
        let (rank, mut written) = (axes.len(), vec![own[0].clone()]);
        written.extend(
            axes.iter()
                .map(|axis| axis.outputs.clone())
                .chain([groups.into()]),
        );
        written.extend(
            axes.iter()
                .map(|axis| axis.stride.into())
                .chain([filters.into()]),
        );
        let output = self.fresh(DType::F32, &written, &row_major(written.len()));
        let rows = output.merge(&[1 + rank]).expect("it is dense");
        self.emit(
            "ConvTranspose",
            Conv {
                stencil,
                weights,
                zeros,
                epilogue,
                suits_winograd: false,
            },
            inputs,
            rows,
        );

        let spatial = (1..=rank).flat_map(|k| [k, k + rank + 1]);
        let interleaved: Vec<usize> = [0]
            .into_iter()
            .chain(spatial)
            .chain((groups > 1).then_some(rank + 1))
            .chain([2 * rank + 2])
            .collect();
        let mut whole = vec![own[0].clone()];
        whole.extend(
            axes.iter()
                .map(|axis| &axis.outputs * axis.stride)
                .chain([(groups * filters).into()]),
        );
        let fit = |view: &super::view::View| {
            view.reshape(&whole)
                .filter(|view| view.is_contiguous_along(rank + 1))
        };
        let mut image = self.fitted(&output.permute(&interleaved), DType::F32, fit)?;
        for (k, axis) in axes.iter().enumerate() {
            image = image.slice(1 + k, &axis.skipped.into(), &shape[2 + k]);
        }
        let order = channels_last(shape.len());
        let back: Vec<usize> = (0..order.len())
            .filter_map(|axis| order.iter().position(|&other| other == axis))
            .collect();
        self.define_as(result, image.permute(&back))
    }
}
