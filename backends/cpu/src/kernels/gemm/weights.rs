//! Float weights that have been packed into panels.

use super::{FloatKernel, Panels};
use crate::memory::StoreBlock;
use crate::simd::Isa;

/// Packed weights: for each of `groups` matrices of `k_len` by `columns`, its panels.
#[derive(Clone)]
pub struct Weights {
    pub block: StoreBlock,
    pub isa: Isa,
    pub kernel: &'static FloatKernel,
    /// Of each panel but a group's last.
    pub width: usize,
    pub groups: usize,
    pub k_len: usize,
    pub columns: usize,
}

impl Weights {
    /// How a matrix is packed as `f32`. The block has no memory yet.
    pub fn layout(isa: Isa, matrix: WeightMatrix) -> Self {
        Self::layout_for(isa, isa.floats.f32, matrix)
    }

    pub(super) fn layout_for(isa: Isa, kernel: &'static FloatKernel, matrix: WeightMatrix) -> Self {
        let WeightMatrix {
            groups,
            k_len,
            columns,
            ..
        } = matrix;
        let width = if matrix.is_for_winograd {
            isa.floats.winograd.columns
        } else {
            kernel.panel_width(columns)
        };
        let padded = columns.next_multiple_of(kernel.column_step);
        Self {
            block: StoreBlock::placeholder(groups * kernel.bytes(k_len, padded)),
            isa,
            kernel,
            width,
            groups,
            k_len,
            columns,
        }
    }

    /// The panels in one group.
    pub fn panel_count(&self) -> usize {
        self.columns.div_ceil(self.width)
    }

    /// The columns that tiles compute, over all groups.
    pub fn padded_columns(&self) -> usize {
        self.groups * self.columns.next_multiple_of(self.kernel.column_step)
    }

    pub fn bytes(&self) -> usize {
        self.block.len()
    }

    /// One group's panels.
    pub fn group(&self, group: usize) -> Panels {
        let Self {
            kernel,
            k_len,
            columns,
            width,
            ..
        } = *self;
        let first = Panels {
            kernel,
            start: self.block.start(),
            k_len,
            columns,
            width,
        };
        if group == 0 {
            first
        } else {
            Panels {
                start: first.start.wrapping_add(group * first.bytes()),
                ..first
            }
        }
    }

    /// Reads one weight back.
    ///
    /// # Safety
    /// The group, the row and the column must exist.
    pub unsafe fn weight(&self, group: usize, k: usize, column: usize) -> f32 {
        let panels = self.group(group);
        let panel = column / self.width;
        (self.kernel.weight)(
            panels.at(panel, 0),
            panels.width_of(panel),
            (k, column % self.width),
        )
    }

    /// Writes one column of the first group to `to`.
    ///
    /// # Safety
    /// `column` must be less than `self.columns`, and `to` writable for `k_len` floats.
    pub unsafe fn unpack_column(&self, column: usize, to: *mut f32) {
        let panels = self.group(0);
        let panel = column / self.width;
        let start = panels.at(panel, 0);
        let width = panels.width_of(panel);
        let place = column % self.width;
        for k in 0..self.k_len {
            *to.add(k) = (self.kernel.weight)(start, width, (k, place));
        }
    }
}

/// How a constant is to be read as `groups` matrices of `k_len` by `columns`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct WeightMatrix {
    pub groups: usize,
    pub k_len: usize,
    pub columns: usize,
    /// `None` if it is stored row by row. Otherwise it is stored column by column, and this is the
    /// number of taps that each channel has in a column.
    pub transposed_taps: Option<usize>,
    /// Whether Winograd's algorithm may read it, which understands only the plainest layout.
    pub is_for_winograd: bool,
}
