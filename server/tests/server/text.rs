//! OpenAI's and TEI's routes, on the text crate's tiny models.

use serde_json::{Value, json};
use tindra_server::Server;

use crate::{builder, get, post};

const FOLDERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../text/tests/folders");

fn start() -> Server {
    builder(FOLDERS).listen("127.0.0.1:0").unwrap()
}

fn expected(name: &str) -> Value {
    let text = std::fs::read(format!("{FOLDERS}/{name}/expected.json")).unwrap();
    serde_json::from_slice(&text).unwrap()
}

fn is_close(a: &Value, b: &Value) -> bool {
    (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() < 1e-4
}

#[test]
fn both_routes_embed() {
    let server = start();
    let expected = expected("embedder");
    let vectors = &expected["cases"][2]["embeddings"];
    let request = json!({"model": "owner/embedder", "input": expected["texts"]});
    let openai = post(&server, "/v1/embeddings", &request).json();
    let request = json!({"inputs": expected["texts"], "normalize": false});
    let tei = post(&server, "/embed", &request).json();
    for (text, element) in (0..7).flat_map(|text| (0..8).map(move |element| (text, element))) {
        assert!(is_close(
            &openai["data"][text]["embedding"][element],
            &vectors[text][element]
        ));
        assert!(is_close(&tei[text][element], &vectors[text][element]));
    }
    let one = post(&server, "/v1/embeddings", &json!({"input": "the cat"})).json();
    assert_eq!(one["usage"]["total_tokens"], 4);
    assert_eq!(
        get(&server, "/v1/models").json()["data"][0]["id"],
        "embedder"
    );
    assert_eq!(get(&server, "/info").json()["max_input_length"], 24);
}

#[test]
fn texts_are_ranked_best_first() {
    let expected = expected("reranker");
    let case = &expected["cases"][0];
    let request = json!({"query": case["query"], "texts": expected["texts"], "return_text": true});
    let ranks = post(&start(), "/rerank", &request).json();
    let ranks = ranks.as_array().unwrap();
    assert!(ranks.len() == 7 && ranks.is_sorted_by_key(|x| -x["score"].as_f64().unwrap()));
    for rank in ranks {
        let index = rank["index"].as_u64().unwrap() as usize;
        let logit = case["scores"][index].as_f64().unwrap();
        assert!(is_close(
            &rank["score"],
            &json!(1.0 / (1.0 + (-logit).exp()))
        ));
        assert_eq!(rank["text"], expected["texts"][index]);
    }
}

#[test]
fn each_route_refuses_in_its_own_dialect() {
    let server = start();
    for (body, status, message) in [
        (json!({"input": "a", "model": "other"}), 404, "no model"),
        (
            json!({"input": "a", "model": "reranker"}),
            400,
            "does not embed",
        ),
        (json!({"input": []}), 400, "empty"),
        (json!({"input": vec!["a"; 2049]}), 400, "at most 2048"),
        (json!({"input": [[9906, 1917]]}), 400, "LangChain"),
        (json!({"input": "a", "dimensions": 9}), 400, "from 1 to 8"),
    ] {
        let reply = post(&server, "/v1/embeddings", &body);
        reply.refuses(status, message);
        assert_eq!(reply.json()["error"]["type"], "invalid_request_error");
    }
    let long = json!({"inputs": "a ".repeat(30), "truncate": false});
    post(&server, "/embed", &long).refuses(422, "32 tokens, but the model takes 24");
    let prompted = json!({"inputs": "a", "prompt_name": "passage"});
    post(&server, "/embed", &prompted).refuses(422, "[\"query\"]");
}

#[test]
fn a_version_that_cannot_read_text_replaces_none_that_can() {
    let folder = tempfile::TempDir::new().unwrap();
    let copy = |version: u32, name: &str| {
        let bytes = std::fs::read(format!("{FOLDERS}/embedder/{name}")).unwrap();
        crate::write(&folder, &format!("m/{version}/{name}"), bytes);
    };
    for name in [
        "onnx/model.onnx",
        "tokenizer.json",
        "config.json",
        "1_Pooling/config.json",
    ] {
        copy(1, name);
    }
    let server = builder(&folder).listen("127.0.0.1:0").unwrap();
    copy(2, "onnx/model.onnx");
    let index = || post(&server, "/v2/repository/index", &json!({})).text();
    crate::eventually(|| index().contains("has no tokenizer.json"));
    assert_eq!(post(&server, "/embed", &json!({"inputs": "a"})).status, 200);
}
