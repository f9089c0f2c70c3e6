//! Graphs are exported and imported again, and must then take, give and compute the same.
//!
//! `TINDRA_EXPORT_DIR=DIR` keeps every model that is written, for `onnx.checker`.

mod catalogue;
mod files;
mod operators;
mod structure;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

use tindra_backend::{Backend, CompileOptions, Run};
use tindra_interpreter::{Interpreter, evaluate};
use tindra_ir::op::{Attributes, Cast, Custom, CustomOperator};
use tindra_ir::{Bindings, Builder, DType, Fact, Graph, Op, Port, Tensor, Value, ValueId};
use tindra_onnx::{ExportOptions, ImportOptions, ModelFile, ModelLimits, export, read_value};

use crate::cases::{files, folders, own_folders};

fn exported(graph: &Graph) -> ModelFile {
    let export = export(graph, &ExportOptions::new()).unwrap();
    if let Some(directory) = std::env::var_os("TINDRA_EXPORT_DIR") {
        let mut hasher = DefaultHasher::new();
        export.protobuf().hash(&mut hasher);
        export
            .save(Path::new(&directory).join(format!("{:016x}.onnx", hasher.finish())))
            .unwrap();
    }
    ModelFile::from_bytes(export.protobuf(), &ModelLimits::default())
        .unwrap()
        .with_weights(export.into_weights())
}

/// The code of a graph's custom operator, which an import must be given again.
struct Lent(Custom);

impl CustomOperator for Lent {
    fn infer(&self, attributes: &Attributes, operands: &[&Fact]) -> tindra_ir::Result<Vec<Fact>> {
        self.0.operator().infer(attributes, operands)
    }

    fn run(&self, attributes: &Attributes, operands: &[Value]) -> tindra_ir::Result<Vec<Value>> {
        self.0.operator().run(attributes, operands)
    }
}

/// The graph that comes back, whose ports are checked. An import may know an output's sizes better.
pub fn round_trip(graph: &Graph) -> Graph {
    let options = graph
        .nodes()
        .fold(ImportOptions::new(), |options, node| match graph.op(node) {
            Op::Custom(custom) => options.with_operator(
                custom.domain(),
                custom.name(),
                Arc::new(Lent(custom.clone())),
            ),
            _ => options,
        });
    let back = exported(graph)
        .import(&options)
        .unwrap_or_else(|error| panic!("{error}\n{graph}"));
    assert_eq!(back.signature().inputs(), graph.signature().inputs());
    assert_eq!(back.outputs().len(), graph.outputs().len());
    for (new, old) in back
        .signature()
        .outputs()
        .iter()
        .zip(graph.signature().outputs())
    {
        let kind = |port: &Port| {
            (
                port.name().to_owned(),
                std::mem::discriminant(port.ty()),
                port.ty().dtype(),
            )
        };
        let keeps_sizes = old.ty().shape().is_none_or(|old| {
            let new = new.ty().shape().unwrap_or_default();
            new.len() == old.len()
                && new
                    .iter()
                    .zip(old)
                    .all(|(new, old)| new == old || !old.follows_from_inputs())
        });
        assert!(
            kind(new) == kind(old) && keeps_sizes,
            "{old:?} became {new:?}\n{graph}\n{back}"
        );
    }
    back
}

fn run(graph: &Graph, inputs: &[Value]) -> tindra_backend::Result<Vec<Value>> {
    let mut outputs = vec![Value::None; graph.outputs().len()];
    let program = Interpreter::new().compile(graph.clone(), &CompileOptions::default())?;
    program
        .runner()
        .run(inputs, &mut outputs, &Run::default())?;
    Ok(outputs)
}

fn evaluated(op: &Op, operands: &[Value]) -> Option<Vec<Value>> {
    evaluate(op, operands, &Bindings::new(), 1 << 24, &Run::default()).ok()
}

fn rewritten(graph: Graph) -> Graph {
    tindra_ir::rewrite(graph, &evaluated)
}

fn converted(tensor: Tensor, to: DType) -> Tensor {
    evaluated(&Op::Cast(Cast::to(to)), &[tensor.into()])
        .unwrap()
        .remove(0)
        .into_tensor()
        .unwrap()
}

/// Equal, but for the roundings of a formula that was spelled out.
pub fn agree(actual: &Value, expected: &Value) -> bool {
    let (Value::Tensor(actual), Value::Tensor(expected)) = (actual, expected) else {
        return actual == expected;
    };
    let tolerance = match expected.dtype() {
        _ if (actual.dtype(), actual.shape()) != (expected.dtype(), expected.shape()) => {
            return false;
        }
        DType::F64 => 1e-10,
        DType::F32 => 1e-5,
        DType::F16 => 2e-3,
        DType::BF16 => 2e-2,
        _ => return actual == expected,
    };
    actual
        .to_floats()
        .unwrap()
        .into_iter()
        .zip(expected.to_floats().unwrap())
        .all(|(a, e)| {
            a == e
                || (a.is_nan() && e.is_nan())
                || (e.is_finite() && (a - e).abs() <= tolerance * (1.0 + e.abs()))
        })
}

fn assert_survives(graph: &Graph, inputs: &[Value]) {
    let back = round_trip(graph);
    let expected = run(graph, inputs).unwrap();
    let actual = run(&back, inputs).unwrap_or_else(|error| panic!("{error}\n{graph}\n{back}"));
    assert!(
        actual.iter().zip(&expected).all(|(a, e)| agree(a, e)),
        "{actual:?} for {expected:?}\n{graph}\n{back}"
    );
}

/// The graph with these outputs, named `y0` and so on.
fn finish(mut builder: Builder, outputs: &[ValueId]) -> Graph {
    outputs
        .iter()
        .enumerate()
        .for_each(|(index, &value)| builder.output(&format!("y{index}"), value).unwrap());
    builder.finish().unwrap()
}

/// `TINDRA_EXPORT_CASES=DIR` adds a folder of cases, such as ONNX's own.
#[test]
fn cases_survive_as_imported_and_as_rewritten() {
    let further = std::env::var_os("TINDRA_EXPORT_CASES")
        .map(|root| folders(Path::new(&root)))
        .unwrap_or_default();
    for case in own_folders().into_iter().chain(further) {
        println!("{case:?}");
        let graph = match tindra_onnx::load(case.join("model.onnx")) {
            Err(tindra_onnx::Error::Unsupported(_)) => continue,
            imported => imported.unwrap(),
        };
        let ports = graph
            .signature()
            .inputs()
            .iter()
            .zip(files(&case, 0, "input"));
        let inputs: Vec<Value> = ports
            .map(|(port, bytes)| read_value(&bytes, port.ty()).unwrap())
            .collect();
        let is_random = graph.nodes().any(|node| graph.op(node).has_effect());
        for graph in [graph.clone(), rewritten(graph)] {
            if is_random {
                drop(round_trip(&graph))
            } else {
                assert_survives(&graph, &inputs)
            }
        }
    }
}
