//! Attention reads its heads where the projections left them, and writes them where the next
//! projection wants them.
//!
//! The query, the key, the value and the result are all `[batch, heads, positions, features]`.

use tindra_backend::Result;
use tindra_ir::{DType, Dim, ValueId, op};

use super::segment::{Lowered, Lowering};
use super::view::{View, row_major};
use crate::kernels::attention::Attention;
use crate::kernels::convert::is_float;

const BATCH: usize = 0;
const HEADS: usize = 1;
const POSITIONS: usize = 2;
const FEATURES: usize = 3;

impl Lowering<'_, '_> {
    pub fn lower_attention(
        &mut self,
        attention: &op::Attention,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let &[query, key, value, ref mask @ ..] = operands else {
            return Ok(false);
        };
        if !is_float(self.graph.fact(result).dtype()) {
            return Ok(false);
        }
        let shape = self.shape(result);
        self.expect_attention_shapes([query, key, value], &shape[BATCH]);

        let mut inputs = Vec::new();
        for operand in [query, key, value] {
            inputs.push(self.contiguous_along(operand, FEATURES)?);
        }
        if let Some(&mask) = mask.first() {
            let keys = &self.shape(key)[POSITIONS];
            inputs.push(self.attention_mask(mask, &shape[..FEATURES], keys)?);
        }

        // With each position's heads side by side, the transpose that usually follows is free.
        let order = if self.escapes(result) {
            [BATCH, HEADS, POSITIONS, FEATURES]
        } else {
            [BATCH, POSITIONS, HEADS, FEATURES]
        };
        let suits = |view: &View| view.is_contiguous_along(FEATURES);
        let output = self.allocate(result, DType::F32, &order, &suits);
        let kernel = Attention {
            isa: self.compiler.isa,
            scale: attention.scale,
            nan_to_zero: attention.nan_to_zero,
            keeps_tiny: self.keeps_tiny_weights(result),
        };
        self.emit("Attention", kernel, inputs, output);
        Ok(true)
    }

    /// Adds run-time checks that the shapes of the query, the key and the value fit together.
    fn expect_attention_shapes(&mut self, operands: [ValueId; 3], batch: &Dim) {
        let [query, key, value] = operands.map(|operand| self.shape(operand));
        for shape in [query, key, value] {
            self.expect_equal(&shape[BATCH], batch);
        }
        self.expect_equal(&key[HEADS], &value[HEADS]);
        self.expect_equal(&key[POSITIONS], &value[POSITIONS]);
        self.expect_equal(&query[FEATURES], &key[FEATURES]);

        // Each key head serves the same number of query heads. `greater` is a maximum, which keeps
        // the divisor from being 0.
        let group_size = query[HEADS].div_floor(&key[HEADS].greater(&1.into()));
        self.expect_equal(&query[HEADS], &(group_size * &key[HEADS]));
    }

    /// The mask as the kernel takes it: rows of contiguous floats, one for each of the `keys`. Its
    /// other axes broadcast to `queries`, which is `[batch, heads, positions]`.
    fn attention_mask(&mut self, mask: ValueId, queries: &[Dim], keys: &Dim) -> Result<View> {
        let keys_axis = 3;
        let with_keys = |outer: &[Dim]| [outer, std::slice::from_ref(keys)].concat();
        let mut mask = self.view(mask)?.with_rank(0, 4);
        self.expect_broadcast(&mask.shape, &with_keys(queries));

        // The kernel broadcasts by itself, so what was expanded need not be copied out.
        for axis in 0..keys_axis {
            if mask.strides[axis].is(0) {
                mask.shape[axis] = 1.into();
            }
        }
        let has_whole_rows = mask.shape[keys_axis] == *keys && mask.is_contiguous_along(keys_axis);
        if mask.dtype == DType::F32 && has_whole_rows {
            return Ok(mask);
        }
        let copy = self.new_buffer(
            DType::F32,
            &with_keys(&mask.shape[..keys_axis]),
            &row_major(4),
        );
        self.copy(&mask, &copy);
        Ok(copy)
    }
}
