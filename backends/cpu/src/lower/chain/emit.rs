//! Turns a finished chain into a step.

use tindra_backend::Result;
use tindra_ir::{Dim, Op};

use super::{Chain, PerColumn};
use crate::kernels::epilogue::Epilogue;
use crate::lower::segment::Lowering;
use crate::lower::view::View;

impl Lowering<'_, '_> {
    /// Emits the step of a chain, with the kernel that its head calls for.
    pub fn lower_chain(&mut self, chain: &Chain) -> Result<()> {
        self.node = Some(chain.head());
        if let Some(int8) = &chain.int8 {
            return self.lower_int8(int8, chain);
        }
        match self.graph.op(chain.head()) {
            Op::Conv(conv) => self.lower_conv(conv, chain),
            Op::LayerNorm(norm) => self.lower_group_norm(norm.epsilon, chain),
            _ => self.lower_packed_gemm(chain),
        }
    }

    /// Describes the chain's epilogue for a kernel, and appends its operands to the step's
    /// `inputs`: the scale, the bias and the residual, as far as they are present.
    ///
    /// `order` lists the output's axes as they lie in memory, with the columns last.
    pub fn epilogue(
        &mut self,
        chain: &Chain,
        order: &[usize],
        inputs: &mut Vec<View>,
    ) -> Result<Epilogue> {
        let columns = Dim::from(chain.columns);
        if let Some(scale) = &chain.scale {
            inputs.push(self.per_column_view(scale, &columns)?);
        }
        if let Some(bias) = &chain.bias {
            inputs.push(self.per_column_view(bias, &columns)?);
        }
        if let Some(residual) = chain.residual {
            let view = self.view(residual)?;
            let shape = self.shape(chain.result);
            let matrix = if view.shape == shape {
                // Its rows must come in the same order as the output's.
                let dtype = self.stored_dtype(residual);
                self.fit_or_copy(&view.permute(order), dtype, View::as_rows)?
            } else {
                // It is one row, which a row stride of 0 repeats.
                self.expect_broadcast(&view.shape, shape);
                self.float_vector(&view, &columns)?.with_rank(0, 2)
            };
            inputs.push(matrix);
        }
        Ok(Epilogue {
            has_scale: chain.scale.is_some(),
            has_bias: chain.bias.is_some(),
            has_residual: chain.residual.is_some(),
            activation: chain.activation,
            rescaling: chain.rescaling,
        })
    }

    /// A scale or a bias as contiguous floats, one for each of the `columns`.
    fn per_column_view(&mut self, numbers: &PerColumn, columns: &Dim) -> Result<View> {
        match numbers {
            PerColumn::Fixed(numbers) => self.new_constant(numbers),
            PerColumn::Computed(value) => {
                let view = self.view(*value)?;
                self.expect_broadcast(&[view.count()], std::slice::from_ref(columns));
                self.float_vector(&view, columns)
            }
        }
    }

    /// Lets the step that was just emitted write its output over its residual, which is the last of
    /// its inputs. The float kernels allow that only if their epilogue has no scale.
    pub fn allow_overwriting_residual(&mut self, epilogue: &Epilogue, input_count: usize) {
        if epilogue.has_residual && !epilogue.has_scale {
            self.draft.allow_overwriting(input_count - 1);
        }
    }
}
