//! What quantizing did, as text.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use indicatif::DecimalBytes;
use tindra::quantizer::{LayerReport, Outcome, Profile, Report};

use crate::terminal::printable;

/// So many of the layers that lose most are listed.
const MOST_LISTED: usize = 10;

pub struct Facts<'a> {
    pub profile: &'a Profile,
    pub is_reused: bool,
    pub report: &'a Report,
    /// The bytes of the float model.
    pub read: u64,
    /// The bytes of the quantized one.
    pub written: u64,
}

pub fn write(facts: &Facts<'_>, out: &mut impl Write) -> Result<()> {
    let Facts {
        profile,
        is_reused,
        report,
        read,
        written,
    } = *facts;
    let ratio = written as f64 / read as f64;
    writeln!(
        out,
        "size         {} to {} ({ratio:.3})",
        DecimalBytes(read),
        DecimalBytes(written)
    )?;
    let origin = if is_reused { "reused" } else { "new" };
    let samples = if profile.samples() == 1 {
        "1 sample".into()
    } else {
        format!("{} samples", profile.samples())
    };
    writeln!(
        out,
        "calibration  {}, from a {origin} profile of {samples}",
        report.method()
    )?;
    writeln!(out, "layers       {}", count_outcomes(report))?;

    if report.outputs().next().is_none() {
        writeln!(out, "\nGive --calibration to measure the error.")?;
        return Ok(());
    }
    writeln!(out, "\nRelative L2 error of each output on the samples:")?;
    for (name, error) in report.outputs() {
        writeln!(out, "  {}  {}", number(error), printable(name))?;
    }
    let is_harmful = |layer: &&LayerReport| layer.outcome() == Outcome::Harmful;
    let lossy = report
        .layers()
        .iter()
        .filter(|layer| layer.error().is_some() && !is_harmful(layer));
    list(
        "Layers that lose most, by the error of their own result:",
        lossy.take(MOST_LISTED),
        out,
    )?;
    list(
        "Layers kept in float, with the error that they would have:",
        report.layers().iter().filter(is_harmful),
        out,
    )
}

/// How many layers had each outcome, in words.
fn count_outcomes(report: &Report) -> String {
    let mut counts = BTreeMap::<Outcome, usize>::new();
    for layer in report.layers() {
        *counts.entry(layer.outcome()).or_default() += 1;
    }
    if counts.is_empty() {
        return "none has float weights, so none was quantized".into();
    }
    let counts: Vec<_> = counts
        .iter()
        .map(|(outcome, count)| format!("{count} {outcome}"))
        .collect();
    counts.join("; ")
}

/// Lists layers with their errors. Without any, the title is left out too.
fn list<'a>(
    title: &str,
    layers: impl Iterator<Item = &'a LayerReport>,
    out: &mut impl Write,
) -> Result<()> {
    for (index, layer) in layers.enumerate() {
        if index == 0 {
            writeln!(out, "\n{title}")?;
        }
        let error = layer
            .error()
            .map_or_else(|| format!("{:>8}", "unknown"), number);
        writeln!(
            out,
            "  {error}  {} {}",
            layer.kind(),
            printable(layer.name())
        )?;
    }
    Ok(())
}

fn number(error: f64) -> String {
    if error > 0.0 && error < 1e-4 {
        format!("{error:8.2e}")
    } else {
        format!("{error:8.6}")
    }
}
