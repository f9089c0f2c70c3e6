//! Packs 8-bit weights, and chooses how they will be multiplied.

use std::ops::Range;

use tindra_backend::Result;
use tindra_ir::{Constant, DType};

use super::QUAD;
use crate::kernels::gemm::{Matrix, PANEL, Packer};
use crate::kernels::share;
use crate::memory::Block;

/// What the positive weights of a 16-bit sum may add up to, and likewise the negative: 255 times this still fits.
const BUDGET: i16 = 128;
/// The bytes that a thread reads at once.
const PIECE: usize = 128 << 10;

/// Four lines of a panel: for each column, its four weights.
#[derive(Clone, Copy, PartialEq)]
#[repr(C, align(64))]
pub struct Quads(pub [[i8; QUAD]; PANEL]);

const NO_QUADS: Quads = Quads([[0; QUAD]; PANEL]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// The bytes are multiplied as they are. AVX2 then adds four products in 16 bits, where they could saturate, so
    /// the weights are split into a main part that no input can overflow, and a short list of leftovers.
    Bytes,
    /// They are widened to 16 bits first. It is faster where many weights are large.
    Words,
}

/// What packing found out about one panel.
#[derive(Default)]
pub struct PanelFacts {
    /// What the main part lacks: the first line of each, and its weights.
    pub leftovers: Vec<(usize, Quads)>,
    pub column_sums: [i32; PANEL],
    pub zero_points: [i32; PANEL],
    /// The most that one column's positive weights add up to, or its negative ones.
    weight: i32,
    /// The pairs of steps that are beyond the budget.
    heavy_pairs: usize,
}

/// For each of `groups` matrices of `lines` by `columns`, its panels. They are numbered through all groups.
pub struct ByteWeights {
    block: Block,
    pub panels: Vec<PanelFacts>,
    pub groups: usize,
    pub lines: usize,
    pub columns: usize,
    pub method: Method,
    pub has_zero_points: bool,
}

impl ByteWeights {
    /// Packs `i8` or `u8` weights, with one zero point or one for each column. Only a matrix that `may_narrow` is
    /// multiplied as bytes.
    pub fn pack(packer: &mut Packer<'_>, constant: &Constant, matrix: Matrix, zero_points: &[i32]) -> Result<Self> {
        let Matrix { groups, lines, columns, .. } = matrix;
        let flip = if constant.dtype() == DType::U8 { 0x80 } else { 0 };
        let count = groups * columns.div_ceil(PANEL);
        let mut weights = Self {
            block: packer.store.allocate(count * lines.next_multiple_of(2 * QUAD) * PANEL)?,
            panels: Vec::new(),
            groups,
            lines,
            columns,
            method: Method::Words,
            has_zero_points: zero_points.iter().any(|&zero| zero != i32::from(flip)),
        };
        if packer.store.only_counts() {
            return Ok(weights);
        }
        weights.fill(packer, constant, matrix, flip)?;
        let mut panels = weights.map_panels(packer, survey)?;
        for (index, panel) in panels.iter_mut().enumerate() {
            let range = weights.columns_of(index);
            for (zero, column) in panel.zero_points.iter_mut().zip(range) {
                *zero = zero_points[column % zero_points.len()] - i32::from(flip);
            }
        }
        let heavy_pairs: usize = panels.iter().map(|panel| panel.heavy_pairs).sum();
        if packer.isa.has_byte_dot_product() {
            weights.method = Method::Bytes;
        } else if matrix.may_narrow && 4 * heavy_pairs < count * weights.steps() / 2 {
            weights.method = Method::Bytes;
            let leftovers = weights.map_panels(packer, take_leftovers)?;
            panels.iter_mut().zip(leftovers).for_each(|(panel, leftovers)| panel.leftovers = leftovers);
        }
        Ok(Self { panels, ..weights })
    }

    /// The panels in one group.
    pub fn panel_count(&self) -> usize {
        self.columns.div_ceil(PANEL)
    }

    /// The steps in a panel. They are an even number, with zeros beyond the lines.
    pub fn steps(&self) -> usize {
        self.lines.next_multiple_of(2 * QUAD) / QUAD
    }

    pub fn panel(&self, panel: usize) -> *mut Quads {
        self.block.start::<Quads>().wrapping_add(panel * self.steps())
    }

    /// A panel's columns of the result.
    pub fn columns_of(&self, panel: usize) -> Range<usize> {
        let (base, first) = (panel / self.panel_count() * self.columns, panel % self.panel_count() * PANEL);
        base + first..base + self.columns.min(first + PANEL)
    }

    /// How far from 0 a sum can be, whatever the inputs and their zero point, if the weights have no zero points.
    pub fn reach(&self) -> i64 {
        255 * i64::from(self.panels.iter().map(|panel| panel.weight).max().unwrap_or(0))
    }

    pub fn bytes(&self) -> usize {
        self.block.len()
    }

    fn fill(&self, packer: &Packer<'_>, constant: &Constant, matrix: Matrix, flip: u8) -> Result<()> {
        let (lines, columns, count) = (self.lines, self.columns, self.groups * self.panel_count());
        let read = |start: usize, length: usize| -> Result<Vec<u8>> {
            let mut bytes = vec![0; length];
            constant.read(start, &mut bytes)?;
            bytes.iter_mut().for_each(|byte| *byte ^= flip);
            Ok(bytes)
        };
        let Some(taps) = matrix.transposed_taps else {
            let each = (PIECE / columns).max(1).next_multiple_of(QUAD);
            return packer.try_each(lines.div_ceil(each), |piece, _| {
                let (first, height) = (piece * each, each.min(lines - piece * each));
                let mut bytes = read(first * columns, height * columns)?;
                bytes.resize(height.next_multiple_of(QUAD) * columns, 0);
                for panel in 0..count {
                    for (step, four) in bytes.chunks_exact(QUAD * columns).enumerate() {
                        // SAFETY: the block is new and aligned, and each piece has its own steps of each panel.
                        let quads = unsafe { &mut *self.panel(panel).add(first / QUAD + step) };
                        let [a, b, c, d] = [0, 1, 2, 3].map(|k| &four[k * columns..][self.columns_of(panel)]);
                        for (quad, (((&a, &b), &c), &d)) in quads.0.iter_mut().zip(a.iter().zip(b).zip(c).zip(d)) {
                            *quad = [a as i8, b as i8, c as i8, d as i8];
                        }
                    }
                }
                Ok(())
            });
        };
        let pieces = (count * lines * PANEL).div_ceil(PIECE).min(count);
        packer.try_each(pieces, |piece, _| {
            let panels = share(count, pieces, piece);
            let (first, end) = (self.columns_of(panels.start).start, self.columns_of(panels.end - 1).end);
            let (bytes, mut by_tap) = (read(first * lines, (end - first) * lines)?, vec![0; self.steps() * QUAD]);
            for panel in panels {
                // SAFETY: the block is new and aligned, and each piece has its own panels of it.
                let steps = unsafe { std::slice::from_raw_parts_mut(self.panel(panel), self.steps()) };
                for (place, column) in self.columns_of(panel).enumerate() {
                    order_by_tap(&bytes[(column - first) * lines..][..lines], taps, &mut by_tap);
                    for (quads, quad) in steps.iter_mut().zip(by_tap.as_chunks::<QUAD>().0) {
                        quads.0[place] = quad.map(|byte| byte as i8);
                    }
                }
            }
            Ok(())
        })
    }

    /// What `visit` makes of each panel, on all threads.
    fn map_panels<T: Send + Sync>(&self, packer: &Packer<'_>, visit: fn(&mut [Quads]) -> T) -> Result<Vec<T>> {
        let count = self.groups * self.panel_count();
        let pieces = self.bytes().div_ceil(PIECE).min(count);
        let found: Vec<_> = (0..count).map(|_| std::sync::OnceLock::new()).collect();
        packer.try_each(pieces, |piece, _| {
            for panel in share(count, pieces, piece) {
                // SAFETY: the weights are still being packed, and each piece has its own panels.
                found[panel]
                    .get_or_init(|| visit(unsafe { std::slice::from_raw_parts_mut(self.panel(panel), self.steps()) }));
            }
            Ok(())
        })?;
        Ok(found.into_iter().filter_map(std::sync::OnceLock::into_inner).collect())
    }
}

/// Brings one filter from `[channel, tap]` to `[tap, channel]`.
fn order_by_tap(filter: &[u8], taps: usize, to: &mut [u8]) {
    if taps == 1 {
        return to[..filter.len()].copy_from_slice(filter);
    }
    for (tap, run) in to.chunks_exact_mut(filter.len() / taps).take(taps).enumerate() {
        run.iter_mut().zip(filter.chunks_exact(taps)).for_each(|(byte, kernel)| *byte = kernel[tap]);
    }
}

/// The sums of the positive and of the negative weights that share 16 bits: two adjacent ones of two successive steps.
#[inline]
fn loads(pair: &[Quads; 2]) -> [[i16; 2 * PANEL]; 2] {
    let [first, second]: [[i16; 2 * PANEL]; 2] = bytemuck::cast(pair.map(|quads| quads.0));
    let (mut positive, mut negative) = ([0; 2 * PANEL], [0; 2 * PANEL]);
    for k in 0..2 * PANEL {
        let weights = [first[k] << 8 >> 8, first[k] >> 8, second[k] << 8 >> 8, second[k] >> 8];
        positive[k] = weights[0].max(0) + weights[1].max(0) + weights[2].max(0) + weights[3].max(0);
        negative[k] = positive[k] - (weights[0] + weights[1] + weights[2] + weights[3]);
    }
    [positive, negative]
}

fn is_heavy(loads: &[[i16; 2 * PANEL]; 2]) -> bool {
    loads.as_flattened().iter().fold(0, |most, &load| load.max(most)) > BUDGET
}

fn survey(steps: &mut [Quads]) -> PanelFacts {
    let (mut facts, mut totals) = (PanelFacts::default(), [[0i32; 2 * PANEL]; 2]);
    for pair in steps.as_chunks().0 {
        let loads = loads(pair);
        facts.heavy_pairs += usize::from(is_heavy(&loads));
        for (total, &load) in totals.as_flattened_mut().iter_mut().zip(loads.as_flattened()) {
            *total = total.wrapping_add(load.into());
        }
    }
    for column in 0..PANEL {
        let [positive, negative] = totals.map(|total| total[2 * column].wrapping_add(total[2 * column + 1]));
        facts.column_sums[column] = positive.wrapping_sub(negative);
        facts.weight = facts.weight.max(positive).max(negative);
    }
    // So long a column may have wrapped.
    if steps.len() >= 1 << 21 {
        facts.weight = i32::MAX;
    }
    facts
}

/// Takes as much out of these steps as one 16-bit sum across all of them allows.
fn take_within_budget<const N: usize>(steps: &mut [Quads; N]) -> [Quads; N] {
    let mut taken = [NO_QUADS; N];
    for (column, half) in (0..PANEL).flat_map(|column| [(column, 0), (column, 2)]) {
        let (mut positive, mut negative) = (BUDGET, -BUDGET);
        for (step, line) in (0..N).flat_map(|step| [(step, half), (step, half + 1)]) {
            let weight = &mut steps[step].0[column][line];
            let part = i16::from(*weight).min(positive).max(negative);
            (positive, negative) = (positive - part.max(0), negative - part.min(0));
            (taken[step].0[column][line], *weight) = (part as i8, *weight - part as i8);
        }
    }
    taken
}

fn take_leftovers(steps: &mut [Quads]) -> Vec<(usize, Quads)> {
    let mut leftovers = Vec::new();
    for (index, pair) in steps.as_chunks_mut().0.iter_mut().enumerate().filter(|(_, pair)| is_heavy(&loads(pair))) {
        let mut rest = *pair;
        *pair = take_within_budget(&mut rest);
        for (step, quads) in rest.into_iter().enumerate() {
            let mut rest = [quads];
            while rest != [NO_QUADS] {
                leftovers.push(((2 * index + step) * QUAD, take_within_budget(&mut rest)[0]));
            }
        }
    }
    leftovers
}
