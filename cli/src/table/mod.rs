//! Scores the rows of a CSV file, a chunk at a time.

mod cells;
mod layout;
mod numbers;
mod records;
mod scores;

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use cells::{Chunk, Input};
use indicatif::{ProgressBar, ProgressStyle};
use layout::Layout;
use records::{Records, Source};
use scores::ScoreWriter;
use tindra::{Context, Model, RunOptions};

use crate::files::{self, npy};

/// A chunk has up to so many rows, and up to so many cells.
const CHUNK_ROWS: usize = 4096;
const CHUNK_CELLS: usize = 1 << 20;
/// The first chunk is small, since the outputs' width is not known yet.
const FIRST_ROWS: usize = 64;

#[derive(clap::Args)]
#[command(next_help_heading = "Tables")]
pub struct TableFlags {
    /// Whether the table has a header, where that cannot be told
    #[arg(long, value_name = "yes|no", hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    header: Option<bool>,
    /// The table's decimal mark, where that cannot be told
    #[arg(long, value_enum)]
    decimal: Option<numbers::Mark>,
}

/// NumPy's files are told by their first bytes, and ONNX's by the control characters among them.
pub fn is_table(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    let is_named_so = ["csv", "tsv", "tab", "txt"]
        .iter()
        .any(|known| extension.eq_ignore_ascii_case(known));
    let mut start = Vec::new();
    if is_named_so && path.is_file() {
        _ = File::open(path).and_then(|file| file.take(8).read_to_end(&mut start));
    }
    let is_array = start.starts_with(npy::MAGIC)
        || start.starts_with(b"PK\x03")
        || matches!(start.first(), Some(0x08 | 0x10));
    is_named_so && !is_array
}

/// Writes the scores to a file, which appears only if all rows are scored, or else to `out`.
pub fn score(
    model: &Model,
    rows: &Path,
    scores: Option<&Path>,
    flags: &TableFlags,
    dims: &[(String, usize)],
    out: &mut impl Write,
) -> Result<()> {
    let cannot = || format!("cannot score {rows:?}");
    let Some(scores) = scores else {
        return score_to(model, rows, flags, dims, out).with_context(cannot);
    };
    ensure!(
        scores.extension() != Some("npz".as_ref()),
        "a table's scores are saved as CSV, not .npz"
    );
    // An error in the table is no error in writing.
    let mut failure = None;
    let written = files::write_whole(scores, |file| {
        failure = score_to(model, rows, flags, dims, file).err();
        ensure!(failure.is_none());
        Ok(())
    });
    failure.map_or(written, |failure| Err(failure.context(cannot())))
}

fn score_to(
    model: &Model,
    path: &Path,
    flags: &TableFlags,
    dims: &[(String, usize)],
    out: &mut impl Write,
) -> Result<()> {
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
    let bounds = dims
        .iter()
        .filter(|(name, _)| inputs.iter().any(|input| input.axis.as_ref() == Some(name)));
    let most_rows = bounds
        .fold(CHUNK_ROWS, |most, &(_, size)| most.min(size))
        .max(1);
    let chunk_rows = |writer: &ScoreWriter| {
        let cells = layout.cells() + writer.width().unwrap_or(CHUNK_CELLS / FIRST_ROWS);
        fixed_rows.unwrap_or((CHUNK_CELLS / cells.max(1)).clamp(1, most_rows))
    };
    let mut records = Records::new(source, layout.delimiter);
    records.skip(layout.skipped)?;
    let mut chunk = Chunk::new(&inputs, &layout);
    let mut writer = ScoreWriter::default();
    let mut context = Context::new();
    let mut total = 0;
    while let Some(lines) = chunk.read(&mut records, chunk_rows(&writer))? {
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
    // In a table of one column, a blank line may have been meant as a missing value.
    let empty_rows = chunk.empty_rows as u64
        + if layout.width == 1 {
            records.blank_lines
        } else {
            0
        };
    if empty_rows > 0 {
        writeln!(io::stderr(), "note: {empty_rows} empty rows were left out")?;
    }
    if layout.names.is_empty() && flags.header.is_none() && io::stderr().is_terminal() {
        writeln!(
            io::stderr(),
            "note: the first row was taken for data; if it is not, pass --header yes"
        )?;
    }
    Ok(())
}
