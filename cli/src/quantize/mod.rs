//! `tindra quantize`: from a float model and samples to an int8 model, and what that cost.

mod report;
mod samples;

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use samples::SampleFolder;
use tindra::quantizer::{Method, Profile, QuantizeOptions, Samples, Scheme};
use tindra::runtime::LocalDevice;
use tindra::{Cpu, Host, ModelQuantizer};

use crate::terminal::{printable, printable_json};
use crate::{files, model};

#[derive(clap::Args)]
pub struct Args {
    /// A .onnx file, or hf:OWNER/NAME[/FILE]
    pub model: PathBuf,
    /// A folder with a .npz file for each sample, whose arrays are named after the inputs
    #[arg(long, value_name = "DIR", required_unless_present_any = ["profile", "merge"])]
    calibration: Option<PathBuf>,
    /// Where to write the quantized model
    #[arg(long, value_name = "FILE.onnx")]
    out: PathBuf,
    /// Reuse this profile if it exists, and otherwise save the profile here
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Add a saved profile of the same model; repeatable
    #[arg(long, value_name = "FILE")]
    merge: Vec<PathBuf>,
    /// The most bins of each histogram in a new profile
    #[arg(long, value_name = "N", default_value = "2048")]
    #[arg(value_parser = clap::value_parser!(u32).range(256..=65536))]
    bins: u32,
    /// How ranges are chosen [default: whichever does best on the samples]
    #[arg(long, value_enum)]
    method: Option<MethodName>,
    /// How ranges are laid over the integers
    #[arg(long, value_enum, default_value = "asymmetric")]
    scheme: SchemeName,
    /// Give weights one scale, rather than one for each output channel
    #[arg(long)]
    per_tensor: bool,
    /// Keep weights within 64 of 0, for engines whose int8 kernels can saturate
    #[arg(long)]
    reduce_range: bool,
    /// Do not shift biases to cancel the mean error of their layers
    #[arg(long)]
    keep_biases: bool,
    /// Keep operators of this kind in float, such as Conv; repeatable
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    exclude_op: Vec<String>,
    /// Keep the node of this name, or with this output, in float; repeatable
    #[arg(long, value_name = "NAME")]
    exclude_node: Vec<String>,
    /// Keep the most harmful layers in float until each output's relative L2 error on the samples
    /// is at most X
    #[arg(long, value_name = "X", requires = "calibration")]
    #[arg(value_parser = error_limit, allow_negative_numbers = true)]
    max_error: Option<f64>,
    /// The most threads that compute at once [default: as many as the process may use]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(0..=4096))]
    threads: Option<u16>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum MethodName {
    /// From the least number seen to the greatest
    #[value(alias = "minmax")]
    MinMax,
    /// Clip outliers, for the least Kullback-Leibler divergence
    Kl,
    /// Clip outliers, for the least squared error
    LeastSquares,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SchemeName {
    /// The range's ends become -128 and 127
    Asymmetric,
    /// The zero point is 0
    Symmetric,
    /// The zero point is 0, and the scale a power of two
    PowerOfTwo,
}

fn error_limit(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(limit) if limit >= 0.0 => Ok(limit),
        _ => Err("expected a number from 0 up, such as 0.02 for 2%"),
    }
}

impl Args {
    fn settings(&self) -> QuantizeOptions {
        let scheme = match self.scheme {
            SchemeName::Asymmetric => Scheme::Asymmetric,
            SchemeName::Symmetric => Scheme::Symmetric,
            SchemeName::PowerOfTwo => Scheme::PowerOfTwo,
        };
        let mut settings = QuantizeOptions::new()
            .with_per_channel(!self.per_tensor)
            .with_bias_correction(!self.keep_biases)
            .with_reduced_range(self.reduce_range)
            .with_scheme(scheme);
        if let Some(method) = self.method {
            settings = settings.with_method(match method {
                MethodName::MinMax => Method::MinMax,
                MethodName::Kl => Method::Kl,
                MethodName::LeastSquares => Method::LeastSquares,
            });
        }
        if let Some(limit) = self.max_error {
            settings = settings.with_max_error(limit);
        }
        for kind in &self.exclude_op {
            settings = settings.with_excluded_kind(kind);
        }
        for name in &self.exclude_node {
            settings = settings.with_excluded_node(name);
        }
        settings
    }

    fn host(&self) -> Result<Host> {
        let device = LocalDevice::new("cpu0", Arc::new(Cpu::new()));
        let mut builder = Host::builder().device(device);
        if let Some(threads) = self.threads {
            builder = builder.threads(threads.into());
        }
        Ok(builder.build()?)
    }
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    // Find every mistake in the arguments before the long work starts.
    let samples = match &args.calibration {
        Some(folder) => SampleFolder::open(folder)?,
        None => SampleFolder::default(),
    };
    let profiles = args.profile.iter().chain(&args.merge);
    files::check_destination(&args.out, profiles.chain(samples.paths()))?;
    if let Some(profile) = &args.profile {
        files::check_destination(profile, [&args.out])?;
    }
    let host = args.host()?;
    let quantizer = ModelQuantizer::open_on(&host, &args.model)
        .map_err(|error| model::cannot_load(&args.model, error))?;
    let quantizer = quantizer
        .with_bins(args.bins as usize)
        .with_progress(progress_bar()?);
    let settings = args.settings();
    quantizer.check(&settings, &args.out)?;

    let (profile, is_reused) = profile(args, &quantizer, &samples)?;
    let (report, written) = quantizer.quantize(&profile, &samples, &settings, &args.out)?;
    let read = quantizer.bytes();
    // This clears the progress bar.
    drop(quantizer);
    let facts = report::Facts {
        profile: &profile,
        is_reused,
        report: &report,
        read,
        written,
    };
    report::write(&facts, out)
}

/// The bar shows only on a terminal, and goes when the callback is dropped.
fn progress_bar() -> Result<impl Fn(&str, usize, usize) + Send + Sync + 'static> {
    let style = ProgressStyle::with_template("{msg:24} {wide_bar} {pos}/{len}")?;
    let bar = ProgressBar::new(0)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    Ok(move |stage: &str, done: usize, steps: usize| {
        bar.set_length(steps as u64);
        bar.set_position(done as u64);
        bar.set_message(printable(stage));
    })
}

/// The profile to quantize by, and whether it was there before. A file that exists is never
/// written.
fn profile(
    args: &Args,
    quantizer: &ModelQuantizer,
    samples: &SampleFolder,
) -> Result<(Profile, bool)> {
    let read = |path: &PathBuf| {
        let parse = |json: String| {
            let profile = Profile::from_json(&json)?;
            quantizer.check_profile(&profile)?;
            anyhow::Ok(profile)
        };
        parse(files::read_text(path)?).with_context(|| format!("cannot use the profile {path:?}"))
    };
    let is_reused = args.profile.as_ref().is_some_and(|path| path.exists());

    // Gather the parts: the saved profile, those to merge, and a new one if none was saved.
    let mut parts = Vec::new();
    if let Some(path) = &args.profile
        && is_reused
    {
        parts.push(read(path)?);
    }
    for path in &args.merge {
        parts.push(read(path)?);
    }
    if !is_reused && samples.count() > 0 {
        parts.push(quantizer.profile(samples)?);
    }

    let Some(mut profile) = parts.pop() else {
        let path = args.profile.clone().unwrap_or_default();
        bail!("there is no profile {path:?}; give --calibration to make it");
    };
    for part in &parts {
        profile.merge(part)?;
    }
    if let Some(path) = &args.profile
        && !is_reused
    {
        files::write_whole(path, |file| {
            Ok(file.write_all(printable_json(&profile.to_json()).as_bytes())?)
        })?;
    }
    Ok((profile, is_reused))
}
