//! Files as exporters write them.

use std::fs;
use std::sync::Arc;

use tindra::DType::{self, F32};
use tindra::ir::op::{Attribute, Attributes, CustomOperator};
use tindra::ir::{self, Fact};
use tindra::onnx::{ImportOptions, ModelFile, ModelLimits};
use tindra::{Model, Tensor, Value};

use crate::harness::*;
use crate::writer::*;

fn relu(shape: &str) -> Message {
    message()
        .input("x", F32, shape)
        .nodes("y = Relu x")
        .outputs("y")
}

#[test]
fn declared_shapes_are_hints() {
    for declared in ["1,7", "p,q"] {
        let graph = message()
            .input("x", F32, "2,3")
            .nodes("r = Relu x; y = Identity r; z = Shape r");
        let graph = graph
            .bytes(13, port("r", F32, declared))
            .bytes(12, port("y", F32, declared))
            .outputs("z");
        gives(
            &graph.model(13),
            &[("x", shaped(&[2, 3], &[-1.0; 6]))],
            &[shaped(&[2, 3], &[0.0; 6]), ints(&[2, 3])],
        );
    }
}

#[test]
fn odd_dimensions_are_unknown() {
    for size in ["-1", "0", "_", "a.0", "n + 1"] {
        for (_, model) in configurations(&open(&relu(size).model(13)).unwrap()) {
            let model = model.unwrap();
            for x in [floats(&[]), floats(&[1.0]), floats(&[1.0, 2.0, 3.0])] {
                assert_eq!(run(&model, &[("x", x.clone())]).unwrap(), [x]);
            }
            mentions(run(&model, &[("x", row(&[1.0]))]), &["\"x\"", "[1, 1, 1]"]);
        }
    }
}

#[test]
fn inputs_that_share_a_name_may_differ() {
    let graph = message()
        .input("a", F32, "N")
        .input("b", F32, "N")
        .nodes("y = Concat a b axis=0")
        .outputs("y");
    let inputs = [("a", floats(&[1.0, 2.0])), ("b", floats(&[3.0, 4.0, 5.0]))];
    gives(
        &graph.model(13),
        &inputs,
        &[floats(&[1.0, 2.0, 3.0, 4.0, 5.0])],
    );
}

#[test]
fn an_initializer_that_is_an_input_is_a_default() {
    let graph = message()
        .input("x", F32, "1")
        .input("w", F32, "1")
        .initializer("w", &floats(&[1.0]));
    let model = graph.nodes("y = Add x w").outputs("y").model(13);
    gives(&model, &[("x", floats(&[1.0]))], &[floats(&[2.0])]);
    gives(
        &model,
        &[("x", floats(&[1.0])), ("w", floats(&[5.0]))],
        &[floats(&[6.0])],
    );
}

#[test]
fn an_empty_name_means_absent() {
    let text = "p _ = Dropout a; q _ = Dropout p; y = Clip q _ b";
    nodes(13, text, [floats(&[-2.0, 9.0]), Tensor::scalar(6f32)]).give([floats(&[-2.0, 6.0])]);
}

fn choice(result: &str, condition: &str, then: Message, otherwise: Message) -> Message {
    node(&format!("{result} = If {condition}"))
        .nested("then_branch", then)
        .nested("else_branch", otherwise)
}

#[test]
fn nodes_are_sorted() {
    let branch = message().nodes("t = Neg u; u = Add late late").outputs("t");
    let graph = message()
        .input("x", F32, "1")
        .input("c", DType::Bool, "")
        .node(choice("y", "c", branch.clone(), branch));
    let model = graph
        .nodes("late = Relu early; early = Abs x")
        .outputs("y")
        .model(13);
    gives(
        &model,
        &[("x", floats(&[-2.0])), ("c", Tensor::scalar(true))],
        &[floats(&[-4.0])],
    );
    nodes(13, "y = Add a p; p = Neg y", [floats(&[1.0])]).fail(&["cycle", "\"y\""]);
    nodes(13, "y = Add a ghost", [floats(&[1.0])]).fail(&["\"ghost\" is not defined"]);
}

#[test]
fn constants_may_be_plain_numbers() {
    let listed =
        node("z = Constant").attribute("value_floats", 6, |a| a.float(7, 1.0).float(7, 2.0));
    let model = message()
        .nodes("y = Constant value_int=3")
        .node(listed)
        .outputs("y z")
        .model(13);
    gives(&model, &[], &[Tensor::scalar(3i64), floats(&[1.0, 2.0])]);
}

#[test]
fn repeated_fields_may_be_packed_or_not() {
    // Long enough to be left in the file when it comes as one run.
    let values: Vec<f32> = (0..600).map(|k| k as f32).collect();
    let bytes = floats(&values).bytes().to_vec();
    let start = || message().bytes(8, "w").int(2, 1);
    let tensors = [
        start()
            .bytes(1, [varint(1), varint(600)].concat())
            .bytes(4, &bytes),
        values
            .iter()
            .fold(start().ints(1, &[1, 600]), |tensor, &value| {
                tensor.float(4, value)
            }),
        start()
            .int(1, 1)
            .float(4, 0.0)
            .bytes(4, &bytes[4..2000])
            .bytes(1, varint(600))
            .bytes(4, &bytes[2000..]),
    ];
    let orders: [fn(Message) -> Message; 3] = [
        |a| a.bytes(8, [1, 0]),
        |a| a.ints(8, &[1, 0]),
        |a| a.int(8, 1).bytes(8, [0]),
    ];
    let unknown = |message: Message| message.int(900, 7).float(901, 1.0).bytes(902, [0xff; 3]);
    for (tensor, order) in tensors.into_iter().zip(orders) {
        let graph = message()
            .bytes(5, unknown(tensor))
            .node(unknown(node("y = Transpose w").attribute("perm", 7, order)));
        gives(
            &unknown(unknown(graph.outputs("y")).model(13)),
            &[],
            &[shaped(&[600, 1], &values)],
        );
    }
}

#[test]
fn narrow_types_may_be_listed_as_integers() {
    let graph = message()
        .initializer("raw", &Tensor::vector(vec![-1i8, 2]))
        .bytes(5, header("listed", DType::I8, &[2]).ints(5, &[-1, 2]))
        .bytes(5, header("half", DType::F16, &[1]).int(5, 15360));
    let model = graph
        .nodes("y = Cast half to=1")
        .outputs("raw listed y")
        .model(13);
    gives(
        &model,
        &[],
        &[
            Tensor::vector(vec![-1i8, 2]),
            Tensor::vector(vec![-1i8, 2]),
            floats(&[1.0]),
        ],
    );
}

/// A model with two tensors in `weights.bin`, that file's bytes, and the two tensors.
fn with_external_data() -> (Message, Vec<u8>, [Tensor; 2]) {
    let first = external(
        "a",
        1,
        &[
            ("location", "weights.bin"),
            ("offset", "0"),
            ("length", "4"),
        ],
    );
    let second = external("b", 300, &[("location", "weights.bin"), ("offset", "6")]);
    let tensors = [floats(&[1.5]), floats(&[2.5; 300])];
    let data = [tensors[0].bytes(), &[0xff; 2], tensors[1].bytes()].concat();
    (
        message()
            .bytes(5, first)
            .bytes(5, second)
            .outputs("a b")
            .model(13),
        data,
        tensors,
    )
}

#[test]
fn external_data_lies_beside_the_model() {
    let ((model, data, expected), folder) = (with_external_data(), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("model.onnx"), &model).unwrap();
    fs::write(folder.path().join("weights.bin"), &data).unwrap();
    file_gives(
        &ModelFile::open(folder.path().join("model.onnx"), &ModelLimits::default()).unwrap(),
        &[],
        &expected,
    );
    file_gives(
        &open(&model)
            .unwrap()
            .with_data_directory(folder.path())
            .unwrap(),
        &[],
        &expected,
    );
    file_gives(
        &open(&model)
            .unwrap()
            .with_resolver(move |_| Ok(data.clone())),
        &[],
        &expected,
    );
}

#[test]
fn a_reader_gives_the_model_and_the_data_that_it_may_open() {
    let ((model, data, _), folder) = (with_external_data(), tempfile::tempdir().unwrap());
    fs::create_dir(folder.path().join("inner")).unwrap();
    fs::write(folder.path().join("weights.bin"), &data).unwrap();
    let read = |path: &str, model: &[u8]| {
        fs::write(folder.path().join(path), model).unwrap();
        let (file, mut bytes) = (
            ModelFile::open(folder.path().join(path), &ModelLimits::new()).unwrap(),
            Vec::new(),
        );
        std::io::copy(&mut file.reader(), &mut bytes).unwrap();
        bytes
    };
    assert_eq!(read("model.onnx", &model.0), [&model.0[..], &data].concat());
    assert_eq!(read("inner/model.onnx", &model.0), model.0);

    let mut escaping = model.0.clone();
    while let Some(at) = escaping.windows(11).position(|name| name == b"weights.bin") {
        escaping[at..at + 11].copy_from_slice(b"../data.bin");
    }
    fs::write(folder.path().join("data.bin"), &data).unwrap();
    assert_eq!(read("inner/model.onnx", &escaping), escaping);
}

#[test]
fn weights_are_not_read_at_import_nor_from_a_file_that_changed() {
    let folder = tempfile::tempdir().unwrap();
    let (path, model) = (
        folder.path().join("model.onnx"),
        message()
            .initializer("w", &floats(&[1.0; 999]))
            .outputs("w")
            .model(13),
    );
    fs::write(&path, &model).unwrap();
    let file = ModelFile::open(&path, &ModelLimits::default()).unwrap();
    fs::write(&path, [&model.0[..], b"longer"].concat()).unwrap();
    file.import(&ImportOptions::new()).unwrap();
    is_refused(Ok(file), &["model.onnx", "changed"]);
}

#[cfg(unix)]
#[test]
fn a_download_cache_links_both_into_one_store() {
    let ((model, data, expected), root) = (with_external_data(), tempfile::tempdir().unwrap());
    let snapshot = root.path().join("snapshots/main");
    fs::create_dir_all(&snapshot).unwrap();
    fs::create_dir(root.path().join("blobs")).unwrap();
    for (name, blob, bytes) in [
        ("model.onnx", "../../blobs/1a", model.0),
        ("weights.bin", "../../blobs/2b", data),
    ] {
        fs::write(snapshot.join(blob), bytes).unwrap();
        std::os::unix::fs::symlink(blob, snapshot.join(name)).unwrap();
    }
    file_gives(
        &ModelFile::open(snapshot.join("model.onnx"), &ModelLimits::default()).unwrap(),
        &[],
        &expected,
    );
}

#[test]
fn the_standard_domain_has_two_names() {
    let graph = message()
        .input("x", F32, "1")
        .nodes("r = ai.onnx:Relu x; y = Neg r")
        .outputs("y");
    let named = message()
        .int(1, 8)
        .bytes(8, message().bytes(1, "ai.onnx").int(2, 13))
        .bytes(7, &graph);
    for model in [named, graph.model(13)] {
        gives(&model, &[("x", floats(&[2.0]))], &[floats(&[-2.0])]);
    }
}

#[test]
fn each_call_has_its_own_attributes() {
    let default = message().bytes(1, "slope").int(20, 1).float(2, 0.25);
    let leak = function("Leak", "t = Neg x; y = LeakyRelu t alpha=@slope").bytes(11, default);
    let graph = message()
        .input("t", F32, "1")
        .nodes("y = local:Leak t slope=0.5; z = local:Leak t")
        .outputs("y z");
    gives(
        &graph.model(16).bytes(25, leak),
        &[("t", floats(&[4.0]))],
        &[floats(&[-2.0]), floats(&[-1.0])],
    );
}

#[test]
fn a_value_read_only_deep_inside_stays_alive() {
    let then = message().nodes("sum = Add total outer").outputs("sum");
    let failing = message().nodes("bad = Div total zero").outputs("bad");
    let body = message()
        .ports(11, "i go total")
        .node(choice("next", "c", then, failing))
        .outputs("go next");
    let graph = message()
        .input("x", DType::I64, "1")
        .input("c", DType::Bool, "");
    let graph = graph
        .initializer("zero", &ints(&[0]))
        .initializer("count", &Tensor::scalar(3i64));
    let model = graph
        .nodes("outer = Mul x x")
        .node(node("y = Loop count _ x").nested("body", body))
        .outputs("y")
        .model(16);
    gives(
        &model,
        &[("x", ints(&[2])), ("c", Tensor::scalar(true))],
        &[ints(&[14])],
    );
    for (_, model) in configurations(&open(&model).unwrap()) {
        mentions(
            run(
                &model.unwrap(),
                &[("x", ints(&[2])), ("c", Tensor::scalar(false))],
            ),
            &["division by zero"],
        );
    }
}

#[test]
fn a_file_that_is_no_model_is_recognised() {
    let whole = relu("1").model(13).0;
    let files: [(&[u8], _); 4] = [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
            "Git LFS",
        ),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"", "empty"),
        (&whole[..whole.len() - 3], "cut off"),
    ];
    for (bytes, word) in files {
        mentions(
            Model::from_bytes(bytes.to_vec()),
            &["not an ONNX model", word],
        );
    }
}

#[test]
fn other_domains_run_or_are_all_listed() {
    // With equal keys, each step gets the mean of the values, which are the inputs.
    let operands = [
        shaped(&[1, 2, 1], &[1.0, 3.0]),
        shaped(&[1, 3], &[1.0, 0.0, 1.0]),
        floats(&[0.0; 3]),
    ];
    nodes(
        23,
        "y = com.microsoft:Attention a b c num_heads=1",
        operands,
    )
    .give([shaped(&[1, 2, 1], &[2.0, 2.0])]);
    let operands = [row(&[1.0, 2.0]), row(&[0.0, 1.0]), floats(&[2.0, 3.0])];
    nodes(
        23,
        "y = com.microsoft:SkipLayerNormalization a b c",
        operands,
    )
    .give([row(&[-2.0, 3.0])]);
    // The weights are 1 and then fifteen times -8, scaled by a half.
    let packed = tensor(&[1, 1, 8], &[9u8, 0, 0, 0, 0, 0, 0, 0]);
    let graph = message()
        .input("x", F32, "1,16")
        .initializer("w", &packed)
        .initializer("s", &floats(&[0.5]));
    let model = graph
        .nodes("y = com.microsoft:MatMulNBits x w s K=16 N=1 block_size=16")
        .outputs("y")
        .model(21);
    gives(
        &model,
        &[("x", shaped(&[1, 16], &[1.0; 16]))],
        &[shaped(&[1, 1], &[-59.5])],
    );

    let text =
        "p = com.microsoft:Relu a; q = org.example:Attention p; r = Unheard q; y = Relu r odd=1";
    let missing = [
        "com.microsoft.Relu",
        "org.example.Attention",
        "ai.onnx.Unheard",
        "Relu with attribute \"odd\"",
    ];
    nodes(23, text, [floats(&[1.0])]).fail(&missing);
    nodes(999, "y = Relu a", [floats(&[1.0])]).fail(&["opset 999"]);
}

/// Repeats a vector as often as its attribute says, but promises to do so twice.
struct Twice;

impl CustomOperator for Twice {
    fn infer(&self, _: &Attributes, operands: &[&Fact]) -> ir::Result<Vec<Fact>> {
        Ok(vec![
            operands[0].ty().clone().map_dims(|_, size| size * 2).into(),
        ])
    }

    fn run(&self, attributes: &Attributes, operands: &[Value]) -> ir::Result<Vec<Value>> {
        let Attribute::Int(times) = attributes["times"] else {
            panic!("the attribute lost its type")
        };
        Ok(vec![
            floats(&operands[0].tensor()?.as_slice()?.repeat(times as usize)).into(),
        ])
    }
}

#[test]
fn a_user_defined_operator_runs_and_is_held_to_its_type_rule() {
    let twice = |times: i64| {
        let graph = message()
            .input("x", F32, "n")
            .nodes(&format!("t = mine:Twice x times={times}; y = Neg t"));
        let options = ImportOptions::new().with_operator("mine", "Twice", Arc::new(Twice));
        run(
            &Model::builder()
                .import_options(options)
                .load_file(open(&graph.outputs("y").model(13))?)?,
            &[("x", floats(&[1.0]))],
        )
    };
    assert_eq!(twice(2).unwrap(), [floats(&[-1.0, -1.0])]);
    mentions(twice(3), &["Twice", "promised f32[2]"]);
}
