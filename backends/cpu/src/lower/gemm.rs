//! Matrix products (GEMMs): `[M, K]` times `[K, N]`. Constant weights are packed while compiling,
//! and any other right side for each request.

use tindra_backend::Result;
use tindra_ir::op::BinaryOp;
use tindra_ir::{DType, Dim, NodeId, Op, ValueId};

use super::chain::Chain;
use super::scalars::number_type;
use super::segment::{Lowered, Lowering};
use super::view::{View, row_major, with_innermost};
use crate::kernels::blocked::BlockedLinear;
use crate::kernels::function::Function;
use crate::kernels::gemm::WeightMatrix;
use crate::kernels::matmul::{Linear, MatMul};
use crate::kernels::wide_matmul::WideMatMul;

/// Whether an operator is a `MatMul` whose right side is given as `[N, K]`.
pub fn transposes_b(op: &Op) -> bool {
    matches!(op, Op::MatMul(matmul) if matmul.transpose_b)
}

/// How to pack the constant on the right of a GEMM: it is `[K, N]`, or `[N, K]` if `is_transposed`.
pub fn weight_matrix(shape: &[Dim], is_transposed: bool) -> WeightMatrix {
    let size = |axis: usize| shape[axis].size().expect("a constant has a fixed shape");
    let (k_axis, n_axis) = if is_transposed { (1, 0) } else { (0, 1) };
    WeightMatrix {
        groups: 1,
        k_len: size(k_axis),
        columns: size(n_axis),
        transposed_taps: is_transposed.then_some(1),
        is_for_winograd: false,
    }
}

impl Lowering<'_, '_> {
    /// Lowers a GEMM or a convolution that fusion has not made a chain of, because its weights
    /// cannot be packed or because optimization is off.
    pub fn lower_gemm_or_conv(&mut self, node: NodeId) -> Lowered {
        if let Some(chain) = Chain::start(self.compiler, node)? {
            self.lower_chain(&chain)?;
            return Ok(true);
        }
        let result = self.graph.results(node)[0];
        match (self.graph.op(node), self.graph.operands(node)) {
            (Op::MatMul(matmul), &[a, b]) => {
                let Some(dtype) = number_type(self.graph.fact(result).dtype()) else {
                    return Ok(false);
                };
                let a = if dtype == self.stored_dtype(a) {
                    self.contiguous_along(a, self.shape(a).len() - 1)?
                } else {
                    self.row_major_view(a, dtype)?
                };
                let b = self.view(b)?;
                let product = self.multiply(a, b, matmul.transpose_b, self.shape(result))?;
                self.define_converted(result, &product)
            }
            (Op::MatMulInteger, &[a, b, a_zero, b_zero]) => {
                self.lower_matmul_integer([a, b], [a_zero, b_zero], result)
            }
            _ => Ok(false),
        }
    }

    /// Lowers a `MatMulInteger` that the int8 kernels cannot do, in floats that hold its sums
    /// exactly.
    fn lower_matmul_integer(
        &mut self,
        [a, b]: [ValueId; 2],
        [a_zero, b_zero]: [ValueId; 2],
        result: ValueId,
    ) -> Lowered {
        const LONGEST_EXACT_IN_F32: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);
        let [a, b, mut a_zero, b_zero] = [
            self.view(a)?,
            self.view(b)?,
            self.view(a_zero)?,
            self.view(b_zero)?,
        ];
        let depth = &a.shape[a.rank() - 1];
        let is_short = depth.is_at_most(&LONGEST_EXACT_IN_F32.into());
        let dtype = if is_short { DType::F32 } else { DType::F64 };

        // A vector of zero points for `a` has one for each row, so it broadcasts as a column.
        if a_zero.rank() == 1 && a.rank() >= 2 {
            a_zero = a_zero.with_rank(1, 2);
        }
        let [a, b] = [(a, a_zero), (b, b_zero)].map(|(x, zero)| {
            self.expect_broadcast(&zero.shape, &x.shape);
            let centred = self.new_buffer(dtype, &x.shape, &row_major(x.rank()));
            self.compute(
                "Sub",
                Function::Binary(BinaryOp::Sub),
                &[&x, &zero],
                &centred,
            );
            centred
        });
        let mut product = self.multiply(a, b, false, self.shape(result))?;
        // A sum that overflows wraps, as it does only from a wider integer.
        if !is_short {
            product = self.copy_of(&product, DType::I64, &row_major(product.rank()))?;
        }
        self.define_converted(result, &product)
    }

    /// The left side of a GEMM as an `[M, K]` matrix, where `k_axis` becomes K and the others M.
    ///
    /// The rows stay in the order in which they lie, to save a copy. So this also returns the order
    /// of the axes, which the result must have too.
    pub fn gemm_input(
        &mut self,
        value: ValueId,
        k_axis: usize,
        k_len: usize,
    ) -> Result<(View, Vec<usize>)> {
        let input = self.contiguous_along(value, k_axis)?;
        self.expect_equal(&input.shape[k_axis], &k_len.into());
        let order = with_innermost(&self.order_of(&input), &[k_axis]);
        let rows = self.fit_or_copy(&input.permute(&order), input.dtype, View::as_rows)?;
        Ok((rows, order))
    }

    /// Emits the step of a chain whose head is a float `MatMul` with constant weights.
    pub fn lower_packed_gemm(&mut self, chain: &Chain) -> Result<()> {
        let graph = self.graph;
        let &[x, weights] = graph.operands(chain.head()) else {
            unreachable!("a MatMul has two operands");
        };
        let op = graph.op(chain.head());
        let matrix = weight_matrix(self.shape(weights), transposes_b(op));
        let (rows, order) = self.gemm_input(x, chain.column_axis, matrix.k_len)?;
        let mut inputs = vec![rows];
        let name = chain.name(graph, "MatMul");

        if let Some(weights) = self.blocked_weights(weights, transposes_b(op))? {
            let epilogue = self.epilogue(chain, &order, &mut inputs)?;
            let output = self.allocate_rows(chain.result, &order, chain.column_axis);
            let allows_int8 = matches!(op, Op::MatMul(matmul) if matmul.allows_int8);
            let kernel = BlockedLinear {
                rounds_input: allows_int8 && weights.suits_int8(),
                parts: vec![(weights, epilogue)],
            };
            self.emit(&name, kernel, inputs, output);
            return Ok(());
        }

        let weights = self.compiler.constants.weights(graph, weights, matrix)?;
        let epilogue = self.epilogue(chain, &order, &mut inputs)?;
        let input_count = inputs.len();
        let output = self.allocate_rows(chain.result, &order, chain.column_axis);
        let kernel = Linear {
            parts: vec![(weights, epilogue)],
        };
        self.emit(&name, kernel, inputs, output);
        self.allow_overwriting_residual(&epilogue, input_count);
        Ok(())
    }

    /// Emits a product of this `shape`, whose right side is computed or is not a single matrix. `a`
    /// is of the type to compute in, and has contiguous rows.
    fn multiply(&mut self, a: View, b: View, transpose_b: bool, shape: &[Dim]) -> Result<View> {
        let dtype = a.dtype;

        // Make the sides `[batch…, M, K]` and `[batch…, K, N]`. A vector is one row on the left
        // or one column on the right, and the result lacks that axis.
        let batch_rank = shape.len() - usize::from(a.rank() > 1) - usize::from(b.rank() > 1);
        let rank = batch_rank + 2;
        let row_axis = batch_rank;
        let column_axis = batch_rank + 1;
        let mut a = a.with_rank(0, rank);
        let mut b = b.with_rank(1, 2).with_rank(0, rank);
        if transpose_b {
            let mut swapped = row_major(rank);
            swapped.swap(row_axis, column_axis);
            b = b.permute(&swapped);
        }

        // The kernel can pack a right side that is contiguous along either of its two axes.
        let if_packable = |b: &View| {
            let is_packable = b.is_contiguous_along(column_axis) || b.is_contiguous_along(row_axis);
            is_packable.then(|| b.clone())
        };
        b = self.fit_or_copy(&b, dtype, if_packable)?;
        let batch = &shape[..batch_rank];
        self.expect_equal(&a.shape[column_axis], &b.shape[row_axis]);
        self.expect_broadcast(&a.shape[..batch_rank], batch);
        self.expect_broadcast(&b.shape[..batch_rank], batch);

        let mut output_shape = batch.to_vec();
        output_shape.extend([a.shape[row_axis].clone(), b.shape[column_axis].clone()]);
        let mut output = self.new_buffer(dtype, &output_shape, &row_major(rank));
        let result_view = output
            .reshape(shape)
            .expect("a dense buffer takes any shape");

        // If the whole batch shares one right side, it is one tall GEMM, which packs that once.
        let is_b_shared = b.shape[..batch_rank].iter().all(|size| size.is(1));
        if is_b_shared && let Some(rows) = a.as_rows() {
            a = rows;
            b = b.permute(&[row_axis, column_axis]);
            output = output.as_rows().expect("a dense buffer is a matrix");
        }
        let is_transposed = !b.is_contiguous_along(b.rank() - 1);
        let kernel = MatMul {
            isa: self.compiler.isa,
            is_transposed,
        };
        match dtype {
            DType::F32 => self.emit("MatMul", kernel, vec![a, b], output),
            DType::F64 => self.emit("MatMul", WideMatMul::<f64>::default(), vec![a, b], output),
            _ => self.emit("MatMul", WideMatMul::<i64>::default(), vec![a, b], output),
        }
        Ok(result_view)
    }
}
