//! Products and convolutions of bytes: the integer operators, and float ones whose operands were
//! just dequantized.

use tindra_backend::Result;
use tindra_ir::op::{Window, resolve_axis};
use tindra_ir::{DType, NodeId, Op, ValueId};

use super::Compiler;
use super::chain::Chain;
use super::constants::constant_shape;
use super::conv::{ConvShape, stencil};
use super::product::right_side;
use super::quantization::flip_of;
use super::segment::Lowering;
use super::view::View;
use crate::kernels::conv::{Depthwise, Int8Depthwise};
use crate::kernels::int8::{Int8Conv, Int8Epilogue, QuantParams};

/// With more terms than this, a sum could leave `i32`, where the float operator's would go on.
const MAX_TERMS: usize = i32::MAX as usize / (255 * 255);

/// The bytes that a product multiplies.
pub struct Integers {
    input: ValueId,
    zero_point: ZeroPoint,
    weights: ValueId,
    weight_zero_points: ValueId,
}

enum ZeroPoint {
    Fixed(QuantParams),
    Computed(ValueId),
}

impl Integers {
    /// Of a `MatMulInteger` or a `ConvInteger`, if its zero points are one for the input and
    /// constants by column.
    pub fn of_operator(compiler: &Compiler<'_>, node: NodeId) -> Option<Self> {
        let &[input, weights, zero_point, weight_zero_points] = compiler.graph.operands(node)
        else {
            return None;
        };
        let is_single = compiler
            .graph
            .fact(zero_point)
            .shape()?
            .iter()
            .all(|size| size.is(1));
        let shape = constant_shape(compiler.graph, compiler.stages, weight_zero_points)?;
        let zero_point = ZeroPoint::Computed(zero_point);
        (is_single && shape.iter().rev().skip(1).all(|&size| size == 1)).then_some(Self {
            input,
            zero_point,
            weights,
            weight_zero_points,
        })
    }

    /// Of a float product with constant weights, whose columns are their `column_axis`, and the
    /// scales of its sums.
    pub fn behind(
        compiler: &mut Compiler<'_>,
        node: NodeId,
        column_axis: usize,
    ) -> Result<Option<(Self, Vec<f32>)>> {
        let (graph, operands) = (compiler.graph, compiler.graph.operands(node));
        let (
            Some((input, quant_params)),
            Some((Op::Dequantize(spread), &[weights, scales, weight_zero_points])),
        ) = (
            compiler.dequantized(operands[0], node),
            graph.definition(operands[1]),
        )
        else {
            return Ok(None);
        };
        let shape =
            |value: ValueId| constant_shape(graph, compiler.stages, value).unwrap_or_default();
        let (sizes, is_single) = (shape(weights), |value| {
            shape(value).iter().all(|&size| size == 1)
        });
        let is_by_column = (is_single(scales) && is_single(weight_zero_points))
            || (spread.block == 0
                && resolve_axis(spread.axis, sizes.len()).ok() == Some(column_axis));
        let terms = sizes.iter().product::<usize>() / sizes.get(column_axis).unwrap_or(&1);
        if !is_by_column || terms > MAX_TERMS || flip_of(graph.fact(weights).dtype()).is_none() {
            return Ok(None);
        }
        let scales = compiler.constants.floats(graph, scales)?;
        let scales: Vec<f32> = scales
            .iter()
            .cycle()
            .take(sizes[column_axis])
            .map(|scale| scale * quant_params.scale)
            .collect();
        let integers = Self {
            input,
            zero_point: ZeroPoint::Fixed(quant_params),
            weights,
            weight_zero_points,
        };
        Ok(scales
            .iter()
            .all(|scale| scale.is_finite())
            .then_some((integers, scales)))
    }
}

impl Lowering<'_, '_> {
    pub fn lower_integers(&mut self, integers: &Integers, chain: &Chain) -> Result<()> {
        let (graph, node) = (self.graph, chain.nodes[0]);
        let dtype = graph.fact(integers.input).dtype();
        let flip = flip_of(dtype).expect("only bytes are multiplied");
        let zero_point = match integers.zero_point {
            ZeroPoint::Fixed(quant_params) => View {
                dtype,
                ..self.stored(&[quant_params.zero_byte()])?
            },
            ZeroPoint::Computed(value) => self.view(value)?,
        };
        let zero_point = zero_point.first_element();
        let zero_points = self
            .compiler
            .constants
            .floats(graph, integers.weight_zero_points)?;

        let (name, image, order, stencil, matrix, conv) = match graph.op(node) {
            Op::Conv(conv) | Op::ConvInteger(conv) => {
                let mut shape = ConvShape::new(conv, self.shape(integers.weights));
                let image =
                    self.conv_image(integers.input, &mut shape, Some(zero_point.clone()))?;
                (
                    shape.name(),
                    image,
                    shape.order(),
                    shape.stencil.clone(),
                    shape.matrix(),
                    Some(shape),
                )
            }
            op => {
                let matrix = right_side(
                    self.shape(integers.weights),
                    matches!(op, Op::MatMul(how) if how.transpose_b),
                );
                let (rows, order) = self.left_side(integers.input, chain.axis, matrix.k_len)?;
                (
                    "MatMul".to_owned(),
                    rows.with_rank(0, 5),
                    order,
                    stencil(&Window::default(), &[1]),
                    matrix,
                    None,
                )
            }
        };
        let mut inputs = vec![image, zero_point];
        let has_floats = graph.fact(chain.result).dtype() != DType::I32;
        let floats = has_floats
            .then(|| self.epilogue(chain, &order, &mut inputs))
            .transpose()?;
        let epilogue = Int8Epilogue {
            floats,
            quantization: chain.quantization,
        };
        let (output, count) = (
            self.allocate_rows(chain.result, &order, order.len() - 1),
            inputs.len(),
        );

        let (constants, name) = (
            &mut self.compiler.constants,
            chain.name(graph, &format!("Int8{name}")),
        );
        if has_floats
            && conv
                .as_ref()
                .is_some_and(|conv| conv.is_depthwise() && matrix.k_len <= Int8Depthwise::MAX_TAPS)
        {
            let mut weights = constants.floats(graph, integers.weights)?;
            for (filter, zero) in weights
                .chunks_mut(matrix.k_len)
                .zip(zero_points.iter().cycle())
            {
                filter.iter_mut().for_each(|weight| *weight -= zero);
            }
            let weights = constants.packer.store.copy(&Depthwise::arrange(
                constants.packer.isa,
                &weights,
                matrix.k_len,
            ))?;
            self.emit(
                &name,
                Int8Depthwise {
                    stencil,
                    flip,
                    weights,
                    epilogue,
                },
                inputs,
                output,
            );
        } else {
            let zero_points = zero_points.into_iter().map(|zero| zero as i32).collect();
            let weights = constants.byte_weights(graph, integers.weights, matrix, zero_points)?;
            let suits_winograd = conv.is_some_and(|conv| conv.suits_winograd())
                && Int8Conv::allows_winograd(&weights);
            self.emit(
                &name,
                Int8Conv {
                    stencil,
                    flip,
                    weights,
                    epilogue,
                    suits_winograd,
                },
                inputs,
                output,
            );
        }
        if floats.is_some_and(|floats| floats.has_residual) {
            self.draft.allow_overwriting(count - 1);
        }
        Ok(())
    }
}
