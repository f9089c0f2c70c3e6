//! Matrix products.

use tindra_backend::Result;
use tindra_ir::{DType, Dim, NodeId, Op, ValueId};

use super::chain::Chain;
use super::segment::{Lowered, Lowering};
use super::view::{View, row_major, with_innermost};
use crate::kernels::convert::is_float;
use crate::kernels::gemm::WeightMatrix;
use crate::kernels::matmul::{Linear, MatMul};

/// How the `[rows, columns]` constant on the right of a product is read.
pub fn right_side(shape: &[Dim], is_transposed: bool) -> WeightMatrix {
    let [rows, columns] =
        [0, 1].map(|axis| shape[axis].size().expect("a constant has a fixed shape"));
    let (k_len, columns) = if is_transposed {
        (columns, rows)
    } else {
        (rows, columns)
    };
    WeightMatrix {
        groups: 1,
        k_len,
        columns,
        transposed_taps: is_transposed.then_some(1),
        is_for_winograd: false,
    }
}

impl Lowering<'_, '_> {
    pub fn lower_product(&mut self, node: NodeId) -> Lowered {
        match (Chain::start(self.compiler, node)?, self.graph.op(node)) {
            (Some(chain), _) => self.lower_chain(&chain).map(|()| true),
            (None, Op::MatMul(matmul)) => self.lower_matmul(
                matmul.transpose_b,
                self.graph.operands(node),
                self.graph.results(node)[0],
            ),
            (None, _) => Ok(false),
        }
    }

    pub fn lower_chain(&mut self, chain: &Chain) -> Result<()> {
        self.node = Some(chain.nodes[0]);
        let operands = self.graph.operands(chain.nodes[0]);
        match (&chain.integers, self.graph.op(chain.nodes[0])) {
            (Some(integers), _) => self.lower_integers(integers, chain),
            (None, Op::Conv(conv)) => self.lower_conv(conv, operands, chain),
            (None, Op::LayerNorm(norm)) => self.lower_group_norm(norm.epsilon, chain),
            (None, op) => self.lower_linear(
                matches!(op, Op::MatMul(matmul) if matmul.transpose_b),
                operands,
                chain,
            ),
        }
    }

    /// The input of a product as rows of `depth` along `axis`, and the order of its axes. The rows
    /// may come in any order, so long as the result's follow them.
    pub fn left_side(
        &mut self,
        value: ValueId,
        axis: usize,
        depth: usize,
    ) -> Result<(View, Vec<usize>)> {
        let input = self.contiguous_along(value, axis)?;
        self.expect_equal(&input.shape[axis], &depth.into());
        let order = with_innermost(&self.order_of(&input), &[axis]);
        Ok((
            self.fitted(&input.permute(&order), input.dtype, View::as_rows)?,
            order,
        ))
    }

    fn lower_linear(
        &mut self,
        is_transposed: bool,
        operands: &[ValueId],
        chain: &Chain,
    ) -> Result<()> {
        let matrix = right_side(self.shape(operands[1]), is_transposed);
        let (rows, order) = self.left_side(operands[0], chain.axis, matrix.k_len)?;
        let mut inputs = vec![rows];
        let weights = self
            .compiler
            .constants
            .weights(self.graph, operands[1], matrix)?;
        let epilogue = self.epilogue(chain, &order, &mut inputs)?;
        let (output, count) = (
            self.allocate_rows(chain.result, &order, chain.axis),
            inputs.len(),
        );
        self.emit(
            &chain.name(self.graph, "MatMul"),
            Linear {
                parts: vec![(weights, epilogue)],
            },
            inputs,
            output,
        );
        self.allow_overwriting_residual(&epilogue, count);
        Ok(())
    }

    fn lower_matmul(
        &mut self,
        transpose_b: bool,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        if !is_float(self.graph.fact(result).dtype()) {
            return Ok(false);
        }
        let shape = self.shape(result);
        let (a, b) = (
            self.contiguous_along(operands[0], self.shape(operands[0]).len() - 1)?,
            self.view(operands[1])?,
        );
        let (has_rows, has_columns) = (a.rank() > 1, b.rank() > 1);
        let batch = shape.len() - usize::from(has_rows) - usize::from(has_columns);
        let mut swapped = row_major(batch + 2);
        swapped.swap(batch, batch + 1);

        let (mut a, mut b) = (
            a.with_rank(0, batch + 2),
            b.with_rank(1, 2).with_rank(0, batch + 2),
        );
        if transpose_b {
            b = b.permute(&swapped);
        }
        let is_usable = |b: &View| b.is_contiguous_along(batch + 1) || b.is_contiguous_along(batch);
        let b = self.fitted(&b, DType::F32, |b| is_usable(b).then(|| b.clone()))?;
        self.expect_equal(&a.shape[batch + 1], &b.shape[batch]);
        self.expect_broadcast(&a.shape[..batch], &shape[..batch]);
        self.expect_broadcast(&b.shape[..batch], &shape[..batch]);

        let mut full_shape = shape[..batch].to_vec();
        full_shape.extend([a.shape[batch].clone(), b.shape[batch + 1].clone()]);
        let mut output = self.fresh(DType::F32, &full_shape, &row_major(batch + 2));
        self.views.insert(
            result,
            output
                .reshape(shape)
                .expect("a dense buffer takes any shape"),
        );
        // One right side for all of the batch is packed once.
        let mut b = b;
        if let Some(rows) = a
            .as_rows()
            .filter(|_| b.shape[..batch].iter().all(|size| size.is(1)))
        {
            (a, b, output) = (
                rows,
                b.permute(&[batch, batch + 1]),
                output.as_rows().expect("as above"),
            );
        }
        let is_transposed = !b.is_contiguous_along(b.rank() - 1);
        self.emit(
            "MatMul",
            MatMul {
                isa: self.compiler.isa,
                is_transposed,
            },
            vec![a, b],
            output,
        );
        Ok(true)
    }
}
