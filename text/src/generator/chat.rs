//! Turns a conversation into a prompt, with the folder's Jinja template.
//!
//! A template gives one text, in which its own special tokens would look like those that a message
//! spells out. So each of the latter is cut in two by a [mark](CUT) beforehand, and the text is
//! tokenized from cut to cut.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::settings::Settings;
use super::vocabulary::Vocabulary;
use crate::folder::{read, read_json};
use crate::tokenizer::check_length;
use crate::{Error, Result};

/// Unicode reserves this code point for a program's internal use.
const CUT: char = '\u{fdd0}';
const MOST_MESSAGES: usize = 10_000;
/// A template may take so many instructions. Real ones take a few hundred for each message.
const FUEL: u64 = 20_000_000;
const NAME: &str = "chat_template";

/// Who says a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// The application, which instructs the model.
    System,
    /// The person who asks.
    User,
    /// The model.
    Assistant,
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who says it.
    pub role: Role,
    /// What is said.
    pub content: String,
}

impl Message {
    /// A message of plain text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
        }
    }
}

pub(super) struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    named_tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    pub(super) fn load(folder: &Path, settings: &Settings) -> Result<Self> {
        let in_json = read_json::<Value>(&folder.join("chat_template.json"))?.unwrap_or_default();
        let source = read(&folder.join("chat_template.jinja"))?
            .or_else(|| in_json["chat_template"].as_str().map(str::to_owned))
            .or_else(|| settings.template.clone())
            .ok_or_else(|| {
                Error::Input("the model has no chat template; give it a raw prompt".into())
            })?;
        // Python reads each kind of line end as `\n`.
        let source = source.replace("\r\n", "\n");
        let damaged =
            |error| Error::Input(format!("the model's chat template is not usable: {error}"));
        Ok(Self {
            environment: environment(&source).map_err(damaged)?,
            source,
            named_tokens: settings.named_tokens.clone(),
        })
    }

    pub(super) fn tokenize(
        &self,
        messages: &[Message],
        vocabulary: &Vocabulary,
    ) -> Result<Vec<u32>> {
        if !(1..=MOST_MESSAGES).contains(&messages.len()) {
            let count = messages.len();
            return Err(Error::Input(format!(
                "there are {count} messages; a chat has 1 to {MOST_MESSAGES}"
            )));
        }
        check_length(messages.iter().map(|message| message.content.len()).sum())?;
        let disarm = |message| self.disarm(message, vocabulary);
        let contents: Vec<String> = messages.iter().map(disarm).collect::<Result<_>>()?;
        let text = self.render(messages, &contents)?;
        self.check_markers(&text, messages, &contents, vocabulary)?;

        let mut parts = text.split(CUT);
        let mut tokens = vocabulary.encode(parts.next().unwrap_or_default(), false)?;
        for part in parts {
            tokens.extend(vocabulary.encode_continuation(part)?);
        }
        Ok(tokens)
    }

    fn render(&self, messages: &[Message], contents: &[String]) -> Result<String> {
        let turn = |(message, content): (&Message, &String)| {
            let role = match message.role {
                Role::System => "system",
                Role::User => "user",
                Role::Assistant => "assistant",
            };
            json!({"role": role, "content": content})
        };
        let mut variables = json!(self.named_tokens);
        variables["messages"] = messages.iter().zip(contents).map(turn).collect();
        variables["add_generation_prompt"] = true.into();
        variables["tools"] = Value::Null;
        variables["documents"] = Value::Null;
        let template = self.environment.get_template(NAME);
        let text = template.and_then(|template| template.render(Serde(&variables)));
        text.map_err(|error| Error::Input(format!("the chat template fails: {error}")))
    }

    /// Whether a token has a meaning to the template in a message of this role.
    fn is_reserved(&self, token: &AddedToken, role: Role) -> bool {
        // Some tokenizers do not flag their turns' markers as special. But a model writes some
        // markers itself, such as `</think>`, and its template looks for them.
        let text = &token.content;
        let is_own = role == Role::Assistant && (text.contains("think") || text.contains("tool"));
        token.special || (!is_own && text.trim().chars().count() > 1 && self.source.contains(text))
    }

    /// A template that edits messages could join a marker from its pieces. It would then give more
    /// markers than for messages that lack the characters with which markers start.
    fn check_markers(
        &self,
        text: &str,
        messages: &[Message],
        contents: &[String],
        vocabulary: &Vocabulary,
    ) -> Result<()> {
        let added = vocabulary
            .tokenizer
            .get_added_vocabulary()
            .get_added_tokens_decoder();
        let is_marker = |token: &AddedToken| self.is_reserved(token, Role::Assistant);
        let markers = added.values().filter(|token| is_marker(token));
        let starts: BTreeSet<char> = markers
            .filter_map(|token| token.content.chars().next())
            .collect();
        let harmless = Vec::from_iter(
            contents
                .iter()
                .map(|content| content.replace(|c| starts.contains(&c), "_")),
        );
        if harmless == contents {
            return Ok(());
        }
        let count = |text: &str| {
            let found = text
                .split(CUT)
                .flat_map(|part| vocabulary.added_tokens_in(part));
            found
                .filter(|(id, _)| added.get(id).is_some_and(is_marker))
                .count()
        };
        if count(text) > count(&self.render(messages, &harmless)?) {
            let problem = "the chat template would turn a message's text into a special token";
            return Err(Error::Input(problem.to_owned()));
        }
        Ok(())
    }

    /// A message's text, with a cut in each token that has a meaning to the template.
    fn disarm(&self, message: &Message, vocabulary: &Vocabulary) -> Result<String> {
        let added = vocabulary
            .tokenizer
            .get_added_vocabulary()
            .get_added_tokens_decoder();
        let is_reserved = |id: &u32| {
            added
                .get(id)
                .is_some_and(|token| self.is_reserved(token, message.role))
        };

        let mut safe = Vec::new();
        // The next one is last. What a cut leaves is checked again, since tokens may overlap.
        let mut unchecked: Vec<&str> = message.content.rsplit(CUT).collect();
        while let Some(mut text) = unchecked.pop() {
            let mut found = vocabulary.added_tokens_in(text);
            found.retain(|(id, _)| is_reserved(id));
            if found.is_empty() {
                safe.push(text);
                continue;
            }
            for (_, (start, end)) in found.into_iter().rev() {
                let (before, after) = text.split_at(start + middle(&text[start..end])?);
                unchecked.push(after);
                text = before;
            }
            unchecked.push(text);
        }
        Ok(safe.join(CUT.encode_utf8(&mut [0; 4])))
    }
}

/// Where to cut a token, which may come with the spaces around it.
fn middle(token: &str) -> Result<usize> {
    let spaces = token.len() - token.trim_start().len();
    match token.trim().char_indices().nth(1) {
        Some((second, _)) => Ok(spaces + second),
        None => Err(Error::Input(format!(
            "a message has the special token {token:?}"
        ))),
    }
}

/// What transformers gives a template.
fn environment(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?,
    );
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    let failure = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    environment.add_function("raise_exception", move |message: String| {
        Err::<String, _>(failure(message))
    });
    environment.add_function("strftime_now", move |format: String| {
        let mut text = String::new();
        let written = write!(text, "{}", chrono::Local::now().format(&format));
        written
            .map(|()| text)
            .map_err(|_| failure(format!("{format:?} is no format for a date")))
    });
    environment.add_template_owned(NAME, without_generation_tags(source))?;
    Ok(environment)
}

/// transformers has a block `generation`, which only marks text for training.
fn without_generation_tags(source: &str) -> String {
    let mut source = source.to_owned();
    for (tag, neutral) in [("generation", "if true"), ("endgeneration", "endif")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            source = source.replace(
                &format!("{open} {tag} {close}"),
                &format!("{open} {neutral} {close}"),
            );
        }
    }
    source
}
