//! Tiny models, against what sentence-transformers made of them. `make_folders.py` writes both.

use std::path::{Path, PathBuf};

use serde_json::{Value, from_value, json};
use tempfile::TempDir;
use tindra::{Model, RunOptions};
use tindra_text::{Embedder, Error, Pooling, Reranker, TextModel, TextOptions, Truncation};

fn fixture(name: &str) -> PathBuf {
    let folders = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/folders");
    folders.join(name)
}

fn expected(name: &str) -> (Vec<String>, Vec<Value>) {
    let text = std::fs::read(fixture(name).join("expected.json")).unwrap();
    let mut json: Value = serde_json::from_slice(&text).unwrap();
    let texts = from_value(json["texts"].take()).unwrap();
    (texts, from_value(json["cases"].take()).unwrap())
}

/// A copy of the embedder's folder, with some files replaced, or removed where they are null.
fn changed(files: &[(&str, Value)]) -> TempDir {
    let copy = TempDir::new().unwrap();
    for inner in ["", "onnx", "1_Pooling"] {
        std::fs::create_dir_all(copy.path().join(inner)).unwrap();
        for entry in fixture("embedder")
            .join(inner)
            .read_dir()
            .unwrap()
            .flatten()
        {
            if entry.path().is_file() {
                let to = copy.path().join(inner).join(entry.file_name());
                std::fs::copy(entry.path(), to).unwrap();
            }
        }
    }
    for (name, content) in files {
        let path = copy.path().join(name);
        match content {
            Value::Null => std::fs::remove_file(path).unwrap(),
            // As some Windows editors would save it.
            json => std::fs::write(path, format!("\u{feff}{json}\r\n")).unwrap(),
        }
    }
    copy
}

fn assert_close(actual: &[f32], expected: &[f32]) {
    let is_close = |(a, e): (&f32, &f32)| (a - e).abs() < 1e-4;
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(is_close),
        "{actual:?} is not {expected:?}"
    );
}

fn embed(embedder: &Embedder, texts: &[String], options: TextOptions) -> Result<Vec<f32>, Error> {
    let tokenized = embedder.tokenize(texts, &options)?;
    Ok(embedder.run(&tokenized, &RunOptions::new())?.concat())
}

fn embeddings(case: &Value) -> Vec<f32> {
    let vectors: Vec<Vec<f32>> = from_value(case["embeddings"].clone()).unwrap();
    vectors.concat()
}

#[test]
fn each_pooling_and_prompt_matches_sentence_transformers() {
    let (texts, cases) = expected("embedder");
    for case in cases {
        let folder = changed(&[("1_Pooling/config.json", case["pooling"].clone())]);
        let embedder = Embedder::load(&folder).unwrap();
        assert_eq!(embedder.max_length(), 24);
        let options = match case["prompt_name"].as_str() {
            Some(name) => TextOptions::new().with_prompt_name(name),
            None => TextOptions::new(),
        };
        assert_close(
            &embed(&embedder, &texts, options).unwrap(),
            &embeddings(&case),
        );
    }
}

#[test]
fn scores_match_sentence_transformers() {
    let reranker = Reranker::load(fixture("reranker")).unwrap();
    let (texts, cases) = expected("reranker");
    for case in cases {
        let scores = reranker.score(case["query"].as_str().unwrap(), &texts);
        let expected: Vec<f32> = from_value(case["scores"].clone()).unwrap();
        assert_close(&scores.unwrap(), &expected);
    }
    assert!(Embedder::load(fixture("reranker")).is_err());
}

#[test]
fn texts_share_runs_only_where_the_model_batches() {
    let (texts, cases) = expected("embedder");
    let runs = |batching| {
        let loader = Model::builder().threads(1).batching(batching);
        let model = loader.load(fixture("embedder/onnx/model.onnx")).unwrap();
        let text = TextModel::builder().model(model.clone());
        let embedder = text.load(fixture("embedder")).unwrap().into_embedder();
        let vectors = embedder.unwrap().embed(&texts).unwrap();
        assert_close(&vectors.concat(), &embeddings(cases.last().unwrap()));
        model.host().statistics().total.runs()
    };
    assert_eq!(runs(tindra::Batching::off()), 7);
    assert!(runs(tindra::Batching::proved()) <= 3);
}

#[test]
fn pooling_is_never_guessed() {
    let (texts, cases) = expected("embedder");
    let bare = changed(&[
        ("modules.json", Value::Null),
        ("1_Pooling/config.json", Value::Null),
    ]);
    assert_eq!(Embedder::load(&bare).unwrap_err(), Error::UnknownPooling);

    let told = TextModel::builder().pooling(Pooling::Cls).load(&bare);
    let embedder = told.unwrap().into_embedder().unwrap();
    let raw = embed(&embedder, &texts, TextOptions::new().with_normalize(false));
    assert_close(&raw.unwrap(), &embeddings(&cases[0]));
    let short = embed(
        &embedder,
        &texts[..1],
        TextOptions::new().with_dimensions(2),
    )
    .unwrap();
    assert_close(&[short[0].hypot(short[1])], &[1.0]);
}

#[test]
fn what_cannot_be_honoured_is_named() {
    let dense = json!([{"path": "1_Pooling", "type": "x.Pooling"}, {"type": "x.Dense"}]);
    let outside = json!([{"path": "../other", "type": "x.Pooling"}]);
    for (file, content, message) in [
        ("modules.json", dense, "needs the module \"x.Dense\""),
        ("modules.json", outside, "points outside"),
        (
            "1_Pooling/config.json",
            json!({"pooling_mode": "sum"}),
            "pooling \"sum\"",
        ),
        (
            "sentence_bert_config.json",
            json!({"max_seq_length": 2}),
            "no room",
        ),
        ("tokenizer.json", json!({}), "is not a tokenizer"),
        ("tokenizer.json", Value::Null, "does not exist"),
        ("onnx/model.onnx", Value::Null, "has no .onnx file"),
    ] {
        let error = Embedder::load(changed(&[(file, content)])).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[test]
fn long_texts_and_foreign_ids_are_handled_as_asked() {
    let embedder = Embedder::load(fixture("embedder")).unwrap();
    let cut = |text: String, truncation| {
        embed(
            &embedder,
            &[text],
            TextOptions::new().with_truncation(truncation),
        )
    };
    let long = "cat ".repeat(22) + &"dog ".repeat(22);
    assert_eq!(
        cut(long.clone(), Truncation::Left),
        cut("dog ".repeat(22), Truncation::Refuse)
    );
    let refusal = cut(long, Truncation::Refuse).unwrap_err().to_string();
    assert!(
        refusal.contains("46 tokens, but the model takes 24"),
        "{refusal}"
    );

    let options = TextOptions::new();
    let own = embedder.adopt_ids(&[[2, 6, 3]], &options).unwrap();
    let by_ids = embedder.run(&own, &RunOptions::new());
    assert_eq!(by_ids, embedder.embed(&["cat"]));
    for foreign in [[5, 6, 7], [2, 9999, 3]] {
        assert!(embedder.adopt_ids(&[foreign], &options).is_err());
    }
}

#[test]
fn the_rarer_settings_of_a_folder_are_honoured() {
    let plain = Embedder::load(fixture("embedder")).unwrap();
    let texts = ["CAT ".repeat(20) + &"dog ".repeat(20)];
    let with = |files: &[(&str, Value)]| {
        let embedder = Embedder::load(changed(files)).unwrap();
        embed(&embedder, &texts, TextOptions::new())
    };
    let tokenizer = |settings| with(&[("tokenizer_config.json", settings)]);
    let left = TextOptions::new().with_truncation(Truncation::Left);
    assert_eq!(
        tokenizer(json!({"truncation_side": "left"})),
        embed(&plain, &texts, left)
    );
    // The vocabulary has no capitals, as it has no `?`.
    let unknown = ["? ".repeat(20) + "dog dog"];
    assert_eq!(
        tokenizer(json!({"do_lower_case": false})),
        embed(&plain, &unknown, TextOptions::new())
    );

    let settings =
        json!({"truncate_dim": 4, "prompts": {"query": "query: "}, "default_prompt_name": "query"});
    let options = TextOptions::new()
        .with_dimensions(4)
        .with_prompt_name("query");
    assert_eq!(
        with(&[("config_sentence_transformers.json", settings)]),
        embed(&plain, &texts, options)
    );

    let limited = json!({"processing_kwargs": {"text": {"max_length": 5}}});
    let files = [
        ("sentence_bert_config.json", Value::Null),
        ("sentence_roberta_config.json", limited),
    ];
    assert_eq!(
        with(&files),
        embed(&plain, &["cat cat cat".into()], TextOptions::new())
    );
}
