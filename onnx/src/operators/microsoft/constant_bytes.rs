//! New constants from the bytes of others, which stay in their file until a backend reads them.

use std::{io, sync::Arc};

use tindra_ir::{ByteSource, Constant, DType};

use crate::error::{Result, ensure};
use crate::import::{Node, Term};

struct ConstantBytes(Constant);

impl ByteSource for ConstantBytes {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.0.read(offset as usize, into).map_err(io::Error::other)
    }
}

/// The bytes of `source` from `offset` on, as a constant of another type.
pub fn reinterpreted(
    source: Constant,
    offset: usize,
    dtype: DType,
    shape: &[usize],
) -> Result<Constant> {
    let end = dtype.bytes_for(shape).and_then(|n| n.checked_add(offset));
    ensure!(
        end.is_some_and(|end| end <= source.byte_length()),
        "{source:?} is too short for {dtype}{shape:?}"
    );
    let source = Arc::new(ConstantBytes(source));
    Ok(Constant::deferred(dtype, shape, source, offset as u64)?)
}

/// As [`reinterpreted`], but the same constant for every node that asks.
pub fn view<'a>(
    n: &Node<'_, 'a>,
    source: &Constant,
    offset: usize,
    dtype: DType,
    shape: &[usize],
) -> Result<Term<'a>> {
    if offset == 0 && source.dtype() == dtype && source.shape() == shape {
        return Ok(n.constant(source.clone()));
    }
    let make = || reinterpreted(source.clone(), offset, dtype, shape);
    Ok(n.constant(n.shared_view(source, (offset, dtype, shape), make)?))
}

struct SwappedNibbles(Constant);

impl ByteSource for SwappedNibbles {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.0
            .read(offset as usize, into)
            .map_err(io::Error::other)?;
        into.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
        Ok(())
    }
}

/// The `u4` elements of bytes that hold their first element in their high bits.
pub fn with_nibbles_swapped(source: Constant, shape: &[usize]) -> Result<Constant> {
    Ok(Constant::deferred(
        DType::U4,
        shape,
        Arc::new(SwappedNibbles(source)),
        0,
    )?)
}

/// `f32` elements that are computed from their indices when they are read.
struct Decoded<F>(F);

impl<F: Fn(usize, &mut [f32]) -> tindra_ir::Result<()> + Send + Sync> ByteSource for Decoded<F> {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        /// So many bytes are decoded at once, which bounds the temporary memory.
        const PIECE: usize = 1 << 16;
        let width = size_of::<f32>();
        for (start, piece) in (offset as usize..)
            .step_by(PIECE)
            .zip(into.chunks_mut(PIECE))
        {
            // A piece may start and end within an element.
            let skipped = start % width;
            let mut elements = vec![0.0; (skipped + piece.len()).div_ceil(width)];
            self.0(start / width, &mut elements).map_err(io::Error::other)?;
            let bytes: Vec<u8> = elements.into_iter().flat_map(f32::to_le_bytes).collect();
            piece.copy_from_slice(&bytes[skipped..][..piece.len()]);
        }
        Ok(())
    }
}

/// An `f32` constant of which `decode(first, elements)` gives the elements from index `first` on.
pub fn decoded(
    shape: &[usize],
    decode: impl Fn(usize, &mut [f32]) -> tindra_ir::Result<()> + Send + Sync + 'static,
) -> Result<Constant> {
    Ok(Constant::deferred(
        DType::F32,
        shape,
        Arc::new(Decoded(decode)),
        0,
    )?)
}
