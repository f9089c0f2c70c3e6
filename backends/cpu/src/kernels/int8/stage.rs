//! Stages a block of rows: brings them into the form that the kernel takes, in a thread's scratch.

use std::ops::Range;

use super::job::{Int8Job, Int8Workspace};
use super::outliers::{Narrowed, Outlier, base_for, narrow};
use super::rows::{Windows, gather, split, total};
use super::{Method, QUAD};
use crate::kernels::Rows;
use crate::simd::{dispatch, dispatch_native};

impl Int8Job<'_> {
    /// The rows follow the workspace.
    pub fn staged_rows(&self, workspace: *mut Int8Workspace) -> Rows<u8> {
        Rows {
            start: workspace.wrapping_add(1).cast(),
            stride: self.blocking.row_bytes,
        }
    }

    /// The two halves of the rows, for a kernel that narrows them.
    pub fn narrowed(&self, workspace: *mut Int8Workspace) -> Narrowed {
        let narrow = self.staged_rows(workspace);
        Narrowed {
            whole: narrow.from(0, self.blocking.second_half),
            narrow,
            base: base_for(self.quant_params.zero_point),
        }
    }

    /// The outliers follow the rows.
    pub fn outliers(&self, workspace: *mut Int8Workspace) -> *mut Outlier {
        self.staged_rows(workspace)
            .at(self.blocking.tallest, 0)
            .cast()
    }

    /// Makes some rows ready for the kernel, and lists them in the workspace's table.
    ///
    /// # Safety
    /// As for [`Self::run`]. `pixels` must be at most `blocking.tallest` pixels of the output, and
    /// `group` must exist.
    pub unsafe fn stage(&self, pixels: Range<usize>, group: usize, workspace: *mut Int8Workspace) {
        let Int8Job {
            isa,
            geometry,
            image_end,
            quant_params,
            weights,
            ..
        } = *self;
        let depth = geometry.channels / weights.groups;
        let count = pixels.len();
        let table = (&raw mut (*workspace).table).cast::<*const u8>();
        let kernel_flip = if let Method::Bytes { flip, .. } = weights.kernel.method {
            flip
        } else {
            0
        };

        // Pixels that already are what the kernel takes are read where they lie.
        let is_plain = self.blocking.second_half == 0
            && quant_params.flip == kernel_flip
            && !weights.has_zero_points;
        if is_plain && geometry.taps() == 1 && depth.is_multiple_of(2 * QUAD) {
            geometry.list_taps(pixels, 0..1, table);
            for row in 0..count {
                *table.add(row) = (*table.add(row)).add(group * depth);
            }
            return;
        }

        // Otherwise gather the taps of each window into a row.
        let staged = self.staged_rows(workspace);
        let second_half = self.blocking.second_half;
        let bytes = staged.from(0, second_half);
        let size = (count, weights.k_len);
        let windows = &Windows {
            geometry,
            image_end,
            pixels,
            channels: group * depth..(group + 1) * depth,
        };
        if depth > 0 {
            dispatch!(
                isa,
                gather(
                    windows,
                    quant_params.flip ^ kernel_flip,
                    quant_params.zero_point ^ kernel_flip,
                    bytes,
                    table
                )
            );
        }
        for row in 0..count {
            *table.add(row) = staged.at(row, 0);
        }

        // Sum each row if the weights' zero points need that, and widen or narrow the rows.
        if weights.has_zero_points {
            dispatch!(
                isa,
                total(
                    bytes,
                    size,
                    kernel_flip,
                    quant_params.zero_point,
                    (&raw mut (*workspace).totals).cast()
                )
            );
        }
        if weights.kernel.widens() {
            let terms = (&raw mut (*workspace).row_terms).cast::<i32>();
            dispatch_native!(
                isa,
                split(staged, size, second_half, quant_params.zero_point, terms)
            );
        } else if weights.kernel.narrows() {
            let block = &self.narrowed(workspace);
            let outliers = self.outliers(workspace);
            (*workspace).outlier_count =
                dispatch_native!(isa, narrow(block, count, weights.k_len, outliers));
        }
    }
}
