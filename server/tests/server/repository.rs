//! Versions, configurations, and files that change.

use serde_json::{Value, json};
use tempfile::TempDir;
use tindra_server::Server;

use crate::{builder, doubling, eventually, factor, get, one_row, post, scaling, write};

fn index(server: &Server) -> Value {
    post(server, "/v2/repository/index", &json!({})).json()
}

/// Waits for `m` to give `new`. Until then it must give `old`, and never fail.
fn turns(server: &Server, old: f64, new: f64) {
    eventually(|| {
        let now = factor(server, "m").unwrap();
        assert!(now == old || now == new, "{now}");
        now == new
    });
}

#[test]
fn versions_come_and_go_without_a_failed_request() {
    let (server, folder) = doubling(|builder| builder);
    write(&folder, "m/10/model.onnx", scaling(3.0));
    turns(&server, 2.0, 3.0);
    assert_eq!(
        get(&server, "/v2/models/m").json()["versions"],
        json!(["10"])
    );
    write(&folder, "m/10/model.onnx", scaling(4.0));
    turns(&server, 3.0, 4.0);
    std::fs::remove_dir_all(folder.path().join("m/10")).unwrap();
    turns(&server, 4.0, 2.0);

    write(&folder, "other.onnx", scaling(5.0));
    eventually(|| factor(&server, "other") == Some(5.0));
    std::fs::remove_file(folder.path().join("other.onnx")).unwrap();
    eventually(|| get(&server, "/v2/models/other").status == 404);
}

#[test]
fn broken_files_leave_the_old_version_serving() {
    let (server, folder) = doubling(|builder| builder);
    let reports = |position: usize, text: &str| {
        eventually(|| {
            index(&server)[position]["reason"]
                .to_string()
                .contains(text)
        });
        assert_eq!(factor(&server, "m"), Some(2.0));
    };
    let whole = scaling(3.0);
    write(&folder, "m/1/model.onnx", &whole[..whole.len() / 2]);
    reports(0, " ");
    write(&folder, "m/2/model.onnx", "");
    reports(1, " ");
    assert_eq!(index(&server)[1]["state"], "UNAVAILABLE");
    write(&folder, "m/config.pbtxt", "input [{");
    reports(0, "config.pbtxt");

    write(&folder, "m/config.pbtxt", "");
    write(&folder, "m/2/model.onnx", whole);
    turns(&server, 2.0, 3.0);
}

#[test]
fn a_configuration_is_honoured() {
    let folder = TempDir::new().unwrap();
    for version in 1..=3 {
        write(
            &folder,
            &format!("m/{version}/net.onnx"),
            scaling(version as f32),
        );
    }
    write(&folder, "m/labels.txt", "\u{feff}left\r\nright\r\n");
    let config = r#"
        name: "m"  # It's a comment [with brackets].
        platform: "onnxruntime_onnx"
        default_model_filename: "net.onnx"
        max_batch_size: 2
        input [ { name: "x" data_type: TYPE_FP32 dims: [ 2, 1 ] reshape: { shape: [ 2 ] } } ]
        output { name: "y", data_type: TYPE_FP32, dims: 2, label_filename: "labels.txt" }
        version_policy: { specific: { versions: [1, 2] } }
        dynamic_batching { preferred_batch_size: [ 2 ] max_queue_delay_microseconds: 100 }
        instance_group [ { count: 2 kind: KIND_CPU } ]
        parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
        model_warmup [ { batch_size: 1 inputs: { key: "x" value: {
            data_type: TYPE_FP32 dims: [ 2, 1 ] random_data: true } } } ]"#;
    write(
        &folder,
        "m/config.pbtxt",
        format!("\u{feff}{}", config.replace('\n', "\r\n")),
    );
    let server = builder(&folder).listen("127.0.0.1:0").unwrap();

    let metadata = get(&server, "/v2/models/m").json();
    assert_eq!(metadata["versions"], json!(["1", "2"]));
    assert_eq!(metadata["inputs"][0]["shape"], json!([-1, 2, 1]));
    let config = get(&server, "/v2/models/m/config").json();
    assert_eq!(config["input"][0]["dims"], json!([2, 1]));
    assert_eq!(
        config["dynamic_batching"]["max_queue_delay_microseconds"],
        100
    );

    let classify = |rows: usize| {
        let mut body = one_row(0.0);
        body["inputs"][0]["shape"] = json!([rows, 2, 1]);
        body["inputs"][0]["data"] = json!([1, 3, 5, 4, 0, 0][..2 * rows]);
        body["outputs"] = json!([{"name": "y", "parameters": {"classification": 1}}]);
        post(&server, "/v2/models/m/infer", &body)
    };
    let output = classify(2).json()["outputs"][0].take();
    assert_eq!(output["shape"], json!([2, 1]));
    assert_eq!(
        output["data"],
        json!(["6.000000:1:right", "10.000000:0:left"])
    );
    write(&folder, "m/config.pbtxt", "");
    eventually(|| index(&server).to_string().contains("empty or gone"));
    classify(3).refuses(400, "max_batch_size is 2");
    post(&server, "/v2/models/m/infer", &one_row(1.0)).refuses(400, "takes [-1, 2, 1]");
}

#[test]
fn settings_that_cannot_be_honoured_are_refused_by_name() {
    for (config, name) in [
        ("sequence_batching {}", "sequence_batching"),
        ("ensemble_scheduling { step [] }", "ensemble_scheduling"),
        ("backend: \"python\"", "backend \"python\""),
        ("instance_group { kind: KIND_GPU }", "KIND_GPU"),
        ("response_cache { enable: true }", "response_cache"),
        (
            "optimization { execution_accelerators {} }",
            "execution_accelerators",
        ),
        ("parameters { key: \"x\" }", "the parameter \"x\""),
        ("input { name: \"z\" }", "input \"z\""),
        ("input { name: \"x\" data_type: TYPE_INT64 }", "TYPE_INT64"),
        ("input { name: \"x\" dims: [-1, 3] }", "[-1, 3]"),
        (
            "default_model_filename: \"../../model.onnx\"",
            "leaves the model's folder",
        ),
        (
            "output { name: \"y\" label_filename: \"/labels\" }",
            "leaves the model's folder",
        ),
    ] {
        let folder = TempDir::new().unwrap();
        write(&folder, "m/1/model.onnx", scaling(2.0));
        write(&folder, "m/config.pbtxt", config);
        let refusal = builder(&folder)
            .listen("127.0.0.1:0")
            .unwrap_err()
            .to_string();
        assert!(refusal.contains(name), "{refusal}");
    }
}

#[test]
fn clients_load_only_if_allowed_and_only_from_the_repository() {
    let control = |server: &Server, rest: &str, body: Value| {
        post(server, &format!("/v2/repository/models/{rest}"), &body)
    };
    let (server, _folder) = doubling(|builder| builder);
    control(&server, "m/unload", json!({})).refuses(403, "--allow-loading");

    let (server, folder) = doubling(|builder| builder.allow_loading(true));
    assert_eq!(control(&server, "m/unload", json!({})).status, 200);
    post(&server, "/v2/models/m/infer", &one_row(1.0)).refuses(400, "unloaded");
    assert_eq!(index(&server)[0]["state"], "UNAVAILABLE");
    control(&server, "m%2F1/load", json!({})).refuses(404, "no model");
    let upload = json!({"parameters": {"file:1/model.onnx": "AA=="}});
    control(&server, "m/load", upload).refuses(400, "only from the repository");
    write(&folder, "m/2/model.onnx", scaling(3.0));
    assert_eq!(control(&server, "m/load", json!({})).status, 200);
    assert_eq!(factor(&server, "m"), Some(3.0));
}

#[test]
fn a_repository_of_one_model_answers_to_its_given_name_too() {
    let folder = TempDir::new().unwrap();
    write(&folder, "m/1/model.onnx", scaling(2.0));
    let source = tindra_server::Source::new(folder.path()).with_name("service");
    let server = Server::builder()
        .source(source)
        .listen("127.0.0.1:0")
        .unwrap();
    assert_eq!(
        ["m", "service"].map(|name| factor(&server, name)),
        [Some(2.0); 2]
    );
}
