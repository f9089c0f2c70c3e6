//! Turns rows of cells into a model's inputs.

use std::ops::RangeInclusive;

use anyhow::{Context as _, Result, bail, ensure};
use tindra::ir::Port;
use tindra::{Context, DType, Tensor};

use super::layout::Layout;
use super::numbers::{self, Mark};
use super::records::Records;
use crate::numbers::cast;

/// A model pads the tokens of each text to those of the longest. So a chunk ends before its rows
/// would take this much if all had its longest cell.
const PADDED_BYTES: usize = 1 << 20;

/// An input that has a row for each of a table's.
pub struct Input {
    pub name: String,
    pub dtype: DType,
    /// The sizes that are fixed.
    pub rows: Option<usize>,
    pub columns: Option<usize>,
    /// The name of its first axis.
    pub axis: Option<String>,
    is_vector: bool,
}

impl Input {
    pub fn of(port: &Port) -> Result<Self> {
        let (name, ty) = (port.name(), port.ty());
        let (rows, columns) = match ty.shape() {
            Some([rows]) => (rows.size(), Some(1)),
            Some([rows, columns]) => (rows.size(), columns.size()),
            _ => bail!("input {name:?} is {ty}, but a table gives only vectors and matrices"),
        };
        ensure!(
            rows != Some(0) && columns != Some(0),
            "input {name:?} is empty"
        );
        let is_vector = ty.shape().is_some_and(|shape| shape.len() == 1);
        Ok(Self {
            name: name.to_owned(),
            dtype: ty.dtype(),
            rows,
            columns,
            axis: ty
                .shape()
                .and_then(|shape| Some(shape[0].as_symbol()?.name()?.to_owned())),
            is_vector,
        })
    }
}

/// One input's cells, in a type that holds them exactly.
enum Cells {
    Floats(Vec<f64>),
    Integers(Vec<i64>),
    Strings(Vec<String>),
}

/// Some rows of a table.
pub struct Chunk<'a> {
    inputs: &'a [Input],
    layout: &'a Layout,
    cells: Vec<Cells>,
    rows: usize,
    /// In all chunks so far.
    pub empty_rows: usize,
}

impl<'a> Chunk<'a> {
    pub fn new(inputs: &'a [Input], layout: &'a Layout) -> Self {
        Self {
            inputs,
            layout,
            cells: Vec::new(),
            rows: 0,
            empty_rows: 0,
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Reads the next rows, if there are any, and returns their lines.
    pub fn read(
        &mut self,
        records: &mut Records<'_>,
        most: usize,
    ) -> Result<Option<RangeInclusive<u64>>> {
        self.cells = self
            .inputs
            .iter()
            .map(|input| Cells::new(input.dtype))
            .collect();
        self.rows = 0;
        let mut lines: Option<RangeInclusive<u64>> = None;
        let mut longest = 0;
        while self.rows < most
            && let Some((record, line)) = records.next()?
        {
            // In a table of one column, `""` is a missing value.
            let is_one_empty_cell =
                self.layout.width == 1 && record.len() == 1 && record[0].is_empty();
            if record.as_slice().trim_ascii().is_empty() && !is_one_empty_cell {
                self.empty_rows += usize::from(record.len() > 1);
                continue;
            }
            longest = record.iter().map(<[u8]>::len).fold(longest, usize::max);
            if self.rows > 0 && (self.rows + 1) * longest > PADDED_BYTES {
                records.unread();
                break;
            }
            self.add(record, line)?;
            lines = Some(lines.map_or(line, |lines| *lines.start())..=line);
        }
        Ok(lines)
    }

    fn add(&mut self, record: &csv::ByteRecord, line: u64) -> Result<()> {
        let layout = self.layout;
        let (found, width) = (record.len(), layout.width);
        let overflows = record
            .iter()
            .skip(width)
            .any(|cell| !cell.trim_ascii().is_empty());
        ensure!(
            found >= width && !overflows,
            "row {line} has {found} columns, not {width}"
        );
        for ((input, columns), cells) in
            self.inputs.iter().zip(&layout.columns).zip(&mut self.cells)
        {
            for &column in columns {
                cells
                    .push(&record[column], input.dtype, layout.mark)
                    .with_context(|| {
                        let name = layout.names.get(column).map(|name| format!(" ({name:?})"));
                        format!(
                            "row {line}, column {}{}",
                            column + 1,
                            name.unwrap_or_default()
                        )
                    })?;
            }
        }
        self.rows += 1;
        Ok(())
    }

    /// Sets the inputs to so many rows. If the chunk has fewer, they are repeated.
    pub fn feed(&self, context: &mut Context, rows: usize) -> Result<()> {
        for ((input, columns), cells) in self
            .inputs
            .iter()
            .zip(&self.layout.columns)
            .zip(&self.cells)
        {
            let shape = &[rows, columns.len()][..if input.is_vector { 1 } else { 2 }];
            let count = rows * columns.len();
            let tensor = match cells {
                Cells::Floats(list) => {
                    Tensor::from_vec(shape, list.iter().copied().cycle().take(count).collect())
                }
                Cells::Integers(list) => {
                    Tensor::from_vec(shape, list.iter().copied().cycle().take(count).collect())
                }
                Cells::Strings(list) => {
                    Tensor::from_strings(shape, list.iter().cycle().take(count))
                }
            };
            context.set_input(&input.name, cast(&tensor?, input.dtype)?);
        }
        Ok(())
    }
}

impl Cells {
    fn new(dtype: DType) -> Self {
        match dtype {
            DType::String => Self::Strings(Vec::new()),
            _ if dtype.is_float() => Self::Floats(Vec::new()),
            _ => Self::Integers(Vec::new()),
        }
    }

    fn push(&mut self, bytes: &[u8], dtype: DType, mark: Option<Mark>) -> Result<()> {
        let cell = str::from_utf8(bytes)
            .ok()
            .context("the text is not UTF-8; save the file as CSV in UTF-8")?
            .trim();
        match self {
            Self::Strings(list) => list.push(cell.to_owned()),
            Self::Floats(list) => {
                let number: f64 = numbers::plain(cell, mark)?.parse()?;
                let stored = if dtype == DType::F64 {
                    number
                } else {
                    f64::from(number as f32)
                };
                let says_infinity = !cell.contains(|c: char| c.is_ascii_digit());
                ensure!(
                    !stored.is_infinite() || says_infinity,
                    "{cell:?} is too large for {dtype}"
                );
                list.push(number);
            }
            Self::Integers(list) => {
                ensure!(
                    !numbers::is_missing(cell),
                    "the value is missing, but {dtype} cannot be"
                );
                let plain = numbers::plain(cell, mark)?;
                let (whole, fraction) = plain.split_once('.').unwrap_or((&plain, ""));
                let number = whole.parse().ok().filter(|&number| {
                    holds(dtype, number) && fraction.bytes().all(|digit| digit == b'0')
                });
                list.push(number.with_context(|| format!("{cell:?} is not a value of {dtype}"))?);
            }
        }
        Ok(())
    }
}

fn holds(dtype: DType, number: i64) -> bool {
    let range = match dtype {
        DType::Bool => 0..2,
        _ if dtype.is_signed_integer() => -(1i128 << (dtype.bits() - 1))..1 << (dtype.bits() - 1),
        _ => 0..1 << dtype.bits(),
    };
    range.contains(&number.into())
}
