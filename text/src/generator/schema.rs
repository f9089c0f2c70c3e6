//! Holds an answer to a JSON Schema, by ruling out each token that could not lead to a fit.

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{JsonCompileOptions, Matcher, ParserFactory};
use serde_json::{Value, json};

use super::engine::no_thread;
use super::vocabulary::Vocabulary;
use crate::{Error, Result};

const LARGEST_SCHEMA: usize = 1 << 20;
/// The most objects in a schema. The library recurses once for each property and each reference.
const MOST_OBJECTS: usize = 5000;
/// That recursion takes up to 10 KiB a level in a debug build. Only what is touched is allocated.
const STACK_BYTES: usize = 128 << 20;

/// How a date starts if it exists, and programs can read it. The library's own pattern allows the
/// year 0, and 29 February of any year.
const REAL_DATE: &str = concat!(
    "^(([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-(0[13-9]|1[0-2]|02-[01]|02-2[0-8])",
    "|([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29)"
);

/// Compiles schemas for one vocabulary. Its index of the tokens is built on first use.
#[derive(Default)]
pub(super) struct Schemas(OnceLock<Result<ParserFactory, String>>);

/// How far one answer has got in its schema.
pub(super) struct Constraint(Matcher);

/// The library's messages go on with a dump of its state.
fn unenforceable(error: impl ToString) -> Error {
    let message = error.to_string();
    let cause = match message.lines().next().unwrap_or_default() {
        cause if cause.contains("NoExtensionBias") => "nothing fits it",
        cause if cause.contains("left-recursive") => "it allows too many choices at one place",
        cause => cause,
    };
    Error::Input(format!("the JSON schema cannot be enforced: {cause}"))
}

impl Schemas {
    pub(super) fn compile(&self, schema: &str, vocabulary: &Vocabulary) -> Result<Constraint> {
        if schema.len() > LARGEST_SCHEMA {
            return Err(unenforceable("it has more than 1 MiB"));
        }
        let mut schema = match serde_json::from_str(schema).map_err(unenforceable)? {
            Value::Bool(true) => json!({}),
            schema @ Value::Object(_) => schema,
            _ => return Err(unenforceable("it is not an object")),
        };
        if objects(&schema) > MOST_OBJECTS {
            return Err(unenforceable(format!("it has over {MOST_OBJECTS} parts")));
        }
        require_real_dates(&mut schema);
        // A small model that is free to write spaces may write nothing else.
        let layout = JsonCompileOptions {
            item_separator: ", ".to_owned(),
            key_separator: ": ".to_owned(),
            whitespace_flexible: false,
            ..JsonCompileOptions::default()
        };
        layout.apply_to(&mut schema);

        let factory = self.0.get_or_init(|| index(vocabulary));
        let factory = factory.as_ref().map_err(unenforceable)?;
        let compile =
            || Matcher::new(factory.create_parser(TopLevelGrammar::from_json_schema(schema)));
        let matcher = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
            let compiling = thread.spawn_scoped(scope, compile).map_err(no_thread)?;
            compiling
                .join()
                .map_err(|_| unenforceable("it is malformed"))
        })?;
        match matcher.get_error() {
            Some(error) => Err(unenforceable(error)),
            None => Ok(Constraint(matcher)),
        }
    }
}

/// `true` and `false` are schemas too.
fn objects(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(objects).sum::<usize>(),
        Value::Array(items) => items.iter().map(objects).sum(),
        other => usize::from(other.is_boolean()),
    }
}

fn require_real_dates(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(require_real_dates),
        Value::Object(fields) => {
            for (key, value) in fields.iter_mut() {
                // These hold answers, not schemas.
                if key != "const" && key != "enum" {
                    require_real_dates(value);
                }
            }
            if let Some("date" | "date-time") = fields.get("format").and_then(Value::as_str)
                && let Value::Array(all) = fields.entry("allOf").or_insert(json!([]))
            {
                all.push(json!({ "pattern": REAL_DATE }));
            }
        }
        _ => {}
    }
}

fn index(vocabulary: &Vocabulary) -> Result<ParserFactory, String> {
    let description =
        serde_json::to_value(&vocabulary.tokenizer).map_err(|error| error.to_string())?;
    // The library panics on some vocabularies.
    let read = || {
        llguidance::token_bytes_from_tokenizer_json(&description).map_err(|error| error.to_string())
    };
    let words = std::panic::catch_unwind(read).map_err(|_| "the tokens have no bytes")??;
    let end = vocabulary
        .end_tokens
        .first()
        .ok_or("the model has no token that ends an answer")?;
    let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, *end), &words);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(
        trie.with_eos_tokens(&vocabulary.end_tokens),
    ));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
    factory.quiet();
    Ok(factory)
}

impl Constraint {
    pub(super) fn rule_out(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.0.compute_mask_or_eos().map_err(unenforceable)?;
        for (token, logit) in logits.iter_mut().enumerate() {
            if token >= allowed.len() || !allowed.is_allowed(token as u32) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    /// Returns whether nothing can follow the token.
    pub(super) fn advance(&mut self, token: u32) -> Result<bool> {
        self.0.consume_token(token).map_err(unenforceable)?;
        Ok(self.0.is_stopped())
    }
}
