//! Finds numbers among a list of keys.

use tindra_backend::Result;
use tindra_ir::DType;
use tindra_ir::op::Lookup;

use super::{Call, Kernel};

/// A search costs as much as so many elements of a simple pass.
const COST: usize = 16;

/// `(x, positions)`, both row-major.
pub struct FindKeys(pub Lookup);

impl Kernel for FindKeys {
    /// # Safety
    /// The input has the keys' type, and the output as many `i64`.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let (x, positions) = (call.operand(0), call.operand(1).start::<i64>());
        let dtype = self.0.keys().dtype();
        call.for_ranges(x.count(), COST, |own, _| {
            for index in own {
                *positions.add(index) = match dtype {
                    DType::I64 => self.0.find_int(*x.start::<i64>().add(index)),
                    DType::F32 => self.0.find_float((*x.start::<f32>().add(index)).into()),
                    _ => self.0.find_float(*x.start::<f64>().add(index)),
                } as i64;
            }
        })
    }
}
