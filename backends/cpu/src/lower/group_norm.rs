//! Group and instance norms, which the IR spells as a `LayerNorm` over all axes after the second,
//! between reshapes.

use tindra_backend::Result;
use tindra_ir::op::resolve_axis;
use tindra_ir::{DType, Dim, Graph, NodeId, Op, ValueId};

use super::Compiler;
use super::chain::{Chain, PerColumn};
use super::conv::channels_last;
use super::segment::Lowering;
use super::view::View;
use crate::kernels::convert::is_float;
use crate::kernels::group_norm::GroupNorm;

/// How many nodes back a convolution is looked for.
const FARTHEST: usize = 6;
/// A chain holds numbers for each channel, and no weights need bear out how many an image claims to
/// have.
const MAX_CHANNELS: usize = 1 << 16;

/// Whether a value is likely to lie channels-last. For others, a norm along rows copies less.
fn is_image(graph: &Graph, value: ValueId, reach: usize) -> bool {
    match graph.definition(value) {
        Some((Op::Conv(_) | Op::ConvTranspose(_) | Op::Pool(_), _)) => true,
        Some((
            Op::Unary(_) | Op::Binary(_) | Op::Concat { .. } | Op::Resize(_) | Op::Pad(_),
            operands,
        )) => {
            reach > 0
                && operands
                    .iter()
                    .take(2)
                    .any(|&operand| is_image(graph, operand, reach - 1))
        }
        _ => false,
    }
}

/// The image that a norm reads, and the reshape after it, if its groups are made by one.
fn image_of(compiler: &Compiler<'_>, node: NodeId) -> (ValueId, Option<NodeId>) {
    let (graph, stages) = (compiler.graph, compiler.stages);
    let (input, is_reshape) = (graph.operands(node)[0], |&other: &NodeId| {
        graph.op(other).only_reshapes() && stages.place(other) == stages.place(node)
    });
    let around = graph
        .producer(input)
        .filter(is_reshape)
        .zip(graph.sole_reader(graph.results(node)[0]).filter(is_reshape));
    match around.map(|(before, after)| (graph.operands(before)[0], after)) {
        Some((image, after))
            if graph.fact(image).shape() == graph.fact(graph.results(after)[0]).shape() =>
        {
            (image, Some(after))
        }
        _ => (input, None),
    }
}

/// The chain of such a norm, if its scale and bias are constants for each group or channel.
pub fn start_chain(compiler: &mut Compiler<'_>, node: NodeId) -> Result<Option<Chain>> {
    let (graph, (image, reshape)) = (compiler.graph, image_of(compiler, node));
    let (Op::LayerNorm(norm), operands) = (graph.op(node), graph.operands(node)) else {
        return Ok(None);
    };
    let (Some(grouped @ [batch, groups, _, ..]), Some([same_batch, channels, _, ..])) =
        (graph.fact(operands[0]).shape(), graph.fact(image).shape())
    else {
        return Ok(None);
    };
    let (Some(groups @ 1..), Some(channels @ 1..=MAX_CHANNELS)) = (groups.size(), channels.size())
    else {
        return Ok(None);
    };
    let is_usual =
        resolve_axis(norm.axis, grouped.len()) == Ok(2) && is_float(graph.fact(image).dtype());
    if !is_usual
        || batch != same_batch
        || channels % groups != 0
        || !is_image(graph, image, FARTHEST)
    {
        return Ok(None);
    }
    let mut parameters = [None, None];
    for (parameter, &operand) in parameters.iter_mut().zip(&operands[1..]) {
        let shape = graph.fact(operand).shape().unwrap_or_default();
        let varying: Vec<usize> = (0..shape.len())
            .filter(|&k| !shape[k].is(1))
            .map(|k| k + grouped.len() - shape.len())
            .collect();
        let is_by_channel = varying == [1, 2] && grouped[2].size() == Some(channels / groups);
        if !compiler.stages.is_constant(graph, operand)
            || !(varying.is_empty() || varying == [1] || is_by_channel)
        {
            return Ok(None);
        }
        let numbers = compiler.constants.floats(graph, operand)?;
        *parameter = Some(PerColumn::Fixed(
            (0..channels)
                .map(|channel| numbers[channel / (channels / numbers.len())])
                .collect(),
        ));
    }
    Ok(Some(Chain::of(
        [node].into_iter().chain(reshape).collect(),
        graph,
        1,
        channels,
        parameters,
    )))
}

impl Lowering<'_, '_> {
    pub fn lower_group_norm(&mut self, epsilon: f32, chain: &Chain) -> Result<()> {
        let (node, shape) = (chain.nodes[0], self.shape(chain.result));
        let (image, grouped) = (
            image_of(self.compiler, node).0,
            self.shape(self.graph.operands(node)[0]),
        );
        self.expect_equal(&grouped.iter().product(), &shape.iter().product());
        let (order, sizes) = (
            channels_last(shape.len()),
            [
                shape[0].clone(),
                shape[2..].iter().product::<Dim>(),
                shape[1].clone(),
            ],
        );
        let as_images = |rows: View| View {
            shape: sizes.to_vec(),
            strides: vec![
                &rows.strides[0] * &sizes[1],
                rows.strides[0].clone(),
                1.into(),
            ],
            ..rows
        };

        let input = self.view(image)?.permute(&order);
        let mut inputs = vec![as_images(self.fitted(&input, DType::F32, View::as_rows)?)];
        let epilogue = self.epilogue(chain, &order, &mut inputs)?;
        let output = as_images(self.allocate_rows(chain.result, &order, order.len() - 1));
        let groups = grouped[1].size().expect("the chain checked it");
        self.emit(
            &chain.name(self.graph, "GroupNorm"),
            GroupNorm {
                groups,
                epsilon,
                epilogue,
            },
            inputs,
            output,
        );
        self.draft.allow_overwriting(0);
        Ok(())
    }
}
