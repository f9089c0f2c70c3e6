//! Tells a table's layout from its start: the delimiter, the header, and the inputs' columns.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tindra::DType;

use super::TableFlags;
use super::cells::Input;
use super::numbers::{Mark, is_missing, is_number};
use super::records::reader;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// So many records may come before the data.
const MOST_PREAMBLE: usize = 50;

pub struct Layout {
    pub delimiter: u8,
    /// The records before the data.
    pub skipped: usize,
    /// The columns' names, if there is a header.
    pub names: Vec<String>,
    /// For each input, its columns.
    pub columns: Vec<Vec<usize>>,
    /// No row may have a value beyond so many columns.
    pub width: usize,
    pub mark: Option<Mark>,
}

/// The start of a table, as one delimiter splits it.
struct Sample {
    delimiter: u8,
    rows: Vec<Vec<String>>,
}

fn filled(row: &[String]) -> impl Iterator<Item = usize> {
    (0..row.len()).filter(|&column| !row[column].is_empty())
}

fn width(row: &[String]) -> usize {
    filled(row).last().map_or(0, |last| last + 1)
}

/// Exporters replace what an identifier cannot have by underscores.
fn loosely(name: &str) -> String {
    let words = name
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty());
    Vec::from_iter(words).join("_").to_lowercase()
}

impl Layout {
    pub fn find(text: &[u8], inputs: &[Input], flags: &TableFlags) -> Result<Self> {
        ensure!(!inputs.is_empty(), "the model takes no input");
        ensure!(!text.trim_ascii().is_empty(), "it is empty");
        // Excel reads a first line such as `sep=;`.
        let delimiters = match text {
            [b's', b'e', b'p', b'=', stated, b'\r' | b'\n', ..] => &[*stated][..],
            _ => &DELIMITERS,
        };
        let mut samples = Vec::from_iter(
            delimiters
                .iter()
                .map(|&delimiter| Sample::new(text, delimiter)),
        );
        // The delimiter that gives the most columns has the most telling error.
        samples.sort_by_key(|sample| {
            let cells: usize = sample.rows.iter().map(Vec::len).sum();
            std::cmp::Reverse((sample.usual_length(), cells))
        });
        let mut first_error = None;
        for sample in &samples {
            match sample.layout(inputs, flags) {
                Ok(layout) => return Ok(layout),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.unwrap_or_else(|| anyhow!("it has no delimiter")))
    }

    /// The cells that are read in each row.
    pub fn cells(&self) -> usize {
        self.columns.iter().map(Vec::len).sum()
    }
}

impl Sample {
    fn new(text: &[u8], delimiter: u8) -> Self {
        let cells = |record: csv::ByteRecord| {
            record
                .iter()
                .map(|cell| String::from_utf8_lossy(cell).trim().to_owned())
                .collect()
        };
        let rows = reader(text, delimiter)
            .into_byte_records()
            .map_while(Result::ok)
            .map(cells)
            .collect();
        Self { delimiter, rows }
    }

    /// The median number of cells in a row.
    fn usual_length(&self) -> usize {
        let mut lengths = Vec::from_iter(self.rows.iter().map(Vec::len));
        lengths.sort_unstable();
        lengths
            .get(lengths.len().saturating_sub(1) / 2)
            .copied()
            .unwrap_or(0)
    }

    fn start(&self) -> impl Iterator<Item = (usize, &[String])> {
        self.rows
            .iter()
            .map(Vec::as_slice)
            .enumerate()
            .take(MOST_PREAMBLE + 1)
    }

    fn layout(&self, inputs: &[Input], flags: &TableFlags) -> Result<Layout> {
        let named = self.by_name(inputs);
        let mut layout = match inputs {
            [only] if named.is_err() || flags.header == Some(false) => {
                self.in_order(only, flags.header)?
            }
            _ => named?,
        };
        let data = || {
            self.rows
                .iter()
                .skip(layout.skipped)
                .filter(|row| width(row) > 0)
        };

        // Decimal commas split most rows too often, and a delimiter that is not there never does.
        let overlong = data().filter(|row| width(row) > layout.width).count();
        ensure!(
            overlong < 2 || 2 * overlong <= data().count(),
            "most rows have over {} columns",
            layout.width
        );
        if layout.width == 1 && self.delimiter != b',' {
            let has_comma = |text: &String| text.contains(',');
            let is_plain = !layout.names.is_empty() && !layout.names.iter().any(has_comma);
            ensure!(
                is_plain || flags.decimal.is_some(),
                "it has several columns"
            );
        }

        let numeric = inputs
            .iter()
            .zip(&layout.columns)
            .filter(|(input, _)| input.dtype != DType::String);
        let numeric = Vec::from_iter(numeric.flat_map(|(_, columns)| columns.iter().copied()));
        let cells = || data().flat_map(|row| numeric.iter().filter_map(|&column| row.get(column)));
        let shown = cells().find_map(|cell| Mark::shown_by(cell));
        // Where commas part the cells, a point is a decimal point, unless commas leave that in
        // doubt.
        let has = |mark: char| cells().any(|cell| cell.contains(mark));
        let has_bare_point = || cells().any(|cell| cell.contains('.') && !cell.contains(','));
        layout.mark = flags.decimal.or(match shown {
            None if self.delimiter == b',' && !has(',') => Some(Mark::Point),
            Some(Mark::Comma) if self.delimiter == b',' && has_bare_point() => None,
            shown => shown,
        });
        Ok(layout)
    }

    fn with_header(&self, header: usize, columns: Vec<Vec<usize>>) -> Layout {
        let names = self.rows[header].clone();
        Layout {
            delimiter: self.delimiter,
            skipped: header + 1,
            width: width(&names),
            names,
            columns,
            mark: None,
        }
    }

    /// Each input takes the column of its name.
    fn by_name(&self, inputs: &[Input]) -> Result<Layout> {
        if let Some(input) = inputs
            .iter()
            .find(|input| input.columns.is_some_and(|count| count != 1))
        {
            bail!(
                "input {:?} takes several columns, which only a model's single input can",
                input.name
            );
        }
        let wanted = Vec::from_iter(inputs.iter().map(|input| loosely(&input.name)));
        let index = |row: &[String]| {
            let mut by_name = HashMap::<String, Vec<usize>>::new();
            for column in filled(row) {
                by_name
                    .entry(loosely(&row[column]))
                    .or_default()
                    .push(column);
            }
            by_name
        };
        let indexed = self.start().map(|(position, row)| (position, index(row)));
        let matches = |by_name: &HashMap<String, _>| {
            wanted
                .iter()
                .filter(|name| by_name.contains_key(*name))
                .count()
        };
        let best = indexed.min_by_key(|(_, by_name)| std::cmp::Reverse(matches(by_name)));
        let (header, by_name) = best.context("it is empty")?;

        let names = &self.rows[header];

        // A row of data may have a cell that happens to be the one input's name.
        if let [only] = inputs {
            let is_data = |row: &Vec<String>| {
                let has_values =
                    only.dtype == DType::String || row.iter().any(|cell| is_number(cell));
                has_values && filled(row).count() >= filled(names).count()
            };
            ensure!(
                !self.rows[..header].iter().any(is_data),
                "data comes before the header"
            );
        }
        let column_of = |(input, loose): (&Input, &String)| {
            let (name, mut found) = (&input.name, by_name.get(loose).cloned().unwrap_or_default());
            if found.iter().any(|&column| names[column] == *name) {
                found.retain(|&column| names[column] == *name);
            }
            match found[..] {
                [_] => Ok(found),
                [] => bail!(
                    "no column is named {name:?}; the header seems to be {:?}",
                    &names[..names.len().min(40)]
                ),
                [a, b, ..] => bail!("columns {} and {} are both named {name:?}", a + 1, b + 1),
            }
        };
        Ok(self.with_header(
            header,
            inputs
                .iter()
                .zip(&wanted)
                .map(column_of)
                .collect::<Result<_>>()?,
        ))
    }

    /// The one input takes all columns.
    fn in_order(&self, input: &Input, has_header: Option<bool>) -> Result<Layout> {
        let count = input.columns.unwrap_or_else(|| {
            self.rows
                .iter()
                .map(|row| filled(row).count())
                .max()
                .unwrap_or(0)
        });
        let is_text = |cell: &String| !is_number(cell) && !is_missing(cell);
        let is_header = |row: &[String]| row.iter().filter(|cell| is_text(cell)).count() >= count;
        let is_data =
            |row: &[String]| row.len() >= count && width(row) > 0 && !row.iter().any(is_text);
        let first_full = self.start().find(|(_, row)| filled(row).count() >= count);

        let header = match has_header {
            Some(false) => None,
            Some(true) => first_full.map(|(position, _)| position),
            None if input.dtype == DType::String => bail!(
                "no column is named {:?}; say whether it has a header with \
                 --header yes or --header no",
                input.name
            ),
            None => {
                let is_numbering = |row: &[String]| {
                    filled(row)
                        .zip(0..)
                        .all(|(column, k)| row[column] == k.to_string())
                };
                ensure!(
                    count < 2 || !first_full.is_some_and(|(_, row)| is_numbering(row)),
                    "its first row counts from 0; say whether that is a header with \
                     --header yes or --header no"
                );
                let mut preamble = self.start().take_while(|(_, row)| !is_data(row));
                preamble
                    .find(|(_, row)| is_header(row))
                    .map(|(position, _)| position)
            }
        };
        let layout = match header {
            // A column without a name is a margin, or the index that pandas writes.
            Some(header) => self.with_header(header, vec![filled(&self.rows[header]).collect()]),
            None => {
                // A title is a few cells without a number.
                let is_title = |row: &&Vec<String>| {
                    has_header.is_none()
                        && filled(row).count() < count
                        && !row.iter().any(|cell| is_number(cell))
                        && row.iter().any(is_text)
                };
                let skipped = self
                    .rows
                    .iter()
                    .take_while(|row| width(row) == 0 || is_title(row))
                    .count();
                let data = || self.rows.iter().skip(skipped);
                let found = data()
                    .map(|row| width(row))
                    .max()
                    .unwrap_or(0)
                    .max(count.min(self.usual_length()));
                let margin = data()
                    .filter_map(|row| filled(row).next())
                    .min()
                    .unwrap_or(0)
                    .min(found.saturating_sub(count));
                let columns = vec![(margin..found).collect()];
                Layout {
                    delimiter: self.delimiter,
                    skipped,
                    names: Vec::new(),
                    columns,
                    width: found,
                    mark: None,
                }
            }
        };
        let (found, name) = (layout.cells(), &input.name);
        ensure!(
            found == count,
            "it has {found} columns, but input {name:?} takes {count}"
        );
        Ok(layout)
    }
}
