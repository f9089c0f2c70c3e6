//! `tindra generate`: continues a prompt, or chats.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tindra::{Host, RunOptions};
use tindra_text::{GenerateOptions, Generator, Message, Role};

use crate::files::read_text;
use crate::options::{Options, bytes, count};
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// A language model's folder, one of its .onnx files, or hf:OWNER/NAME[/FILE]
    #[arg(value_name = "FOLDER")]
    pub path: PathBuf,
    /// What to answer [default: chat, with a message on each line of standard input]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Continue the text as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The instructions that a chat starts with
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    caches: CacheFlags,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (the defaults are the folder's)")]
struct SamplingFlags {
    /// The most tokens in an answer
    #[arg(long, value_name = "N", value_parser = count(1, u32::MAX.into()))]
    max_tokens: Option<usize>,
    /// With 0 the likeliest token is taken
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Sample from only so many tokens
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Sample from the fewest tokens that together have this probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Leave out tokens with less than this share of the greatest probability
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, tokens that have occurred become less likely
    #[arg(long, value_name = "FACTOR")]
    repetition_penalty: Option<f32>,
    /// Make sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the answer before this text; repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Allow only an answer that fits this JSON Schema
    #[arg(long, value_name = "FILE.json")]
    json_schema: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Generating")]
pub struct CacheFlags {
    /// The most memory for a language model's caches [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    pub cache_memory: Option<usize>,
    /// Round cached keys and values to f16, which halves their memory
    #[arg(long)]
    pub f16_cache: bool,
}

impl CacheFlags {
    pub fn load(&self, path: &Path, options: &Options, host: &Host) -> Result<Generator> {
        let mut builder = Generator::builder()
            .loader(options.builder(host)?)
            .f16_cache(self.f16_cache);
        if let Some(bytes) = self.cache_memory {
            builder = builder.cache_memory(bytes);
        }
        builder
            .load(path)
            .with_context(|| format!("cannot load {path:?}"))
    }
}

impl SamplingFlags {
    fn options(&self) -> Result<GenerateOptions> {
        fn set<T>(
            options: &mut GenerateOptions,
            value: Option<T>,
            with: fn(GenerateOptions, T) -> GenerateOptions,
        ) {
            if let Some(value) = value {
                *options = with(std::mem::take(options), value);
            }
        }
        let schema = self.json_schema.as_deref().map(read_text).transpose()?;
        let mut options = GenerateOptions::new();
        set(
            &mut options,
            self.max_tokens,
            GenerateOptions::with_max_tokens,
        );
        set(
            &mut options,
            self.temperature,
            GenerateOptions::with_temperature,
        );
        set(&mut options, self.top_k, GenerateOptions::with_top_k);
        set(&mut options, self.top_p, GenerateOptions::with_top_p);
        set(&mut options, self.min_p, GenerateOptions::with_min_p);
        set(
            &mut options,
            self.repetition_penalty,
            GenerateOptions::with_repetition_penalty,
        );
        set(&mut options, self.seed, GenerateOptions::with_seed);
        set(
            &mut options,
            schema.as_deref(),
            GenerateOptions::with_json_schema,
        );
        Ok(self
            .stop
            .iter()
            .fold(options, |options, stop| options.with_stop(stop)))
    }
}

struct Conversation {
    generator: Generator,
    options: GenerateOptions,
    /// `None` if each text is continued on its own, without the template.
    messages: Option<Vec<Message>>,
}

pub fn run(args: &Args) -> Result<()> {
    let system = args
        .system
        .iter()
        .map(|text| Message::new(Role::System, text));
    let mut conversation = Conversation {
        options: args.sampling.options()?,
        generator: args
            .caches
            .load(&args.path, &args.options, &args.options.host()?)?,
        messages: (!args.raw).then(|| system.collect()),
    };
    if let Some(prompt) = &args.prompt {
        return conversation.answer(prompt);
    }

    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        writeln!(
            io::stderr(),
            "Type a message and press Enter. Ctrl-D ends the chat."
        )?;
    }
    loop {
        if is_interactive {
            write!(io::stderr(), "> ")?;
        }
        let Some(line) = io::stdin().lines().next().transpose()? else {
            return Ok(());
        };
        if line.trim().is_empty() {
            continue;
        }
        match conversation.answer(&line) {
            // A message that is refused should not cost the conversation.
            Err(error) if is_interactive && !error.is::<io::Error>() => {
                writeln!(io::stderr(), "error: {}", terminal::explain(&error))?;
            }
            answered => answered?,
        }
    }
}

impl Conversation {
    /// Prints the answer as it comes. A file or a pipe gets exactly the model's text.
    fn answer(&mut self, text: &str) -> Result<()> {
        let question = Message::new(Role::User, text);
        let prompt = match &self.messages {
            Some(earlier) => self
                .generator
                .tokenize_chat(&[earlier, std::slice::from_ref(&question)].concat())?,
            None => self.generator.tokenize(text)?,
        };
        let mut out = io::stdout();
        let mut answer = String::new();
        for piece in self
            .generator
            .generate(prompt, &self.options, &RunOptions::new())?
        {
            let text = piece?.text;
            answer += &text;
            let text = if out.is_terminal() {
                terminal::printable_prose(&text)
            } else {
                text
            };
            out.write_all(text.as_bytes())?;
            out.flush()?;
        }
        if let Some(messages) = &mut self.messages {
            messages.extend([question, Message::new(Role::Assistant, answer)]);
        }
        Ok(writeln!(out)?)
    }
}
