//! What requests may look like, and the limits on them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use tindra::ir::op::{FeatureOp, Lookup, MapOp, TextOp};
use tindra::ir::{Builder, Dim, Op, TensorType};
use tindra::onnx::{ExportOptions, export};
use tindra::{DType, Tensor};
use tindra_server::{Error, Server, ServerBuilder, Source};

use crate::{builder, doubling, eventually, get, one_row, post, receive, scaling, send, write};

const INFER: &str = "POST /v2/models/m/infer";

#[test]
fn json_may_nest_and_hold_what_is_not_finite() {
    let (server, _folder) = doubling(|builder| builder);
    let body = "\u{feff}{\"id\":\"NaN \\\" x\",\"inputs\":[{\"name\":\"x\",\"shape\":[2,2],\
        \"datatype\":\"FP32\",\"data\":[[NaN, -Infinity],\r\n[0.1, 3]]}]}";
    assert_eq!(
        receive(send(&server, INFER, "", body.as_bytes())).text(),
        "{\"model_name\":\"m\",\"model_version\":\"1\",\"id\":\"NaN \\\" x\",\"outputs\":\
        [{\"name\":\"y\",\"datatype\":\"FP32\",\"shape\":[2,2],\
        \"data\":[NaN,-Infinity,0.2,6.0]}]}"
    );
}

#[test]
fn a_body_may_be_one_bare_tensor() {
    let (server, _folder) = doubling(|builder| builder);
    let bytes = |numbers: [f32; 4]| numbers.map(f32::to_le_bytes).concat();
    let header = "inference-header-content-length: 0\r\n";
    let reply = receive(send(&server, INFER, header, &bytes([1.0, 2.0, 3.0, 4.0])));
    assert!(reply.body.ends_with(&bytes([2.0, 4.0, 6.0, 8.0])));
    assert!(
        reply
            .text()
            .contains(r#""shape":[2,2],"parameters":{"binary_data_size":16}"#)
    );
    receive(send(&server, INFER, header, &[0; 9])).refuses(400, "9 were given");
}

#[test]
fn bad_requests_name_their_cause() {
    let (server, _folder) = doubling(|builder| builder);
    let good = one_row(1.0);
    let twice = json!([good["inputs"][0], good["inputs"][0]]);
    for (pointer, value, message) in [
        ("/inputs/0/name", json!("z"), "input \"z\" does not exist"),
        ("/inputs/0/shape", json!([2, 1]), "has shape [2, 1]"),
        ("/inputs/0/shape", json!([-1, 2]), "negative"),
        ("/inputs/0/datatype", json!("FP64"), "has type f64"),
        ("/inputs/0/datatype", json!("float"), "not one of BOOL"),
        ("/inputs/0/data", json!(null), "needs either data or"),
        ("/inputs", json!([]), "input \"x\" is missing"),
        ("/inputs", twice, "given twice"),
        ("/inputs", json!(3), "not the JSON expected"),
    ] {
        let mut body = good.clone();
        *body.pointer_mut(pointer).unwrap() = value;
        post(&server, "/v2/models/m/infer", &body).refuses(400, message);
    }
    for (key, value, message) in [
        ("outputs", json!([{"name": "z"}]), "the model gives [\"y\"]"),
        (
            "outputs",
            json!(vec![json!({"name": ""}); 20_000]),
            "at most 16384",
        ),
        ("parameters", json!({"sequence_id": 4}), "sequence_id"),
        ("parameters", json!({"priority": -1}), "-1"),
    ] {
        let mut body = good.clone();
        body[key] = value;
        post(&server, "/v2/models/m/infer", &body).refuses(400, message);
    }
    post(&server, "/v2/models/n/infer", &good).refuses(404, "no model named \"n\"");
    post(&server, "/v2/models/m/versions/2/infer", &good).refuses(404, "it serves [1]");
    get(&server, "/v2/models/m/infer").refuses(405, "does not take GET");
    get(&server, "/v2/models/%ff").refuses(400, "UTF-8");
    let deep = "{\"x\":".repeat(100_000);
    receive(send(&server, INFER, "", deep.as_bytes())).refuses(400, "JSON");
    receive(send(&server, INFER, "x-priority: high\r\n", b"")).refuses(400, "x-priority");
}

#[test]
fn a_body_is_limited_before_and_after_decompression() {
    let (server, _folder) = doubling(|builder| builder.max_body(100_000));
    let gzip = |padding: usize| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        write!(encoder, "{}{}", one_row(1.0), " ".repeat(padding)).unwrap();
        let header = "content-encoding: gzip\r\n";
        receive(send(&server, INFER, header, &encoder.finish().unwrap()))
    };
    assert_eq!(gzip(99_000).status, 200);
    gzip(1 << 20).refuses(413, "limit of 100000 bytes");
    // The client is still sending when it is refused.
    receive(send(&server, INFER, "", &vec![b' '; 30 << 20])).refuses(413, "limit of 100000");
    receive(send(&server, INFER, "content-encoding: br\r\n", b"x")).refuses(415, "\"br\"");
    crate::eventually_measures(&server, "tindra_buffered_bytes 0");
}

#[test]
fn slow_and_surplus_clients_are_turned_away() {
    let (server, _folder) = doubling(|builder| builder.patience(Duration::from_millis(300)));
    let connect = |server: &Server| TcpStream::connect(server.address()).unwrap();
    let mut silent = connect(&server);
    let mut slow = connect(&server);
    write!(slow, "{INFER} HTTP/1.1\r\ncontent-length: 9\r\n\r\n{{").unwrap();
    receive(slow).refuses(408, "too slowly");
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);

    let (server, _folder) = doubling(|builder| builder.max_connections(1));
    let only = connect(&server);
    get(&server, "/v2").refuses(429, "connections");
    assert_eq!(get(&server, "/v2/health/live").status, 200);
    drop(only);
    eventually(|| get(&server, "/v2").status == 200);
}

#[test]
fn a_client_that_does_not_read_shuts_nobody_out() {
    let limited =
        |builder: ServerBuilder| builder.max_body(40 << 20).patience(Duration::from_secs(1));
    let (server, _folder) = doubling(limited);
    let header = "inference-header-content-length: 0\r\n";
    let mut deaf = send(&server, INFER, header, &vec![0; 32 << 20]);
    deaf.read_exact(&mut [0; 12]).unwrap();
    assert_eq!(crate::factor(&server, "m"), Some(2.0));
    crate::eventually_measures(&server, "tindra_buffered_bytes 0");
    let mut rest = Vec::new();
    _ = deaf.read_to_end(&mut rest);
    assert!(rest.len() < 32 << 20, "the connection was closed");
}

#[test]
fn everything_but_health_needs_the_token() {
    let (server, folder) = doubling(|builder| builder.token("secret"));
    for path in ["/v2", "/v2/models/m", "/metrics", "/v1/models", "/nowhere"] {
        get(&server, path).refuses(401, "Bearer");
    }
    let status = |token| {
        let header = format!("authorization: {token}\r\n");
        receive(send(&server, "GET /v2", &header, b"")).status
    };
    let tokens = ["bearer secret", "Bearer secre", "Basic secret"];
    assert_eq!(tokens.map(status), [200, 401, 401]);
    assert_eq!(
        get(&server, "/v2/health/ready").json(),
        json!({"ready": true})
    );

    let exposed = builder(&folder).listen("0.0.0.0:0").unwrap_err();
    assert_eq!(exposed, Error::NeedsToken("0.0.0.0:0".into()));
}

#[test]
fn names_stay_text_in_metrics() {
    let folder = tempfile::TempDir::new().unwrap();
    write(&folder, "model.onnx", scaling(2.0));
    let source = Source::new(folder.path()).with_name("a\"} 1\nb\\");
    let server = Server::builder()
        .source(source)
        .listen("127.0.0.1:0")
        .unwrap();
    assert_eq!(crate::factor(&server, "a%22%7D%201%0Ab%5C"), Some(2.0));
    let line = r#"tindra_rows_total{model="a\"} 1\nb\\",version="1"} 1"#;
    crate::eventually_measures(&server, line);
}

#[test]
fn strings_are_bytes_and_maps_are_a_matrix() {
    let mut graph = Builder::new();
    let x = graph
        .input(
            "x",
            TensorType::new(DType::String, [Dim::symbol("n"), 2.into()]),
        )
        .unwrap();
    let upper = graph.add(Op::Text(TextOp::Uppercase), &[x]).unwrap();
    let keys = Tensor::from_strings(&[2], ["é\",]", "b"]).unwrap();
    let positions = graph
        .add(
            Op::Feature(FeatureOp::Lookup(Lookup::new(keys.clone()).unwrap())),
            &[x],
        )
        .unwrap();
    let positions = graph.cast(positions, DType::F32).unwrap();
    let maps = graph.add(Op::Map(MapOp::Zip(keys)), &[positions]).unwrap();
    graph.output("upper", upper).unwrap();
    graph.output("maps", maps).unwrap();
    let folder = TempDir::new().unwrap();
    write(
        &folder,
        "m.onnx",
        export(&graph.finish().unwrap(), &ExportOptions::new())
            .unwrap()
            .to_bytes()
            .unwrap(),
    );
    let server = builder(folder.path().join("m.onnx"))
        .listen("127.0.0.1:0")
        .unwrap();

    let with = |data: Value| {
        let input = json!({"name": "x", "shape": [1, 2], "datatype": "BYTES", "data": data});
        json!({"inputs": [input]})
    };
    let mut request = with(json!([["é\",]", "c d"]]));
    let outputs = &post(&server, "/v2/models/m/infer", &request).json()["outputs"];
    assert_eq!(outputs[0]["data"], json!(["É\",]", "C D"]));
    assert_eq!(outputs[1]["data"], json!([0.0, 2.0]));
    request["outputs"] = json!([{"name": "maps", "parameters": {"classification": 1}}]);
    let best = &post(&server, "/v2/models/m/infer", &request).json()["outputs"][0]["data"][0];
    assert!(best.as_str().unwrap().ends_with(":1:b"));
    post(&server, "/v2/models/m/infer", &with(json!(["a", 1])))
        .refuses(400, "not a value of BYTES");
}
