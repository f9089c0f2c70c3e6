//! `ort` clones a tensor by running a built-in model of one `Identity`, and panics if that fails.
//! The model is in the `.ort` format, which Tindra does not read, so it is rebuilt here.

use tindra::ir::{Builder, Graph, TensorType};

use crate::status::Result;
use crate::types::dtype_numbered;

const LENGTH: usize = 1032;
/// Where `ort` writes the element types of the input and the output.
const TYPE_OFFSETS: [usize; 2] = [544, 604];
/// With zeros there.
const CHECKSUM: u32 = 0x5435_7426;

/// The graph, if these are the bytes of that model.
pub fn graph(bytes: &[u8]) -> Result<Option<Graph>> {
    let Ok(mut bytes) = <[u8; LENGTH]>::try_from(bytes) else {
        return Ok(None);
    };
    let [code, _] = TYPE_OFFSETS.map(|offset| std::mem::take(&mut bytes[offset]));
    if crc32fast::hash(&bytes) != CHECKSUM {
        return Ok(None);
    }
    let mut builder = Builder::new();
    let input = builder.input("input", TensorType::unranked(dtype_numbered(code.into())?))?;
    builder.output("output", input)?;
    Ok(Some(builder.finish()?))
}
