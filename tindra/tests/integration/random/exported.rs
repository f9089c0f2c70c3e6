//! Random graphs, written as ONNX and read back.

use std::sync::Arc;

use tindra::Interpreter;
use tindra::backend::{Backend, CompileOptions, Program};
use tindra::ir::{Graph, NodeId};
use tindra::onnx::{ExportOptions, ImportOptions, ModelFile, ModelLimits, export};

use super::{explore, grower, recipe};

fn round_trip(graph: &Graph) -> Graph {
    let export = export(graph, &ExportOptions::new()).unwrap();
    let file = ModelFile::from_bytes(export.protobuf(), &ModelLimits::default()).unwrap();
    let back = file
        .with_weights(export.into_weights())
        .import(&ImportOptions::new())
        .unwrap();
    assert_eq!(back.signature(), graph.signature());
    back
}

/// The interpreter, on what comes back from a model.
struct Reimporting;

impl Backend for Reimporting {
    fn name(&self) -> &str {
        "reimporting"
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        Interpreter::new().supports(graph, node)
    }

    fn compile(
        &self,
        graph: Graph,
        options: &CompileOptions<'_>,
    ) -> tindra::backend::Result<Arc<dyn Program>> {
        Interpreter::new().compile(round_trip(&graph), options)
    }
}

#[test]
fn exported_graphs_compute_what_their_originals_do() {
    explore(150, &Reimporting);
}

#[test]
fn what_was_fused_fuses_again() {
    for seed in 0..400 {
        let before = tindra::optimize(grower::grow(&recipe(seed)));
        let after = tindra::optimize(round_trip(&before));
        for operator in [
            "Attention",
            "LayerNorm",
            "RmsNorm",
            "Gelu",
            "GeluTanh",
            "Silu",
            "HardSwish",
        ] {
            let count = |graph: &Graph| {
                graph
                    .nodes()
                    .filter(|&node| graph.op(node).name() == operator)
                    .count()
            };
            assert!(
                count(&after) >= count(&before),
                "seed {seed} loses {operator}:\n{before}\n{after}"
            );
        }
    }
}
