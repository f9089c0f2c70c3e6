//! What a request for a completion asks for.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tindra_text::{GenerateOptions, Message, Role};

use super::Route;
use crate::failure::{Answer, Failure, require};

/// OpenAI's default for `/v1/completions`. A chat has none.
const PLAIN_MAX_TOKENS: usize = 16;
/// These are for OpenAI's bookkeeping, and do not change an answer.
const WITHOUT_EFFECT: [&str; 6] = [
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "user",
];

pub(super) struct Completion {
    pub(super) model: Option<String>,
    pub(super) prompt: Prompt,
    pub(super) options: GenerateOptions,
    pub(super) has_schema: bool,
    pub(super) is_streamed: bool,
    pub(super) streams_usage: bool,
    pub(super) priority: Option<u64>,
}

pub(super) enum Prompt {
    Chat(Vec<Message>),
    Text(String),
    Tokens(Vec<u32>),
}

/// The fields of an object that have not been read yet. `null` stands for a missing one.
struct Fields(Map<String, Value>);

impl Fields {
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Answer<Option<T>> {
        let value = self.0.remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|error| Failure::invalid(error).at(name))
    }

    fn require<T: DeserializeOwned>(&mut self, name: &str) -> Answer<T> {
        let missing = || Failure::invalid(format_args!("{name:?} is missing"));
        self.take(name)?.ok_or_else(missing)
    }

    /// Clients send some fields that we lack with the values that turn them off.
    fn refuse_the_rest(self) -> Answer<()> {
        for (name, value) in &self.0 {
            let off = match &**name {
                "n" | "best_of" => vec![json!(1)],
                "echo" | "logprobs" | "store" => vec![json!(false)],
                "top_logprobs" => vec![json!(0)],
                "tools" | "functions" | "tool_calls" | "annotations" => vec![json!([])],
                "tool_choice" | "function_call" => vec![json!("none"), json!("auto")],
                "logit_bias" => vec![json!({})],
                "modalities" => vec![json!(["text"])],
                "suffix" => vec![json!("")],
                _ => Vec::new(),
            };
            let is_harmless =
                value.is_null() || off.contains(value) || WITHOUT_EFFECT.contains(&&**name);
            require!(is_harmless, "{name:?} is not supported");
        }
        Ok(())
    }
}

impl Completion {
    pub(super) fn parse(body: Map<String, Value>, route: Route) -> Answer<Self> {
        let mut fields = Fields(body);
        let prompt = match route {
            Route::Chat => Prompt::Chat(messages(fields.require("messages")?)?),
            Route::Plain => plain_prompt(fields.require("prompt")?)?,
        };
        let mut options = sampling(&mut fields)?;
        let old_limit = fields.take("max_tokens")?;
        let usual_limit = (route == Route::Plain).then_some(PLAIN_MAX_TOKENS);
        if let Some(count) = fields
            .take("max_completion_tokens")?
            .or(old_limit)
            .or(usual_limit)
        {
            options = options.with_max_tokens(count);
        }
        let schema = fields.take("response_format")?.map(schema).transpose();
        let schema = schema
            .map_err(|failure| failure.at("response_format"))?
            .flatten();
        if let Some(schema) = &schema {
            options = options.with_json_schema(&schema.to_string());
        }
        let stream_options: Value = fields.take("stream_options")?.unwrap_or_default();
        let completion = Self {
            model: fields.take("model")?,
            prompt,
            options,
            has_schema: schema.is_some(),
            is_streamed: fields.take("stream")?.unwrap_or(false),
            streams_usage: stream_options["include_usage"] == true,
            priority: fields.take("priority")?,
        };
        fields.refuse_the_rest()?;
        Ok(completion)
    }
}

impl Prompt {
    /// How much there is to tokenize.
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Chat(messages) => messages
                .iter()
                .map(|message| message.content.len() + 32)
                .sum(),
            Self::Text(text) => text.len(),
            Self::Tokens(tokens) => tokens.len(),
        }
    }
}

/// `top_k`, `min_p`, `repetition_penalty` and `min_tokens` are not OpenAI's, but vLLM has them too.
fn sampling(fields: &mut Fields) -> Answer<GenerateOptions> {
    type Setter = fn(GenerateOptions, f32) -> GenerateOptions;
    let numbers: [(&str, Setter); 6] = [
        ("temperature", GenerateOptions::with_temperature),
        ("top_p", GenerateOptions::with_top_p),
        ("min_p", GenerateOptions::with_min_p),
        (
            "repetition_penalty",
            GenerateOptions::with_repetition_penalty,
        ),
        ("presence_penalty", GenerateOptions::with_presence_penalty),
        ("frequency_penalty", GenerateOptions::with_frequency_penalty),
    ];
    let mut options = GenerateOptions::new();
    for (name, set) in numbers {
        if let Some(number) = fields.take(name)? {
            options = set(options, number);
        }
    }
    if let Some(count) = fields.take::<i64>("top_k")? {
        options = options.with_top_k(count.try_into().unwrap_or(0));
    }
    if let Some(count) = fields.take("min_tokens")? {
        options = options.with_min_tokens(count);
    }
    if let Some(seed) = fields.take::<i64>("seed")? {
        options = options.with_seed(seed.cast_unsigned());
    }

    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a text or a list of texts")]
    enum Stops {
        One(String),
        Several(Vec<String>),
    }
    Ok(match fields.take("stop")? {
        Some(Stops::One(stop)) => options.with_stop(&stop),
        Some(Stops::Several(stops)) => stops
            .iter()
            .fold(options, |options, stop| options.with_stop(stop)),
        None => options,
    })
}

fn schema(format: Map<String, Value>) -> Answer<Option<Value>> {
    let mut format = Fields(format);
    let schema = match &*format.require::<String>("type")? {
        "text" => None,
        "json_object" => Some(json!({"type": "object"})),
        "json_schema" => Some(Fields(format.require("json_schema")?).require("schema")?),
        other => {
            return Err(Failure::invalid(format_args!(
                "the type {other:?} is not supported"
            )));
        }
    };
    format.refuse_the_rest()?;
    Ok(schema)
}

fn plain_prompt(prompt: Value) -> Answer<Prompt> {
    match prompt {
        Value::String(text) => Ok(Prompt::Text(text)),
        Value::Array(mut list) if list.len() == 1 && !list[0].is_number() => {
            plain_prompt(list.remove(0))
        }
        other => serde_json::from_value(other)
            .map(Prompt::Tokens)
            .map_err(|_| {
                Failure::invalid(
                    "prompt must be one text or one list of tokens; several are not supported",
                )
            }),
    }
}

fn messages(list: Vec<Map<String, Value>>) -> Answer<Vec<Message>> {
    let read = |(index, fields)| {
        message(Fields(fields)).map_err(|failure| failure.at(format_args!("messages[{index}]")))
    };
    list.into_iter().enumerate().map(read).collect()
}

fn message(mut fields: Fields) -> Answer<Message> {
    let role = match &*fields.require::<String>("role")? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        other => {
            return Err(Failure::invalid(format_args!(
                "the role {other:?} is not supported"
            )));
        }
    };
    let content = fields.take("content")?;
    fields.refuse_the_rest()?;
    let content = match content {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => parts
            .iter()
            .map(text_part)
            .collect::<Answer<Vec<_>>>()?
            .join("\n"),
        _ => {
            return Err(Failure::invalid(
                "content must be a text or a list of parts",
            ));
        }
    };
    Ok(Message::new(role, content))
}

fn text_part(part: &Value) -> Answer<&str> {
    let kind = &part["type"];
    require!(
        kind == "text",
        "content of the type {kind} is not supported"
    );
    part["text"]
        .as_str()
        .ok_or_else(|| Failure::invalid("a part has no text"))
}
