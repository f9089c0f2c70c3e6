//! Writes a model's outputs as CSV.

use std::borrow::Cow;

use anyhow::{Result, ensure};
use tindra::{Context, DType, Tensor};

use super::CHUNK_CELLS;
use crate::numbers::{cast, floats, key_names};

#[derive(Default)]
pub struct ScoreWriter {
    /// Once it has been written.
    header: Option<Vec<String>>,
}

impl ScoreWriter {
    /// The number of columns, once it is known.
    pub fn width(&self) -> Option<usize> {
        self.header.as_ref().map(Vec::len)
    }

    /// The text for the first `rows` of a run on `fed` rows, after the header if these are the
    /// first.
    pub fn write(&mut self, context: &Context, rows: usize, fed: usize) -> Result<Vec<u8>> {
        let mut header = Vec::new();
        let mut outputs = Vec::new();
        for (name, value) in context.outputs() {
            let tensor = value
                .map()
                .map_or_else(|_| value.tensor(), |map| Ok(map.values()))?;
            let shape = tensor.shape();
            // Some exporters give one row that has all the scores.
            let has_rows = shape.first() == Some(&fed) || tensor.len() == fed;
            ensure!(
                has_rows,
                "output {name:?} has the shape {shape:?}, which is not {fed} rows"
            );
            let width = tensor.len() / fed;
            ensure!(
                width <= CHUNK_CELLS,
                "output {name:?} has {width} columns, and the limit is {CHUNK_CELLS}"
            );
            match value.map() {
                Ok(map) => header.extend(key_names(map)?.iter().map(|key| format!("{name}_{key}"))),
                Err(_) if width == 1 => header.push(name.to_owned()),
                Err(_) => header.extend((0..width).map(|column| format!("{name}_{column}"))),
            }
            outputs.push((cells(tensor)?, width));
        }

        let mut writer = csv::Writer::from_writer(Vec::new());
        match &self.header {
            Some(written) => ensure!(
                *written == header,
                "the outputs' columns depend on the rows"
            ),
            None => writer.write_record(header.iter().map(|name| as_text(name).into_owned()))?,
        }
        self.header = Some(header);
        for row in 0..rows {
            writer.write_record(
                outputs
                    .iter()
                    .flat_map(|(cells, width)| &cells[row * width..][..*width]),
            )?;
        }
        Ok(writer.into_inner()?)
    }
}

/// Floats have the fewest digits that tell them apart.
fn cells(tensor: &Tensor) -> Result<Vec<String>> {
    Ok(match tensor.dtype() {
        DType::String => tensor
            .strings()?
            .map(|text| as_text(text).into_owned())
            .collect(),
        DType::F64 => floats(tensor)?
            .iter()
            .map(|number| format!("{number:?}"))
            .collect(),
        dtype if dtype.is_float() => floats(tensor)?
            .iter()
            .map(|&number| format!("{:?}", number as f32))
            .collect(),
        _ => cast(tensor, DType::String)?
            .strings()?
            .map(str::to_owned)
            .collect(),
    })
}

/// An apostrophe keeps a spreadsheet from taking a text for a formula.
fn as_text(text: &str) -> Cow<'_, str> {
    if text.starts_with(['\t', '\r', '\n']) || text.trim_start().starts_with(['=', '+', '-', '@']) {
        format!("'{text}").into()
    } else {
        text.into()
    }
}
