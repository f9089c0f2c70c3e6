//! Imports a model, rewrites it and saves it as standard ONNX. Then it reads the file back,
//! rewrites that too, and lists the operators whose counts differ.
//!
//! `cargo run -p tindra-onnx --example rewrite -- IN.onnx OUT.onnx [--as-imported]`

use std::collections::BTreeMap;

use tindra_backend::Run;
use tindra_ir::{Bindings, Graph};
use tindra_onnx::{ExportOptions, ImportOptions, ModelFile, ModelLimits};

fn rewritten(graph: Graph) -> Graph {
    let sizes = Bindings::new();
    let run = Run::default();
    tindra_ir::rewrite(graph, &|op, operands| {
        tindra_interpreter::evaluate(op, operands, &sizes, 1 << 30, &run).ok()
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (source, target, as_imported) = match arguments.as_slice() {
        [source, target] => (source, target, false),
        [source, target, flag] if flag == "--as-imported" => (source, target, true),
        _ => return Err("usage: rewrite IN.onnx OUT.onnx [--as-imported]".into()),
    };
    let file = ModelFile::open(source, &ModelLimits::default())?;
    let imported = file.import(&ImportOptions::new())?;
    let before = rewritten(imported.clone());
    let options = ExportOptions::new().with_metadata(file.metadata());
    let exported = if as_imported { &imported } else { &before };
    let bytes = tindra_onnx::export(exported, &options)?.save(target)?;
    println!("wrote {bytes} bytes");

    let after = rewritten(tindra_onnx::load(target)?);
    let mut counts = BTreeMap::<&str, [usize; 2]>::new();
    for (side, graph) in [&before, &after].into_iter().enumerate() {
        for node in graph.nodes() {
            // Constants and sizes compute nothing.
            if !graph.operands(node).is_empty() {
                counts.entry(graph.op(node).name()).or_default()[side] += 1;
            }
        }
    }
    for (operator, [before, after]) in counts {
        if before != after {
            println!("{operator}: {before} before, {after} after");
        }
    }
    Ok(())
}
