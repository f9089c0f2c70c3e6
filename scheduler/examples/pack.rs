//! Packs the buffers of a CSV file with the columns `id,lower,upper,size`, and prints `id,offset`
//! rows.
//!
//! `cargo run --release -p tindra-scheduler --example pack -- FILE.csv [EFFORT]`

use std::io::Write;
use std::process::ExitCode;

use tindra_scheduler::{Buffer, Packer, check};

const DEFAULT_EFFORT: u32 = 2000;

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let effort = arguments
        .get(1)
        .map_or(Ok(DEFAULT_EFFORT), |effort| effort.parse());
    let ([path] | [path, _], Ok(effort)) = (arguments.as_slice(), effort) else {
        eprintln!(
            "usage: pack FILE.csv [EFFORT]    (EFFORT is a whole number, {DEFAULT_EFFORT} by \
             default)"
        );
        return ExitCode::from(2);
    };
    if let Err(error) = pack(path, effort) {
        eprintln!("{path}: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn pack(path: &str, effort: u32) -> Fallible<()> {
    let text = std::fs::read_to_string(path)?;
    let (ids, buffers) = parse(&text)?;
    let packing = Packer::new()
        .with_alignment(1)
        .with_effort(effort)
        .pack(&buffers)?;
    let peak = check::packing(&buffers, packing.offsets(), packing.arena_bytes())?;

    let mut out = std::io::BufWriter::new(std::io::stdout().lock());
    writeln!(out, "id,offset")?;
    for (id, offset) in ids.iter().zip(packing.offsets()) {
        writeln!(out, "{id},{offset}")?;
    }
    out.flush()?;
    eprintln!(
        "{} buffers in {} bytes; at most {peak} are live at once",
        buffers.len(),
        packing.arena_bytes()
    );
    Ok(())
}

/// The id and the buffer of each row.
fn parse(text: &str) -> Fallible<(Vec<&str>, Vec<Buffer>)> {
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .zip(1..)
        .filter(|(line, _)| !line.trim().is_empty());
    let mut rows =
        lines.map(|(line, number)| (line.split(',').map(str::trim).collect::<Vec<_>>(), number));
    if rows
        .next()
        .is_none_or(|(header, _)| header != ["id", "lower", "upper", "size"])
    {
        return Err("the first line must be id,lower,upper,size".into());
    }
    let mut ids = Vec::new();
    let mut buffers = Vec::new();
    for (row, number) in rows {
        let Some(buffer) = parse_buffer(&row) else {
            return Err(format!(
                "line {number} must hold an id and three whole numbers, with lower at most upper"
            )
            .into());
        };
        ids.push(row[0]);
        buffers.push(buffer);
    }
    Ok((ids, buffers))
}

fn parse_buffer(row: &[&str]) -> Option<Buffer> {
    let [_id, lower, upper, size] = row else {
        return None;
    };
    let lower = lower.parse().ok()?;
    let upper = upper.parse().ok()?;
    let size = size.parse().ok()?;
    (lower <= upper).then(|| Buffer::new(lower..upper, size))
}
