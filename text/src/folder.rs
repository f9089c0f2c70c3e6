//! What a Hugging Face folder says about its model.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Pooling, Result, TextOptions, Truncation};

/// Where exporters put the model, in the order in which it is sought.
pub(crate) const USUAL_MODEL_FILES: [&str; 2] = ["onnx/model.onnx", "model.onnx"];
/// The largest tokenizers take some tens of megabytes.
const LARGEST_JSON: u64 = 512 << 20;
/// `tokenizer_config.json` gives a huge length, such as 1e30, where it knows none.
pub(crate) const LONGEST_REAL_LENGTH: f64 = 1e9;

/// The ONNX model of a folder: `onnx/model.onnx`, `model.onnx`, or else the only one that there is
/// in either place.
///
/// # Errors
/// If there is none, or several of other names.
pub fn model_file(folder: impl AsRef<Path>) -> Result<PathBuf> {
    let folder = folder.as_ref();
    let mut names = Vec::new();
    for place in ["", "onnx/"] {
        for entry in std::fs::read_dir(folder.join(place))
            .into_iter()
            .flatten()
            .flatten()
        {
            names.push(format!("{place}{}", entry.file_name().to_string_lossy()));
        }
    }
    let chosen = choose_model(&names).map_err(|problem| Error::file(folder, problem))?;
    Ok(folder.join(chosen))
}

/// Picks the model among a folder's files, or says why that cannot be done.
pub(crate) fn choose_model(names: &[String]) -> Result<&str, String> {
    let is_there = |usual: &&str| names.iter().any(|name| name == usual);
    if let Some(usual) = USUAL_MODEL_FILES.into_iter().find(is_there) {
        return Ok(usual);
    }
    let is_model = |name: &&String| name.to_ascii_lowercase().ends_with(".onnx");
    let mut models: Vec<&String> = names.iter().filter(is_model).collect();
    models.sort();
    match models[..] {
        [only] => Ok(only),
        [] => Err("has no .onnx file; export the model to ONNX first".to_owned()),
        _ => Err(format!("has several models; name one of {models:?}")),
    }
}

/// A file's text without its byte-order mark, or `None` if there is no such file.
pub(crate) fn read(path: &Path) -> Result<Option<String>> {
    let mut text = String::new();
    let file = std::fs::File::open(path);
    match file.and_then(|file| file.take(LARGEST_JSON).read_to_string(&mut text)) {
        Ok(_) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::file(path, format!("cannot be read: {error}"))),
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let parsed = read(path)?
        .map(|text| serde_json::from_str(&text))
        .transpose();
    parsed.map_err(|error| Error::file(path, format!("is not as expected: {error}")))
}

/// An entry of `modules.json`.
#[derive(Deserialize)]
struct Module {
    #[serde(default)]
    path: PathBuf,
    #[serde(rename = "type")]
    class: String,
}

/// `sentence_bert_config.json`.
#[derive(Default, Deserialize)]
struct TransformerConfig {
    max_seq_length: Option<usize>,
    do_lower_case: Option<bool>,
    #[serde(default)]
    processing_kwargs: BTreeMap<String, BTreeMap<String, Value>>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl TransformerConfig {
    /// Early versions of sentence-transformers named the file after the architecture.
    fn read(folder: &Path) -> Result<Self> {
        for kind in [
            "bert",
            "roberta",
            "distilbert",
            "camembert",
            "albert",
            "xlm-roberta",
            "xlnet",
        ] {
            let path = folder.join(format!("sentence_{kind}_config.json"));
            if let Some(config) = read_json::<Self>(&path)? {
                return config.checked().map_err(|setting| {
                    Error::file(path, format!("sets {setting}, which Tindra cannot honour"))
                });
            }
        }
        Ok(Self::default())
    }

    /// The error names a setting that would change the results.
    fn checked(mut self) -> Result<Self, String> {
        for (name, value) in self.processing_kwargs.values().flatten() {
            match value.as_u64() {
                Some(length) if name == "max_length" => self.max_seq_length = Some(length as usize),
                _ if name == "padding" || (name == "truncation" && *value == true) => {}
                _ => return Err(format!("{name:?} in processing_kwargs")),
            }
        }
        for (name, value) in &self.others {
            let is_harmless = match &**name {
                "query_length" | "document_length" | "query_expansion" => value.is_null(),
                "module_output_name" => value == "token_embeddings" || value == "scores",
                _ => true,
            };
            if !is_harmless {
                return Err(name.clone());
            }
        }
        Ok(self)
    }
}

/// `config_sentence_transformers.json`.
#[derive(Default, Deserialize)]
struct PromptConfig {
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
    truncate_dim: Option<usize>,
}

/// The settings of a folder.
pub(crate) struct Folder {
    pub(crate) path: PathBuf,
    /// Their results are joined. There are none if the folder does not say.
    pub(crate) pooling: Vec<Pooling>,
    /// Whether a prompt's tokens are pooled with the text's.
    pub(crate) pools_prompt: bool,
    pub(crate) normalizes: bool,
    /// The first module that only the model itself could compute.
    pub(crate) foreign_module: Option<String>,
    pub(crate) prompts: BTreeMap<String, String>,
    pub(crate) default_prompt_name: Option<String>,
    pub(crate) max_length: Option<usize>,
    pub(crate) truncation: Truncation,
    /// How many elements of an embedding are kept, if not all.
    pub(crate) dimensions: Option<usize>,
    /// Whether texts are put in lower case before the tokenizer sees them.
    pub(crate) lowercases: bool,
    /// The tokenizer's own setting, which overrides that of a BERT `tokenizer.json`.
    pub(crate) tokenizer_lowercases: Option<bool>,
    pub(crate) first_position: u32,
    pub(crate) pad_token: Option<String>,
}

impl Folder {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let transformer = TransformerConfig::read(path)?;
        let prompts: PromptConfig =
            read_json(&path.join("config_sentence_transformers.json"))?.unwrap_or_default();
        let tokenizer: Value = read_json(&path.join("tokenizer_config.json"))?.unwrap_or_default();
        let model: Value = read_json(&path.join("config.json"))?.unwrap_or_default();

        let lengths = [
            &tokenizer["model_max_length"],
            &model["max_position_embeddings"],
        ];
        let is_real = |length: &f64| (1.0..LONGEST_REAL_LENGTH).contains(length);
        let lengths = lengths
            .into_iter()
            .filter_map(Value::as_f64)
            .filter(is_real);
        let model_length = lengths.map(|length| length as usize).min();
        // A token is a string, or an object with its settings.
        let pad_token = &tokenizer["pad_token"];
        let pad_token = pad_token.as_str().or(pad_token["content"].as_str());
        let named_prompts = prompts.prompts.into_iter().flatten();

        let mut folder = Self {
            path: path.to_owned(),
            pooling: Vec::new(),
            pools_prompt: true,
            normalizes: true,
            foreign_module: None,
            prompts: named_prompts
                .map(|(name, prompt)| (name, prompt.unwrap_or_default()))
                .collect(),
            default_prompt_name: prompts.default_prompt_name,
            max_length: transformer.max_seq_length.or(model_length),
            lowercases: transformer.do_lower_case.unwrap_or(false),
            truncation: match tokenizer["truncation_side"].as_str() {
                Some("left") => Truncation::Left,
                _ => Truncation::Right,
            },
            dimensions: prompts.truncate_dim,
            tokenizer_lowercases: tokenizer["do_lower_case"].as_bool(),
            first_position: first_position(&tokenizer, &model).unwrap_or(0),
            pad_token: pad_token.map(str::to_owned),
        };
        folder.read_modules()?;
        if folder.prompt(&TextOptions::new()).is_err() {
            return Err(Error::file(
                path,
                "names a default prompt that it does not have",
            ));
        }
        Ok(folder)
    }

    /// The prompt that a call asks for, or else the default one, which may be empty.
    pub(crate) fn prompt(&self, options: &TextOptions) -> Result<&str> {
        let name = options.prompt_name.as_ref();
        let Some(name) = name.or(self.default_prompt_name.as_ref()) else {
            return Ok("");
        };
        self.prompts.get(name).map(String::as_str).ok_or_else(|| {
            let known = Vec::from_iter(self.prompts.keys());
            Error::Input(format!("there is no prompt {name:?}; there are {known:?}"))
        })
    }

    fn read_modules(&mut self) -> Result<()> {
        let list = self.path.join("modules.json");
        let Some(modules) = read_json::<Vec<Module>>(&list)? else {
            return self.read_pooling(&self.path.join("1_Pooling/config.json"));
        };
        self.normalizes = false;
        for Module { path, class } in modules {
            let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            if !path.components().all(is_inside) {
                return Err(Error::file(list, format!("points outside, to {path:?}")));
            }
            match class.rsplit('.').next().unwrap_or_default() {
                "Transformer" => {}
                "Normalize" => self.normalizes = true,
                "Pooling" => self.read_pooling(&self.path.join(path).join("config.json"))?,
                _ => _ = self.foreign_module.get_or_insert(class),
            }
        }
        Ok(())
    }

    /// Newer files name their pooling, and older ones have a flag for each kind.
    fn read_pooling(&mut self, path: &Path) -> Result<()> {
        let Some(config) = read_json::<Value>(path)? else {
            return Ok(());
        };
        self.pools_prompt = config["include_prompt"].as_bool().unwrap_or(true);
        let names = match &config["pooling_mode"] {
            Value::Null => &[],
            Value::Array(names) => &names[..],
            name => std::slice::from_ref(name),
        };
        for name in names {
            let pooling = name.as_str().and_then(|name| name.parse().ok());
            let unknown = || Error::file(path, format!("has the unknown pooling {name}"));
            self.pooling.push(pooling.ok_or_else(unknown)?);
        }
        if names.is_empty() {
            for (pooling, _, flag) in Pooling::ALL {
                if config[format!("pooling_mode_{flag}")] == true {
                    self.pooling.push(pooling);
                }
            }
        }
        Ok(())
    }
}

/// Models such as RoBERTa number their positions from just above the padding's id. That shows in a
/// table of positions which is longer than the longest text by as much.
fn first_position(tokenizer: &Value, model: &Value) -> Option<u32> {
    let positions = model["max_position_embeddings"].as_u64()?;
    let unused = positions.checked_sub(tokenizer["model_max_length"].as_u64()?)?;
    let is_offset = unused.checked_sub(1) == Some(model["pad_token_id"].as_u64()?);
    unused.try_into().ok().filter(|_| is_offset)
}
