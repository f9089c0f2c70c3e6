//! `tindra plan`: the memory that a request takes, and how the model lies on the devices.

mod picture;
mod report;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use indicatif::DecimalBytes;
use serde_json::{Value, json};

use crate::files::{check_destination, write_whole};
use crate::options::Options;
use crate::terminal::{printable, printable_json};
use report::{Cut, PartitionReport, PlanReport};

#[derive(clap::Args)]
pub struct Args {
    /// A .onnx file, or hf:OWNER/NAME[/FILE]
    pub model: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Draw the partitions, and their buffers by time and offset
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    if let Some(path) = &args.svg {
        check_destination(path, args.options.sources(&args.model))?;
    }
    let model = args.options.load(&args.options.host()?, &args.model)?;
    let report = PlanReport::new(
        &model.network().partitions()?,
        &args.options.dims,
        args.options.slots.unwrap_or(1),
    )?;
    if !report.assumed.is_empty() {
        let names = printable(&report.assumed.join(", "));
        _ = writeln!(
            io::stderr(),
            "note: planning for size 1 of {names}; set a size with --dim NAME=SIZE"
        );
    }
    if let Some(path) = &args.svg {
        let title = args.model.display().to_string();
        write_whole(path, |file| Ok(picture::draw(&report, &title, file)?))?;
    }
    if args.json {
        let json = format!("{:#}", to_json(&report));
        writeln!(out, "{}", printable_json(&json))?
    } else {
        print(&report, out)?
    }
    Ok(())
}

fn size(bytes: usize) -> DecimalBytes {
    DecimalBytes(bytes as u64)
}

fn print(report: &PlanReport, out: &mut impl Write) -> io::Result<()> {
    if !report.dims.is_empty() {
        writeln!(out, "sizes: {}", printable(&report.sizes_in_words()))?;
    }
    writeln!(
        out,
        "arena: {} for each request",
        size(report.arena_bytes())
    )?;
    writeln!(
        out,
        "peak of live bytes: {}",
        size(report.peak_live_bytes())
    )?;
    for partition in &report.partitions {
        writeln!(out, "partition {}:", printable(&partition.name))?;
        for line in report.describe(partition) {
            writeln!(out, "  {}", printable(&line))?;
        }
    }
    Ok(())
}

fn to_json(report: &PlanReport) -> Value {
    let cut = |cut: &Cut| {
        json!({
            "from": report.partitions[cut.from].name,
            "tensors": cut.tensors,
            "bytes": cut.bytes,
        })
    };
    let partition = |partition: &PartitionReport| {
        json!({
            "name": partition.name,
            "backend": partition.backend,
            "devices": partition.devices,
            "replication": partition.replication,
            "bytes": partition.bytes,
            "estimated_ms": partition.estimated_ms,
            "constant_bytes": partition.memory.constants(),
            "arena_bytes": partition.memory.arena(),
            "peak_live_bytes": partition.peak_live_bytes,
            "receives": partition.cuts.iter().map(cut).collect::<Vec<_>>(),
        })
    };
    json!({
        "version": crate::JSON_VERSION,
        "dims": report.dims,
        "arena_bytes": report.arena_bytes(),
        "peak_live_bytes": report.peak_live_bytes(),
        "partitions": report.partitions.iter().map(partition).collect::<Vec<_>>(),
    })
}
