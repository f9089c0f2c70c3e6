//! Names from models, files and arguments reach the terminal only spelled out.

use tindra::ir::op::UnaryOp;
use tindra::ir::{Builder, Dim, TensorType};
use tindra::{DType, onnx};

use crate::{FLOAT, Folder, tensor};

const UNSAFE: &str = "\u{1b}\u{7f}\u{85}\u{9b}\u{61c}\u{200f}\u{2028}\u{2029}\u{202e}\u{2066}\r";

fn named(prefix: &str) -> String {
    format!("{prefix}{UNSAFE}")
}

/// A model in which the input, the output, the nodes and the size all have unsafe names.
fn model() -> tindra::ir::Result<Vec<u8>> {
    let mut builder = Builder::new();
    let ty = TensorType::new(DType::F32, [Dim::symbol(&named("n"))]);
    let mut x = builder.input(&named("x"), ty)?;
    for (name, op) in [("first", UnaryOp::Neg), ("second", UnaryOp::Exp)] {
        x = builder.unary(op, x)?;
        builder.name_value(x, &named(name));
        builder.name_node(builder.graph().producer(x).unwrap(), &named(name));
    }
    builder.output(&named("y"), x)?;
    let export = onnx::export(&builder.finish()?, &Default::default());
    Ok(export.unwrap().protobuf())
}

#[test]
fn no_command_prints_an_unsafe_character() {
    let folder = Folder::new();
    let x = tensor(FLOAT, &[3], &[1.0; 3]);
    folder.write("case/model.onnx", model().unwrap());
    folder.write("case/test_data_set_0/input_0.pb", &x);
    folder.write("case/test_data_set_0/output_0.pb", &x);
    let input = "--input case/test_data_set_0/input_0.pb";
    for arguments in [
        "inspect case/model.onnx".to_owned(),
        "inspect case/model.onnx --ir".to_owned(),
        "inspect case/model.onnx --dot".to_owned(),
        "run case/model.onnx".to_owned(),
        format!("run case/model.onnx {input} --no-optimize --trace written"),
        "check case".to_owned(),
        "plan case/model.onnx --no-optimize --svg written".to_owned(),
        "plan case/model.onnx --json".to_owned(),
        "plan case/model.onnx --device-memory 1MB".to_owned(),
        "bench case --seconds 0 --profile".to_owned(),
        "bench case --seconds 0 --profile --json".to_owned(),
        format!("inspect {}", named("missing")),
        format!("inspect case/model.onnx {}", named("extra")),
        format!("check case --threads {}", named("many")),
    ] {
        folder.write("written", "");
        let finished = folder.tindra(&arguments);
        let written = std::fs::read_to_string(folder.path("written")).unwrap();
        let all = [finished.out.as_str(), &finished.errors, &written].concat();
        assert!(
            !all.contains(|c| UNSAFE.contains(c)),
            "{arguments:?}: {all:?}"
        );
        assert!(all.contains("202e"), "{arguments:?} names nothing: {all:?}");
    }

    let plan = folder.tindra("plan case/model.onnx --json").out;
    let plan: serde_json::Value = serde_json::from_str(&plan).unwrap();
    assert_eq!(plan["dims"][named("n")], 1);
}
