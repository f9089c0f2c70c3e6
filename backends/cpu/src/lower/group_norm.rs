//! Group and instance norms, on channels-last images.
//!
//! The IR spells both as a `LayerNorm` over all axes after the second. For a group norm, a reshape
//! before it makes the image `[batch, groups, …]`, and one after it restores the image's shape.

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
const SEARCH_DEPTH: usize = 6;

/// A chain allocates numbers for each channel. A small model file can claim any number of channels,
/// so there must be a limit.
const MAX_CHANNELS: usize = 1 << 16;

/// Whether a value comes from a convolution or a pool, through at most `depth` nodes that keep the
/// layout. For other values, a norm along rows copies less.
fn is_likely_channels_last(graph: &Graph, value: ValueId, depth: usize) -> bool {
    let Some((op, operands)) = graph.definition(value) else {
        return false;
    };
    match op {
        Op::Conv(_) | Op::ConvTranspose(_) | Op::Pool(_) => true,
        Op::Unary(_) | Op::Binary(_) | Op::Concat { .. } | Op::Resize(_) | Op::Pad(_) => {
            // Following at most two operands bounds the search.
            let mut followed = operands.iter().take(2);
            depth > 0 && followed.any(|&x| is_likely_channels_last(graph, x, depth - 1))
        }
        _ => false,
    }
}

/// Matches `image -> reshape -> norm -> reshape`, where the second reshape restores the image's
/// shape and is the norm's only reader. Returns the image and the second reshape.
fn reshapes_around(compiler: &Compiler<'_>, norm: NodeId) -> Option<(ValueId, NodeId)> {
    let graph = compiler.graph;
    let is_reshape_in_segment = |node: NodeId| {
        graph.op(node).only_reshapes() && compiler.stages.of(node) == compiler.stages.of(norm)
    };
    let before = graph.producer(graph.operands(norm)[0])?;
    let after = graph.sole_reader(graph.results(norm)[0])?;
    if !is_reshape_in_segment(before) || !is_reshape_in_segment(after) {
        return None;
    }
    let image = graph.operands(before)[0];
    let restored = graph.results(after)[0];
    (graph.fact(image).shape() == graph.fact(restored).shape()).then_some((image, after))
}

/// The image that a norm works on, before any reshape into groups.
fn image_of(compiler: &Compiler<'_>, norm: NodeId) -> ValueId {
    match reshapes_around(compiler, norm) {
        Some((image, _)) => image,
        None => compiler.graph.operands(norm)[0],
    }
}

/// The numbers of groups and of channels, if `grouped` splits the channels of `image` evenly.
fn groups_and_channels(grouped: &[Dim], image: &[Dim]) -> Option<(usize, usize)> {
    let ([grouped_batch, groups, _, ..], [batch, channels, _, ..]) = (grouped, image) else {
        return None;
    };
    let groups = groups.size()?;
    let channels = channels.size()?;
    let splits_evenly = groups > 0 && channels % groups == 0;
    let has_usable_channels = (1..=MAX_CHANNELS).contains(&channels);
    (grouped_batch == batch && splits_evenly && has_usable_channels).then_some((groups, channels))
}

/// Whether a scale or a bias of this `shape`, broadcast against the `grouped` image, is the same
/// for all pixels of a channel.
fn is_per_channel(shape: &[Dim], grouped: &[Dim], group_channels: usize) -> bool {
    let varying_axes: Vec<usize> = (0..shape.len())
        .filter(|&axis| !shape[axis].is(1))
        .map(|axis| axis + grouped.len() - shape.len())
        .collect();
    match varying_axes[..] {
        // One number for all, or one for each group.
        [] | [1] => true,
        // One for each channel, if the image is `[batch, groups, channels of a group, …]`.
        [1, 2] => grouped[2].size() == Some(group_channels),
        _ => false,
    }
}

/// The chain of a `LayerNorm`, if that is a group or instance norm of a channels-last image, and
/// its scale and bias are constants for each group or channel.
pub fn start_chain(compiler: &mut Compiler<'_>, node: NodeId) -> Result<Option<Chain>> {
    let graph = compiler.graph;
    let (Op::LayerNorm(norm), &[x, ref parameters @ ..]) = (graph.op(node), graph.operands(node))
    else {
        return Ok(None);
    };
    let image = image_of(compiler, node);
    let grouped = graph.fact(x).shape().unwrap_or_default();
    let image_shape = graph.fact(image).shape().unwrap_or_default();
    let Some((groups, channels)) = groups_and_channels(grouped, image_shape) else {
        return Ok(None);
    };
    let is_over_groups = resolve_axis(norm.axis, grouped.len()) == Ok(2);
    if !is_over_groups
        || !is_float(graph.fact(image).dtype())
        || !is_likely_channels_last(graph, image, SEARCH_DEPTH)
    {
        return Ok(None);
    }

    // The scale and the bias become the start of the epilogue, with a number for each channel.
    let mut scale_and_bias = [None, None];
    for (part, &parameter) in scale_and_bias.iter_mut().zip(parameters) {
        let shape = graph.fact(parameter).shape().unwrap_or_default();
        if !compiler.stages.is_constant(graph, parameter)
            || !is_per_channel(shape, grouped, channels / groups)
        {
            return Ok(None);
        }
        let numbers = compiler.constants.floats(graph, parameter)?;
        let channels_per_number = channels / numbers.len();
        let by_channel = (0..channels).map(|channel| numbers[channel / channels_per_number]);
        *part = Some(PerColumn::Fixed(by_channel.collect()));
    }

    let mut nodes = vec![node];
    if let Some((_, reshape_back)) = reshapes_around(compiler, node) {
        nodes.push(reshape_back);
    }
    let channel_axis = 1;
    Ok(Some(Chain::new(
        nodes,
        graph,
        channel_axis,
        channels,
        scale_and_bias,
    )))
}

/// Splits the rows of `[batch * pixels, channels]` to make `[batch, pixels, channels]`, given the
/// image's own shape, `[batch, channels, spatial axes…]`.
fn split_batch(rows: View, image_shape: &[Dim]) -> View {
    let pixels: Dim = image_shape[2..].iter().product();
    let pixel_stride = rows.strides[0].clone();
    View {
        strides: vec![&pixel_stride * &pixels, pixel_stride, 1.into()],
        shape: vec![image_shape[0].clone(), pixels, image_shape[1].clone()],
        ..rows
    }
}

impl Lowering<'_, '_> {
    /// Emits the step of a chain that [`start_chain`] began.
    pub fn lower_group_norm(&mut self, epsilon: f32, chain: &Chain) -> Result<()> {
        let shape = self.shape(chain.result);
        let grouped = self.shape(self.graph.operands(chain.head())[0]);
        // The step reads the image from before the reshape, and so takes over the reshape's check.
        self.expect_equal(&grouped.iter().product(), &shape.iter().product());

        let order = channels_last(shape.len());
        let image = self
            .view(image_of(self.compiler, chain.head()))?
            .permute(&order);
        let input_rows = self.fit_or_copy(&image, DType::F32, View::as_rows)?;
        let mut inputs = vec![split_batch(input_rows, shape)];
        let epilogue = self.epilogue(chain, &order, &mut inputs)?;
        let output_rows = self.allocate_rows(chain.result, &order, order.len() - 1);

        let groups = grouped[1].size().expect("starting the chain checked it");
        let name = chain.name(self.graph, "GroupNorm");
        let kernel = GroupNorm {
            groups,
            epsilon,
            epilogue,
        };
        self.emit(&name, kernel, inputs, split_batch(output_rows, shape));
        self.draft.allow_overwriting(0);
        Ok(())
    }
}
