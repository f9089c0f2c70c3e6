//! Generates text with a decoder.
//!
//! A [`Generator`] checks each request, and hands it to the [engine] as a [stream]. The engine's
//! thread runs the [decoder] one step at a time, for as many streams as can share that step.

mod bounds;
mod builder;
mod chat;
mod decoder;
mod engine;
mod generation;
mod options;
mod sampling;
mod schema;
mod settings;
mod slots;
mod stream;
mod vocabulary;
mod writing;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub use builder::GeneratorBuilder;
use chat::ChatTemplate;
pub use chat::{Message, Role};
use decoder::Decoder;
use engine::Event;
pub use generation::{Finish, Generation, Piece};
pub use options::GenerateOptions;
use schema::Schemas;
use settings::Settings;
use stream::Stream;
use tindra::{Model, RunOptions};
use vocabulary::Vocabulary;

use crate::{Error, Result};

/// Beyond so many generations that run or wait, a new one is refused.
const MOST_GENERATIONS: usize = 4096;

/// A language model that continues prompts. It is cheap to clone, and generations that run at once
/// share each step of the model.
///
/// ```no_run
/// use tindra::RunOptions;
/// use tindra_text::{GenerateOptions, Generator, Message, Role};
///
/// let generator = Generator::load("SmolLM2-135M-Instruct")?;
/// let prompt = generator.tokenize_chat(&[Message::new(Role::User, "Why is the sky blue?")])?;
/// let options = GenerateOptions::new().with_max_tokens(100);
/// for piece in generator.generate(prompt, &options, &RunOptions::new())? {
///     print!("{}", piece?.text);
/// }
/// # Ok::<(), tindra_text::Error>(())
/// ```
#[derive(Clone)]
pub struct Generator(Arc<Shared>);

struct Shared {
    decoder: Arc<Decoder>,
    vocabulary: Arc<Vocabulary>,
    settings: Settings,
    /// A folder without a usable template can still continue plain text.
    template: Result<ChatTemplate>,
    schemas: Schemas,
    /// The most tokens that the caches' budget has room for.
    most_cached: usize,
    events: flume::Sender<Event>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        _ = self.events.send(Event::Closed);
    }
}

impl Generator {
    /// Loads a folder, or one of its `.onnx` files, on the process-wide host.
    ///
    /// # Errors
    /// See [`GeneratorBuilder::load`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::builder().load(path)
    }

    /// Starts from the default settings.
    pub fn builder() -> GeneratorBuilder {
        GeneratorBuilder::default()
    }

    /// The decoder, as it was compiled: with caches, and with logits for the last position only.
    pub fn model(&self) -> &Model {
        &self.0.decoder.model
    }

    /// The most tokens that a prompt and its answer can have together.
    pub fn context_length(&self) -> usize {
        self.0.decoder.bounds.length.min(self.0.most_cached)
    }

    /// One more than the greatest token.
    pub fn vocabulary_size(&self) -> usize {
        let own = self.0.decoder.vocabulary_size;
        own.unwrap_or_else(|| self.0.vocabulary.len())
    }

    /// The tokens of a prompt without a template. Special tokens that it spells out are recognised.
    ///
    /// # Errors
    /// If the text has more than 1 MiB.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.0.vocabulary.encode(text, true)
    }

    /// The tokens of a conversation in the folder's chat template, up to where the assistant
    /// answers. Special tokens that a message spells out stay plain text.
    ///
    /// # Errors
    /// If the folder has no template, the template refuses the messages, or they have more than
    /// 1 MiB.
    pub fn tokenize_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let template = self.0.template.as_ref().map_err(Error::clone)?;
        template.tokenize(messages, &self.0.vocabulary)
    }

    /// Starts to continue a prompt. Of `run`, the priority applies, and the deadline, which is for
    /// the whole answer.
    ///
    /// # Errors
    /// If the prompt is empty or too long, an option is out of range, the schema cannot be
    /// enforced, or 4,096 generations are open.
    pub fn generate(
        &self,
        prompt: Vec<u32>,
        options: &GenerateOptions,
        run: &RunOptions,
    ) -> Result<Generation> {
        let run = run.starting_now();
        self.check_prompt(&prompt)?;
        options.check()?;
        // Each stream holds the vocabulary, as does the generator.
        if Arc::strong_count(&self.0.vocabulary) > MOST_GENERATIONS {
            return Err(tindra::runtime::Error::QueueFull.into());
        }
        let (sender, pieces) = flume::unbounded();
        let stream = Stream::new(self, prompt, options, &run, sender)?;
        // If the engine has gone, the generation says so.
        _ = self.0.events.send(Event::Arrived(Box::new(stream)));
        Ok(Generation::new(self.clone(), pieces))
    }

    fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        let (length, size) = (prompt.len(), self.vocabulary_size());
        let context = self.0.decoder.bounds.length;
        let problem = if length == 0 {
            "the prompt is empty".to_owned()
        } else if length >= context {
            format!("the prompt has {length} tokens, but the model takes {context} with the answer")
        } else if length >= self.0.most_cached {
            let most = self.0.most_cached;
            format!("the prompt has {length} tokens, but the caches' memory has room for {most}")
        } else if let Some(token) = prompt.iter().find(|&&token| token as usize >= size) {
            format!("the prompt has the token {token}, but the model knows only {size}")
        } else {
            return Ok(());
        };
        Err(Error::Input(problem))
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator")
            .field("context_length", &self.context_length())
            .finish_non_exhaustive()
    }
}
