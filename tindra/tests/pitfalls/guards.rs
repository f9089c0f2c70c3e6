//! Files that ask for what they must not have.

use std::fs;

use tindra::DType::{self, F32};
use tindra::onnx::{ImportOptions, ModelFile, ModelLimits};
use tindra::{Result, Tensor};

use crate::harness::*;
use crate::writer::*;

fn giving(tensor: Message) -> Message {
    message().bytes(5, tensor).outputs("w").model(13)
}

/// A folder `model` with eight bytes in `data`, next to a file `outside`.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::create_dir(folder.path("")).unwrap();
        ["data", "../outside"]
            .iter()
            .for_each(|name| fs::write(folder.path(name), [0; 8]).unwrap());
        folder
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join("model").join(name)
    }

    /// Opens a model whose one tensor of two floats is external.
    fn open(&self, entries: &[(&str, &str)]) -> Result<ModelFile> {
        fs::write(self.path("model.onnx"), giving(external("w", 2, entries))).unwrap();
        Ok(ModelFile::open(
            self.path("model.onnx"),
            &ModelLimits::default(),
        )?)
    }
}

#[test]
fn external_data_stays_inside_the_models_folder() {
    let folder = Folder::new();
    file_gives(
        &folder.open(&[("location", "./data")]).unwrap(),
        &[],
        &[floats(&[0.0; 2])],
    );
    for location in [
        "../outside",
        "x/../../outside",
        folder.path("data").to_str().unwrap(),
        "",
    ] {
        is_refused(
            folder.open(&[("location", location)]),
            &["\"w\"", "under the model's directory"],
        );
    }
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("../outside", folder.path("link")).unwrap();
        is_refused(
            folder.open(&[("location", "link")]),
            &["\"link\"", "outside"],
        );
        assert!(
            std::process::Command::new("mkfifo")
                .arg(folder.path("pipe"))
                .status()
                .unwrap()
                .success()
        );
        is_refused(
            folder.open(&[("location", "pipe")]),
            &["pipe", "not a regular file"],
        );
    }
}

#[test]
fn external_data_stays_inside_its_file() {
    let folder = Folder::new();
    let cases = [
        ("offset", "-4", "offset"),
        ("offset", "18446744073709551615", "past the end"),
        ("offset", "99999999999999999999", "offset"),
        ("offset", "1", "past the end"),
        ("length", "4", "needs 8 bytes"),
    ];
    for (key, value, word) in cases {
        is_refused(
            folder.open(&[("location", "data"), (key, value)]),
            &["\"w\"", word],
        );
    }
    is_refused(
        open(&giving(external("w", 2, &[("location", "data")]))),
        &["\"data\"", "resolver"],
    );
}

/// A graph that gives `x` from inside so many `If`s.
fn nested_ifs(depth: usize) -> Message {
    let plain = || message().outputs("x");
    let wrap = |inner, _| {
        message()
            .node(
                node("y = If c")
                    .nested("else_branch", plain())
                    .nested("then_branch", inner),
            )
            .outputs("y")
    };
    (0..depth)
        .fold(plain(), wrap)
        .input("x", F32, "1")
        .input("c", DType::Bool, "")
        .model(13)
}

/// A message that holds only the first of these fields, which holds only the next, and so on,
/// `depth` times over.
fn hollow(fields: &[u64], depth: usize) -> Message {
    let mut backwards = Vec::new();
    for number in fields.repeat(depth).into_iter().rev() {
        backwards.extend(
            [varint(number << 3 | 2), varint(backwards.len() as u64)]
                .concat()
                .into_iter()
                .rev(),
        );
    }
    Message(backwards.into_iter().rev().collect())
}

#[test]
fn deep_nesting_is_refused() {
    is_refused(
        open(&hollow(&[1, 5, 6], 10_000).model(13)),
        &["nested deeper", "30"],
    );
    gives(
        &nested_ifs(30),
        &[("x", floats(&[7.0])), ("c", Tensor::scalar(true))],
        &[floats(&[7.0])],
    );
    mentions(
        ModelFile::from_bytes(nested_ifs(3), &ModelLimits::default().with_nesting(2))
            .map_err(Into::into),
        &["limit of 2"],
    );
    let ty = hollow(&[4, 1], 10_000);
    is_refused(
        open(
            &message()
                .bytes(11, message().bytes(1, "x").bytes(2, ty))
                .outputs("x")
                .model(13),
        ),
        &["recursion limit"],
    );
}

#[test]
fn a_long_chain_runs() {
    // The full length takes a minute unoptimised, where a tenth of it is enough to overflow a
    // recursion's stack.
    let length = if cfg!(debug_assertions) {
        10_000
    } else {
        100_000
    };
    // Listed backwards, so that sorting it is as deep as the chain.
    let chain = (0..length).rev().fold(message(), |graph, k| {
        graph.nodes(&format!("v{} = Add v{k} one", k + 1))
    });
    let model = chain
        .input("v0", F32, "1")
        .initializer("one", &floats(&[1.0]))
        .outputs(&format!("v{length}"))
        .model(13);
    gives(
        &model,
        &[("v0", floats(&[0.0]))],
        &[floats(&[length as f32])],
    );
    is_refused(
        ModelFile::from_bytes(model, &ModelLimits::default().with_nodes(1000)).map_err(Into::into),
        &["more nodes"],
    );
}

#[test]
fn functions_that_never_end_are_refused() {
    let caller = || {
        message()
            .input("x", F32, "1")
            .nodes("y = local:f0 x")
            .outputs("y")
            .model(13)
    };
    let mutual = caller()
        .bytes(25, function("f0", "y = local:g x"))
        .bytes(25, function("g", "y = local:f0 x"));
    is_refused(open(&mutual), &["\"f0\" calls itself"]);
    let chain = |length: usize, body: &str| {
        let link = |model: Message, k| {
            model.bytes(
                25,
                function(
                    &format!("f{k}"),
                    &body.replace('#', &format!("local:f{}", k + 1)),
                ),
            )
        };
        open(
            &(0..length)
                .fold(caller(), link)
                .bytes(25, function(&format!("f{length}"), "y = Neg x")),
        )
    };
    is_refused(
        chain(40, "t = # x; y = # t"),
        &["functions expanded", "1000000"],
    );
    is_refused(chain(10_000, "y = # x"), &["call each other deeper"]);
    file_gives(
        &chain(63, "y = # x").unwrap(),
        &[("x", floats(&[1.0]))],
        &[floats(&[-1.0])],
    );
}

#[test]
fn sizes_are_checked_before_allocating() {
    is_refused(
        open(&giving(header("w", F32, &[1 << 32, 1 << 32]))),
        &["\"w\"", "too large"],
    );
    is_refused(
        open(&giving(header("w", F32, &[-1]))),
        &["\"w\"", "negative"],
    );
    is_refused(
        open(&giving(header("w", F32, &[1 << 28]).bytes(9, [0; 4]))),
        &["\"w\"", "4 were given"],
    );
    is_refused(
        open(&giving(header("w", F32, &[1 << 28]).bytes(9, [0; 4000]))),
        &["\"w\"", "4000 were given"],
    );
    is_refused(
        open(&giving(header("w", F32, &[3]).float(4, 1.0))),
        &["\"w\"", "4 were given"],
    );
    let endless = Message(
        [
            header("w", F32, &[1]).0,
            varint(9 << 3 | 2),
            varint(1 << 60),
        ]
        .concat(),
    );
    is_refused(open(&giving(endless)), &["runs past"]);
}

#[test]
fn a_huge_constant_is_not_folded() {
    let model = |text: &str, side: i64| {
        let graph = message()
            .initializer("one", &floats(&[1.0]))
            .initializer("shape", &ints(&[side, side]));
        open(&graph.nodes(text).outputs("y").model(13)).unwrap()
    };
    for text in ["y = ConstantOfShape shape", "y = Expand one shape"] {
        for (_, loaded) in configurations(&model(text, 1 << 20)) {
            mentions(run(&loaded.unwrap(), &[]), &["limit"]);
        }
        let small = tindra::optimize(model(text, 2).import(&ImportOptions::new()).unwrap());
        assert!(small.constant(small.outputs()[0]).is_some(), "{small}");
    }
}
