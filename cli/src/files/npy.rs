//! NumPy's file of one array: a magic string, a version, a header that is a Python dictionary, and
//! the elements.

use std::io::{Read, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tindra::{DType, Tensor};

use super::literal::Literal;

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy itself reads no more than 10,000.
const LONGEST_HEADER: usize = 1 << 16;
const HIGHEST_RANK: usize = 64;
/// In bytes: 16 GiB, where so much can be addressed.
pub const LARGEST_ARRAY: usize = if usize::BITS > 34 {
    (1u64 << 34) as usize
} else {
    usize::MAX
};

/// NumPy's codes for element types, without the sign for the byte order.
const TYPES: &[(&str, DType)] = &[
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("b1", DType::Bool),
];

/// Text of a fixed length, which is padded with zeros.
#[derive(Clone, Copy)]
struct Text {
    length: usize,
    /// 1 for UTF-8, and 4 for UTF-32.
    unit: usize,
}

struct Header {
    dtype: DType,
    text: Option<Text>,
    is_big_endian: bool,
    is_column_major: bool,
    shape: Vec<usize>,
}

/// Reads an array. Memory is allocated as the elements arrive, whatever size the header claims.
pub fn read(mut reader: impl Read) -> Result<Tensor> {
    let Header {
        dtype,
        text,
        is_big_endian,
        is_column_major,
        shape,
    } = read_header(&mut reader)?;
    let width = text.map_or(dtype.bits() / 8, |text| text.length * text.unit);
    let needed = DType::U8
        .bytes_for(&[&shape[..], &[width]].concat())
        .filter(|&bytes| bytes <= LARGEST_ARRAY);
    let needed = needed.with_context(|| {
        format!("{dtype}{shape:?} is beyond the limit of {LARGEST_ARRAY} bytes")
    })?;
    // Asking for one byte too many shows whether anything follows the elements.
    let mut bytes = Vec::new();
    reader.take(needed as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() >= needed,
        "it is cut short: {dtype}{shape:?} needs {needed} bytes, but has {}",
        bytes.len()
    );
    ensure!(
        bytes.len() == needed,
        "there are bytes after the elements of {dtype}{shape:?}; save one array to a file"
    );

    if is_big_endian {
        for element in bytes.chunks_mut(text.map_or(width, |text| text.unit)) {
            element.reverse();
        }
    }
    if is_column_major {
        bytes = to_row_major(&bytes, &shape, width);
    }
    let Some(text) = text else {
        return Ok(Tensor::from_bytes(dtype, &shape, &bytes)?);
    };
    let strings: Option<Vec<String>> = bytes
        .chunks(width)
        .map(|element| text.decode(element))
        .collect();
    Ok(Tensor::from_strings(
        &shape,
        strings.context("a string is not Unicode")?,
    )?)
}

impl Text {
    /// For a code such as `U12` or `S5`.
    fn of(code: &str) -> Option<Self> {
        let unit = [("U", 4), ("S", 1)]
            .into_iter()
            .find(|(letter, _)| code.starts_with(letter))?
            .1;
        let length: u32 = code[1..].parse().ok().filter(|&length| length > 0)?;
        Some(Self {
            length: length as usize,
            unit,
        })
    }

    fn decode(self, bytes: &[u8]) -> Option<String> {
        let padded: String = match self.unit {
            1 => str::from_utf8(bytes).ok()?.to_owned(),
            _ => bytes
                .as_chunks()
                .0
                .iter()
                .map(|&unit| char::from_u32(u32::from_le_bytes(unit)))
                .collect::<Option<_>>()?,
        };
        Some(padded.trim_end_matches('\0').to_owned())
    }
}

fn read_header(reader: &mut impl Read) -> Result<Header> {
    let mut read_exact = |buffer: &mut [u8]| {
        reader
            .read_exact(buffer)
            .context("it is cut short in its header")
    };

    // The version says how many bytes hold the header's length.
    let mut start = [0; MAGIC.len() + 2];
    read_exact(&mut start)?;
    let version = start.strip_prefix(MAGIC).context("it is not a .npy file")?;
    let length_width = match (version[0], version[1]) {
        (1, 0) => 2,
        (2 | 3, 0) => 4,
        (major, minor) => {
            bail!("it has version {major}.{minor} of the .npy format, not 1.0, 2.0 or 3.0")
        }
    };
    let mut length = [0; 4];
    read_exact(&mut length[..length_width])?;
    let length = u32::from_le_bytes(length) as usize;
    ensure!(
        length <= LONGEST_HEADER,
        "its header has {length} bytes, beyond the limit of {LONGEST_HEADER}"
    );

    let mut text = vec![0; length];
    read_exact(&mut text)?;
    parse_header(&String::from_utf8_lossy(&text))
}

/// Reads a dictionary such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
fn parse_header(text: &str) -> Result<Header> {
    let malformed = || {
        let excerpt: String = text.trim_end().chars().take(200).collect();
        anyhow!("its header is malformed: {excerpt:?}")
    };
    let fields = Literal::parse(text).ok_or_else(malformed)?;
    let field = |name| fields.get(name).ok_or_else(malformed);

    let sizes = field("shape")?.as_sequence().ok_or_else(malformed)?;
    let shape: Option<Vec<usize>> = sizes.iter().map(Literal::as_size).collect();
    let shape = shape.ok_or_else(malformed)?;
    ensure!(
        shape.len() <= HIGHEST_RANK,
        "it has {} axes, beyond the limit of {HIGHEST_RANK}",
        shape.len()
    );
    let (dtype, text, is_big_endian) = parse_descr(field("descr")?)?;
    let is_column_major = field("fortran_order")?.as_bool().ok_or_else(malformed)?;
    Ok(Header {
        dtype,
        text,
        is_big_endian,
        is_column_major,
        shape,
    })
}

/// The element type that a `descr` such as `'<f4'` names, and whether it is big-endian.
fn parse_descr(descr: &Literal<'_>) -> Result<(DType, Option<Text>, bool)> {
    // A structured type is a list, and so matches no code.
    let text = descr.as_str().unwrap_or_default();
    let code = text.strip_prefix(['<', '>', '|', '=']).unwrap_or(text);
    if let Some(layout) = Text::of(code) {
        return Ok((DType::String, Some(layout), text.starts_with('>')));
    }
    let Some(&(_, dtype)) = TYPES.iter().find(|(known, _)| *known == code) else {
        let note = if code == "O" { " (Python objects)" } else { "" };
        bail!(
            "its elements have type {descr:?}{note}; \
             convert them to floats, integers, bools or str with astype"
        );
    };
    Ok((dtype, None, text.starts_with('>')))
}

/// Reorders elements of `width` bytes from Fortran's order, in which the first axis varies fastest.
fn to_row_major(bytes: &[u8], shape: &[usize], width: usize) -> Vec<u8> {
    let mut reordered = Vec::with_capacity(bytes.len());
    for target in 0..bytes.len() / width {
        // The coordinates come off `target` last axis first, which is the slowest in `source`.
        let mut remaining = target;
        let mut source = 0;
        for size in shape.iter().rev() {
            let coordinate = remaining % size;
            remaining /= size;
            source = source * size + coordinate;
        }
        reordered.extend_from_slice(&bytes[source * width..][..width]);
    }
    reordered
}

/// Writes an array. Element types that NumPy lacks are widened to one that holds them exactly.
pub fn write(tensor: &Tensor, mut writer: impl Write) -> Result<()> {
    if let Ok(strings) = tensor.strings() {
        let length = strings
            .clone()
            .map(|string| string.chars().count())
            .fold(1, usize::max);
        write_header(&format!("<U{length}"), tensor.shape(), &mut writer)?;
        for c in
            strings.flat_map(|string| string.chars().chain(std::iter::repeat('\0')).take(length))
        {
            writer.write_all(&u32::from(c).to_le_bytes())?;
        }
        return Ok(());
    }
    let Some((code, _)) = TYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype()) else {
        let wider = if tensor.dtype().is_float() {
            DType::F32
        } else {
            DType::I8
        };
        return write(&crate::numbers::cast(tensor, wider)?, writer);
    };
    let order = if tensor.dtype().bits() == 8 { '|' } else { '<' };
    write_header(&format!("{order}{code}"), tensor.shape(), &mut writer)?;
    Ok(writer.write_all(tensor.bytes())?)
}

fn write_header(descr: &str, shape: &[usize], writer: &mut impl Write) -> Result<()> {
    let shape: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}");

    // The header is padded with spaces and a newline, so that the elements are aligned to 64 bytes.
    // Before it come the magic string, and two bytes each for the version and the length.
    let prefix_length = MAGIC.len() + 4;
    let length = (prefix_length + header.len() + 1).next_multiple_of(64) - prefix_length;
    let length_bytes = u16::try_from(length)?.to_le_bytes();
    writer.write_all(&[MAGIC, &[1, 0], &length_bytes].concat())?;
    Ok(writeln!(writer, "{header:width$}", width = length - 1)?)
}
