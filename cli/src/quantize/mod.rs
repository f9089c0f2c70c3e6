//! `tindra quantize`: from a float model and samples to an int8 model, and what that cost.

mod report;
mod samples;

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use samples::Folder;
use tindra::quantizer::{Method, Profile, QuantizeOptions, Samples, Scheme};
use tindra::runtime::{Device, LocalDevice};
use tindra::{Cpu, Host, ModelQuantizer};

use crate::{files, model};

#[derive(clap::Args)]
pub struct Args {
    /// A .onnx file
    model: PathBuf,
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
    #[arg(long, value_name = "N", default_value = "2048", value_parser = clap::value_parser!(u32).range(256..=65536))]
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
    #[arg(long, value_name = "X", requires = "calibration", value_parser = error_limit, allow_negative_numbers = true)]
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
    text.parse()
        .ok()
        .filter(|limit| *limit >= 0.0)
        .ok_or("expected a number from 0 up, such as 0.02 for 2%")
}

impl Args {
    fn settings(&self) -> QuantizeOptions {
        let settings = QuantizeOptions::new()
            .with_per_channel(!self.per_tensor)
            .with_bias_correction(!self.keep_biases);
        let settings =
            settings
                .with_reduced_range(self.reduce_range)
                .with_scheme(match self.scheme {
                    SchemeName::Asymmetric => Scheme::Asymmetric,
                    SchemeName::Symmetric => Scheme::Symmetric,
                    SchemeName::PowerOfTwo => Scheme::PowerOfTwo,
                });
        let method = self.method.map(|method| match method {
            MethodName::MinMax => Method::MinMax,
            MethodName::Kl => Method::Kl,
            MethodName::LeastSquares => Method::LeastSquares,
        });
        let settings = method
            .into_iter()
            .fold(settings, QuantizeOptions::with_method);
        let settings = self
            .max_error
            .into_iter()
            .fold(settings, QuantizeOptions::with_max_error);
        let settings = self
            .exclude_op
            .iter()
            .fold(settings, |settings, kind| settings.with_excluded_kind(kind));
        self.exclude_node
            .iter()
            .fold(settings, |settings, name| settings.with_excluded_node(name))
    }
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let samples = args
        .calibration
        .as_deref()
        .map(Folder::open)
        .transpose()?
        .unwrap_or_default();
    files::check_destination(
        &args.out,
        args.profile
            .iter()
            .chain(&args.merge)
            .chain(samples.paths()),
    )?;
    args.profile
        .iter()
        .try_for_each(|profile| files::check_destination(profile, [&args.out]))?;
    let host = Host::builder()
        .devices([Arc::new(LocalDevice::new("cpu0", Arc::new(Cpu::new()))) as Arc<dyn Device>]);
    let host = args
        .threads
        .into_iter()
        .fold(host, |host, threads| host.threads(threads.into()))
        .build()?;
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
    drop(quantizer);
    report::write(
        &report::Facts {
            profile: &profile,
            is_reused,
            report: &report,
            read,
            written,
        },
        out,
    )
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
        bar.set_message(stage.to_owned());
    })
}

/// The profile to quantize by, and whether it was there before. A file that exists is never
/// written.
fn profile(args: &Args, quantizer: &ModelQuantizer, samples: &Folder) -> Result<(Profile, bool)> {
    let read = |path: &PathBuf| {
        let parse = |json: String| {
            let profile = Profile::from_json(&json)?;
            quantizer.check_profile(&profile)?;
            anyhow::Ok(profile)
        };
        parse(files::read_text(path)?).with_context(|| format!("cannot use the profile {path:?}"))
    };
    let is_reused = args.profile.as_ref().is_some_and(|path| path.exists());
    let saved = args.profile.iter().filter(|_| is_reused).chain(&args.merge);
    let mut parts = saved.map(read).collect::<Result<Vec<_>>>()?;
    if !is_reused && samples.count() > 0 {
        parts.push(quantizer.profile(samples)?);
    }
    let absent = || {
        format!(
            "there is no profile {:?}; give --calibration to make it",
            args.profile.clone().unwrap_or_default()
        )
    };
    let mut profile = parts.pop().with_context(absent)?;
    parts.iter().try_for_each(|part| profile.merge(part))?;
    if let Some(path) = args.profile.as_ref().filter(|_| !is_reused) {
        files::write_whole(path, |file| {
            Ok(file.write_all(profile.to_json().as_bytes())?)
        })?;
    }
    Ok((profile, is_reused))
}
