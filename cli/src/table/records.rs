//! Reads a table's records, and tells the line of each.

use std::io::{Chain, Cursor, Read};

use anyhow::{Result, ensure};
use csv::ByteRecord;
use encoding_rs_io::DecodeReaderBytesBuilder;

/// The layout is told from so much of the start.
const SAMPLE_BYTES: u64 = 1 << 20;
/// A last record that is added to the file. It goes missing if a quote is never closed.
const ENDING: &[u8] = b"\n\x04\n";

/// A file as UTF-8, whose start can be looked at before it is read.
pub struct Source<'a> {
    sample: Vec<u8>,
    rest: Box<dyn Read + 'a>,
}

impl<'a> Source<'a> {
    pub fn new(file: impl Read + 'a) -> Result<Self> {
        let mut text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(file);
        let mut sample = Vec::new();
        text.by_ref().take(SAMPLE_BYTES).read_to_end(&mut sample)?;
        ensure!(
            !sample.contains(&0),
            "it is not text; save it as CSV in UTF-8"
        );
        Ok(Self {
            sample,
            rest: Box::new(text),
        })
    }

    /// Whole lines from the start.
    pub fn sample(&self) -> &[u8] {
        let is_whole_file = (self.sample.len() as u64) < SAMPLE_BYTES;
        let last_break = self.sample.iter().rposition(|byte| b"\r\n".contains(byte));
        &self.sample[..last_break
            .filter(|_| !is_whole_file)
            .unwrap_or(self.sample.len())]
    }
}

pub fn reader<R: Read>(text: R, delimiter: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text)
}

type Text<'a> = Chain<Chain<Cursor<Vec<u8>>, Box<dyn Read + 'a>>, &'static [u8]>;

pub struct Records<'a> {
    reader: csv::Reader<Text<'a>>,
    /// How the first line ends.
    line_end: &'static str,
    record: ByteRecord,
    has_ended: bool,
    /// Whether the last record is to be given again.
    is_unread: bool,
    /// The lines without anything that have been passed over since the first record.
    pub blank_lines: u64,
}

impl<'a> Records<'a> {
    pub fn new(source: Source<'a>, delimiter: u8) -> Self {
        let first_break = source.sample.iter().position(|byte| b"\r\n".contains(byte));
        let line_end = match first_break.map(|start| &source.sample[start..]) {
            Some([b'\r', b'\n', ..]) => "\r\n",
            Some([b'\r', ..]) => "\r",
            _ => "\n",
        };
        Self {
            reader: reader(
                Cursor::new(source.sample).chain(source.rest).chain(ENDING),
                delimiter,
            ),
            line_end,
            record: ByteRecord::new(),
            has_ended: false,
            is_unread: false,
            blank_lines: 0,
        }
    }

    pub fn skip(&mut self, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| self.next().map(drop))
    }

    /// The next record, and the line on which it ends.
    pub fn next(&mut self) -> Result<Option<(&ByteRecord, u64)>> {
        if self.has_ended {
            return Ok(None);
        }
        if std::mem::take(&mut self.is_unread) {
            return Ok(Some((&self.record, self.line())));
        }
        let first_line = self.line() + 1;
        self.reader.read_byte_record(&mut self.record)?;
        let is_unclosed = self.record.as_slice().ends_with(ENDING);
        ensure!(
            !is_unclosed,
            "row {first_line} opens a quote that is never closed"
        );
        self.has_ended = self.record.is_empty() || self.record.as_slice() == ENDING.trim_ascii();
        if !self.has_ended
            && self.reader.position().record() > 1
            && !self.record.as_slice().contains(&b'\n')
        {
            self.blank_lines += self.line().saturating_sub(first_line);
        }
        Ok((!self.has_ended).then(|| (&self.record, self.line())))
    }

    pub fn unread(&mut self) {
        self.is_unread = true;
    }

    /// The reader counts line feeds, and stops at the first byte of a line's end.
    fn line(&self) -> u64 {
        let position = self.reader.position();
        match self.line_end {
            "\n" => position.line().saturating_sub(1),
            "\r" => position.record(),
            _ => position.line(),
        }
    }
}
