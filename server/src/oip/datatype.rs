//! The protocol's types and shapes.

use tindra::DType;

use crate::failure::{Answer, Failure, require};
use crate::proto::DataType;

/// The most axes of a tensor, and so the deepest that its data may nest.
pub(crate) const MOST_AXES: usize = 32;

const TYPES: [(DType, &str, DataType); 14] = [
    (DType::Bool, "BOOL", DataType::TypeBool),
    (DType::U8, "UINT8", DataType::TypeUint8),
    (DType::U16, "UINT16", DataType::TypeUint16),
    (DType::U32, "UINT32", DataType::TypeUint32),
    (DType::U64, "UINT64", DataType::TypeUint64),
    (DType::I8, "INT8", DataType::TypeInt8),
    (DType::I16, "INT16", DataType::TypeInt16),
    (DType::I32, "INT32", DataType::TypeInt32),
    (DType::I64, "INT64", DataType::TypeInt64),
    (DType::F16, "FP16", DataType::TypeFp16),
    (DType::F32, "FP32", DataType::TypeFp32),
    (DType::F64, "FP64", DataType::TypeFp64),
    (DType::BF16, "BF16", DataType::TypeBf16),
    (DType::String, "BYTES", DataType::TypeString),
];

pub(crate) fn name(dtype: DType) -> Option<&'static str> {
    TYPES.iter().find(|row| row.0 == dtype).map(|row| row.1)
}

pub(crate) fn config_type(dtype: DType) -> DataType {
    let row = TYPES.iter().find(|row| row.0 == dtype);
    row.map_or(DataType::TypeInvalid, |row| row.2)
}

pub(crate) fn from_config(data_type: DataType) -> Option<DType> {
    TYPES.iter().find(|row| row.2 == data_type).map(|row| row.0)
}

/// The type and the shape that a request gives a tensor.
pub(crate) struct Declaration {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: usize,
}

impl Declaration {
    pub(crate) fn new(datatype: &str, dims: &[i64]) -> Answer<Self> {
        let Some(&(dtype, ..)) = TYPES.iter().find(|x| x.1.eq_ignore_ascii_case(datatype)) else {
            let known = TYPES.map(|row| row.1).join(", ");
            return Err(Failure::invalid(format_args!(
                "the datatype {datatype:?} is not one of {known}"
            )));
        };
        require!(
            dims.len() <= MOST_AXES,
            "the shape has {} axes, but the limit is {MOST_AXES}",
            dims.len()
        );
        let sizes = dims.iter().map(|&dim| usize::try_from(dim).ok());
        let shape: Option<Vec<usize>> = sizes.collect();
        let bytes = shape.as_ref().and_then(|shape| dtype.bytes_for(shape));
        let (Some(shape), Some(bytes)) = (shape, bytes) else {
            let problem = format!("the shape {dims:?} has a size that is negative or too large");
            return Err(Failure::invalid(problem));
        };
        Ok(Self {
            dtype,
            shape,
            bytes,
        })
    }

    pub(crate) fn elements(&self) -> usize {
        self.bytes / (self.dtype.bits() / 8)
    }
}
