//! Tindra, as a program that uses `ort` sees it.

use std::sync::LazyLock;

use ort::environment::Environment;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use ort::session::{OutputSelector, RunOptions, Session};
use ort::value::{Map, Sequence, Tensor, TensorRef};
use ort::{ErrorCode, inputs};

const DIGITS: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../examples/digits/digits.onnx"
);

fn builder() -> SessionBuilder {
    static ENVIRONMENT: LazyLock<Environment> = LazyLock::new(|| {
        ort::set_api(tindra_ort::api());
        ort::init().build().unwrap()
    });
    Session::builder(&ENVIRONMENT).unwrap()
}

fn pixels() -> Vec<f32> {
    [[0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0]; 8].concat()
}

fn stroke() -> Tensor<f32> {
    Tensor::from_array(([1, 1, 8, 8], pixels())).unwrap()
}

#[test]
fn a_session_gives_what_tindra_gives() {
    let image = tindra::Tensor::from_vec(&[1, 1, 8, 8], pixels()).unwrap();
    let expected = tindra::Model::load(DIGITS)
        .unwrap()
        .run([("image", image)])
        .unwrap();
    let expected: &[f32] = expected["probabilities"].as_slice().unwrap();

    let tuned = builder()
        .with_optimization_level(GraphOptimizationLevel::Level3)
        .unwrap();
    let mut session = tuned
        .with_intra_threads(1)
        .unwrap()
        .commit_from_file(DIGITS)
        .unwrap();
    assert_eq!(session.inputs()[0].name(), "image");
    assert_eq!(
        **session.inputs()[0].dtype().tensor_shape().unwrap(),
        [-1, 1, 8, 8]
    );

    let pixels = pixels();
    let view = TensorRef::from_array_view(([1, 1, 8, 8], &*pixels)).unwrap();
    let outputs = session.run(inputs![view]).unwrap();
    let (shape, probabilities) = outputs["probabilities"]
        .try_extract_tensor::<f32>()
        .unwrap();
    assert_eq!(**shape, [1, 10]);
    assert_eq!(probabilities, expected);
}

#[test]
fn runs_can_be_awaited_fill_outputs_and_be_terminated() {
    let mut session = builder()
        .commit_from_memory(&std::fs::read(DIGITS).unwrap())
        .unwrap();
    let digit = Tensor::from_array(([1], vec![-5i64])).unwrap();
    let selector = OutputSelector::no_default()
        .with("digit")
        .preallocate("digit", digit);
    let options = RunOptions::new().unwrap().with_outputs(selector);
    let run = session.run_async(inputs![stroke()], &options).unwrap();
    let outputs = pollster::block_on(run).unwrap();
    assert_eq!(outputs["digit"].try_extract_tensor::<i64>().unwrap().1, [1]);
    drop(outputs);

    options.terminate().unwrap();
    assert!(
        session
            .run_with_options(inputs![stroke()], &options)
            .is_err()
    );
    options.unterminate().unwrap();
    assert!(
        session
            .run_with_options(inputs![stroke()], &options)
            .is_ok()
    );
}

#[test]
fn values_keep_what_they_are_given() {
    builder();
    let original = Tensor::from_array(([2, 2], vec![1i32, 2, 3, 4])).unwrap();
    let mut copy = original.clone();
    copy[[1, 0]] = 9;
    assert_eq!(copy.extract_tensor().1, [1, 2, 9, 4]);
    assert_eq!(original[[1, 0]], 3);

    let words = ["Zürich", "", "東京"];
    let strings = Tensor::from_string_array(([3], &words[..])).unwrap();
    assert_eq!(strings.try_extract_strings().unwrap().1, words);

    let map = Map::<i64, f32>::new([(4, 0.5)]).unwrap();
    assert_eq!(map.extract_key_values(), [(4, 0.5)]);
    let sequence = Sequence::new([original, copy]).unwrap();
    assert_eq!(sequence.get(1).unwrap()[[1, 0]], 9);
}

#[test]
fn failures_have_their_codes_and_causes() {
    let absent = builder().commit_from_memory(b"<html>").unwrap_err();
    assert_eq!(absent.code(), ErrorCode::InvalidProtobuf);
    let setting = builder().with_config_entry("session.gqa_value_layout", "1");
    assert_eq!(setting.err().unwrap().code(), ErrorCode::NotImplemented);

    let mut session = builder().commit_from_file(DIGITS).unwrap();
    let flat = Tensor::from_array(([64], pixels())).unwrap();
    let error = session.run(inputs![flat]).unwrap_err();
    assert_eq!(error.code(), ErrorCode::InvalidArgument);
    assert!(error.message().contains("\"image\""), "{error}");
}
