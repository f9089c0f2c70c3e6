//! The cases that `make_cases.py` wrote, against ONNX Runtime's outputs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tindra_backend::{Backend, CompileOptions, Run};
use tindra_interpreter::Interpreter;
use tindra_ir::{Bindings, Map, Port, Tensor, Value};

/// The folders under `root` that hold a model, in order.
pub fn folders(root: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(root)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut folders: Vec<_> = entries
        .filter(|folder| folder.join("model.onnx").exists())
        .collect();
    folders.sort();
    folders
}

pub fn own_folders() -> Vec<PathBuf> {
    folders(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases"))
}

/// The contents of one data set's `input` or `output` files.
pub fn files(case: &Path, set: usize, kind: &str) -> Vec<Vec<u8>> {
    (0..)
        .map_while(|index| {
            fs::read(case.join(format!("test_data_set_{set}/{kind}_{index}.pb"))).ok()
        })
        .collect()
}

fn stored(case: &Path, set: usize, kind: &str, ports: &[Port]) -> Vec<Value> {
    let files = files(case, set, kind);
    assert_eq!(files.len(), ports.len());
    let read =
        |(bytes, port): (&Vec<u8>, &Port)| tindra_onnx::read_value(bytes, port.ty()).unwrap();
    files.iter().zip(ports).map(read).collect()
}

/// The values of a list of maps, in the order of their keys.
fn by_key(maps: &Map) -> Tensor {
    let keys: Vec<String> = match maps.keys().strings() {
        Ok(strings) => strings.map(str::to_owned).collect(),
        Err(_) => maps
            .keys()
            .to_ints()
            .unwrap()
            .iter()
            .map(i64::to_string)
            .collect(),
    };
    let rows = maps.values().as_slice::<f32>().unwrap().chunks(keys.len());
    let sorted = rows.flat_map(|row| {
        BTreeMap::from_iter(keys.iter().zip(row))
            .into_values()
            .copied()
    });
    Tensor::from_vec(maps.values().shape(), sorted.collect()).unwrap()
}

fn check(case: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let tolerances: serde_json::Value = serde_json::from_slice(&fs::read(case.join("data.json"))?)?;
    let [rtol, atol] = ["rtol", "atol"].map(|key| tolerances[key].as_f64().unwrap());
    let graph = tindra_onnx::load(case.join("model.onnx"))?;
    let mut runner = Interpreter::new()
        .compile(with_every_value(&graph), &CompileOptions::default())?
        .runner();
    for set in (0..2).filter(|&set| set == 0 || !files(case, set, "output").is_empty()) {
        let inputs = stored(case, set, "input", graph.signature().inputs());
        let (mut values, mut sizes) = (vec![Value::None; graph.values().len()], Bindings::new());
        runner.run(&inputs, &mut values, &Run::default())?;
        graph.signature().bind(&inputs, &mut sizes)?;
        for (id, value) in graph.values().zip(&values) {
            let (Some(inferred), Ok(tensor)) = (graph.fact(id).shape(), value.tensor()) else {
                continue;
            };
            let agrees = inferred
                .iter()
                .zip(tensor.shape())
                .all(|(dim, &size)| sizes.size(dim).unwrap_or(size) == size);
            assert!(
                agrees && inferred.len() == tensor.shape().len(),
                "{case:?}: {inferred:?} is {tensor:?}"
            );
        }
        let expected = stored(case, set, "output", graph.signature().outputs());
        for (id, expected) in graph.outputs().iter().zip(expected) {
            let [actual, expected] =
                [&values[id.index()], &expected].map(|value| match value.map() {
                    Ok(maps) => by_key(maps),
                    Err(_) => value.tensor().unwrap().clone(),
                });
            if expected.strings().is_ok() {
                assert_eq!(actual, expected, "{case:?}");
                continue;
            }
            let pairs = actual
                .to_floats()?
                .into_iter()
                .zip(expected.to_floats()?)
                .enumerate();
            let wrong: Vec<_> = pairs
                .filter(|(_, (a, e))| {
                    a.is_nan() != e.is_nan() || (a - e).abs() > atol + rtol * e.abs()
                })
                .collect();
            if !wrong.is_empty()
                || (actual.dtype(), actual.shape()) != (expected.dtype(), expected.shape())
            {
                let (first, last) = (wrong.first(), wrong.last());
                return Err(format!(
                    "set {set}: {actual:?} for {expected:?}, wrong from {first:?} to {last:?}"
                )
                .into());
            }
        }
    }
    Ok(())
}

/// The same graph with each value as an output, so that every inferred shape meets the computed
/// one.
fn with_every_value(graph: &tindra_ir::Graph) -> tindra_ir::Graph {
    let mut builder = tindra_ir::Builder::new();
    for port in graph.signature().inputs() {
        builder.input(port.name(), port.ty().clone()).unwrap();
    }
    for node in graph.nodes() {
        builder
            .copy_node(graph, node, graph.operands(node))
            .unwrap();
    }
    graph
        .values()
        .for_each(|value| builder.output(&value.index().to_string(), value).unwrap());
    builder.finish().unwrap()
}

#[test]
fn every_case_matches_onnx_runtime() {
    let cases = own_folders();
    assert!(cases.len() >= 25, "the cases are missing");
    let failures: Vec<_> = cases
        .iter()
        .filter_map(|case| Some(format!("{case:?}: {}", check(case).err()?)))
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
