//! Weights that are not constants, and so are packed by a step of each request.

use tindra_backend::Result;
use tindra_ir::DType;

use super::segment::Lowering;
use super::view::View;
use crate::kernels::computed::{ArrangeDepthwise, HoldsWeights, PackWeights, WithComputedWeights};
use crate::kernels::gemm::{WeightMatrix, Weights};

impl Lowering<'_, '_> {
    /// Emits a step that packs `filters`, which has a row for each column of the matrix in its
    /// elements' order. Appends the packed floats to `blocks`, and returns their layout.
    pub fn pack_computed(
        &mut self,
        filters: &View,
        matrix: WeightMatrix,
        blocks: &mut Vec<View>,
    ) -> Result<Weights> {
        let taps = matrix.transposed_taps.expect("filters are the columns");
        let layout = Weights::layout(self.compiler.isa, matrix);
        let filters = self.float_matrix(filters, matrix.groups * matrix.columns, matrix.k_len)?;
        let packed = self.new_buffer(
            DType::F32,
            &[(layout.bytes() / size_of::<f32>()).into()],
            &[0],
        );
        let kernel = PackWeights {
            layout: layout.clone(),
            taps,
        };
        self.emit("PackWeights", kernel, vec![filters], packed.clone());
        blocks.push(packed);
        Ok(layout)
    }

    /// Emits a step that arranges a depthwise convolution's `weights`, and returns its result.
    pub fn arrange_computed(
        &mut self,
        weights: &View,
        channels: usize,
        taps: usize,
    ) -> Result<View> {
        let weights = self.float_matrix(weights, channels, taps)?;
        let length = ArrangeDepthwise::length(self.compiler.isa, channels, taps);
        let arranged = self.new_buffer(DType::F32, &[length.into()], &[0]);
        self.emit(
            "PackWeights",
            ArrangeDepthwise,
            vec![weights],
            arranged.clone(),
        );
        Ok(arranged)
    }

    fn float_matrix(&mut self, view: &View, rows: usize, columns: usize) -> Result<View> {
        self.fit_or_copy(view, DType::F32, |view| {
            view.is_row_major()
                .then(|| view.reshape(&[rows.into(), columns.into()]))?
        })
    }

    /// Emits a kernel whose weights lie in `blocks`, or in the kernel itself if there are none.
    pub fn emit_weighted(
        &mut self,
        operator: &str,
        kernel: impl HoldsWeights,
        mut blocks: Vec<View>,
        inputs: Vec<View>,
        outputs: Vec<View>,
    ) {
        if blocks.is_empty() {
            return self.emit_with_outputs(operator, kernel, inputs, outputs);
        }
        let kernel = WithComputedWeights {
            kernel,
            blocks: blocks.len(),
        };
        blocks.extend(inputs);
        self.emit_with_outputs(operator, kernel, blocks, outputs);
    }
}
