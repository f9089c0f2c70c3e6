//! Lowers the nodes of one segment, in order, and hands those without a kernel to the interpreter.

use std::collections::HashMap;

use tindra_backend::{Result, Step};
use tindra_ir::{Dim, Graph, NodeId, Op, ValueId};

use super::Compiler;
use super::draft::{Draft, Home};
use super::fusion::{Fusion, Role};
use super::stages::known_elements;
use super::view::{View, row_major};
use crate::kernels::Kernel;
use crate::kernels::fallback::{Argument, Fallback};
use crate::kernels::generate::{Elements, Generate};
use crate::kernels::search::Search;
use crate::program::Segment;

pub struct Lowering<'c, 'a> {
    pub compiler: &'c mut Compiler<'a>,
    pub graph: &'a Graph,
    pub level: usize,
    pub draft: Draft,
    pub views: HashMap<ValueId, View>,
    /// The node being lowered, which new steps and checks are named after.
    pub node: Option<NodeId>,
}

/// Whether a kernel took the node. If not, nothing of the node has been emitted that matters.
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

    pub fn lower_all(mut self, nodes: &[NodeId], fusion: &Fusion) -> Result<Segment> {
        let graph = self.graph;
        for &node in nodes {
            self.node = Some(node);
            let members = match fusion.role(node) {
                Some(Role::Absorbed) => continue,
                Some(Role::Chain(chain)) => {
                    self.lower_chain(chain).map(|()| chain.nodes.as_slice())
                }
                Some(Role::Formula(members)) => {
                    self.lower_formula(members).map(|()| members.as_slice())
                }
                None => self.lower(node).map(|()| std::slice::from_ref(&node)),
            };
            for &member in members.map_err(|error| error.at(graph.describe(node)))? {
                self.compiler.constants.release_operands(graph, member);
            }
        }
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

    fn lower(&mut self, node: NodeId) -> Result<()> {
        let (op, operands) = (self.graph.op(node), self.graph.operands(node));
        let Some(&result) = self.graph.results(node).first() else {
            return self.fall_back(node);
        };
        let has_kernel = match op {
            Op::Shape => true,
            Op::Range => self.lower_range(operands, result)?,
            op if op.only_reshapes() => self.lower_reshape(operands, result)?,
            Op::Transpose(axes) => self.lower_transpose(axes, operands[0], result)?,
            Op::Expand => self.lower_expand(operands, result)?,
            Op::Slice => self.lower_slice(operands, result)?,
            Op::Concat { axis } => self.lower_concat(*axis, operands, result)?,
            Op::Gather { axis } => self.lower_gather(*axis, operands, result)?,
            Op::GatherNd { batch_dims } => self.lower_gather_nd(*batch_dims, operands, result)?,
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
            } => self.lower_search(axis, Search { greatest, last }, operands[0], result)?,
            Op::Softmax { axis } => self.lower_softmax(*axis, operands[0], result)?,
            Op::LayerNorm(norm) => self.lower_norm(norm, true, operands, result)?,
            Op::RmsNorm(norm) => self.lower_norm(norm, false, operands, result)?,
            Op::Attention(attention) => self.lower_attention(attention, operands, result)?,
            Op::Pool(pool) => self.lower_pool(pool, node)?,
            Op::Quantize(spread) | Op::Dequantize(spread) => {
                self.lower_elementwise(node)? || self.lower_quantization(spread, node)?
            }
            Op::DynamicQuantize => self.lower_dynamic_quantize(node)?,
            Op::MatMul(_) | Op::MatMulInteger | Op::Conv(_) | Op::ConvInteger(_) => {
                self.lower_product(node)?
            }
            _ => self.lower_elementwise(node)?,
        };
        if has_kernel {
            Ok(())
        } else {
            self.fall_back(node)
        }
    }

    fn fall_back(&mut self, node: NodeId) -> Result<()> {
        let (graph, mut arguments, mut inputs) = (self.graph, Vec::new(), Vec::new());
        for &operand in graph.operands(node) {
            if self.is_constant(operand) {
                arguments.push(Argument::Constant(
                    self.compiler.constants.tensor(graph, operand)?,
                ));
            } else {
                inputs.push(self.as_written(operand)?);
                arguments.push(Argument::Operand(graph.fact(operand).dtype()));
            }
        }
        let mut outputs = Vec::new();
        for &result in graph.results(node) {
            let shape = self.shape(result);
            outputs.push(self.fresh(graph.fact(result).dtype(), shape, &row_major(shape.len())));
            self.views
                .extend(outputs.last().map(|view| (result, view.clone())));
        }
        let (op, largest_tensor) = (
            graph.op(node).clone(),
            self.compiler.options.largest_tensor(),
        );
        let step = Step::new(op.name(), self.label()).with_fallback(true);
        self.draft.push(
            step,
            Box::new(Fallback {
                op,
                arguments,
                largest_tensor,
            }),
            inputs,
            outputs,
        );
        Ok(())
    }

    /// Makes a value a tensor of its own, by having its writer put it there if it fills a buffer.
    fn export(&mut self, value: ValueId) -> Result<()> {
        let mut view = self.as_written(value)?;
        if !self.draft.is_whole_of_arena_buffer(&view) {
            view = self.copy_of(&view, view.dtype, &row_major(view.rank()))?;
        }
        self.draft.rehome(
            &view,
            Home::Output(self.compiler.register(value), view.shape.clone()),
        );
        Ok(())
    }

    /// Where a value lies.
    pub fn view(&mut self, value: ValueId) -> Result<View> {
        if let Some(view) = self.views.get(&value) {
            return Ok(view.clone());
        }
        let (fact, shape) = (self.graph.fact(value), self.shape(value));
        let (dtype, order) = (fact.dtype(), row_major(shape.len()));
        let view = if self.is_constant(value) {
            let block = self.compiler.constants.block(self.graph, value)?;
            self.draft
                .buffer(Home::Constant(block), dtype, shape, &order, "")
        } else if let Some(elements) = known_elements(fact) {
            let view = self.fresh(dtype, shape, &order);
            self.emit(
                "Dims",
                Generate {
                    dtype,
                    elements: Elements::Listed(elements),
                },
                Vec::new(),
                view.clone(),
            );
            view
        } else {
            self.draft.buffer(
                Home::Input(self.compiler.register(value)),
                dtype,
                shape,
                &order,
                "",
            )
        };
        self.views.insert(value, view.clone());
        Ok(view)
    }

    /// Says where a value lies. Returns true, for the lowering that ends with it.
    pub fn define(&mut self, value: ValueId, view: View) -> Lowered {
        self.views.insert(value, view);
        Ok(true)
    }

    /// Adds a step with one output.
    pub fn emit(
        &mut self,
        operator: &str,
        kernel: impl Kernel + 'static,
        inputs: Vec<View>,
        output: View,
    ) {
        self.draft.push(
            Step::new(operator, self.label()),
            Box::new(kernel),
            inputs,
            vec![output],
        );
    }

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

    pub fn is_constant(&self, value: ValueId) -> bool {
        self.compiler.stages.is_constant(self.graph, value)
    }

    pub fn escapes(&self, value: ValueId) -> bool {
        self.compiler.stages.escapes(self.graph, value, self.level)
    }

    /// Has binding check that two sizes are equal, unless they plainly are.
    pub fn expect_equal(&mut self, a: &Dim, b: &Dim) {
        self.expect(a, b, false);
    }

    /// Has binding check that each axis of `shape` is 1 or that of `target`, counting from the
    /// back.
    pub fn expect_broadcast(&mut self, shape: &[Dim], target: &[Dim]) {
        shape
            .iter()
            .rev()
            .zip(target.iter().rev())
            .for_each(|(size, wanted)| self.expect(size, wanted, true));
    }

    fn expect(&mut self, size: &Dim, wanted: &Dim, may_be_one: bool) {
        if size != wanted && !(may_be_one && size.is(1)) {
            let graph = self.graph;
            self.draft.expect(size, wanted, may_be_one, || {
                self.node
                    .map(|node| graph.describe(node))
                    .unwrap_or_default()
            });
        }
    }
}
