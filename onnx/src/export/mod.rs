//! From a graph to a model. Each node is *spelled*, that is, written as standard ONNX nodes, in the
//! oldest opset that can express them all.
//!
//! How some operators are spelled depends on the opset, and which opset is needed shows only while
//! spelling them. So the graph is written in the oldest, and again in a newer one for as long as a
//! node asks for that.

mod draft;
mod encode;
mod names;
mod operators;
mod options;
mod save;
mod scope;
mod sizes;
mod support;
mod types;
mod writer;

use std::collections::HashMap;
use std::fmt;

pub use options::ExportOptions;
use prost::Message;
use tindra_ir::{Constant, DType, Graph};
use writer::Writer;

use crate::error::Result;
use crate::operators::NEWEST_OPSET;
use crate::proto::{GraphProto, ML, ModelProto, OperatorSetId, PRIVATE, PRIVATE_VERSION, STANDARD};

/// The last version of `ai.onnx.ml` whose trees may have several weights in a leaf.
const ML_OPSET: i64 = 4;
/// The first with quantization by channel, and with `Softmax` along one axis.
const OLDEST_OPSET: i64 = 13;
/// Constants up to this many bytes stay in the protobuf, where other tools look for shapes and
/// axes.
const LARGEST_INLINE: usize = 1024;

/// A graph as an ONNX model, with its weights apart. It holds handles to them, and reads none until
/// it is written.
#[derive(Clone)]
pub struct Export {
    /// The encoded fields of the model, but for its graph.
    header: Vec<u8>,
    /// The encoded fields of the graph, but for its weights.
    graph: Vec<u8>,
    weights: Vec<Constant>,
    weight_names: Vec<String>,
    largest_file: u64,
}

/// Turns a graph into a standard ONNX model with the same inputs, outputs and results.
///
/// Fused operators may be spelled out, and [`tindra_ir::rewrite`] fuses them again after an import.
/// A custom operator is written as the node it came from.
///
/// # Errors
///
/// [`Error::Unexportable`](crate::Error::Unexportable) for a probe, for graphs nested more than 30
/// deep, and for a port whose name is empty or stands for two values. It also fails if a constant
/// of up to 1 KiB cannot be read.
pub fn export(graph: &Graph, options: &ExportOptions) -> Result<Export> {
    let source_opsets: HashMap<&str, i64> = options
        .metadata
        .opsets()
        .chain([(PRIVATE, PRIVATE_VERSION)])
        .collect();
    let source_opset = source_opsets.get(STANDARD).copied();
    let (mut proto, writer) = in_oldest_opset(graph, options, source_opset)?;
    let opset = writer.opset;

    let mut opset_import = vec![OperatorSetId {
        domain: String::new(),
        version: opset,
    }];
    for domain in writer.domains() {
        let own = (domain == ML && writer.has_classical.get()).then_some(ML_OPSET);
        let version = own
            .or(source_opsets.get(domain.as_str()).copied())
            .unwrap_or(1);
        opset_import.push(OperatorSetId { domain, version });
    }
    // That version of `ai.onnx.ml` came with opset 20.
    let ir_version = support::ir_version(if writer.has_classical.get() {
        opset.max(20)
    } else {
        opset
    });
    // Small constants go in the graph, and the others stay apart as weights.
    let mut weights = Vec::new();
    let mut weight_names = Vec::new();
    for (name, constant) in writer.into_constants() {
        // ONNX cannot keep strings apart.
        if constant.byte_length() <= LARGEST_INLINE || constant.dtype() == DType::String {
            proto
                .initializer
                .push(types::whole_tensor(&name, &constant.load()?));
        } else {
            weights.push(constant);
            weight_names.push(name);
        }
    }
    let header = ModelProto {
        ir_version,
        opset_import,
        ..options.header()
    };
    Ok(Export {
        header: header.encode_to_vec(),
        graph: proto.encode_to_vec(),
        weights,
        weight_names,
        largest_file: options.largest_file,
    })
}

/// Writes the graph in newer and newer opsets, until no node needs a newer one still.
fn in_oldest_opset(
    graph: &Graph,
    options: &ExportOptions,
    source_opset: Option<i64>,
) -> Result<(GraphProto, Writer)> {
    let mut opset = OLDEST_OPSET;
    loop {
        let writer = Writer::new(graph, opset);
        let proto = scope::main_graph(&writer, graph, &options.metadata)?;
        // A user's operator in the standard domain may be missing from opsets before its own.
        if let Some(source_opset) = source_opset
            && writer.has_standard_custom.get()
        {
            writer.need(source_opset.min(NEWEST_OPSET));
        }
        if writer.needed_opset() == opset {
            return Ok((proto, writer));
        }
        opset = writer.needed_opset();
    }
}

impl Export {
    /// The constants of more than 1 KiB, each once. [`Constant::read`] gives one a piece at a time.
    pub fn weights(&self) -> &[Constant] {
        &self.weights
    }

    /// The same, for a caller who drops each once it has been sent.
    pub fn into_weights(self) -> Vec<Constant> {
        self.weights
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Export")
            .field("weights", &self.weight_names)
            .finish_non_exhaustive()
    }
}
