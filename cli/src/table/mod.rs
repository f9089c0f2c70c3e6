//! Scores the rows of a CSV file, a chunk at a time.

mod cells;
mod layout;
mod numbers;
mod records;
mod scores;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use cells::{Chunk, Input};
use indicatif::{ProgressBar, ProgressStyle};
use layout::Layout;
use records::{Records, Source};
use scores::ScoreWriter;
use tindra::{Context, Model, RunOptions};

use crate::files;

/// A chunk has up to so many rows, and up to so many cells.
const CHUNK_ROWS: usize = 4096;
const CHUNK_CELLS: usize = 1 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Tables")]
pub struct TableFlags {
    /// Whether the table has a header, where that cannot be told
    #[arg(long, value_name = "yes|no", value_parser = clap::builder::BoolishValueParser::new())]
    header: Option<bool>,
    /// The table's decimal mark, where that cannot be told
    #[arg(long, value_enum)]
    decimal: Option<numbers::Mark>,
}

pub fn is_table(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["csv", "tsv", "tab", "txt"]
        .iter()
        .any(|known| extension.eq_ignore_ascii_case(known))
}

/// Writes the scores to a file, which appears only if all rows are scored, or else to `out`.
pub fn score(
    model: &Model,
    rows: &Path,
    scores: Option<&Path>,
    flags: &TableFlags,
    out: &mut impl Write,
) -> Result<()> {
    let cannot = || format!("cannot score {rows:?}");
    let Some(scores) = scores else {
        return score_to(model, rows, flags, out).with_context(cannot);
    };
    ensure!(
        scores.extension() != Some("npz".as_ref()),
        "a table's scores are saved as CSV, not .npz"
    );
    // An error in the table is no error in writing.
    let mut failure = None;
    let written = files::write_whole(scores, |file| {
        failure = score_to(model, rows, flags, file).err();
        ensure!(failure.is_none());
        Ok(())
    });
    failure.map_or(written, |failure| Err(failure.context(cannot())))
}

fn score_to(model: &Model, path: &Path, flags: &TableFlags, out: &mut impl Write) -> Result<()> {
    let inputs: Vec<Input> = model
        .inputs()
        .iter()
        .map(Input::of)
        .collect::<Result<_>>()?;
    let file = File::open(path)?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}")?;
    let bar = ProgressBar::new(file.metadata()?.len()).with_style(style);
    let source = Source::new(bar.wrap_read(file))?;
    let layout = Layout::find(source.sample(), &inputs, flags)?;

    let fixed_rows = inputs.iter().find_map(|input| input.rows);
    let most_rows =
        fixed_rows.unwrap_or((CHUNK_CELLS / layout.cells().max(1)).clamp(1, CHUNK_ROWS));
    let mut records = Records::new(source, layout.delimiter);
    records.skip(layout.skipped)?;
    let mut chunk = Chunk::new(&inputs, &layout);
    let mut writer = ScoreWriter::default();
    let mut context = Context::new();
    let mut total = 0;
    while let Some(lines) = chunk.read(&mut records, most_rows)? {
        let rows = chunk.rows();
        chunk.feed(&mut context, fixed_rows.unwrap_or(rows))?;
        let result = model.run_with(&mut context, &RunOptions::new());
        result.with_context(|| format!("in rows {} to {}", lines.start(), lines.end()))?;
        let text = writer.write(&context, rows, fixed_rows.unwrap_or(rows))?;
        bar.suspend(|| out.write_all(&text))?;
        total += rows;
    }
    bar.finish_and_clear();
    ensure!(total > 0, "it has no rows of data");
    if chunk.empty_rows > 0 {
        writeln!(
            io::stderr(),
            "note: {} rows of empty cells were left out",
            chunk.empty_rows
        )?;
    }
    Ok(())
}
