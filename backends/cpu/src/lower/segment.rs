//! Lowers the nodes of one segment, in order, and hands those without a kernel to the interpreter.

use std::collections::HashMap;

use tindra_backend::{Result, Step};
use tindra_ir::op::FeatureOp;
use tindra_ir::{Dim, Graph, NodeId, Op, ValueId};

use super::Compiler;
use super::draft::{Backing, Draft};
use super::fusion::{Fusion, FusionRole};
use super::stages::known_elements;
use super::view::{View, row_major};
use crate::kernels::Kernel;
use crate::kernels::fallback::{Argument, Fallback};
use crate::kernels::generate::{Elements, Generate};
use crate::program::Segment;

/// The state of one segment while its nodes are lowered.
pub struct Lowering<'c, 'a> {
    pub compiler: &'c mut Compiler<'a>,
    pub graph: &'a Graph,
    /// Which of the graph's segments this is.
    pub level: usize,
    pub draft: Draft,
    /// Where each value lies that has been lowered or read so far.
    pub views: HashMap<ValueId, View>,
    /// The node being lowered, which new steps and checks are named after.
    pub node: Option<NodeId>,
}

/// What the `lower_…` function of an operator returns: true if it has lowered the node, and false
/// if the interpreter must run it. Steps that it emitted before giving up are dropped as unread.
pub type Lowered = Result<bool>;

impl<'c, 'a> Lowering<'c, 'a> {
    pub fn new(compiler: &'c mut Compiler<'a>, level: usize) -> Self {
        Self {
            graph: compiler.graph,
            compiler,
            level,
            draft: Draft::default(),
            views: HashMap::new(),
            node: None,
        }
    }

    /// Makes a segment of `nodes`, which are all of this level's, in the graph's order.
    pub fn lower_all(mut self, nodes: &[NodeId], fusion: &Fusion) -> Result<Segment> {
        let graph = self.graph;
        for &node in nodes {
            self.node = Some(node);
            let (outcome, members) = match fusion.role(node) {
                Some(FusionRole::Absorbed) => continue,
                Some(FusionRole::Chain(chain)) => (self.lower_chain(chain), &chain.nodes[..]),
                Some(FusionRole::Formula(members)) => (self.lower_formula(members), &members[..]),
                None => (self.lower_node(node), std::slice::from_ref(&node)),
            };
            outcome.map_err(|error| error.at(graph.describe(node)))?;
            for &member in members {
                self.compiler.constants.release_operands(graph, member);
            }
        }

        // Hand over what later stages or the caller read.
        for &node in nodes {
            self.node = Some(node);
            for &result in graph.results(node) {
                if self.escapes(result) {
                    self.export(result)?;
                }
            }
        }
        self.draft.finish(&self.compiler.stages.typical)
    }

    /// Lowers a node that is in no fused group.
    fn lower_node(&mut self, node: NodeId) -> Result<()> {
        let operands = self.graph.operands(node);
        let Some(&result) = self.graph.results(node).first() else {
            return self.fall_back(node);
        };
        let is_lowered = match self.graph.op(node) {
            // Its elements follow from sizes, so `Self::view` makes them if anything reads them.
            Op::Shape => true,
            Op::Range => self.lower_range(operands, result)?,
            op if op.only_reshapes() => self.lower_reshape(operands, result)?,
            Op::Transpose(axes) => self.lower_transpose(axes, operands[0], result)?,
            Op::Expand => self.lower_expand(operands, result)?,
            Op::Slice => self.lower_slice(operands, result)?,
            Op::Concat { axis } => self.lower_concat(*axis, operands, result)?,
            Op::Gather { axis } => self.lower_gather(*axis, operands, result)?,
            Op::GatherNd { batch_dims } => self.lower_gather_nd(*batch_dims, operands, result)?,
            &Op::GatherElements { axis } => self.lower_gather_elements(axis, operands, result)?,
            &Op::ScatterElements { axis, combine } => {
                self.lower_scatter_elements(axis, combine, operands, result)?
            }
            &Op::ScatterNd { combine } => self.lower_scatter_nd(combine, operands, result)?,
            Op::Pad(mode) => self.lower_pad(*mode, operands, result)?,
            Op::Tile => self.lower_tile(operands, result)?,
            Op::Resize(resize) => self.lower_resize(resize, operands, result)?,
            Op::ConvTranspose(op) => self.lower_conv_transpose(op, operands, result)?,
            Op::Recurrent(layer) => self.lower_recurrent(layer, node)?,
            Op::Reduce(reduce) => self.lower_reduce(reduce, node)?,
            &Op::ArgExtreme {
                axis,
                greatest,
                last,
            } => self.lower_arg_extreme(axis, greatest, last, node)?,
            &Op::TopK { axis, greatest } => self.lower_top_k(axis, greatest, node)?,
            Op::Cumulate(op) => self.lower_cumulate(op, operands, result)?,
            &Op::Dft { inverse, onesided } => {
                self.lower_dft(inverse, onesided, operands, result)?
            }
            Op::GridSample(sample) => self.lower_grid_sample(sample, operands, result)?,
            Op::RoiPool(pool) => self.lower_roi_pool(pool, operands, result)?,
            Op::Forest(forest) => self.lower_forest(forest, operands[0], result)?,
            Op::Feature(FeatureOp::Lookup(keys)) => self.lower_lookup(keys, operands[0], result)?,
            Op::Random(random) => self.lower_random(random, result)?,
            Op::Softmax { axis } => self.lower_softmax(*axis, operands[0], result)?,
            Op::LayerNorm(norm) => self.lower_norm(norm, true, operands, result)?,
            Op::RmsNorm(norm) => self.lower_norm(norm, false, operands, result)?,
            Op::Attention(attention) => self.lower_attention(attention, operands, result)?,
            Op::Pool(pool) => self.lower_pool(pool, node)?,
            Op::ArgMaxPool { pool, column_major } => {
                self.lower_arg_max_pool(pool, *column_major, node)?
            }
            Op::Quantize(granularity) | Op::Dequantize(granularity) => {
                self.lower_elementwise(node)? || self.lower_quantization(granularity, node)?
            }
            Op::DynamicQuantize => self.lower_dynamic_quantize(node)?,
            Op::MatMul(_) | Op::MatMulInteger | Op::Conv(_) | Op::ConvInteger(_) => {
                self.lower_gemm_or_conv(node)?
            }
            _ => self.lower_elementwise(node)?,
        };
        if is_lowered {
            Ok(())
        } else {
            self.fall_back(node)
        }
    }

    /// Emits a step in which the interpreter runs the node.
    fn fall_back(&mut self, node: NodeId) -> Result<()> {
        let graph = self.graph;
        // The kernel holds the constant operands itself, and the others are the step's inputs.
        let mut arguments = Vec::new();
        let mut inputs = Vec::new();
        for &operand in graph.operands(node) {
            if self.is_constant(operand) {
                let tensor = self.compiler.constants.tensor(graph, operand)?;
                arguments.push(Argument::Constant(tensor));
            } else {
                inputs.push(self.plain_view(operand)?);
                arguments.push(Argument::Operand(graph.fact(operand).dtype()));
            }
        }
        let outputs = self.allocate_plain_results(node);

        let op = graph.op(node).clone();
        let step = Step::new(op.name(), self.label()).with_fallback(true);
        let largest_tensor = self.compiler.options.largest_tensor();
        let kernel = Fallback {
            op,
            arguments,
            largest_tensor,
        };
        self.draft.push(step, Box::new(kernel), inputs, outputs);
        Ok(())
    }

    /// Makes a value a tensor that outlives the segment. If it fills a buffer of the arena, that
    /// buffer becomes the tensor, so that nothing is copied.
    fn export(&mut self, value: ValueId) -> Result<()> {
        let mut view = self.plain_view(value)?;
        if !self.draft.is_whole_of_arena_buffer(&view) {
            view = self.copy_of(&view, view.dtype, &row_major(view.rank()))?;
        }
        let register = self.compiler.register(value);
        self.draft
            .set_backing(&view, Backing::Output(register, view.shape.clone()));
        Ok(())
    }

    /// Where a value lies. One that no step of this segment computes gets its buffer when it is
    /// first asked for.
    pub fn view(&mut self, value: ValueId) -> Result<View> {
        if let Some(view) = self.views.get(&value) {
            return Ok(view.clone());
        }
        let fact = self.graph.fact(value);
        let dtype = fact.dtype();
        let shape = self.shape(value);
        let order = row_major(shape.len());
        let view = if self.is_constant(value) {
            let block = self.compiler.constants.block(self.graph, value)?;
            self.draft
                .buffer(Backing::Constant(block), dtype, shape, &order, "")
        } else if let Some(elements) = known_elements(fact) {
            // Its elements follow from the request's sizes.
            let view = self.new_buffer(dtype, shape, &order);
            let kernel = Generate {
                dtype,
                elements: Elements::Listed(elements),
            };
            self.emit("Dims", kernel, Vec::new(), view.clone());
            view
        } else {
            // It comes from the caller or from an earlier stage.
            let register = self.compiler.register(value);
            self.draft
                .buffer(Backing::Input(register), dtype, shape, &order, "")
        };
        self.views.insert(value, view.clone());
        Ok(view)
    }

    pub fn views_of(&mut self, values: &[ValueId]) -> Result<Vec<View>> {
        values.iter().map(|&value| self.view(value)).collect()
    }

    /// Records where a value lies. Returns true, so that a `lower_…` function can end with it.
    pub fn define(&mut self, value: ValueId, view: View) -> Lowered {
        self.views.insert(value, view);
        Ok(true)
    }

    /// Like [`Self::define`], for a view whose sizes should equal the value's but may be other
    /// expressions. Each request checks that they do.
    pub fn define_checked(&mut self, value: ValueId, view: View) -> Lowered {
        let shape = self.shape(value);
        self.expect_shape(&view.shape, shape);
        self.define(
            value,
            View {
                shape: shape.to_vec(),
                ..view
            },
        )
    }

    /// Adds a step with one output.
    pub fn emit(
        &mut self,
        operator: &str,
        kernel: impl Kernel + 'static,
        inputs: Vec<View>,
        output: View,
    ) {
        self.emit_with_outputs(operator, kernel, inputs, vec![output]);
    }

    /// Adds a step with any number of outputs.
    pub fn emit_with_outputs(
        &mut self,
        operator: &str,
        kernel: impl Kernel + 'static,
        inputs: Vec<View>,
        outputs: Vec<View>,
    ) {
        let step = Step::new(operator, self.label());
        self.draft.push(step, Box::new(kernel), inputs, outputs);
    }

    /// The model's name for the node being lowered.
    pub fn label(&self) -> &'a str {
        self.node
            .and_then(|node| self.graph.label(node))
            .unwrap_or_default()
    }

    pub fn shape(&self, value: ValueId) -> &'a [Dim] {
        self.graph
            .fact(value)
            .shape()
            .expect("a segment's values have known ranks")
    }

    /// The sizes of the axes of a constant, or of other weights.
    pub fn fixed_shape(&self, constant: ValueId) -> Vec<usize> {
        self.shape(constant).iter().filter_map(Dim::size).collect()
    }

    pub fn is_constant(&self, value: ValueId) -> bool {
        self.compiler.stages.is_constant(self.graph, value)
    }

    /// Whether a value is read outside this segment.
    pub fn escapes(&self, value: ValueId) -> bool {
        self.compiler.stages.escapes(self.graph, value, self.level)
    }

    /// Has each request check that two sizes are equal.
    pub fn expect_equal(&mut self, a: &Dim, b: &Dim) {
        self.expect(a, b, false);
    }

    /// Has each request check that two shapes of one rank are equal.
    pub fn expect_shape(&mut self, shape: &[Dim], wanted: &[Dim]) {
        for (size, wanted) in shape.iter().zip(wanted) {
            self.expect_equal(size, wanted);
        }
    }

    /// Has each request check that `shape` broadcasts to `target`: counting from the back, each of
    /// its sizes is 1 or the target's.
    pub fn expect_broadcast(&mut self, shape: &[Dim], target: &[Dim]) {
        for (size, wanted) in shape.iter().rev().zip(target.iter().rev()) {
            self.expect(size, wanted, true);
        }
    }

    /// Adds a check that `size` is `wanted`, or 1 if it `may_be_one`, unless that is plain already.
    fn expect(&mut self, size: &Dim, wanted: &Dim, may_be_one: bool) {
        if size == wanted || (may_be_one && size.is(1)) {
            return;
        }
        let describe_node = || {
            self.node
                .map(|node| self.graph.describe(node))
                .unwrap_or_default()
        };
        self.draft.expect(size, wanted, may_be_one, describe_node);
    }
}
