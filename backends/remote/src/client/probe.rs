//! Asks a worker about one node, by sending it a graph of that node alone. Equal graphs are asked
//! about once.

use std::collections::{BTreeSet, HashMap};

use tindra_backend::{CompileOptions, Error};
use tindra_ir::{Bindings, Builder, DType, Dim, Graph, NodeId, Op, TensorType};

use super::backend::{ExportedModel, check_sendable};
use super::link::Link;
use crate::sync::{Mutex, lock};
use crate::wire::proto::Examine;

/// A node's cost factors, or why it is refused.
type Verdict = Result<(f64, f64), String>;

/// Where a node cannot be judged alone, or the worker is lost, loading will tell.
const UNDECIDED: Verdict = Ok((1.0, 1.0));
const MOST_REMEMBERED: usize = 4096;
const LARGEST_REMEMBERED: usize = 16 << 10;

/// The worker's verdicts so far, by the protobuf of the graph that it was asked about.
#[derive(Default)]
pub struct Probes(Mutex<HashMap<Vec<u8>, Verdict>>);

impl Probes {
    pub fn ask(&self, link: &Link, graph: &Graph, node: NodeId) -> Verdict {
        if matches!(graph.op(node), Op::Constant(_)) {
            return UNDECIDED;
        }
        check_sendable(graph.op(node))?;
        let Ok(alone) = isolate(graph, node) else {
            return UNDECIDED;
        };
        // Without what is known of its operands, a node may be harder to write than it is in its
        // graph.
        let Ok(model) =
            ExportedModel::export(&alone, &CompileOptions::default().with_optimize(false))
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
        if key.len() <= LARGEST_REMEMBERED {
            known.insert(key.to_vec(), verdict.clone());
        }
        verdict
    }
}

/// The node without names, with its constants and sizes, and with an input for each other operand.
fn isolate(graph: &Graph, node: NodeId) -> tindra_ir::Result<Graph> {
    let mut builder = Builder::new();
    let mut symbols = BTreeSet::new();
    let mut note_symbols = |dims: &[Dim]| {
        for dim in dims {
            dim.visit_symbols(&mut |symbol| _ = symbols.insert(symbol.clone()));
        }
    };
    if let Op::Dims(dims) = graph.op(node) {
        note_symbols(dims.elements());
    }

    // Copy the operands.
    let mut copies = HashMap::new();
    for &operand in graph.operands(node) {
        if copies.contains_key(&operand) {
            continue;
        }
        let copy = match graph.definition(operand) {
            Some((op @ Op::Constant(_), _)) => builder.add(op.clone(), &[])?,
            Some((op @ Op::Dims(dims), _)) => {
                note_symbols(dims.elements());
                builder.add(op.clone(), &[])?
            }
            _ => {
                let fact = graph.fact(operand);
                note_symbols(fact.shape().unwrap_or_default());
                builder.input(&format!("x{}", copies.len()), fact.ty().clone())?
            }
        };
        copies.insert(operand, copy);
    }

    // ONNX can get a symbolic size only from an input's shape, so each symbol gets an input.
    let names = symbols.iter().filter_map(|symbol| symbol.name());
    for (index, name) in names.enumerate() {
        let ty = TensorType::new(DType::F32, [Dim::symbol(name)]);
        builder.input(&format!("size{index}"), ty)?;
    }

    // Copy the node, and make its results the outputs.
    let operands: Vec<_> = graph
        .operands(node)
        .iter()
        .map(|operand| copies[operand])
        .collect();
    let copy = builder.node(graph.op(node).clone(), &operands)?;
    let results = builder.graph().results(copy).to_vec();
    for (index, result) in results.into_iter().enumerate() {
        builder.output(&format!("y{index}"), result)?;
    }
    builder.finish()
}
