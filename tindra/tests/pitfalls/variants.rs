//! Requests that break a model's assumptions: what they may cost, and what becomes of its file.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tindra::runtime::{self, Device, LocalDevice, RequestLimits};
use tindra::{Context, DType, Error, Host, Interpreter, Model, ModelBuilder, RunOptions, Tensor};
use tindra_testsuite::devices::Rigged;

use crate::writer::{Message, message, node};

/// A graph with the inputs `a` and `b`, which share the length `n`.
fn pair() -> Message {
    message()
        .input("a", DType::F32, "n")
        .input("b", DType::F32, "n")
}

fn sum() -> Message {
    pair().nodes("y = Add a b").outputs("y").model(17)
}

fn ones(a: usize, b: usize) -> Context {
    Context::from_iter([("a", a), ("b", b)].map(|(name, n)| (name, Tensor::vector(vec![1f32; n]))))
}

fn run(model: &Model, mut context: Context) -> tindra::Result<Vec<f32>> {
    model.run_with(&mut context, &RunOptions::new())?;
    Ok(context.output("y")?.tensor()?.as_slice()?.to_vec())
}

fn rigged(builder: ModelBuilder, file: Message) -> (Model, Arc<Rigged>) {
    let local = LocalDevice::new("main", Arc::new(Interpreter::new()));
    let device = Arc::new(Rigged::new(Arc::new(local)));
    let host = Host::builder()
        .threads(1)
        .limits(RequestLimits::new(1, 2))
        .devices([device.clone() as Arc<dyn Device>])
        .build()
        .unwrap();
    (builder.host(&host).load_bytes(file).unwrap(), device)
}

#[track_caller]
fn eventually(what: &str, happened: impl Fn() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(
            start.elapsed().as_secs() < 60,
            "it never happened that {what}"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
fn assert_refused_at_once(model: &Model, context: Context, options: &RunOptions, words: &str) {
    let inputs = context.inputs().count();
    let blocking = model.run_with(&mut context.clone(), options).unwrap_err();
    assert!(blocking.to_string().contains(words), "{blocking}");
    let pending = model.submit(context, options).unwrap();
    assert!(pending.is_finished());
    let answer = pending.wait();
    assert_eq!(answer.result.unwrap_err().to_string(), blocking.to_string());
    assert_eq!(answer.context.inputs().count(), inputs);
}

#[test]
fn nothing_is_compiled_for_a_request_that_cannot_succeed() {
    let graph = pair()
        .input("w", DType::F32, "k")
        .initializer("w", &Tensor::vector(vec![1f32]));
    let file = graph
        .nodes("s = Add a b; y = Mul s w")
        .outputs("y")
        .model(17);
    let (model, device) = rigged(Model::builder().dim("n", 8), file);
    let with = |mut context: Context, name, tensor| {
        context.set_input(name, tensor);
        context
    };
    let three = || Tensor::vector(vec![1f32; 3]);
    let plain = RunOptions::new();
    for (context, words) in [
        (ones(4, 5), "\"n\" = 5"),
        (ones(1, 9), "at most 8"),
        (with(ones(4, 4), "w", three()), "Mul"),
        (
            with(ones(3, 3), "w", Tensor::vector(vec![1i64])),
            "has type i64",
        ),
        (with(ones(1, 3), "z", three()), "does not exist"),
        (with(Context::new(), "w", three()), "is missing"),
    ] {
        assert_refused_at_once(&model, context, &plain, words);
    }
    assert_refused_at_once(
        &model,
        ones(1, 3),
        &plain.with_fetch(["z"]),
        "does not exist",
    );
    assert!(matches!(
        run(&model, ones(4, 5)),
        Err(Error::Disagreement { .. })
    ));
    assert_eq!(device.compilations(), 1);

    assert_eq!(run(&model, ones(1, 3)), Ok(vec![2.0; 3]));
    assert_eq!(device.compilations(), 2);
}

#[test]
fn only_nodes_that_are_sure_to_run_refuse_a_request() {
    let branch = |text| message().nodes(text).outputs("r");
    let choice = node("y = If c")
        .nested("then_branch", branch("r = Add a b"))
        .nested("else_branch", branch("r = Neg a"));
    let graph = pair().input("c", DType::Bool, "").nodes("unused = Sub a b");
    let (model, device) = rigged(Model::builder(), graph.node(choice).outputs("y").model(17));
    let request = |condition: bool| {
        let mut context = ones(2, 3);
        context.set_input("c", Tensor::scalar(condition));
        context
    };
    assert_refused_at_once(&model, request(true), &RunOptions::new(), "Add");
    assert_eq!(device.compilations(), 1);
    assert_eq!(run(&model, request(false)), Ok(vec![-1.0; 2]));

    let body = message()
        .input("i", DType::I64, "")
        .input("go", DType::Bool, "")
        .nodes("on = Identity go; r = Add a b")
        .outputs("on r");
    let graph = pair()
        .input("count", DType::I64, "")
        .initializer("yes", &Tensor::scalar(true))
        .node(node("y = Loop count yes").nested("body", body));
    let (model, device) = rigged(Model::builder(), graph.outputs("y").model(17));
    let mut context = ones(2, 3);
    context.set_input("count", Tensor::scalar(2i64));
    assert_refused_at_once(&model, context, &RunOptions::new(), "Add");
    assert_eq!(device.compilations(), 1);
}

#[test]
fn requests_keep_their_deadlines_while_a_variant_is_compiled() {
    let (model, device) = rigged(Model::builder(), sum());
    let submit = |options: &RunOptions| model.submit(ones(1, 2), options).unwrap();
    let hurried = RunOptions::new().with_timeout(Duration::from_millis(5));
    device.loads().close();
    let patient = submit(&RunOptions::new());
    eventually("the variant is being loaded", || device.loads().held() == 1);

    assert_eq!(submit(&hurried).wait().result, Err(runtime::Error::Timeout));
    let mut context = ones(1, 2);
    assert_eq!(
        model.run_with(&mut context, &hurried),
        Err(runtime::Error::Timeout.into())
    );
    assert!(context.input("b").is_some());
    assert_eq!(run(&model, ones(2, 2)), Ok(vec![2.0; 2]));

    device.loads().open();
    assert!(patient.wait().result.is_ok());
    assert_eq!(device.compilations(), 2);
}

#[test]
fn waiting_requests_are_limited_can_be_cancelled_and_outlive_their_model() {
    let (model, device) = rigged(Model::builder(), sum());
    let host = model.host().clone();
    let submit = || model.submit(ones(1, 2), &RunOptions::new()).unwrap();
    device.loads().close();
    let [first, second, third] = [(); 3].map(|()| submit());
    assert_eq!(submit().wait().result, Err(runtime::Error::QueueFull));
    second.ticket().cancel();
    assert_eq!(second.wait().result, Err(runtime::Error::Cancelled));

    drop(model);
    device.loads().open();
    for pending in [first, third] {
        let context = pending.wait().into_result().unwrap();
        assert_eq!(
            context.output("y"),
            Ok(&Tensor::vector(vec![2f32; 2]).into())
        );
    }
    assert!(host.networks().is_empty());
    assert_eq!(device.compilations(), 2);
}

#[test]
fn the_number_of_variants_can_be_set() {
    let graph = pair()
        .input("w", DType::F32, "1")
        .initializer("w", &Tensor::vector(vec![1f32]));
    let file = graph
        .nodes("s = Add a b; y = Mul s w")
        .outputs("y")
        .model(17);
    let mut fed = ones(1, 1);
    fed.set_input("w", Tensor::vector(vec![5f32]));

    let (model, device) = rigged(Model::builder().variants(0), file.clone());
    assert_refused_at_once(&model, ones(1, 2), &RunOptions::new(), "\"n\" = 2");
    assert_refused_at_once(&model, fed.clone(), &RunOptions::new(), "cannot be fed");
    assert_eq!(device.compilations(), 1);

    let (model, device) = rigged(Model::builder().variants(1), file);
    assert_eq!(run(&model, ones(1, 2)), Ok(vec![2.0; 2]));
    assert_eq!(run(&model, fed), Ok(vec![10.0]));
    assert_eq!(device.loaded(), 2);
}

#[test]
fn a_variant_whose_only_request_fails_is_not_kept_unless_it_is_needed_again() {
    let graph = pair().input("at", DType::I64, "2");
    let file = graph
        .nodes("s = Add a b; y = Gather s at")
        .outputs("y")
        .model(17);
    let (model, device) = rigged(Model::builder(), file);
    let mut context = ones(1, 3);
    context.set_input("at", Tensor::vector(vec![0i64, 7]));
    for (compilations, loaded) in [(2, 1), (3, 2), (3, 2)] {
        assert!(run(&model, context.clone()).is_err());
        assert_eq!(
            (device.compilations(), device.loaded()),
            (compilations, loaded)
        );
    }
}

/// `y = a + b + max(w)`, where `w` has `length` elements that are all `weight`.
fn weighted(length: usize, weight: f32) -> Message {
    let graph = pair().initializer("w", &Tensor::vector(vec![weight; length]));
    let nodes = "s = Add a b; most = ReduceMax w; y = Add s most";
    graph.nodes(nodes).outputs("y").model(17)
}

#[test]
fn a_file_that_changes_after_loading_gives_no_wrong_answer() {
    let changes: [fn(&Path, Message); 3] = [
        |path, _| fs::remove_file(path).unwrap(),
        // These keep its length and its time.
        |path, other| {
            let time = fs::metadata(path).unwrap().modified().unwrap();
            fs::write(path, other).unwrap();
            let file = fs::File::options().write(true).open(path).unwrap();
            file.set_modified(time).unwrap();
        },
        |path, other| {
            let draft = path.with_extension("new");
            fs::write(&draft, other).unwrap();
            let file = fs::File::options().write(true).open(&draft).unwrap();
            file.set_modified(fs::metadata(path).unwrap().modified().unwrap())
                .unwrap();
            fs::rename(draft, path).unwrap();
        },
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let load = |length| {
        fs::write(&path, weighted(length, 10.0)).unwrap();
        Model::builder()
            .backend(Interpreter::new())
            .load(&path)
            .unwrap()
    };
    assert_eq!(run(&load(100_000), ones(1, 2)), Ok(vec![12.0; 2]));

    // Only Unix tells when a file has changed whose time was set back.
    for change in changes.into_iter().take(if cfg!(unix) { 3 } else { 1 }) {
        let small = load(1000);
        change(&path, weighted(1000, 20.0));
        assert_eq!(run(&small, ones(1, 2)), Ok(vec![12.0; 2]));

        let large = load(100_000);
        change(&path, weighted(100_000, 20.0));
        let error = run(&large, ones(1, 2)).unwrap_err();
        assert!(error.to_string().contains("model.onnx"), "{error}");
        assert_eq!(run(&large, ones(2, 2)), Ok(vec![12.0; 2]));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_model_keeps_no_file_open() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().canonicalize().unwrap();
    let entry = |key, value| message().bytes(1, key).bytes(2, value);
    let external = message()
        .int(1, 100_000)
        .int(2, 1)
        .bytes(8, "w")
        .bytes(13, entry("location", "data"))
        .int(14, 1);
    let nodes = "s = Add a b; most = ReduceMax w; y = Add s most";
    let graph = pair().bytes(5, external).nodes(nodes).outputs("y");
    fs::write(folder.join("data"), 10f32.to_le_bytes().repeat(100_000)).unwrap();
    fs::write(folder.join("external.onnx"), graph.model(17)).unwrap();
    fs::write(folder.join("whole.onnx"), weighted(100_000, 10.0)).unwrap();

    let models =
        ["external.onnx", "whole.onnx"].map(|name| Model::load(folder.join(name)).unwrap());
    for model in &models {
        assert_eq!(run(model, ones(1, 2)), Ok(vec![12.0; 2]));
    }
    for descriptor in fs::read_dir("/proc/self/fd").unwrap().flatten() {
        let target = fs::read_link(descriptor.path()).unwrap_or_default();
        assert!(!target.starts_with(&folder), "{target:?} is open");
    }
}
