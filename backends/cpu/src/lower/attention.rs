//! Attention reads its heads where the projections left them, and writes them where the next one
//! wants them.

use tindra_ir::{DType, ValueId, op};

use super::segment::{Lowered, Lowering};
use super::view::{View, row_major};
use crate::kernels::attention::Attention;
use crate::kernels::convert::is_float;

impl Lowering<'_, '_> {
    pub fn lower_attention(
        &mut self,
        attention: &op::Attention,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        if !is_float(self.graph.fact(result).dtype()) {
            return Ok(false);
        }
        let [query, key, value] = [0, 1, 2].map(|k| self.shape(operands[k]));
        let shape = self.shape(result);
        let whole_groups = query[1].div_floor(&key[1].greater(&1.into())) * &key[1];
        let pairs = [&query[0], &key[0], &value[0]].map(|batch| (batch, &shape[0]));
        for (a, b) in pairs.into_iter().chain([
            (&key[1], &value[1]),
            (&key[2], &value[2]),
            (&query[3], &key[3]),
            (&query[1], &whole_groups),
        ]) {
            self.expect_equal(a, b);
        }
        let mut inputs = operands[..3]
            .iter()
            .map(|&x| self.contiguous_along(x, 3))
            .collect::<Result<Vec<_>, _>>()?;
        if let Some(&mask) = operands.get(3) {
            let mut mask = self.view(mask)?.with_rank(0, 4);
            self.expect_broadcast(&mask.shape, &[&shape[..3], &key[2..3]].concat());
            // What was expanded need not be copied out.
            (0..3)
                .filter(|&axis| mask.strides[axis].is(0))
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|axis| mask.shape[axis] = 1.into());
            if mask.dtype != DType::F32 || mask.shape[3] != key[2] || !mask.is_contiguous_along(3) {
                let rows = self.fresh(
                    DType::F32,
                    &[&mask.shape[..3], &key[2..3]].concat(),
                    &row_major(4),
                );
                self.copy(&mask, &rows);
                mask = rows;
            }
            inputs.push(mask);
        }
        let order = if self.escapes(result) {
            [0, 1, 2, 3]
        } else {
            [0, 2, 1, 3]
        };
        let output = self.allocate(result, DType::F32, &order, &|view: &View| {
            view.is_contiguous_along(3)
        });
        self.emit(
            "Attention",
            Attention {
                isa: self.compiler.isa,
                scale: attention.scale,
                nan_to_zero: attention.nan_to_zero,
            },
            inputs,
            output,
        );
        Ok(true)
    }
}
