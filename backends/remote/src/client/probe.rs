//! Asks a worker about one node, by sending it a graph of that node alone. Equal graphs are asked
//! about once.

use std::collections::{BTreeSet, HashMap};

use tindra_backend::{CompileOptions, Error};
use tindra_ir::{Bindings, Builder, DType, Dim, Graph, NodeId, Op, TensorType};

use super::backend::{Model, check_travels};
use super::link::Link;
use crate::sync::{Mutex, lock};
use crate::wire::proto::Examine;

/// A node's cost factors, or why it is refused.
type Verdict = Result<(f64, f64), String>;

/// Where a node cannot be judged alone, or the worker is lost, loading will tell.
const UNDECIDED: Verdict = Ok((1.0, 1.0));
const MOST_REMEMBERED: usize = 4096;
const LARGEST_REMEMBERED: usize = 16 << 10;

#[derive(Default)]
pub struct Probes(Mutex<HashMap<Vec<u8>, Verdict>>);

impl Probes {
    pub fn ask(&self, link: &Link, graph: &Graph, node: NodeId) -> Verdict {
        if matches!(graph.op(node), Op::Constant(_)) {
            return UNDECIDED;
        }
        check_travels(graph.op(node))?;
        let Ok(alone) = isolate(graph, node) else {
            return UNDECIDED;
        };
        // Without what is known of its operands, a node may be harder to write than it is in its
        // graph.
        let Ok(model) = Model::export(&alone, &CompileOptions::default().with_optimize(false))
        else {
            return UNDECIDED;
        };
        let key = model.onnx.bytes();
        if let Some(verdict) = lock(&self.0).get(key) {
            return verdict.clone();
        }
        let verdict = match model.examine(link, &Bindings::new(), Examine::default()) {
            Ok(examined) => Ok((examined.operations_factor, examined.bytes_factor)),
            Err(Error::Unsupported(reason)) => Err(reason),
            Err(_) => return UNDECIDED,
        };
        let mut known = lock(&self.0);
        if known.len() == MOST_REMEMBERED {
            known.clear();
        }
        known.extend((key.len() <= LARGEST_REMEMBERED).then(|| (key.to_vec(), verdict.clone())));
        verdict
    }
}

/// The node without names, with its constants and sizes, and with an input for each other operand.
fn isolate(graph: &Graph, node: NodeId) -> tindra_ir::Result<Graph> {
    let (mut builder, mut symbols, mut copies) = (Builder::new(), BTreeSet::new(), HashMap::new());
    let mut note = |dims: &[Dim]| {
        dims.iter()
            .for_each(|dim| dim.visit_symbols(&mut |s| _ = symbols.insert(s.clone())))
    };
    if let Op::Dims(dims) = graph.op(node) {
        note(dims.elements());
    }
    for &operand in graph.operands(node) {
        if copies.contains_key(&operand) {
            continue;
        }
        let copy = match graph.definition(operand) {
            Some((op @ Op::Constant(_), _)) => builder.add(op.clone(), &[])?,
            Some((op @ Op::Dims(dims), _)) => {
                note(dims.elements());
                builder.add(op.clone(), &[])?
            }
            _ => {
                note(graph.fact(operand).shape().unwrap_or_default());
                builder.input(
                    &format!("x{}", copies.len()),
                    graph.fact(operand).ty().clone(),
                )?
            }
        };
        copies.insert(operand, copy);
    }
    for (index, name) in symbols
        .iter()
        .filter_map(|symbol| symbol.name())
        .enumerate()
    {
        builder.input(
            &format!("size{index}"),
            TensorType::new(DType::F32, [Dim::symbol(name)]),
        )?;
    }
    let operands: Vec<_> = graph
        .operands(node)
        .iter()
        .map(|operand| copies[operand])
        .collect();
    let copy = builder.node(graph.op(node).clone(), &operands)?;
    for (index, result) in builder
        .graph()
        .results(copy)
        .to_vec()
        .into_iter()
        .enumerate()
    {
        builder.output(&format!("y{index}"), result)?;
    }
    builder.finish()
}
