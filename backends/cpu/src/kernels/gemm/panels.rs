//! Where a packed matrix lies, and packing one from either orientation.

use std::ops::Range;

use super::{FloatKernel, Packing};
use crate::kernels::Rows;
use crate::kernels::transpose::transpose;
use crate::simd::Isa;

/// A matrix of `k_len` by `columns`, packed by `kernel`. All panels but the last have `width`
/// columns.
#[derive(Clone, Copy)]
pub struct Panels {
    pub kernel: &'static FloatKernel,
    pub start: *mut u8,
    pub k_len: usize,
    pub columns: usize,
    pub width: usize,
}

impl Panels {
    /// Panels of `f32`, as wide as suits the columns.
    pub fn of_floats(isa: Isa, start: *mut f32, k_len: usize, columns: usize) -> Self {
        let kernel = isa.floats.f32;
        Self {
            kernel,
            start: start.cast(),
            k_len,
            columns,
            width: kernel.panel_width(columns),
        }
    }

    pub fn count(&self) -> usize {
        self.columns.div_ceil(self.width)
    }

    pub fn bytes(&self) -> usize {
        self.kernel.bytes(
            self.k_len,
            self.columns.next_multiple_of(self.kernel.column_step),
        )
    }

    #[inline(always)]
    pub fn columns_of(&self, panel: usize) -> Range<usize> {
        panel * self.width..self.columns.min((panel + 1) * self.width)
    }

    /// A panel's columns with its padding.
    #[inline(always)]
    pub fn width_of(&self, panel: usize) -> usize {
        let remaining = self.columns.saturating_sub(panel * self.width);
        // The step is a power of two.
        let step = self.kernel.column_step;
        self.width.min((remaining + step - 1) & !(step - 1))
    }

    /// Where row `k` of a panel starts.
    #[inline(always)]
    pub fn at(&self, panel: usize, k: usize) -> *mut u8 {
        let earlier_panels = panel * self.kernel.bytes(self.k_len, self.width);
        self.start
            .wrapping_add(earlier_panels + self.kernel.bytes(k, self.width_of(panel)))
    }

    /// Packs the rows `k_range` of a panel from `from`, which starts at the first of them and at
    /// the panel's first column. Says whether that lost nothing.
    ///
    /// # Safety
    /// The panel and the rows must exist, and be writable. `from` must be readable for
    /// `k_range.len()` rows of the panel's columns.
    pub unsafe fn pack(
        &self,
        panel: usize,
        k_range: Range<usize>,
        from: Rows,
        flushes: bool,
    ) -> bool {
        (self.kernel.pack)(&Packing {
            from,
            k_len: k_range.len(),
            columns: self.columns_of(panel).len(),
            width: self.width_of(panel),
            to: self.at(panel, k_range.start),
            flushes,
        })
    }

    /// Packs the rows `k_range` of a panel of `f32`, from a matrix that has a row for each of its
    /// columns and starts at the first of them.
    ///
    /// # Safety
    /// The panel must exist, be writable, and be of `f32`. `from` must be readable for a row of
    /// `k_range.len()` floats for each of the panel's columns.
    pub unsafe fn pack_transposed(
        &self,
        isa: Isa,
        panel: usize,
        k_range: Range<usize>,
        from: Rows,
    ) {
        let to = Rows {
            start: self.at(panel, k_range.start).cast::<f32>(),
            stride: self.width_of(panel),
        };
        let columns = self.columns_of(panel).len();
        // The padding must be zeros.
        if columns < to.stride {
            to.start.write_bytes(0, k_range.len() * to.stride);
        }
        transpose(isa, from, to, k_range.len(), columns);
    }
}
