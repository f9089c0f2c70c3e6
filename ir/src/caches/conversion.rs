//! Copies a graph with caches in place of its linked inputs and outputs.

use std::collections::{HashMap, HashSet};

use super::concatenated::{Concatenated, recognise};
use super::{Cache, CacheOptions, Caches};
use crate::error::{Result, ensure, invalid};
use crate::op::{Attention, CacheOp, CachedAttention, Dims};
use crate::{Builder, DType, Dim, Graph, NodeId, Op, Port, Symbol, TensorType, Type, ValueId};

/// Turns `[batch, heads, positions, depth]` into `[batch, positions, heads, depth]`, and back.
const SWAP_HEADS: [usize; 4] = [0, 2, 1, 3];

struct Link<'a> {
    output: &'a str,
    input: &'a str,
    past: ValueId,
    form: Form,
}

enum Form {
    /// The importer has made it a cache of this node already.
    Imported(NodeId),
    Concatenated(Concatenated),
    /// It is read and written whole.
    Whole,
}

struct Conversion<'a> {
    graph: &'a Graph,
    links: Vec<Link<'a>>,
    /// What stands for the symbols that only the linked inputs had.
    renamed: HashMap<Symbol, Dim>,
    builder: Builder,
    copies: HashMap<ValueId, ValueId>,
    /// By link: first the input, and then the cache as the run leaves it.
    caches: Vec<ValueId>,
}

pub fn convert(graph: &Graph, options: &CacheOptions) -> Result<(Graph, Caches)> {
    let links = find_links(graph, options)?;
    let steps = input_named(graph, &options.steps_input)?;
    let Some([batch, _steps, ..]) = graph.fact(steps).shape() else {
        let name = &options.steps_input;
        return Err(invalid!("input {name:?} must be [batch, steps, ...]"));
    };
    let mut conversion = Conversion {
        graph,
        renamed: rename_symbols(graph, &links, batch)?,
        links,
        builder: Builder::new(),
        copies: HashMap::new(),
        caches: Vec::new(),
    };
    let plan = conversion.add_inputs(options.dtype)?;
    let described = (0..conversion.links.len()).map(|link| conversion.describe(link));
    let caches = Caches {
        steps_input: options.steps_input.clone(),
        caches: described.collect::<Result<_>>()?,
    };
    conversion.add_nodes(plan)?;
    conversion.add_outputs(plan)?;
    Ok((conversion.builder.finish()?, caches))
}

fn input_named(graph: &Graph, name: &str) -> Result<ValueId> {
    let mut ports = graph.signature().inputs().iter();
    let position = ports.position(|port| port.name() == name);
    let position = position.ok_or_else(|| invalid!("the model has no input {name:?}"))?;
    Ok(graph.inputs()[position])
}

fn find_links<'a>(graph: &Graph, options: &'a CacheOptions) -> Result<Vec<Link<'a>>> {
    let mut links = Vec::new();
    let mut names = HashSet::new();
    for (output, input) in &options.links {
        let is_new = names.insert((true, output)) && names.insert((false, input));
        ensure!(is_new, "{output:?} or {input:?} is linked twice");
        let past = input_named(graph, input)?;
        let found = graph
            .named_outputs()
            .find(|(port, _)| port.name() == output);
        let (_, present) = found.ok_or_else(|| invalid!("the model has no output {output:?}"))?;
        ensure!(
            graph.fact(past).dtype() == graph.fact(present).dtype(),
            "output {output:?} and input {input:?} have different types"
        );
        let is_attend = |node: &NodeId| matches!(graph.op(*node), Op::Cache(CacheOp::Attend(_)));
        let form = match graph.sole_reader(past).filter(is_attend) {
            Some(node) => Form::Imported(node),
            None => recognise(graph, past, present).map_or(Form::Whole, Form::Concatenated),
        };
        links.push(Link {
            output,
            input,
            past,
            form,
        });
    }

    // An attention is converted only if both its keys and its values are.
    let mut counts = HashMap::<NodeId, usize>::new();
    for found in links.iter().filter_map(Link::concatenated) {
        *counts.entry(found.attention).or_default() += 1;
    }
    for link in &mut links {
        if link
            .concatenated()
            .is_some_and(|found| counts[&found.attention] != 2)
        {
            link.form = Form::Whole;
        }
    }
    Ok(links)
}

impl Link<'_> {
    fn concatenated(&self) -> Option<&Concatenated> {
        match &self.form {
            Form::Concatenated(found) => Some(found),
            _ => None,
        }
    }
}

/// Of a linked input's symbols, that of the first axis is the batch, and one other the length.
fn rename_symbols(graph: &Graph, links: &[Link<'_>], batch: &Dim) -> Result<HashMap<Symbol, Dim>> {
    let mut renamed = HashMap::new();
    for link in links
        .iter()
        .filter(|link| !matches!(link.form, Form::Imported(_)))
    {
        let fact = graph.fact(link.past);
        let unsuitable = || {
            invalid!(
                "input {:?} is {}, but a cache must have the batch first, and at most one other \
                 axis whose size varies",
                link.input,
                fact.ty()
            )
        };
        let (first, others) = fact
            .shape()
            .and_then(<[Dim]>::split_first)
            .ok_or_else(unsuitable)?;
        if first != batch {
            renamed.insert(
                first.as_symbol().ok_or_else(unsuitable)?.clone(),
                batch.clone(),
            );
        }
        let varying: Vec<&Dim> = others
            .iter()
            .filter(|size| size.fixed().is_none())
            .collect();
        match varying[..] {
            [] => {}
            [length] if length != batch => {
                let symbol = length.as_symbol().ok_or_else(unsuitable)?;
                renamed.insert(symbol.clone(), Dim::symbol(Caches::PAST));
            }
            _ => return Err(unsuitable()),
        }
    }
    Ok(renamed)
}

fn rename(renamed: &HashMap<Symbol, Dim>, size: &Dim) -> Dim {
    size.substitute(&|symbol| renamed.get(symbol).cloned())
}

/// Narrow floats are attended to as `f32`, whatever type the cache has.
fn computed_type(dtype: DType) -> DType {
    if dtype == DType::F64 {
        dtype
    } else {
        DType::F32
    }
}

impl Conversion<'_> {
    /// Returns the plan.
    fn add_inputs(&mut self, attended_type: Option<DType>) -> Result<ValueId> {
        let graph = self.graph;
        let mut caches = HashMap::new();
        for (port, &input) in graph.signature().inputs().iter().zip(graph.inputs()) {
            let own = port.ty().dtype();
            let link = self.links.iter().find(|link| link.past == input);
            let ty = match link.map(|link| &link.form) {
                None => port
                    .ty()
                    .clone()
                    .map_dims(|_, size| rename(&self.renamed, size)),
                Some(Form::Whole) => Type::Sequence(own),
                Some(Form::Imported(_)) => Type::Sequence(attended_type.unwrap_or(own)),
                Some(Form::Concatenated(found)) => {
                    Type::Sequence(attended_type.unwrap_or(found.dtype))
                }
            };
            let copy = self.builder.input(port.name(), ty)?;
            self.copies.insert(input, copy);
            caches.insert(input, copy);
        }
        self.caches = self.links.iter().map(|link| caches[&link.past]).collect();
        for name in graph.signature().folded_inputs() {
            self.builder.folded_input(name);
        }

        let past = Dim::symbol(Caches::PAST);
        if self.renamed.values().any(|size| *size == past) {
            self.builder
                .input(Caches::PAST, TensorType::new(DType::F32, [0.into(), past]))?;
        }
        let assumptions = &graph.signature().assumptions;
        self.builder
            .assumptions()
            .inherit(assumptions, |size| rename(&self.renamed, size));
        match input_named(graph, Caches::PLAN) {
            Ok(plan) => Ok(self.copies[&plan]),
            Err(_) => self.builder.input(Caches::PLAN, Caches::plan_type()),
        }
    }

    fn describe(&self, index: usize) -> Result<Cache> {
        let graph = self.graph;
        let link = &self.links[index];
        let sizes = match link.form {
            Form::Imported(node) => {
                // The new rows are three operands before their cache.
                let operands = graph.operands(node);
                let new = operands[if operands[3] == link.past { 1 } else { 2 }];
                graph.fact(new).shape().map(|shape| &shape[1..])
            }
            _ => graph.fact(link.past).shape().map(|shape| &shape[1..]),
        };
        let sizes = sizes.unwrap_or_default();
        let fixed: Vec<usize> = sizes.iter().filter_map(Dim::size).collect();
        let is_attended = !matches!(link.form, Form::Whole);
        ensure!(
            !is_attended || fixed.len() == 2,
            "the cache {:?} needs a fixed number and depth of heads, and any number of positions",
            link.input
        );
        let dtype = self.builder.fact(self.caches[index]).dtype();
        Ok(Cache {
            output: link.output.to_owned(),
            input: link.input.to_owned(),
            is_attended,
            grows: fixed.len() < sizes.len(),
            bytes: dtype.bytes_for(&fixed).unwrap_or(usize::MAX),
        })
    }

    fn add_nodes(&mut self, plan: ValueId) -> Result<()> {
        let graph = self.graph;
        let mut replaced = HashSet::new();
        // The links of each attention's keys and values.
        let mut attended = HashMap::<NodeId, [usize; 2]>::new();
        for (index, link) in self.links.iter().enumerate() {
            match &link.form {
                Form::Imported(_) => {}
                Form::Concatenated(found) => {
                    replaced.extend(found.nodes.iter().copied());
                    attended.entry(found.attention).or_default()[usize::from(!found.is_key)] =
                        index;
                }
                Form::Whole => {
                    let shape = graph.fact(link.past).shape().unwrap_or_default();
                    let shape: Vec<Dim> = shape
                        .iter()
                        .map(|size| rename(&self.renamed, size))
                        .collect();
                    let operands = [self.caches[index], plan, self.builder.dims(&shape)?];
                    let past = self.builder.add(Op::Cache(CacheOp::Read), &operands)?;
                    self.copies.insert(link.past, past);
                }
            }
        }
        for node in graph.nodes().filter(|node| !replaced.contains(node)) {
            let results = match (graph.op(node), attended.get(&node)) {
                (Op::Attention(attention), Some(&links)) => {
                    vec![self.attend(node, attention, links, plan)?]
                }
                (Op::Dims(dims), _) => vec![self.copy_dims(node, dims)?],
                _ => {
                    let operands: Vec<_> = graph
                        .operands(node)
                        .iter()
                        .map(|x| self.copies[x])
                        .collect();
                    let copy = self.builder.copy_node(graph, node, &operands)?;
                    self.builder.graph().results(copy).to_vec()
                }
            };
            self.copies
                .extend(graph.results(node).iter().copied().zip(results));
        }
        Ok(())
    }

    fn copy_dims(&mut self, node: NodeId, dims: &Dims) -> Result<ValueId> {
        let sizes: Vec<Dim> = dims
            .elements()
            .iter()
            .map(|size| rename(&self.renamed, size))
            .collect();
        let is_scalar = self.graph.fact(self.graph.results(node)[0]).rank() == Some(0);
        let dims = if is_scalar {
            Dims::scalar(sizes[0].clone())
        } else {
            Dims::vector(&sizes)
        };
        self.builder.add(Op::Dims(dims), &[])
    }

    /// Replaces an attention over the concatenated keys and values of these links.
    fn attend(
        &mut self,
        node: NodeId,
        attention: &Attention,
        links: [usize; 2],
        plan: ValueId,
    ) -> Result<ValueId> {
        let graph = self.graph;
        let old = graph.operands(node);
        let own_type = graph.fact(old[0]).dtype();
        let dtype = computed_type(own_type);
        let size = |value: ValueId, axis: usize| {
            let size = graph
                .fact(value)
                .shape()
                .map_or(Dim::UNKNOWN, |shape| shape[axis].clone());
            rename(&self.renamed, &size)
        };
        let heads = size(old[0], 1);
        let key_count = size(old[1], 2);
        let builder = &mut self.builder;

        let new = links.map(|link| {
            self.links[link]
                .concatenated()
                .expect("it was recognised")
                .new
        });
        let mut operands = Vec::new();
        for x in [old[0], new[0], new[1]] {
            let swapped = builder.transpose(self.copies[&x], &SWAP_HEADS)?;
            operands.push(builder.cast(swapped, dtype)?);
        }
        operands.extend(links.map(|link| self.caches[link]));
        operands.push(plan);
        let no_sink = builder.scalar(dtype, f64::NEG_INFINITY)?;
        let sinks_shape = builder.dims(&[heads])?;
        operands.push(builder.add(Op::Expand, &[no_sink, sinks_shape])?);
        if let Some(mask) = old.get(3) {
            let shape = builder.dims(&[1.into(), 1.into(), 1.into(), key_count])?;
            let mask = builder.add(Op::Expand, &[self.copies[mask], shape])?;
            operands.push(builder.cast(mask, dtype)?);
        }

        let mut cached = CachedAttention::new(attention.scale);
        cached.nan_to_zero = attention.nan_to_zero;
        let copy = builder.node(Op::Cache(CacheOp::Attend(cached)), &operands)?;
        builder.inherit_node_name(copy, graph, node);
        let results = builder.graph().results(copy).to_vec();
        self.caches[links[0]] = results[1];
        self.caches[links[1]] = results[2];
        let result = builder.cast(results[0], own_type)?;
        builder.transpose(result, &SWAP_HEADS)
    }

    fn add_outputs(&mut self, plan: ValueId) -> Result<()> {
        for (port, value) in self.graph.named_outputs() {
            let copy = self.output(port, value, plan)?;
            self.builder.output(port.name(), copy)?;
        }
        Ok(())
    }

    fn output(&mut self, port: &Port, value: ValueId, plan: ValueId) -> Result<ValueId> {
        let Some(index) = self
            .links
            .iter()
            .position(|link| link.output == port.name())
        else {
            return Ok(self.copies[&value]);
        };
        match self.links[index].form {
            Form::Imported(_) => Ok(self.copies[&value]),
            Form::Concatenated(_) => Ok(self.caches[index]),
            Form::Whole => {
                let operands = [self.caches[index], plan, self.copies[&value]];
                self.builder.add(Op::Cache(CacheOp::Write), &operands)
            }
        }
    }
}
