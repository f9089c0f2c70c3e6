//! Fuzzes the parsers that are our own. `TINDRA_MUTATIONS` sets the number of mutants.

use std::sync::Arc;
use std::time::Instant;

use prost::Message;
use serde_json::Value;
use tindra::{DType, Tensor};

use super::{infer, numbers};
use crate::grpc;
use crate::net::Arrival;
use crate::net::budget::Budget;
use crate::oip::datatype::{self, Declaration};
use crate::proto::{InferTensor, ModelInferRequest, TensorContents, parse_config};

const TOKENS: [&str; 24] = [
    "[",
    "]",
    ",",
    "\"",
    "\\",
    "{",
    "}",
    ":",
    "-",
    "0",
    "1",
    "1.0",
    "-1",
    "1e99",
    "NaN",
    "-Infinity",
    "null",
    "true",
    "[]",
    "é",
    "BOOL",
    "INT8",
    "4294967296",
    "9223372036854775807",
];

fn mutants() -> u64 {
    std::env::var("TINDRA_MUTATIONS").map_or(5000, |count| count.parse().unwrap())
}

fn arrival() -> Arrival {
    Arrival {
        time: Instant::now(),
        schedule: Default::default(),
        charge: Arc::new(Arc::new(Budget::new(1 << 20)).open()),
    }
}

fn mutate(original: &[u8], seed: u64) -> Vec<u8> {
    let mut dice = fastrand::Rng::with_seed(seed);
    let mut bytes = original.to_vec();
    for _ in 0..dice.usize(1..3) {
        let start = dice.usize(..=bytes.len());
        let end = bytes.len().min(start + dice.usize(..3));
        let new = match dice.u8(..4) {
            0 => vec![dice.u8(..)],
            1 => Vec::new(),
            _ => dice.choice(TOKENS).unwrap().into(),
        };
        bytes.splice(start..end, new);
    }
    bytes
}

/// The plain way to read data.
fn flatten(data: &Value, numbers: &mut Vec<f64>) {
    match data {
        Value::Array(items) => items.iter().for_each(|item| flatten(item, numbers)),
        Value::Bool(flag) => numbers.push(f64::from(*flag)),
        other => numbers.push(other.as_f64().unwrap_or(f64::NAN)),
    }
}

#[test]
fn mutated_json_is_refused_or_read_as_a_library_reads_it() {
    let body =
        br#"{"inputs":[{"name":"x","shape":[2,2],"datatype":"FP64","data":[[1,-2.5],[30,4e2]]},
        {"name":"y","shape":[3],"datatype":"INT8","data":[1,0,-12]}],"parameters":{"priority":1}}"#;
    let mut read = 0;
    for seed in 0..mutants() {
        let body = mutate(body, seed);
        let Ok(request) = infer::read(&body, None, &arrival()) else {
            continue;
        };
        let Ok(json) = serde_json::from_slice::<Value>(&body) else {
            continue;
        };
        for (position, (_, tensor)) in request.inputs.iter().enumerate() {
            let mut expected = Vec::new();
            flatten(&json["inputs"][position]["data"], &mut expected);
            let actual = tensor.to_floats().unwrap();
            let agrees = |(a, e): (&f64, &f64)| e.is_nan() || (a - e).abs() <= 1e-15 * e.abs();
            let is_same =
                actual.len() == expected.len() && actual.iter().zip(&expected).all(agrees);
            assert!(is_same, "{tensor:?} from {json}");
        }
        read += 1;
    }
    assert!((mutants() / 20..mutants() / 2).contains(&read), "{read}");
}

#[test]
fn mutated_binary_grpc_and_configurations_never_panic() {
    let json = br#"{"inputs":[{"name":"x","shape":[1,2],"datatype":"FP32",
        "parameters":{"binary_data_size":8}}]}"#;
    let binary = [&json[..], &[0; 8]].concat();
    let input = InferTensor {
        name: "x".into(),
        datatype: "INT8".into(),
        shape: vec![1, 2],
        contents: Some(TensorContents {
            int_contents: vec![1, -2],
            ..Default::default()
        }),
        ..Default::default()
    };
    let message = ModelInferRequest {
        inputs: vec![input],
        ..Default::default()
    };
    let message = message.encode_to_vec();
    let config = br#"max_batch_size: 8 input [{ name: "x" dims: [-1, 3] }] dynamic_batching {}"#;

    let mut accepted = [0; 3];
    for seed in 0..mutants() {
        let body = mutate(&binary, seed);
        let length = body.len().saturating_sub(8) + seed as usize % 3 / 2 * 9;
        accepted[0] += u64::from(infer::read(&body, Some(length), &arrival()).is_ok());
        if let Ok(request) = grpc::codec::decode(mutate(&message, seed).into()) {
            accepted[1] += u64::from(grpc::infer::read(request, &arrival()).is_ok());
        }
        let text = mutate(config, seed);
        accepted[2] += u64::from(parse_config(&String::from_utf8_lossy(&text)).is_ok());
    }
    let is_mixed = |count: &u64| (mutants() / 100..mutants() / 2).contains(count);
    assert!(accepted.iter().all(is_mixed), "{accepted:?}");
}

#[test]
fn a_message_of_countless_inputs_is_not_decoded() {
    let empty_inputs = [5 << 3 | 2, 0].repeat(100_000);
    let refusal = grpc::codec::decode::<ModelInferRequest>(empty_inputs.into()).unwrap_err();
    assert!(refusal.message().contains("fields"));
}

fn read(datatype: &str, shape: &[i64], data: &str) -> Result<Tensor, String> {
    let quoted = numbers::quote_not_finite(data.as_bytes()).unwrap_or(data.into());
    let declared = Declaration::new(datatype, shape).unwrap();
    let read = numbers::read(
        str::from_utf8(&quoted).unwrap(),
        &declared,
        &arrival().charge,
    );
    read.map_err(|failure| failure.message)
}

#[test]
fn every_value_of_every_type_survives_json() {
    let mut dice = fastrand::Rng::with_seed(0);
    for &dtype in DType::ALL {
        let Some(name) = datatype::name(dtype) else {
            continue;
        };
        let bytes = Vec::from_iter((0..4000 * dtype.bits() / 8).map(|_| dice.u8(..)));
        let tensor = Tensor::from_bytes(dtype, &[4000], &bytes).unwrap();
        let mut json = Vec::new();
        numbers::write(&tensor, &mut json).unwrap();
        let back = read(name, &[4000], str::from_utf8(&json).unwrap()).unwrap();
        // NaN loses its payload.
        let shown = |tensor: &Tensor| format!("{:?}", tensor.to_floats().unwrap());
        assert!(back == tensor || (dtype.is_float() && shown(&back) == shown(&tensor)));
    }
}

#[test]
fn data_that_does_not_fit_is_named() {
    let too_deep = "[".repeat(40) + "1" + &"]".repeat(40);
    for (datatype, shape, data, message) in [
        (
            "FP32",
            &[2, 3][..],
            "[[1,2],[3,4],[5,6]]",
            "a list of 2 elements",
        ),
        ("FP32", &[3], "[1, 2, 3, 4]", "but there are more"),
        ("FP32", &[3], "[1,     2]", "needs 3 elements"),
        ("FP32", &[1 << 40], "[1]", "but there are fewer"),
        ("FP32", &[1], "[1e39]", "\"1e39\" is not a value of FP32"),
        ("FP32", &[1], "[null]", "\"null\" is not"),
        ("UINT8", &[1], "[256]", "not a value of UINT8"),
        ("INT64", &[1], "[1.5]", "not a value of INT64"),
        ("INT64", &[1], &too_deep, "nests more than 32"),
    ] {
        let refusal = read(datatype, shape, data).unwrap_err();
        assert!(refusal.contains(message), "{refusal}");
    }
    let whole = read("INT64", &[1, 2], "[[3.0, -9223372036854775808]]").unwrap();
    assert_eq!(whole.to_ints().unwrap(), [3, i64::MIN]);
}
