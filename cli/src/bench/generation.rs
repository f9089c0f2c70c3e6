//! Times a language model on prompts of random tokens.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use serde_json::json;
use tindra::RunOptions;
use tindra_text::{GenerateOptions, Generation, Generator};

use super::{Args, peak_rss_mb, percentiles_ms, say_instructions};
use crate::generate::CacheFlags;
use crate::options::count;

/// The length of the prompt whose first token is the first result.
const FIRST_PROMPT: usize = 16;

#[derive(clap::Args)]
#[command(next_help_heading = "Generating")]
pub struct GenerationFlags {
    /// The length of each prompt [default: 128]
    #[arg(long, value_name = "N", value_parser = count(1, 1 << 24))]
    prompt_tokens: Option<usize>,
    /// How many tokens to time after the first [default: 64]
    #[arg(long, value_name = "N", value_parser = count(1, 1 << 24))]
    new_tokens: Option<usize>,
    /// How many generations run at once [default: 1]
    #[arg(long, value_name = "N", value_parser = count(1, 1024))]
    streams: Option<usize>,
    #[command(flatten)]
    caches: CacheFlags,
}

impl GenerationFlags {
    /// Whether the path is to be timed as a language model.
    pub fn apply_to(&self, path: &Path) -> bool {
        let is_case = path.join("test_data_set_0").is_dir();
        let is_asked = self
            .prompt_tokens
            .or(self.new_tokens)
            .or(self.streams)
            .is_some();
        is_asked || (path.join("tokenizer.json").is_file() && !is_case)
    }
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let is_plain = !args.profile && args.under.is_none() && args.seconds.is_none();
    ensure!(
        is_plain,
        "--profile, --under and --seconds are not for timing generation"
    );
    let flags = &args.generation;
    let prompt_tokens = flags.prompt_tokens.unwrap_or(128);
    let new_tokens = flags.new_tokens.unwrap_or(64);
    let streams = flags.streams.unwrap_or(1);

    let memory_before = peak_rss_mb();
    let opened = Instant::now();
    let host = args.options.host()?;
    let generator = flags.caches.load(&args.path, &args.options, &host)?;
    let mut dice = fastrand::Rng::with_seed(0);
    start(&generator, FIRST_PROMPT, 1, &mut dice)?.text()?;
    let first_result_ms = 1e3 * opened.elapsed().as_secs_f64();
    let (needed, context) = (prompt_tokens + 1 + new_tokens, generator.context_length());
    ensure!(
        needed <= context,
        "that makes {needed} tokens, but the model takes {context}"
    );

    let started = Instant::now();
    let generations =
        (0..streams).map(|_| start(&generator, prompt_tokens, 1 + new_tokens, &mut dice));
    let times = token_times(generations.collect::<Result<_>>()?, started)?;
    let firsts = || times.iter().map(|times| times[0]);
    let all_read = firsts().fold(0.0, f64::max);
    let answering = times.iter().flatten().fold(0.0, |end, &time| time.max(end))
        - firsts().fold(f64::MAX, f64::min);
    let gaps = times.iter().flat_map(|times| times.windows(2));
    let mut gaps: Vec<f32> = gaps.map(|pair| (pair[1] - pair[0]) as f32).collect();
    let [new_token_ms] = percentiles_ms(&mut gaps, [50.0]);
    let prompt_tokens_per_s = (streams * prompt_tokens) as f64 / all_read;
    let tokens_per_s = gaps.len() as f64 / answering;
    let memory = peak_rss_mb()
        .zip(memory_before)
        .map(|(after, before)| after - before);

    if args.json {
        let figures = json!({
            "version": crate::JSON_VERSION,
            "prompt_tokens_per_s": prompt_tokens_per_s,
            "new_token_ms": new_token_ms,
            "tokens_per_s": tokens_per_s,
            "first_result_ms": first_result_ms,
            "peak_rss_mb": memory,
            "streams": streams,
            "threads": host.threads(),
            "instructions": args.options.instructions(),
        });
        return Ok(writeln!(out, "{figures}")?);
    }
    say_instructions(&args.options, out)?;
    writeln!(out, "prompts: {prompt_tokens_per_s:.0} tokens a second")?;
    writeln!(
        out,
        "new tokens: median {new_token_ms:.2} ms, {tokens_per_s:.0} a second in all"
    )?;
    write!(out, "first result after {first_result_ms:.1} ms")?;
    if let Some(memory) = memory {
        write!(out, ", peak memory {memory:.1} MiB")?;
    }
    Ok(writeln!(out)?)
}

/// Starts a greedy answer of exactly this many tokens.
fn start(
    generator: &Generator,
    prompt_tokens: usize,
    answer_tokens: usize,
    dice: &mut fastrand::Rng,
) -> Result<Generation> {
    let size = generator.vocabulary_size().max(1) as u32;
    let prompt = (0..prompt_tokens).map(|_| dice.u32(..size)).collect();
    let options = GenerateOptions::new()
        .with_temperature(0.0)
        .with_min_tokens(answer_tokens)
        .with_max_tokens(answer_tokens);
    Ok(generator.generate(prompt, &options, &RunOptions::new())?)
}

/// When each token of each generation came, in seconds.
fn token_times(generations: Vec<Generation>, started: Instant) -> Result<Vec<Vec<f64>>> {
    let note = |generation: Generation| -> Result<Vec<f64>> {
        generation
            .map(|piece| Ok(piece.map(|_| started.elapsed().as_secs_f64())?))
            .collect()
    };
    std::thread::scope(|scope| {
        let spawn =
            |generation| std::thread::Builder::new().spawn_scoped(scope, move || note(generation));
        let readers = generations
            .into_iter()
            .map(spawn)
            .collect::<Result<Vec<_>, _>>()?;
        let joined = readers.into_iter().map(|reader| reader.join());
        joined
            .map(|times| times.map_err(|_| anyhow!("a reader failed"))?)
            .collect()
    })
}
