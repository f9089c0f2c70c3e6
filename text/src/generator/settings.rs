//! What a folder's JSON files say about generating, as onnxruntime-genai or transformers wrote
//! them.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::GenerateOptions;
use crate::folder::{LONGEST_REAL_LENGTH, read_json};
use crate::{Error, Result};

pub(super) struct Settings {
    pub(super) context_length: usize,
    /// The tokens that end an answer, as far as the files give them by number.
    pub(super) end_tokens: Vec<u32>,
    /// The texts of `bos_token`, `eos_token` and the like.
    pub(super) named_tokens: BTreeMap<String, String>,
    /// The chat template, if `tokenizer_config.json` has it.
    pub(super) template: Option<String>,
    /// How to sample where a request does not say.
    pub(super) defaults: GenerateOptions,
}

impl Settings {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let read =
            |name: &str| read_json::<Value>(&folder.join(name)).map(Option::unwrap_or_default);
        let genai = read("genai_config.json")?;
        let model = read("config.json")?;
        let generation = read("generation_config.json")?;
        let tokenizer = read("tokenizer_config.json")?;
        let token_map = read("special_tokens_map.json")?;

        let lengths = [
            &genai["model"]["context_length"],
            &model["max_position_embeddings"],
            &model["n_positions"],
            &model["text_config"]["max_position_embeddings"],
            &tokenizer["model_max_length"],
        ];
        let is_real = |length: &f64| (1.0..LONGEST_REAL_LENGTH).contains(length);
        let Some(length) = lengths.into_iter().filter_map(Value::as_f64).find(is_real) else {
            let problem = "does not say how many tokens the model takes; \
                set max_position_embeddings in config.json";
            return Err(Error::file(folder, problem));
        };

        let search = genai.get("search").unwrap_or(&generation);
        let defaults = sampling_defaults(search);
        if let Err(error) = defaults.check() {
            return Err(Error::file(folder, format!("has a bad setting: {error}")));
        }
        let end_tokens = [&genai["model"], &generation, &model].into_iter();
        Ok(Self {
            context_length: length as usize,
            end_tokens: end_tokens
                .flat_map(|file| ids(&file["eos_token_id"]))
                .collect(),
            named_tokens: named_tokens(&token_map)
                .chain(named_tokens(&tokenizer))
                .collect(),
            template: default_template(&tokenizer["chat_template"]).map(str::to_owned),
            defaults,
        })
    }
}

/// One id, or a list of them.
fn ids(value: &Value) -> impl Iterator<Item = u32> {
    let list = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    list.iter().filter_map(|id| id.as_u64()?.try_into().ok())
}

/// Each is a text, or an object with its `content`.
fn named_tokens(file: &Value) -> impl Iterator<Item = (String, String)> {
    let entries = file.as_object().into_iter().flatten();
    entries.filter_map(|(name, token)| {
        let text = token.as_str().or(token["content"].as_str())?;
        name.ends_with("_token")
            .then(|| (name.clone(), text.to_owned()))
    })
}

/// One template, or a list of named ones.
fn default_template(templates: &Value) -> Option<&str> {
    match templates {
        Value::Array(list) => {
            list.iter().find(|entry| entry["name"] == "default")?["template"].as_str()
        }
        one => one.as_str(),
    }
}

/// Files that do not sample still list values for it, which nobody chose.
fn sampling_defaults(search: &Value) -> GenerateOptions {
    let number = |name: &str| search[name].as_f64().map(|number| number as f32);
    let mut defaults = GenerateOptions::new();
    defaults.repetition_penalty = number("repetition_penalty");
    if search["do_sample"] == true {
        defaults.temperature = number("temperature").or(Some(1.0));
        defaults.top_k = search["top_k"].as_u64().map(|count| count as usize);
        defaults.top_p = number("top_p");
        defaults.min_p = number("min_p");
    }
    defaults
}
