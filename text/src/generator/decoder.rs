//! A decoder's graph, made ready for generating, and the inputs of its steps.

use std::collections::HashMap;

use tindra::ir::{Builder, CacheOptions, Caches, DType, Dim, Graph, Op, Port, TensorType, ValueId};
use tindra::onnx::ModelFile;
use tindra::{Context, Model, ModelBuilder, Tensor};

use super::bounds::Bounds;
use crate::{Error, Result};

const IDS: &str = "input_ids";
pub(super) const MASK: &str = "attention_mask";
const POSITIONS: &str = "position_ids";
const LOGITS: &str = "logits";
/// These inputs are always 1: there is a past, and one position's logits are wanted.
const ALWAYS_ONE: [&str; 3] = ["use_cache_branch", "num_logits_to_keep", "logits_to_keep"];

/// Which streams can share a step without affecting each other.
#[derive(Clone, Copy)]
pub(super) enum Sharing {
    None,
    EqualLengths,
    Any,
}

pub(super) struct Decoder {
    pub(super) model: Model,
    pub(super) caches: Caches,
    pub(super) sharing: Sharing,
    pub(super) bounds: Bounds,
    /// Whether a prompt gives the same logits when it is read in several steps.
    pub(super) can_split_prompts: bool,
    pub(super) vocabulary_size: Option<usize>,
}

impl Decoder {
    /// The graph of a decoder, with the last position's logits as its only output but the caches.
    pub(super) fn import(file: &ModelFile, loader: &ModelBuilder) -> Result<Graph> {
        let options = loader.import_settings().0.clone().with_caches(true);
        let graph = file.import(&options).map_err(tindra::Error::from)?;
        check_ports(&graph)?;
        Ok(for_generating(&graph)?)
    }

    pub(super) fn compile(
        mut graph: Graph,
        loader: ModelBuilder,
        has_f16_cache: bool,
        context_length: usize,
    ) -> Result<Self> {
        let (_, optimizes) = loader.import_settings();
        if optimizes {
            graph = tindra::optimize(graph);
        }
        let mut options = CacheOptions::new(IDS);
        for (output, input) in links(&graph) {
            options = options.with_link(output, input);
        }
        if has_f16_cache {
            options = options.with_dtype(DType::F16);
        }
        let (cached, caches) = graph.with_caches(&options)?;

        // A branch may depend on the length, and dynamic quantization has one scale for all tokens.
        let joins_tokens = |node| matches!(graph.op(node), Op::If { .. } | Op::DynamicQuantize);
        let can_split_prompts = !graph.nodes().any(joins_tokens);
        let batch = input(&graph, IDS).and_then(|ids| graph.fact(ids).shape()?[0].size());
        let can_be_padded = input(&graph, MASK).is_some() && input(&graph, POSITIONS).is_some();
        let needs_lengths = uses_mask(&graph) || input(&cached, Caches::PAST).is_some();
        let sharing = if !can_split_prompts || batch.is_some() {
            Sharing::None
        } else if caches.can_mix_lengths() && (can_be_padded || !needs_lengths) {
            Sharing::Any
        } else {
            Sharing::EqualLengths
        };
        let logits = graph.fact(graph.outputs()[0]).shape();
        let vocabulary_size = logits.and_then(|shape| shape.last()?.size());
        drop(graph);
        let (bounds, loader) = Bounds::agree(&cached, loader, context_length);
        Ok(Self {
            bounds,
            model: loader.load_graph(cached)?,
            caches,
            sharing,
            can_split_prompts,
            vocabulary_size,
        })
    }

    /// The inputs that continue streams of these lengths by these rows of tokens, which are equally
    /// long. Shorter streams are as if padded at their start.
    pub(super) fn inputs(&self, rows: &[Vec<u32>], lengths: &[usize]) -> Result<Context> {
        let (batch, steps) = (rows.len(), rows[0].len());
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let mut context = Context::new();
        for port in self.model.inputs() {
            let tensor = match port.name() {
                IDS => {
                    let ids = rows.iter().flatten().map(|&id| i64::from(id));
                    Tensor::from_vec(&[batch, steps], ids.collect())?
                }
                MASK => {
                    let row = |&length: &usize| {
                        (0..longest + steps).map(move |at| i64::from(at + length >= longest))
                    };
                    Tensor::from_vec(
                        &[batch, longest + steps],
                        lengths.iter().flat_map(row).collect(),
                    )?
                }
                POSITIONS => {
                    let row = |&length: &usize| length as i64..(length + steps) as i64;
                    let positions: Vec<i64> = lengths.iter().flat_map(row).collect();
                    // A model for images too has a position along each of their axes and in time.
                    // Text has the same in all.
                    match port.ty().shape() {
                        Some([axes, _, _]) => {
                            let axes = axes.size().unwrap_or(3);
                            Tensor::from_vec(&[axes, batch, steps], positions.repeat(axes))?
                        }
                        _ => Tensor::from_vec(&[batch, steps], positions)?,
                    }
                }
                _ => continue,
            };
            context.set_input(port.name(), tensor);
        }
        Ok(context)
    }

    /// The logits of each row of a step that has run.
    pub(super) fn logits(context: &Context, batch: usize) -> Result<impl Iterator<Item = &[f32]>> {
        let logits = context.output(LOGITS)?.tensor()?;
        match *logits.shape() {
            [rows, size] if rows == batch && size > 0 => Ok(logits.as_slice()?.chunks(size)),
            ref shape => Err(Error::Unsuitable(format!(
                "gave logits of the shape {shape:?}"
            ))),
        }
    }
}

fn input(graph: &Graph, name: &str) -> Option<ValueId> {
    let position = graph
        .signature()
        .inputs()
        .iter()
        .position(|port| port.name() == name)?;
    Some(graph.inputs()[position])
}

/// Each output that feeds an input, by the names that exporters give them.
fn links(graph: &Graph) -> Vec<(&str, &str)> {
    let signature = graph.signature();
    let outputs: Vec<&str> = signature.outputs().iter().map(Port::name).collect();
    let output_for = |input: &str| {
        ["past_key_values", "past"].into_iter().find_map(|prefix| {
            let name = format!("present{}", input.strip_prefix(prefix)?);
            outputs.iter().copied().find(|output| *output == name)
        })
    };
    let inputs = signature.inputs().iter().map(Port::name);
    inputs
        .filter_map(|input| Some((output_for(input)?, input)))
        .collect()
}

fn check_ports(graph: &Graph) -> Result<()> {
    let signature = graph.signature();
    let links = links(graph);
    let is_known = |name: &&str| {
        [IDS, MASK, POSITIONS, Caches::PLAN].contains(name)
            || ALWAYS_ONE.contains(name)
            || links.iter().any(|(_, input)| input == name)
    };
    let unknown = signature
        .inputs()
        .iter()
        .map(Port::name)
        .find(|name| !is_known(name));
    let problem = if !signature.outputs().iter().any(|port| port.name() == LOGITS) {
        format!("does not generate text: it has no output {LOGITS:?}")
    } else if let Some(name) = unknown {
        format!("has the input {name:?}; only a decoder of text alone can generate")
    } else if input(graph, IDS).and_then(|ids| graph.fact(ids).rank()) != Some(2) {
        format!("does not generate text: it has no input {IDS:?} of the shape [batch, tokens]")
    } else if links.is_empty() {
        "has no inputs for its past; export it for the task text-generation-with-past".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::Unsuitable(problem))
}

/// Whether anything depends on the mask's elements or on its length.
fn uses_mask(graph: &Graph) -> bool {
    let Some(mask) = input(graph, MASK) else {
        return false;
    };
    let length = graph
        .fact(mask)
        .shape()
        .and_then(|shape| shape.last()?.as_symbol());
    let has_length =
        |size: &Dim| size.substitute(&|symbol| (Some(symbol) == length).then(|| 0.into())) != *size;
    let reads_length =
        |node| matches!(graph.op(node), Op::Dims(dims) if dims.elements().iter().any(has_length));
    !graph.readers(mask).is_empty() || graph.nodes().any(reads_length)
}

/// A copy that takes `i64`, and gives first the `f32` logits of the last position, then the caches.
/// Rewriting it then leaves out the other positions' work, as far back as it can.
fn for_generating(graph: &Graph) -> tindra::ir::Result<Graph> {
    let mut builder = Builder::new();
    let mut copies = HashMap::new();
    for (port, &value) in graph.signature().inputs().iter().zip(graph.inputs()) {
        let (name, dtype) = (port.name(), port.ty().dtype());
        let copy = match port.ty().shape() {
            shape if ALWAYS_ONE.contains(&name) => {
                let one = builder.scalar(dtype, 1.0)?;
                builder.reshape(one, &vec![Dim::from(1); shape.map_or(0, <[Dim]>::len)])?
            }
            Some(shape) if [IDS, MASK, POSITIONS].contains(&name) => {
                let wide = builder.input(name, TensorType::new(DType::I64, shape.to_vec()))?;
                builder.cast(wide, dtype)?
            }
            _ => builder.input(name, port.ty().clone())?,
        };
        copies.insert(value, copy);
    }
    builder.inherit_assumptions(graph);
    for node in graph.nodes() {
        let operands: Vec<ValueId> = graph.operands(node).iter().map(|x| copies[x]).collect();
        let copy = builder.copy_node(graph, node, &operands)?;
        let results = builder.graph().results(copy).iter().copied();
        copies.extend(graph.results(node).iter().copied().zip(results));
    }

    let outputs: HashMap<&str, ValueId> = graph
        .named_outputs()
        .map(|(port, value)| (port.name(), copies[&value]))
        .collect();
    let mut logits = outputs[LOGITS];
    if builder.fact(logits).rank() != Some(2) {
        let last = builder.scalar(DType::I64, -1.0)?;
        logits = builder.add(Op::Gather { axis: 1 }, &[logits, last])?;
    }
    let logits = builder.cast(logits, DType::F32)?;
    builder.output(LOGITS, logits)?;
    for (output, _) in links(graph) {
        builder.output(output, outputs[output])?;
    }
    builder.finish()
}
