//! OpenAI's routes for generating, on the text crate's tiny decoder.

use std::io::Read;

use serde_json::{Value, json};
use tindra_server::Server;

use crate::{builder, eventually_measures, one_row, post, send};

const CHAT: &str = "/v1/chat/completions";

fn start() -> Server {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../text/tests/decoders/genai");
    builder(folder).listen("127.0.0.1:0").unwrap()
}

fn chat(mut settings: Value) -> Value {
    if settings.get("messages").is_none() {
        settings["messages"] =
            json!([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]);
    }
    settings
}

#[test]
fn a_streamed_answer_is_the_whole_one_in_pieces() {
    let server = start();
    let mut request = chat(json!({"max_tokens": 30, "min_tokens": 30, "n": 1, "tools": null}));
    let whole = post(&server, CHAT, &request).json();
    assert_eq!(whole["choices"][0]["finish_reason"], "length");
    assert_eq!(whole["usage"]["completion_tokens"], 30);

    request["stream"] = true.into();
    request["stream_options"] = json!({"include_usage": true});
    let (route, body) = (format!("POST {CHAT}"), request.to_string());
    let mut received = String::new();
    let mut stream = send(&server, &route, "connection: close\r\n", body.as_bytes());
    stream.read_to_string(&mut received).unwrap();
    let mut events = Vec::from_iter(
        received
            .lines()
            .filter_map(|line| line.strip_prefix("data: ")),
    );
    assert_eq!(events.pop(), Some("[DONE]"));
    let mut chunks = Vec::<Value>::from_iter(events.iter().map(|event| event.parse().unwrap()));
    let usage = &chunks.pop().unwrap()["usage"];
    assert_eq!(usage["total_tokens"], whole["usage"]["total_tokens"]);
    assert!(usage["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(0));
    let texts = chunks
        .iter()
        .map(|chunk| chunk["choices"][0]["delta"]["content"].as_str().unwrap());
    assert_eq!(
        String::from_iter(texts),
        whole["choices"][0]["message"]["content"]
    );
    eventually_measures(
        &server,
        r#"tindra_requests_total{model="genai",version="1",outcome="succeeded"} 2"#,
    );
}

#[test]
fn a_plain_prompt_is_text_or_tokens_and_takes_a_schema() {
    let server = start();
    let format =
        json!({"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "é\n"}}});
    for prompt in [
        json!("ab"),
        json!(["ab"]),
        json!([66, 67]),
        json!([[66, 67]]),
    ] {
        let request = json!({"model": "genai", "prompt": prompt, "response_format": format});
        let reply = post(&server, "/v1/completions", &request).json();
        let text = reply["choices"][0]["text"].as_str().unwrap();
        assert_eq!(text.parse::<Value>().unwrap(), "é\n");
        assert_eq!(reply["usage"]["prompt_tokens"], 2);
    }
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let server = start();
    let image = json!([{"role": "user", "content": [{"type": "image_url"}]}]);
    for (settings, cause) in [
        (json!({"n": 2}), "\"n\" is not supported"),
        (json!({"logprobs": true}), "logprobs"),
        (json!({"tools": [{}]}), "tools"),
        (json!({"temperature": "hot"}), "temperature"),
        (json!({"top_p": 7}), "top_p"),
        (json!({"messages": image}), "image_url"),
        (
            json!({"messages": [{"role": "tool", "content": ""}]}),
            "messages[0]: the role \"tool\"",
        ),
        (
            json!({"messages": [{"role": "user", "content": "x".repeat(500)}], "stream": true}),
            "takes 400",
        ),
        (json!({"response_format": {"type": "yaml"}}), "yaml"),
    ] {
        post(&server, CHAT, &chat(settings)).refuses(400, cause);
    }
    post(&server, "/v1/completions", &json!({"prompt": ["a", "b"]})).refuses(400, "several");
    post(
        &server,
        "/v1/embeddings",
        &json!({"model": "genai", "input": "a"}),
    )
    .refuses(400, "embed");
    post(&server, "/v2/models/genai/infer", &one_row(1.0)).refuses(400, "generates text");
}
