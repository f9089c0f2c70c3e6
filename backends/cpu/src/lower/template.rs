//! Nodes that cannot be compiled until a request shows what their operands are like.
//!
//! A *template* holds such nodes with their constants. For each kind of operands that it meets, it
//! builds a graph with exact types and compiles that like any other, to a *variant*. There are two
//! kinds of template:
//!
//! - One by *ranks* has nodes that read a tensor of unknown rank. Its few variants are shared by
//!   all requests, and share their packed weights.
//! - One by *sizes* has one node, such as a `TopK` whose `k` is computed. A variant is for one set
//!   of shapes and settings, and belongs to the runner that asked for it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tindra_backend::{CompileOptions, Parallel, Result};
use tindra_ir::{Builder, Dim, Graph, NodeId, Op, Tensor, TensorType, Type, Value, ValueId};

use super::constants::ConstantCache;
use super::sensitivity::Sensitivity;
use super::{Compiler, Settings, compile_graph};
use crate::program::CpuProgram;

/// The most variants by ranks that are kept. With one more, all are forgotten.
const MAX_VARIANTS: usize = 32;

/// The longest list of sizes, axes or bounds that a variant is compiled for.
const LONGEST_SETTING: usize = 64;

/// What a template's variants are compiled for.
#[derive(Clone)]
pub enum Specializing {
    Ranks,
    /// For the shapes of all operands, and the elements of those at these positions.
    Sizes(Range<usize>),
}

impl Specializing {
    /// How to specialize a single node whose sizes are not known beforehand.
    pub fn by_sizes(op: &Op) -> Self {
        Self::Sizes(match op {
            Op::Random(_) => 0..1,
            Op::Slice | Op::Pad(_) | Op::Tile | Op::Resize(_) | Op::TopK { .. } => 1..usize::MAX,
            Op::Reduce(_) | Op::Cumulate(_) | Op::Dft { .. } => 1..usize::MAX,
            _ => 0..0,
        })
    }
}

/// What one variant was compiled for: the shape of each input, and the elements of its settings.
pub struct VariantKey(Vec<(Vec<usize>, Option<Tensor>)>);

/// Its values are numbered: first the inputs, and then the results of each node.
pub struct Template {
    inputs: Vec<TemplateInput>,
    nodes: Vec<TemplateNode>,
    outputs: Vec<usize>,
    by_ranks: bool,
    settings: Settings,
    optimize: bool,
    largest_tensor: usize,
    shared: Mutex<SharedVariants>,
}

struct TemplateInput {
    name: String,
    ty: Type,
    /// Whether a variant is compiled for its elements.
    is_setting: bool,
}

struct TemplateNode {
    op: Op,
    label: String,
    operands: Vec<usize>,
}

#[derive(Clone, Default)]
struct SharedVariants {
    /// The ranks of each variant. Its graph keeps alive the constants that key `weights`.
    variants: Vec<(Vec<usize>, Arc<CpuProgram>, Arc<Graph>)>,
    weights: ConstantCache<usize>,
}

impl Compiler<'_> {
    /// Makes a template of `nodes` that gives `outputs`. Returns it with the values that it takes.
    pub(super) fn template(
        &mut self,
        nodes: &[NodeId],
        outputs: &[ValueId],
        specializing: Specializing,
    ) -> Result<(Template, Vec<ValueId>)> {
        let graph = self.graph;
        let by_ranks = matches!(specializing, Specializing::Ranks);

        // Number what the nodes read from outside, but for constants.
        let mut numbers = HashMap::new();
        let mut inputs = Vec::new();
        let mut taken = Vec::new();
        for &node in nodes {
            for (position, &operand) in graph.operands(node).iter().enumerate() {
                let producer = graph.producer(operand);
                let is_inside = producer.is_some_and(|node| nodes.binary_search(&node).is_ok());
                let is_constant = self.stages.is_constant(graph, operand);
                if is_inside || is_constant || numbers.contains_key(&operand) {
                    continue;
                }
                let name = graph.value_name(operand).unwrap_or("operand");
                numbers.insert(operand, inputs.len());
                inputs.push(TemplateInput {
                    name: format!("{name}#{}", inputs.len()),
                    ty: with_own_symbols(graph.fact(operand).ty()),
                    is_setting: matches!(&specializing,
                        Specializing::Sizes(settings) if settings.contains(&position)),
                });
                taken.push(operand);
            }
        }

        // List the nodes, each after the constants that it is the first to read.
        let mut listed = Vec::new();
        for &node in nodes {
            for &operand in graph.operands(node) {
                if !numbers.contains_key(&operand) {
                    let tensor = self.constants.tensor(graph, operand)?;
                    // A variant makes a packed copy of it.
                    self.constants.bytes_outside_store +=
                        self.constants.get(graph, operand)?.byte_length();
                    numbers.insert(operand, numbers.len());
                    listed.push(TemplateNode {
                        op: Op::Constant(tensor.into()),
                        label: String::new(),
                        operands: Vec::new(),
                    });
                }
            }
            listed.push(TemplateNode {
                op: graph.op(node).clone(),
                label: graph.label(node).unwrap_or_default().to_owned(),
                operands: graph.operands(node).iter().map(|x| numbers[x]).collect(),
            });
            for &result in graph.results(node) {
                numbers.insert(result, numbers.len());
            }
        }

        let sensitivities = outputs.iter().map(|&output| self.sensitivity(output));
        let template = Template {
            inputs,
            nodes: listed,
            outputs: outputs.iter().map(|output| numbers[output]).collect(),
            by_ranks,
            settings: Settings {
                outputs: sensitivities.max().unwrap_or(Sensitivity::None),
                // A variant by sizes knows all that there is to know, so it defers nothing itself.
                deferrals_left: if by_ranks {
                    self.settings.deferrals_left - 1
                } else {
                    0
                },
                ..self.settings
            },
            optimize: self.options.optimize(),
            largest_tensor: self.options.largest_tensor(),
            shared: Mutex::default(),
        };
        Ok((template, taken))
    }
}

/// The type with one symbol for each distinct size that is not fixed, as a graph's input needs.
fn with_own_symbols(ty: &Type) -> Type {
    ty.clone().map_dims(|_, size| match size.fixed() {
        Some(_) => size.clone(),
        None => Dim::symbol(&size.to_string()),
    })
}

impl Template {
    /// Whether the variant with this key can run these operands.
    pub fn fits(&self, key: &VariantKey, operands: &[Value]) -> bool {
        key.0
            .iter()
            .zip(operands)
            .all(|((shape, setting), operand)| {
                let Value::Tensor(tensor) = operand else {
                    return false;
                };
                match setting {
                    _ if self.by_ranks => shape.len() == tensor.shape().len(),
                    Some(setting) => setting == tensor,
                    None => shape == tensor.shape(),
                }
            })
    }

    /// Finds or compiles the variant for these operands.
    pub fn variant(
        &self,
        operands: &[Value],
        parallel: &dyn Parallel,
    ) -> Result<(VariantKey, Arc<CpuProgram>)> {
        let key = self.key(operands)?;
        let options = CompileOptions::default()
            .with_optimize(self.optimize)
            .with_largest_tensor(self.largest_tensor)
            .with_parallel(parallel);
        if !self.by_ranks {
            let (program, _) = compile_graph(self.graph(&key)?, self.settings, &options, None)?;
            return Ok((key, Arc::new(program)));
        }

        // Compiling gives way to other requests, which may want this lock. So it works on a copy.
        let ranks: Vec<usize> = key.0.iter().map(|(shape, _)| shape.len()).collect();
        let mut shared = self.lock().clone();
        if let Some((_, program, _)) = shared.variants.iter().find(|known| known.0 == ranks) {
            return Ok((key, program.clone()));
        }
        if shared.variants.len() == MAX_VARIANTS {
            shared = SharedVariants::default();
        }
        let mut graph = self.graph(&key)?;
        if self.optimize {
            graph = tindra_ir::rewrite(graph, &|_, _| None);
        }
        let (program, weights) =
            compile_graph(graph.clone(), self.settings, &options, Some(shared.weights))?;
        shared.weights = weights;

        // If another request was quicker, its variant is the one that all share.
        let mut current = self.lock();
        if let Some((_, program, _)) = current.variants.iter().find(|known| known.0 == ranks) {
            return Ok((key, program.clone()));
        }
        let program = Arc::new(program);
        shared
            .variants
            .push((ranks, program.clone(), Arc::new(graph)));
        *current = shared;
        Ok((key, program))
    }

    fn lock(&self) -> MutexGuard<'_, SharedVariants> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn key(&self, operands: &[Value]) -> Result<VariantKey> {
        let mut key = Vec::new();
        for (input, operand) in self.inputs.iter().zip(operands) {
            let tensor = operand.tensor()?;
            let shape = tensor.shape();
            // A clone would keep the operand shared, so that its owner could not write it.
            let copy = || Tensor::from_bytes(tensor.dtype(), shape, tensor.bytes());
            let is_setting = input.is_setting && tensor.len() <= LONGEST_SETTING;
            key.push((shape.to_vec(), is_setting.then(copy).transpose()?));
        }
        Ok(VariantKey(key))
    }

    /// The graph of one variant.
    fn graph(&self, key: &VariantKey) -> Result<Graph> {
        let mut builder = Builder::new();
        let mut values = Vec::new();
        for (input, (shape, setting)) in self.inputs.iter().zip(&key.0) {
            let dtype = input.ty.dtype();
            let ty = match input.ty.shape() {
                Some(known) if self.by_ranks => TensorType::new(dtype, known),
                None if self.by_ranks => TensorType::new(dtype, vec![Dim::UNKNOWN; shape.len()]),
                _ => TensorType::new(dtype, shape.iter().copied()),
            };
            let value = builder.input(&input.name, ty)?;
            values.push(match setting {
                Some(setting) => builder.constant(setting.clone())?,
                None => value,
            });
        }
        for TemplateNode {
            op,
            label,
            operands,
        } in &self.nodes
        {
            let operands: Vec<ValueId> = operands.iter().map(|&number| values[number]).collect();
            let node = builder
                .node(op.clone(), &operands)
                .map_err(|error| error.at(format_args!("{} {label:?}", op.name())))?;
            builder.name_node(node, label);
            values.extend(builder.graph().results(node));
        }
        for (index, &number) in self.outputs.iter().enumerate() {
            builder.output(&index.to_string(), values[number])?;
        }
        Ok(builder.finish()?)
    }
}
