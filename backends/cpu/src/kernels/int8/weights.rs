//! Packs 8-bit weights, and chooses how they will be multiplied.

use std::ops::Range;

use tindra_backend::Result;
use tindra_ir::{Constant, DType};

use super::budget::{Leftovers, is_heavy, loads, take_leftovers};
use super::outliers::MAX_STEPS;
use super::{Int8Kernel, Layout, PANEL, QUAD};
use crate::kernels::cuts::share;
use crate::kernels::gemm::{Packer, WeightMatrix};
use crate::memory::StoreBlock;
use crate::simd::{Isa, Vector, dispatch};

/// About how many steps are looked at to choose a kernel.
const SAMPLE: usize = 256;
/// An input of up to this many channels is taken for a picture.
const PICTURE_CHANNELS: usize = 4;
/// The bytes that a thread reads at once.
const PIECE: usize = 128 << 10;

/// One step of a panel: for each column, its four weights.
#[derive(Clone, Copy, PartialEq)]
#[repr(C, align(64))]
pub struct Quads(pub [[i8; QUAD]; PANEL]);

/// What packing found out about one panel.
#[derive(Default)]
pub struct PanelInfo {
    pub leftovers: Leftovers,
    pub column_sums: [i32; PANEL],
    /// Without the leftovers. Only kernels that narrow their inputs have them.
    pub main_sums: [i32; PANEL],
    pub zero_points: [i32; PANEL],
}

/// For each of `groups` matrices of `k_len` by `columns`, its panels. They are numbered through all
/// groups.
pub struct Int8Weights {
    block: StoreBlock,
    pub panels: Vec<PanelInfo>,
    pub groups: usize,
    pub k_len: usize,
    pub columns: usize,
    pub kernel: &'static Int8Kernel,
    pub has_zero_points: bool,
}

impl Int8Weights {
    /// Packs `i8` or `u8` weights, with one zero point or one for each column.
    pub fn pack(
        packer: &mut Packer<'_>,
        constant: &Constant,
        matrix: WeightMatrix,
        zero_points: &[i32],
    ) -> Result<Self> {
        let WeightMatrix {
            groups,
            k_len,
            columns,
            ..
        } = matrix;
        let flip = if constant.dtype() == DType::U8 {
            0x80
        } else {
            0
        };
        let count = groups * columns.div_ceil(PANEL);
        let mut weights = Self {
            block: packer
                .store
                .allocate(count * k_len.next_multiple_of(2 * QUAD) * PANEL)?,
            panels: Vec::new(),
            groups,
            k_len,
            columns,
            kernel: packer.isa.bytes[0],
            has_zero_points: zero_points.iter().any(|&zero| zero != i32::from(flip)),
        };
        if packer.store.only_counts() {
            return Ok(weights);
        }

        // Pack the weights plainly, choose a kernel for them, and rearrange them for it.
        match matrix.transposed_taps {
            Some(taps) => weights.fill_from_columns(packer, constant, taps, flip)?,
            None => weights.fill_from_rows(packer, constant, flip)?,
        }
        weights.kernel = weights.cheapest_kernel(packer.isa, matrix);
        let isa = packer.isa;
        let layout = weights.kernel.layout();
        let mut panels = weights.map_panels(packer, &|panel| arrange(isa, layout, panel))?;
        for (index, panel) in panels.iter_mut().enumerate() {
            let range = weights.columns_of(index);
            for (zero, column) in panel.zero_points.iter_mut().zip(range) {
                *zero = zero_points[column % zero_points.len()] - i32::from(flip);
            }
        }
        Ok(Self { panels, ..weights })
    }

    /// The kernel that is estimated to multiply these weights fastest.
    fn cheapest_kernel(&self, isa: Isa, matrix: WeightMatrix) -> &'static Int8Kernel {
        // Unlike a layer's outputs, a picture fills its whole range.
        let is_picture =
            self.k_len / matrix.transposed_taps.unwrap_or(1).max(1) <= PICTURE_CHANNELS;
        let cost = |kernel: &&Int8Kernel| match kernel.layout() {
            // Only words allow Winograd's algorithm, which saves more than any other kernel of the
            // same set could.
            _ if matrix.is_for_winograd && kernel.widens() => 0,
            _ if kernel.narrows() && (is_picture || self.steps() > MAX_STEPS) => usize::MAX,
            Layout::Budgeted {
                steps,
                heavy_cost,
                narrows,
            } => {
                let groups = self.all_steps().chunks_exact(steps);
                let sample = groups.clone().step_by(groups.len() / SAMPLE + 1);
                let heavy = sample
                    .clone()
                    .filter(|steps| is_heavy(steps, narrows))
                    .count();
                kernel.step_cost + heavy_cost * heavy / (steps * sample.len()).max(1)
            }
            _ => kernel.step_cost,
        };
        isa.bytes
            .iter()
            .copied()
            .min_by_key(cost)
            .expect("every set multiplies bytes")
    }

    fn all_steps(&self) -> &[Quads] {
        // SAFETY: the block is aligned, and nothing writes it while it is borrowed.
        unsafe { std::slice::from_raw_parts(self.panel(0), self.panels_in_all() * self.steps()) }
    }

    fn panels_in_all(&self) -> usize {
        self.groups * self.panel_count()
    }

    /// The panels in one group.
    pub fn panel_count(&self) -> usize {
        self.columns.div_ceil(PANEL)
    }

    /// The steps in a panel. They are an even number, with zeros beyond K.
    pub fn steps(&self) -> usize {
        self.k_len.next_multiple_of(2 * QUAD) / QUAD
    }

    pub fn panel(&self, panel: usize) -> *mut Quads {
        self.block
            .start::<Quads>()
            .wrapping_add(panel * self.steps())
    }

    /// A panel's columns of the result.
    pub fn columns_of(&self, panel: usize) -> Range<usize> {
        let base = panel / self.panel_count() * self.columns;
        let first = panel % self.panel_count() * PANEL;
        base + first..base + self.columns.min(first + PANEL)
    }

    /// How far from 0 a sum can be, whatever the inputs and their zero point, for plain weights
    /// without zero points.
    pub fn reach(&self) -> i64 {
        let mut heaviest = 0;
        for panel in self.all_steps().chunks_exact(self.steps().max(1)) {
            let mut totals = [[0i64; PANEL]; 2];
            // The loads of so many steps still fit 16 bits.
            for steps in panel.chunks(64) {
                for (totals, loads) in totals.iter_mut().zip(loads(steps)) {
                    for (sum, &load) in loads.iter().enumerate() {
                        totals[sum / 2] += i64::from(load);
                    }
                }
            }
            for &total in totals.as_flattened() {
                heaviest = heaviest.max(total);
            }
        }
        255 * heaviest
    }

    pub fn bytes(&self) -> usize {
        self.block.len()
    }

    /// Packs a constant that is stored row by row.
    fn fill_from_rows(&self, packer: &Packer<'_>, constant: &Constant, flip: u8) -> Result<()> {
        let columns = self.columns;
        let rows_per_piece = (PIECE / columns).max(1).next_multiple_of(QUAD);
        packer.try_each(self.k_len.div_ceil(rows_per_piece), |piece, _| {
            let first = piece * rows_per_piece;
            let height = rows_per_piece.min(self.k_len - first);
            let mut bytes = read_signed(constant, first * columns, height * columns, flip)?;
            bytes.resize(height.next_multiple_of(QUAD) * columns, 0);

            // Interleave each four rows.
            for panel in 0..self.panels_in_all() {
                for (step, four) in bytes.chunks_exact(QUAD * columns).enumerate() {
                    // SAFETY: the block is new and aligned, and each piece has its own steps of
                    // each panel.
                    let quads = unsafe { &mut *self.panel(panel).add(first / QUAD + step) };
                    let [a, b, c, d] =
                        [0, 1, 2, 3].map(|k| &four[k * columns..][self.columns_of(panel)]);
                    let by_column = a.iter().zip(b).zip(c).zip(d);
                    for (quad, (((&a, &b), &c), &d)) in quads.0.iter_mut().zip(by_column) {
                        *quad = [a as i8, b as i8, c as i8, d as i8];
                    }
                }
            }
            Ok(())
        })
    }

    /// Packs a constant that is stored column by column, with `taps` for each channel.
    fn fill_from_columns(
        &self,
        packer: &Packer<'_>,
        constant: &Constant,
        taps: usize,
        flip: u8,
    ) -> Result<()> {
        let k_len = self.k_len;
        let count = self.panels_in_all();
        let pieces = (count * k_len * PANEL).div_ceil(PIECE).min(count);
        packer.try_each(pieces, |piece, _| {
            let panels = share(count, pieces, piece);
            let first = self.columns_of(panels.start).start;
            let end = self.columns_of(panels.end - 1).end;
            let bytes = read_signed(constant, first * k_len, (end - first) * k_len, flip)?;
            let mut by_tap = vec![0; self.steps() * QUAD];
            for panel in panels {
                // SAFETY: the block is new and aligned, and each piece has its own panels of it.
                let steps =
                    unsafe { std::slice::from_raw_parts_mut(self.panel(panel), self.steps()) };
                for (position, column) in self.columns_of(panel).enumerate() {
                    let filter = &bytes[(column - first) * k_len..][..k_len];
                    order_by_tap(filter, taps, &mut by_tap);
                    for (quads, quad) in steps.iter_mut().zip(by_tap.as_chunks::<QUAD>().0) {
                        quads.0[position] = quad.map(|byte| byte as i8);
                    }
                }
            }
            Ok(())
        })
    }

    /// What `visit` makes of each panel, on all threads.
    fn map_panels(
        &self,
        packer: &Packer<'_>,
        visit: &(dyn Fn(&mut [Quads]) -> PanelInfo + Sync),
    ) -> Result<Vec<PanelInfo>> {
        let count = self.panels_in_all();
        let pieces = self.bytes().div_ceil(PIECE).min(count);
        let found: Vec<_> = (0..count).map(|_| std::sync::OnceLock::new()).collect();
        packer.try_each(pieces, |piece, _| {
            for panel in share(count, pieces, piece) {
                let visit_panel = || {
                    // SAFETY: the weights are still being packed, and each piece has its own
                    // panels.
                    let steps =
                        unsafe { std::slice::from_raw_parts_mut(self.panel(panel), self.steps()) };
                    visit(steps)
                };
                found[panel].get_or_init(visit_panel);
            }
            Ok(())
        })?;
        Ok(found
            .into_iter()
            .filter_map(std::sync::OnceLock::into_inner)
            .collect())
    }
}

/// Reads some of a constant's bytes, and makes them signed by an exclusive or with `flip`.
fn read_signed(constant: &Constant, start: usize, length: usize, flip: u8) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    constant.read(start, &mut bytes)?;
    for byte in &mut bytes {
        *byte ^= flip;
    }
    Ok(bytes)
}

/// Brings one filter from `[channel, tap]` to `[tap, channel]`.
fn order_by_tap(filter: &[u8], taps: usize, to: &mut [u8]) {
    if taps == 1 {
        to[..filter.len()].copy_from_slice(filter);
        return;
    }
    let channels = filter.len() / taps;
    for (tap, run) in to.chunks_exact_mut(channels).take(taps).enumerate() {
        for (byte, kernel) in run.iter_mut().zip(filter.chunks_exact(taps)) {
            *byte = kernel[tap];
        }
    }
}

/// Brings a plain panel into a kernel's layout.
fn arrange(isa: Isa, layout: Layout, panel: &mut [Quads]) -> PanelInfo {
    let mut info = PanelInfo::default();
    let steps = &*panel;
    let sums = &mut info.column_sums;
    // SAFETY: the set is available.
    unsafe { dispatch!(isa, sum_columns(steps, sums)) };
    match layout {
        Layout::Plain => {}
        Layout::Budgeted { steps, narrows, .. } => {
            info.leftovers = take_leftovers(panel, steps, narrows);
            if narrows {
                let steps = &*panel;
                let sums = &mut info.main_sums;
                // SAFETY: as above.
                unsafe { dispatch!(isa, sum_columns(steps, sums)) };
            }
        }
        Layout::Octets => {
            for pair in panel.as_chunks_mut().0 {
                zip_steps(pair);
            }
        }
    }
    info
}

#[inline(always)]
unsafe fn sum_columns<V: Vector>(steps: &[Quads], sums: &mut [i32; PANEL]) {
    // The weights are summed as unsigned bytes, which are each 128 more.
    let excess = (steps.len() as i32).wrapping_mul(128 * QUAD as i32);
    for column in (0..PANEL).step_by(V::LANES) {
        let mut total = V::splat_bits(excess.wrapping_neg());
        for quads in steps {
            total = total.add_i32(
                V::load(quads.0.as_ptr().add(column).cast())
                    .xor(V::splat_byte(0x80))
                    .sum_bytes(),
            );
        }
        total.store(sums.as_mut_ptr().add(column).cast());
    }
}

/// Interleaves two steps, for [`Layout::Octets`].
fn zip_steps(pair: &mut [Quads; 2]) {
    let [first, second] = *pair;
    let zipped: [[[i8; QUAD]; 2]; PANEL] =
        std::array::from_fn(|column| [first.0[column], second.0[column]]);
    *pair = bytemuck::cast::<_, [[[i8; QUAD]; PANEL]; 2]>(zipped).map(Quads);
}
