//! The interface between the drivers, which cut a GEMM into blocks, and the tiles of an
//! instruction set.

use super::Format;
use super::tile::TileRun;
use crate::kernels::Rows;
use crate::kernels::conv::winograd_tiles::WinogradKernel;

/// An instruction set's GEMM kernels for floats.
pub struct FloatKernels {
    pub f32: &'static FloatKernel,
    pub bf16: &'static FloatKernel,
    pub f16: &'static FloatKernel,
    /// The tiles of `f32` for a left side whose rows are not contiguous.
    pub strided: Tiles<TileRun>,
    /// Faster forms of some tiles of `f32` and of `strided`. See [`lean`](super::lean).
    pub lean: Tiles<TileRun>,
    pub lean_strided: Tiles<TileRun>,
    pub winograd: &'static WinogradKernel,
    /// The multiply-adds in a piece of about 100 µs.
    pub piece_macs: usize,
    /// The longest slab of K: the most rows of a panel that are used at once.
    pub max_k: usize,
}

/// Multiplies by weights in one format, on one instruction set.
///
/// A panel has one row for each step of K, with a weight for each of its columns. A format stores
/// `block_k` rows together, so one that shares a scale along K needs nothing else from the drivers.
pub struct FloatKernel {
    /// The columns of the widest panel.
    pub columns: usize,
    /// Every panel is padded to a multiple of this.
    pub column_step: usize,
    /// The steps of K that are stored together.
    pub block_k: usize,
    /// The bytes that one column takes in those steps.
    pub block_bytes: usize,
    pub tiles: Tiles<TileRun>,
    /// How a GEMM of many rows avoids decoding each weight again in each tile.
    pub widening: Option<Widening>,
    /// Stores rows of one panel, and says whether that lost nothing. It requires what
    /// [`format::pack`](super::format::pack) does.
    pub pack: unsafe fn(&Packing) -> bool,
    /// Reads back the weight at `(k, column)` of a panel that is this wide. It requires what
    /// [`format::weight`](super::format::weight) does.
    pub weight: unsafe fn(*const u8, usize, (usize, usize)) -> f32,
}

/// The first tile of a panel leaves it in [`TileRun::widened`] as `f32`, for the others.
pub struct Widening {
    pub first_tile: Tiles<TileRun>,
    /// With fewer rows than this, it does not pay.
    pub fewest_rows: usize,
}

/// Rows to pack into one panel.
pub struct Packing {
    pub from: Rows,
    pub k_len: usize,
    /// The columns of `from`. The rest of the panel's `width` becomes zeros.
    pub columns: usize,
    pub width: usize,
    pub to: *mut u8,
    /// Whether subnormal numbers, which slow some processors down a hundredfold, become zeros.
    pub flushes: bool,
}

/// A function that sums a tile of this size in registers. It can be given fewer rows, and wastes
/// the others.
pub struct Tile<Job> {
    pub rows: usize,
    pub columns: usize,
    /// Requires the instructions of the set that lists it, and a job that is as its type states.
    pub run: unsafe fn(&mut Job),
}

impl<Job> Tile<Job> {
    pub const fn new(rows: usize, columns: usize, run: unsafe fn(&mut Job)) -> Self {
        Self { rows, columns, run }
    }
}

/// A kernel's tiles, from the shortest to the tallest. Every width comes in the greatest height.
pub struct Tiles<Job: 'static>(pub &'static [Tile<Job>]);

impl<Job> Tiles<Job> {
    /// The greatest height.
    #[inline]
    pub fn rows(&self) -> usize {
        self.0[self.0.len() - 1].rows
    }

    /// The greatest width.
    #[inline]
    pub fn columns(&self) -> usize {
        self.0
            .iter()
            .fold(0, |widest, tile| tile.columns.max(widest))
    }

    /// The tile of just this size.
    #[inline]
    pub fn exactly(&self, rows: usize, columns: usize) -> Option<&Tile<Job>> {
        self.0
            .iter()
            .find(|tile| tile.columns == columns && tile.rows == rows)
    }

    /// The shortest tile of this width that has these rows.
    #[inline]
    pub fn covering(&self, rows: usize, columns: usize) -> &Tile<Job> {
        self.0
            .iter()
            .find(|tile| tile.columns == columns && tile.rows >= rows)
            .expect("every width comes in the greatest height")
    }
}

/// The heights of the tiles that cover `rows`, with how many there are of each. They differ by at
/// most one row, since a short tile is slow: 16 rows are 6 + 5 + 5.
#[inline]
pub fn heights(rows: usize, tallest: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
    let tiles = rows.div_ceil(tallest).max(1);
    let height = rows / tiles;
    let taller = rows % tiles;
    [(height + 1, taller), (height, tiles - taller)]
        .into_iter()
        .filter(|&(height, count)| height * count > 0)
}

impl FloatKernels {
    pub fn of(&self, format: Format) -> &'static FloatKernel {
        match format {
            Format::Bf16 => self.bf16,
            Format::F16 => self.f16,
        }
    }
}

impl FloatKernel {
    /// The bytes that `k_len` rows take, in a panel of this width.
    #[inline(always)]
    pub fn bytes(&self, k_len: usize, width: usize) -> usize {
        // Dividing is slow, and this is asked for each panel.
        let blocks = if self.block_k == 1 {
            k_len
        } else {
            k_len.div_ceil(self.block_k)
        };
        blocks * self.block_bytes * width
    }

    /// The width that cuts `columns` into the fewest panels most evenly. For 80 it is 48, since 48
    /// + 32 is faster than 64 + 16.
    pub fn panel_width(&self, columns: usize) -> usize {
        let panels = columns.div_ceil(self.columns).max(1);
        columns
            .div_ceil(panels)
            .max(1)
            .next_multiple_of(self.column_step)
    }
}
