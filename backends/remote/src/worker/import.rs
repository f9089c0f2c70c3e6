//! From a client's model to a graph that its device can compile, with each step charged first.

use tindra_backend::{CompileOptions, Error};
use tindra_ir::{Bindings, Graph, NodeId, Op, Symbol, Value};
use tindra_onnx::{ImportOptions, ModelLimits};
use tindra_pool::memory::Charge;

use super::call::Call;
use super::loading_memory::folding_bytes;
use super::session::Session;
use super::upload::Upload;
use crate::sync::lock;
use crate::wire::proto::{self, Failure, failure::Code};
use crate::wire::size;

/// What a node takes while its graph is imported, rewritten and compiled.
const LOADING_NODE_BYTES: usize = 4096;
/// The importer's own limit.
const MOST_NODES: usize = 1_000_000;

/// A graph that is ready to be compiled or measured.
pub struct PreparedGraph<'a> {
    pub graph: Graph,
    pub options: CompileOptions<'a>,
    /// For the decoded protobuf and the graph's nodes.
    pub structure: [Charge; 3],
    /// For the constants that rewriting has made.
    pub folded: Option<Charge>,
}

/// Imports and rewrites a model, and checks that the backend supports all of it. `fixes_sizes` says
/// whether a backend that wants fixed shapes gets them.
pub fn prepare<'a>(
    call: &'a Call,
    model: &proto::Model,
    upload: &Upload,
    largest_constant: usize,
    fixes_sizes: bool,
) -> Result<PreparedGraph<'a>, Failure> {
    let session = &call.session;
    let device = &session.device;
    let decoded = session.charge_bookkeeping(upload.decoding_bytes)?;
    let (mut graph, [nodes, more_nodes]) = import(session, upload, largest_constant)?;

    // Rewrite. Folding only saves time later, so it is left out if there is no room for it.
    let sizes = given_sizes(model)?;
    if device.backend.wants_fixed_shapes() && fixes_sizes {
        graph = graph.with_sizes(&sizes)?;
    }
    let mut folded = None;
    if !model.as_written {
        folded = session.charge_bookkeeping(folding_bytes(&graph)).ok();
        graph = match folded {
            Some(_) => (session.worker.rewrite)(graph),
            None => without_folding(graph),
        };
    }

    for node in computed_nodes(&graph) {
        let refused = |reason| Error::Unsupported(reason).at(graph.describe(node));
        device.backend.supports(&graph, node).map_err(refused)?;
    }
    let wanted_largest = model.largest_tensor.map_or(usize::MAX, size);
    let options = CompileOptions::default()
        .with_optimize(!model.as_written)
        .with_largest_tensor(wanted_largest.min(largest_constant))
        .with_sizes(sizes)
        .with_parallel(call);
    Ok(PreparedGraph {
        graph,
        options,
        structure: [decoded, nodes, more_nodes],
        folded,
    })
}

pub fn without_folding(graph: Graph) -> Graph {
    tindra_ir::rewrite(graph, &|_: &Op, _: &[Value]| None)
}

/// Gives the graph, and the charges for its nodes. Their number is known only afterwards, so the
/// importer is limited to as many as there is room for, and imports take turns.
fn import(
    session: &Session,
    upload: &Upload,
    largest_constant: usize,
) -> Result<(Graph, [Charge; 2]), Failure> {
    let _turn = lock(&session.worker.importing);
    let allowance = &session.worker.bookkeeping;
    let room = allowance
        .free()
        .saturating_add(session.device.budget.free());
    let most_nodes = (room / LOADING_NODE_BYTES).min(MOST_NODES);
    let limits = ModelLimits::default()
        .with_nodes(most_nodes)
        .with_largest_constant(largest_constant);
    let imported = upload
        .decode(&limits)
        .and_then(|file| Ok(file.import(&ImportOptions::new())?));
    let graph = imported.map_err(|failure| {
        if failure.code() != Code::TooLarge || most_nodes == MOST_NODES {
            return failure;
        }
        let message = format!(
            "{}; the worker has memory for {most_nodes} nodes",
            failure.message
        );
        Failure::new(Code::TooLarge, message)
    })?;
    // What the allowance has no room for goes to the device. Later records need some of it too.
    let bytes = count_nodes(&graph) * LOADING_NODE_BYTES;
    let allowed = bytes.min(allowance.free() / 8 * 7);
    let charges = [
        session.charge_bookkeeping(allowed)?,
        session.charge_bookkeeping(bytes - allowed)?,
    ];
    Ok((graph, charges))
}

fn given_sizes(model: &proto::Model) -> Result<Bindings, Failure> {
    let mut named: Vec<_> = model
        .sizes
        .iter()
        .map(|(name, &number)| (Symbol::named(name), size(number)))
        .collect();
    // They arrive in a hash map, whose order must not decide which error is reported.
    named.sort_unstable();
    let mut sizes = Bindings::new();
    for (symbol, size) in &named {
        sizes.set(symbol, *size)?;
    }
    Ok(sizes)
}

pub fn computed_nodes(graph: &Graph) -> impl Iterator<Item = NodeId> {
    graph
        .nodes()
        .filter(|&node| !matches!(graph.op(node), Op::Constant(_)))
}

/// With those of nested graphs.
pub fn count_nodes(graph: &Graph) -> usize {
    let mut count = 0;
    for node in graph.nodes() {
        count += 1;
        for body in graph.op(node).bodies() {
            count += count_nodes(body);
        }
    }
    count
}
