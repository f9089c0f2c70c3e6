//! The operators of classical models that have kernels.

use tindra_ir::op::{Forest, Lookup};
use tindra_ir::{DType, ValueId};

use super::segment::{Lowered, Lowering};
use super::view::row_major;
use crate::kernels::Kernel;
use crate::kernels::forest::pack;
use crate::kernels::lookup::FindKeys;

/// The kernel counts a block's keys in 32 bits.
const MOST_FEATURES: usize = 1 << 24;

impl Lowering<'_, '_> {
    pub fn lower_forest(&mut self, forest: &Forest, x: ValueId, result: ValueId) -> Lowered {
        match self.graph.fact(x).dtype() {
            _ if forest.features().min(forest.branches().len()) > MOST_FEATURES => Ok(false),
            DType::F32 => self.lower_plainly("Forest", pack::<f32>(forest), [x, result], 1),
            _ => self.lower_plainly("Forest", pack::<f64>(forest), [x, result], 1),
        }
    }

    pub fn lower_lookup(&mut self, lookup: &Lookup, x: ValueId, result: ValueId) -> Lowered {
        let rank = self.shape(result).len();
        self.lower_plainly("Lookup", FindKeys(lookup.clone()), [x, result], rank)
    }

    /// Emits a kernel from one row-major tensor to another, whose first axes are the same.
    fn lower_plainly(
        &mut self,
        name: &str,
        kernel: impl Kernel,
        [x, result]: [ValueId; 2],
        shared_axes: usize,
    ) -> Lowered {
        let input = self.plain_view(x)?;
        let shape = self.shape(result);
        self.expect_shape(&input.shape, &shape[..shared_axes]);
        let output = self.new_buffer(
            self.graph.fact(result).dtype(),
            shape,
            &row_major(shape.len()),
        );
        self.compiler.constants.bytes_outside_store += kernel.weight_bytes();
        self.emit(name, kernel, vec![input], output.clone());
        self.define(result, output)
    }
}
