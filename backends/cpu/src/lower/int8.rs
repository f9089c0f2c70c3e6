//! GEMMs and convolutions of 8-bit integers: the integer operators, and float ones whose operands
//! were just dequantized.

use tindra_backend::Result;
use tindra_ir::op::{Window, resolve_axis};
use tindra_ir::{DType, NodeId, Op, ValueId};

use super::Compiler;
use super::chain::Chain;
use super::constants::constant_shape;
use super::conv::{ConvShape, stencil};
use super::gemm::{transposes_b, weight_matrix};
use super::quantization::sign_flip;
use super::segment::Lowering;
use super::view::View;
use crate::kernels::conv::{Depthwise, Int8Depthwise, Stencil};
use crate::kernels::gemm::WeightMatrix;
use crate::kernels::int8::{Int8Conv, Int8Epilogue, QuantParams};
use crate::memory::StoreBlock;

/// With more terms than this, a sum could overflow `i32`, where the float operator's would not.
const MAX_TERMS: usize = i32::MAX as usize / (255 * 255);

/// The 8-bit integers that a GEMM or a convolution multiplies, and their zero points.
pub struct Int8Operands {
    input: ValueId,
    input_zero_point: ZeroPoint,
    weights: ValueId,
    /// A constant: one for all weights, or one for each column.
    weight_zero_points: ValueId,
}

enum ZeroPoint {
    Fixed(QuantParams),
    Computed(ValueId),
}

impl Int8Operands {
    /// The operands of a `MatMulInteger` or a `ConvInteger`, if the kernels can take its zero
    /// points: a single one for the input, and constants that vary only by column for the weights.
    pub fn of_integer_operator(compiler: &Compiler<'_>, node: NodeId) -> Option<Self> {
        let graph = compiler.graph;
        let &[input, weights, input_zero_point, weight_zero_points] = graph.operands(node) else {
            return None;
        };
        let is_single = graph
            .fact(input_zero_point)
            .shape()?
            .iter()
            .all(|size| size.is(1));
        let shape = constant_shape(graph, compiler.stages, weight_zero_points)?;
        let is_by_column = shape.iter().rev().skip(1).all(|&size| size == 1);
        if !is_single || !is_by_column {
            return None;
        }
        let input_zero_point = ZeroPoint::Computed(input_zero_point);
        Some(Self {
            input,
            input_zero_point,
            weights,
            weight_zero_points,
        })
    }

    /// The integers behind a float `MatMul` or `Conv` with constant weights, if both operands
    /// were just dequantized. With them comes the scale that turns each column's sums into floats.
    ///
    /// `column_axis` is the axis of the weights that holds the result's columns.
    pub fn of_float_operator(
        compiler: &mut Compiler<'_>,
        node: NodeId,
        column_axis: usize,
    ) -> Result<Option<(Self, Vec<f32>)>> {
        let graph = compiler.graph;
        let &[float_input, float_weights, ..] = graph.operands(node) else {
            return Ok(None);
        };
        let Some((input, input_params)) = compiler.quantized_source(float_input, node) else {
            return Ok(None);
        };
        let Some((Op::Dequantize(granularity), &[weights, weight_scales, weight_zero_points])) =
            graph.definition(float_weights)
        else {
            return Ok(None);
        };

        // A scale can be taken out of a sum only if all of the sum's terms share it.
        let shape_of = |value| constant_shape(graph, compiler.stages, value).unwrap_or_default();
        let is_single = |value| shape_of(value).iter().all(|&size| size == 1);
        let weight_shape = shape_of(weights);
        let is_per_tensor = is_single(weight_scales) && is_single(weight_zero_points);
        let is_per_column = granularity.block == 0
            && resolve_axis(granularity.axis, weight_shape.len()).ok() == Some(column_axis);
        if !is_per_tensor && !is_per_column {
            return Ok(None);
        }

        let columns = weight_shape.get(column_axis).copied().unwrap_or(1);
        let terms = weight_shape.iter().product::<usize>() / columns;
        let are_bytes = sign_flip(graph.fact(weights).dtype()).is_some();
        if terms > MAX_TERMS || !are_bytes {
            return Ok(None);
        }

        let weight_scales = compiler.constants.floats(graph, weight_scales)?;
        let by_column = weight_scales.iter().cycle().take(columns);
        let scales: Vec<f32> = by_column.map(|scale| scale * input_params.scale).collect();
        if !scales.iter().all(|scale| scale.is_finite()) {
            return Ok(None);
        }
        let input_zero_point = ZeroPoint::Fixed(input_params);
        Ok(Some((
            Self {
                input,
                input_zero_point,
                weights,
                weight_zero_points,
            },
            scales,
        )))
    }
}

/// A chain's head as the integer kernels see it. To them, a GEMM is a convolution with a window of
/// one pixel, over an image whose pixels are the GEMM's rows.
struct AsConvolution {
    name: String,
    image: View,
    /// The result's axes, from the outermost in memory.
    order: Vec<usize>,
    stencil: Stencil,
    matrix: WeightMatrix,
    is_depthwise: bool,
    suits_winograd: bool,
}

impl Lowering<'_, '_> {
    /// Emits the step of a chain whose head multiplies these `operands`.
    pub fn lower_int8(&mut self, operands: &Int8Operands, chain: &Chain) -> Result<()> {
        let graph = self.graph;
        let dtype = graph.fact(operands.input).dtype();
        let flip = sign_flip(dtype).expect("only bytes are multiplied");
        let input_zero_point = match operands.input_zero_point {
            ZeroPoint::Fixed(params) => View {
                dtype,
                ..self.new_constant(&[params.zero_byte()])?
            },
            ZeroPoint::Computed(value) => self.view(value)?,
        };
        let input_zero_point = input_zero_point.first_element();
        let zero_points = self
            .compiler
            .constants
            .floats(graph, operands.weight_zero_points)?;
        let head = self.head_as_convolution(operands, chain, &input_zero_point)?;

        // Sums that stay `i32` are stored as they are. All others go through the float epilogue.
        let mut inputs = vec![head.image, input_zero_point];
        let floats = match graph.fact(chain.result).dtype() {
            DType::I32 => None,
            _ => Some(self.epilogue(chain, &head.order, &mut inputs)?),
        };
        let epilogue = Int8Epilogue {
            floats,
            quantization: chain.quantization,
        };
        let input_count = inputs.len();
        let output = self.allocate_rows(chain.result, &head.order, head.order.len() - 1);

        // The depthwise kernel sums in floats, which is exact only up to so many taps.
        let name = chain.name(graph, &format!("Int8{}", head.name));
        let AsConvolution {
            stencil, matrix, ..
        } = head;
        if head.is_depthwise && floats.is_some() && matrix.k_len <= Int8Depthwise::MAX_TAPS {
            let weights = self.depthwise_weights(operands.weights, &zero_points, matrix.k_len)?;
            let kernel = Int8Depthwise {
                stencil,
                flip,
                weights,
                epilogue,
            };
            self.emit(&name, kernel, inputs, output);
        } else {
            let zero_points = zero_points.into_iter().map(|zero| zero as i32).collect();
            let constants = &mut self.compiler.constants;
            let weights = constants.int8_weights(graph, operands.weights, matrix, zero_points)?;
            // An estimate of memory has no weights to look at, and assumes the larger scratch.
            let is_estimate = constants.packer.store.only_counts();
            let suits_winograd =
                head.suits_winograd && (is_estimate || Int8Conv::allows_winograd(&weights));
            let kernel = Int8Conv {
                stencil,
                flip,
                weights,
                epilogue,
                suits_winograd,
            };
            self.emit(&name, kernel, inputs, output);
        }

        // A residual is the last input.
        if floats.is_some_and(|floats| floats.has_residual) {
            self.draft.allow_overwriting(input_count - 1);
        }
        Ok(())
    }

    /// Lays out the input of a chain's head as an image, whose padding is its `zero_point`.
    fn head_as_convolution(
        &mut self,
        operands: &Int8Operands,
        chain: &Chain,
        zero_point: &View,
    ) -> Result<AsConvolution> {
        let op = self.graph.op(chain.head());
        let weight_shape = self.shape(operands.weights);
        if let Op::Conv(conv) | Op::ConvInteger(conv) = op {
            let mut shape = ConvShape::new(conv, weight_shape);
            let image = self.conv_image(operands.input, &mut shape, Some(zero_point.clone()))?;
            return Ok(AsConvolution {
                name: shape.name(),
                image,
                order: shape.order(),
                matrix: shape.matrix(),
                is_depthwise: shape.is_depthwise(),
                suits_winograd: shape.suits_winograd(),
                stencil: shape.stencil,
            });
        }
        let matrix = weight_matrix(weight_shape, transposes_b(op));
        let (rows, order) = self.gemm_input(operands.input, chain.column_axis, matrix.k_len)?;
        Ok(AsConvolution {
            name: "MatMul".to_owned(),
            image: rows.with_rank(0, 5),
            order,
            stencil: stencil(&Window::default(), &[1]),
            matrix,
            is_depthwise: false,
            suits_winograd: false,
        })
    }

    /// Stores integer filters of so many `taps` for the depthwise kernel: as floats, with each
    /// filter's zero point subtracted.
    fn depthwise_weights(
        &mut self,
        weights: ValueId,
        zero_points: &[f32],
        taps: usize,
    ) -> Result<StoreBlock> {
        let constants = &mut self.compiler.constants;
        let mut weights = constants.floats(self.graph, weights)?;
        for (filter, zero_point) in weights.chunks_mut(taps).zip(zero_points.iter().cycle()) {
            for weight in filter {
                *weight -= zero_point;
            }
        }
        let arranged = Depthwise::arrange(constants.packer.isa, &weights, taps);
        constants.packer.store.copy(&arranged)
    }
}
