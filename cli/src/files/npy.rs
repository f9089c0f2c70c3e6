//! NumPy's file of one array: a magic string, a version, a header that is a Python dictionary, and
//! the elements.

use std::io::{Read, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tindra::{DType, Tensor};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy itself reads no more than 10,000.
const LONGEST_HEADER: usize = 1 << 16;
const HIGHEST_RANK: usize = 64;
pub const LARGEST_ARRAY: usize = if usize::BITS > 34 {
    (1u64 << 34) as usize
} else {
    usize::MAX
};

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

struct Header {
    dtype: DType,
    is_big_endian: bool,
    is_column_major: bool,
    shape: Vec<usize>,
}

/// Reads an array. Memory is taken as the elements arrive, never on the header's word.
pub fn read(mut reader: impl Read) -> Result<Tensor> {
    let Header {
        dtype,
        is_big_endian,
        is_column_major,
        shape,
    } = read_header(&mut reader)?;
    let needed = dtype
        .bytes_for(&shape)
        .filter(|&bytes| bytes <= LARGEST_ARRAY);
    let needed = needed.with_context(|| {
        format!("{dtype}{shape:?} is beyond the limit of {LARGEST_ARRAY} bytes")
    })?;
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

    let width = dtype.bits() / 8;
    if is_big_endian {
        bytes.chunks_mut(width).for_each(<[u8]>::reverse);
    }
    if is_column_major {
        bytes = to_row_major(&bytes, &shape, width);
    }
    Ok(Tensor::from_bytes(dtype, &shape, &bytes)?)
}

fn read_header(reader: &mut impl Read) -> Result<Header> {
    let mut read = |length: usize| {
        let mut bytes = vec![0; length];
        reader
            .read_exact(&mut bytes)
            .map(|()| bytes)
            .context("it is cut short in its header")
    };
    let start = read(MAGIC.len() + 2)?;
    let length_bytes = match start.strip_prefix(MAGIC).context("it is not a .npy file")? {
        [1, 0] => 2,
        [2 | 3, 0] => 4,
        version => bail!(
            "it has version {}.{} of the .npy format, not 1.0, 2.0 or 3.0",
            version[0],
            version[1]
        ),
    };
    let length = read(length_bytes)?
        .iter()
        .rev()
        .fold(0, |length, &byte| length << 8 | usize::from(byte));
    ensure!(
        length <= LONGEST_HEADER,
        "its header has {length} bytes, beyond the limit of {LONGEST_HEADER}"
    );
    parse_header(&String::from_utf8_lossy(&read(length)?))
}

fn parse_header(text: &str) -> Result<Header> {
    // For the arrays that can be tensors, the dictionary is JSON in another spelling. Python 2
    // wrote 3L for 3.
    let spellings = [
        ("'", "\""),
        ("(", "["),
        (")", "]"),
        (",]", "]"),
        (",}", "}"),
        ("True", "true"),
        ("False", "false"),
        ("L", ""),
    ];
    let json = spellings.iter().fold(
        text.split_whitespace().collect(),
        |json: String, (from, to)| json.replace(from, to),
    );
    let malformed = || {
        anyhow!(
            "its header is malformed: {:?}",
            text.trim_end().chars().take(200).collect::<String>()
        )
    };
    let fields: serde_json::Value = serde_json::from_str(&json).map_err(|_| malformed())?;

    let size = |size: &serde_json::Value| size.as_u64()?.try_into().ok();
    let shape = fields["shape"]
        .as_array()
        .and_then(|sizes| sizes.iter().map(size).collect());
    let shape: Vec<usize> = shape.ok_or_else(malformed)?;
    ensure!(
        shape.len() <= HIGHEST_RANK,
        "it has {} axes, beyond the limit of {HIGHEST_RANK}",
        shape.len()
    );
    let descr = fields.get("descr").ok_or_else(malformed)?;
    let code = descr
        .as_str()
        .map(|descr| descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr));
    let Some(&(_, dtype)) = TYPES.iter().find(|(name, _)| Some(*name) == code) else {
        let kind = if code == Some("O") {
            " (Python objects)"
        } else {
            ""
        };
        bail!(
            "its elements have type {descr}{kind}; convert them to floats, integers or bools with astype"
        );
    };
    let is_big_endian = descr.as_str().is_some_and(|descr| descr.starts_with('>'));
    Ok(Header {
        dtype,
        is_big_endian,
        is_column_major: fields["fortran_order"].as_bool().ok_or_else(malformed)?,
        shape,
    })
}

fn to_row_major(bytes: &[u8], shape: &[usize], width: usize) -> Vec<u8> {
    let mut reordered = Vec::with_capacity(bytes.len());
    for mut index in 0..bytes.len() / width {
        let mut source = 0;
        for size in shape.iter().rev() {
            (source, index) = (source * size + index % size, index / size);
        }
        reordered.extend_from_slice(&bytes[source * width..][..width]);
    }
    reordered
}

/// Writes an array. Element types that NumPy lacks are widened to one that holds them exactly.
pub fn write(tensor: &Tensor, mut writer: impl Write) -> Result<()> {
    let Some((code, _)) = TYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype()) else {
        let wider = if tensor.dtype().is_float() {
            DType::F32
        } else {
            DType::I8
        };
        return write(&crate::numbers::cast(tensor, wider)?, writer);
    };
    let order = if tensor.dtype().bits() == 8 { '|' } else { '<' };
    let shape: String = tensor
        .shape()
        .iter()
        .map(|size| format!("{size}, "))
        .collect();
    let header =
        format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    let lead = MAGIC.len() + 4;
    let length = (lead + header.len() + 1).next_multiple_of(64) - lead;
    writer.write_all(&[MAGIC, &[1, 0], &u16::try_from(length)?.to_le_bytes()].concat())?;
    writeln!(writer, "{header:0$}", length - 1)?;
    Ok(writer.write_all(tensor.bytes())?)
}
