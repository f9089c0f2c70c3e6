//! Real servers on loopback, through a minimal HTTP client. `.ci/serving-clients.py` covers gRPC
//! and TLS, with the clients that people use.

mod completions;
mod hosting;
mod protocol;
mod repository;
mod text;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;
use tindra::ir::op::BinaryOp;
use tindra::ir::{Builder, Dim, TensorType};
use tindra::onnx::{ExportOptions, export};
use tindra::{DType, Tensor};
use tindra_server::{Server, ServerBuilder, Source};

/// The bytes of a model that gives `y = factor * x`, for `x[rows, 2]`.
fn scaling(factor: f32) -> Vec<u8> {
    let mut builder = Builder::new();
    let shape = [Dim::symbol("rows"), 2.into()];
    let x = builder.input("x", TensorType::new(DType::F32, shape));
    let factor = builder.constant(Tensor::scalar(factor)).unwrap();
    let y = builder.binary(BinaryOp::Mul, x.unwrap(), factor).unwrap();
    builder.output("y", y).unwrap();
    let exported = export(&builder.finish().unwrap(), &ExportOptions::new());
    exported.unwrap().to_bytes().unwrap()
}

fn write(folder: &TempDir, name: &str, content: impl AsRef<[u8]>) {
    let path = folder.path().join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

fn builder(path: impl AsRef<Path>) -> ServerBuilder {
    let builder = Server::builder().source(Source::new(path.as_ref()));
    builder.poll_interval(Some(Duration::from_millis(10)))
}

/// Serves `m`, which doubles.
fn doubling(change: impl FnOnce(ServerBuilder) -> ServerBuilder) -> (Server, TempDir) {
    let folder = TempDir::new().unwrap();
    write(&folder, "m/1/model.onnx", scaling(2.0));
    let server = change(builder(&folder)).listen("127.0.0.1:0").unwrap();
    (server, folder)
}

struct Reply {
    status: u16,
    /// In lower case.
    headers: String,
    body: Vec<u8>,
}

impl Reply {
    fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    fn refuses(&self, status: u16, message: &str) {
        let error = &self.json()["error"];
        let text = error.as_str().or(error["message"].as_str()).unwrap();
        assert!(
            self.status == status && text.contains(message),
            "{} {text}",
            self.status
        );
    }
}

/// `request` is a method and a path, and `headers` are whole lines.
fn send(server: &Server, request: &str, headers: &str, body: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(server.address()).unwrap();
    let length = body.len();
    let head =
        format!("{request} HTTP/1.1\r\nhost: x\r\n{headers}content-length: {length}\r\n\r\n");
    stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
    stream
}

fn receive(stream: TcpStream) -> Reply {
    stream
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    let mut stream = BufReader::new(stream);
    let mut headers = String::new();
    while !headers.ends_with("\r\n\r\n") {
        assert!(stream.read_line(&mut headers).unwrap() > 0, "it was closed");
    }
    let headers = headers.to_lowercase();
    let mut lines = headers.lines();
    let length = lines.find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.unwrap().parse().unwrap()];
    stream.read_exact(&mut body).unwrap();
    Reply {
        status: headers[9..12].parse().unwrap(),
        headers,
        body,
    }
}

fn get(server: &Server, path: &str) -> Reply {
    receive(send(server, &format!("GET {path}"), "", b""))
}

fn post(server: &Server, path: &str, body: &Value) -> Reply {
    let body = body.to_string();
    receive(send(server, &format!("POST {path}"), "", body.as_bytes()))
}

fn one_row(x: f32) -> Value {
    json!({"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [x, 0]}]})
}

/// The factor of a model, which may have a version after its name.
fn factor(server: &Server, model: &str) -> Option<f64> {
    let reply = post(server, &format!("/v2/models/{model}/infer"), &one_row(1.0));
    reply.json()["outputs"][0]["data"][0].as_f64()
}

/// Waits for what must happen, however slow the machine is.
#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "it never happened"
        );
        std::thread::sleep(Duration::from_millis(3));
    }
}

#[track_caller]
fn eventually_measures(server: &Server, line: &str) {
    eventually(|| get(server, "/metrics").text().lines().any(|x| x == line));
}
