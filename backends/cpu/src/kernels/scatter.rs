//! Writes updates where `i64` indices say. Updates of one element are applied in their order.
//!
//! Each kernel takes `(data, indices, updates, output)`. The data and the output are laid out alike
//! and without gaps. The data is copied first, unless the output lies over it.

use std::convert::identity;

use half::f16;
use tindra_backend::Result;
use tindra_ir::DType;
use tindra_ir::op::BinaryOp;

use super::copy::copy_bytes;
use super::indices::{IndexCheck, by_width};
use super::number::{Number, by_number};
use super::{Call, Kernel, Operands, Scratch};

/// The updates whose places are found before any of them is applied.
const BATCH: usize = 256;

/// The most elements of a slice that one thread updates.
const STRIP: usize = 1024;

/// Some runs of updates.
pub struct Runs<'a> {
    /// For each run, its offset in the target.
    places: &'a [usize],
    target: *mut u8,
    updates: *const u8,
    /// The elements from the start of one run of the updates to the next.
    update_stride: usize,
    /// The contiguous elements in each run.
    length: usize,
}

/// Applies updates. It requires that all of their runs are valid, and the target's writable.
pub type Combine = unsafe fn(&Runs<'_>);

/// The function that replaces elements of this type, or combines them by `op`. Only a [`Number`],
/// `i32` and `f16` can be combined.
pub fn combiner(op: Option<BinaryOp>, dtype: DType) -> Option<Combine> {
    fn replacing<T: Copy>() -> Combine {
        // SAFETY: the caller of a `Combine` vouches for the runs.
        |runs| unsafe { apply(runs, |_, new: T| new) }
    }
    fn combining<T: Combinable>(op: BinaryOp) -> Option<Combine> {
        // SAFETY: the caller of a `Combine` vouches for the runs.
        unsafe {
            Some(match op {
                BinaryOp::Add => |runs| apply(runs, T::by(Number::plus)),
                BinaryOp::Sub => |runs| apply(runs, T::by(Number::minus)),
                BinaryOp::Mul => |runs| apply(runs, T::by(Number::times)),
                BinaryOp::Min => |runs| apply(runs, T::by(Number::lesser)),
                BinaryOp::Max => |runs| apply(runs, T::by(Number::greater)),
                _ => return None,
            })
        }
    }
    match op {
        None => Some(by_width!(dtype.bits() / 8, replacing())),
        Some(op) if dtype == DType::I32 => combining::<i32>(op),
        Some(op) if dtype == DType::F16 => combining::<f16>(op),
        Some(op) => by_number!(dtype, combining(op)),
    }
}

/// An element that is combined with another by way of a [`Number`].
trait Combinable: Copy {
    type Wide: Number;

    fn by(op: impl Fn(Self::Wide, Self::Wide) -> Self::Wide) -> impl Fn(Self, Self) -> Self;
}

macro_rules! combinable {
    ($($element:ty as $wide:ty, $narrow:expr;)*) => {$(
        impl Combinable for $element {
            type Wide = $wide;

            fn by(op: impl Fn($wide, $wide) -> $wide) -> impl Fn(Self, Self) -> Self {
                move |a, b| $narrow(op(a.into(), b.into()))
            }
        }
    )*};
}

combinable! {
    f32 as f32, identity;
    f64 as f64, identity;
    i64 as i64, identity;
    i32 as i64, |wide| wide as i32;
    f16 as f32, f16::from_f32;
}

#[inline(always)]
unsafe fn apply<T: Copy>(runs: &Runs<'_>, combine: impl Fn(T, T) -> T) {
    let target = runs.target.cast::<T>();
    let updates = runs.updates.cast::<T>();
    if runs.length == 1 {
        for (run, &place) in runs.places.iter().enumerate() {
            *target.add(place) =
                combine(*target.add(place), *updates.add(run * runs.update_stride));
        }
        return;
    }
    for (run, &place) in runs.places.iter().enumerate() {
        let old = std::slice::from_raw_parts_mut(target.add(place), runs.length);
        let new = std::slice::from_raw_parts(updates.add(run * runs.update_stride), runs.length);
        for (old, &new) in old.iter_mut().zip(new) {
            *old = combine(*old, new);
        }
    }
}

unsafe fn copy_data(call: &Call<'_>) -> Result<()> {
    let output = call.operands.last();
    let length = output.count() * output.element_bytes;
    copy_bytes(call, call.operand(0).start(), output.start(), length)
}

/// All operands are `[others..., axis, columns]`, with any strides. The indices and the updates
/// have one shape.
pub struct ScatterElements(pub Combine);

impl Kernel for ScatterElements {
    /// # Safety
    /// The data, the updates and the output have the combiner's type. Along all axes but `axis`,
    /// the indices are no larger than the output. They may have any values.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        copy_data(call)?;
        let [indices, updates, output] = [1, 2, 3].map(|k| call.operand(k));
        let &[ref others @ .., count, columns] = indices.shape else {
            unreachable!("lowering gives two axes or more");
        };
        if indices.count() == 0 {
            return Ok(());
        }
        let axis = others.len();
        let size = output.shape[axis];
        let width = output.element_bytes;
        let [index_steps, update_steps, output_steps] =
            [indices, updates, output].map(|x| [x.strides[axis], x.strides[axis + 1]]);
        // With one index for a whole row, as in a graph network, rows are updated at once.
        let is_by_rows =
            columns == 1 || [index_steps[1], update_steps[1], output_steps[1]] == [0, 1, 1];

        // Updates that differ in another axis than `axis` never meet. So an item of work is a strip
        // of columns, which goes down the axis in order.
        let strip = if is_by_rows { STRIP } else { BATCH };
        let strips = columns.div_ceil(strip);
        let items = others.iter().product::<usize>() * strips;
        let cost = columns.min(strip) * if is_by_rows { 1 } else { 3 } + 3;
        let check = IndexCheck::default();
        call.in_phases(items, count, cost, |item, steps| {
            let first_column = item % strips * strip;
            let own_columns = strip.min(columns - first_column);
            let [index_start, update_start, output_start] = [indices, updates, output].map(|x| {
                x.offset_within(others, item / strips) + first_column * x.strides[axis + 1]
            });

            // A batch goes down the axis if rows are updated at once, and otherwise along a row.
            let along = usize::from(!is_by_rows);
            let mut places = [0; BATCH];
            for step in steps.clone().step_by(if is_by_rows { BATCH } else { 1 }) {
                let runs = if is_by_rows {
                    BATCH.min(steps.end - step)
                } else {
                    own_columns
                };
                let index = indices
                    .start::<i64>()
                    .add(index_start + step * index_steps[0]);
                for run in 0..runs {
                    let index = *index.add(run * index_steps[along]);
                    let Some(position) = check.position(index, size) else {
                        return;
                    };
                    places[run] = position * output_steps[0] + along * run * output_steps[1];
                }
                let first_update = update_start + step * update_steps[0];
                (self.0)(&Runs {
                    places: &places[..runs],
                    target: output.start::<u8>().add(output_start * width),
                    updates: updates.start::<u8>().add(first_update * width),
                    update_stride: update_steps[along],
                    length: if is_by_rows { own_columns } else { 1 },
                });
            }
        })?;
        check.outcome()
    }
}

/// The data and the output are `[sizes..., inner]`, the indices `[count, sizes.len()]` and the
/// updates `[count, inner]`. The indices are contiguous, and so are the others' last axes.
pub struct ScatterNd(pub Combine);

impl ScatterNd {
    /// The most updates whose places are kept at once.
    const WAVE: usize = 64 << 10;
}

impl Kernel for ScatterNd {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        Scratch {
            shared: operands.get(1).shape[0].min(Self::WAVE) * size_of::<usize>(),
            per_lane: 0,
        }
    }

    /// # Safety
    /// The data, the updates and the output have the combiner's type, and agree in `inner`. The
    /// indices may have any values.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        copy_data(call)?;
        let [indices, updates, output] = [1, 2, 3].map(|k| call.operand(k));
        let [count, inner] = updates.sizes();
        let sizes = &output.shape[..output.shape.len() - 1];
        let width = output.element_bytes;
        let places = call.shared_scratch::<usize>();
        let check = IndexCheck::default();
        for first in (0..count).step_by(Self::WAVE) {
            // Find where each update goes. That takes longer than to apply it, if it is short.
            let wave = Self::WAVE.min(count - first);
            call.for_ranges(wave, 1 + 2 * sizes.len(), |runs, _| {
                for run in runs {
                    let index = indices.start::<i64>().add((first + run) * sizes.len());
                    let mut place = 0;
                    for (axis, &size) in sizes.iter().enumerate() {
                        let Some(position) = check.position(*index.add(axis), size) else {
                            return;
                        };
                        place += position * output.strides[axis];
                    }
                    *places.add(run) = place;
                }
            })?;
            check.outcome()?;

            // Two updates may go to one place, so threads share only the strips of long slices.
            let cost = inner.min(STRIP) + 3;
            call.in_phases(inner.div_ceil(STRIP), wave, cost, |strip, runs| {
                let column = strip * STRIP;
                let first_update = (first + runs.start) * updates.strides[0] + column;
                (self.0)(&Runs {
                    places: std::slice::from_raw_parts(places.add(runs.start), runs.len()),
                    target: output.start::<u8>().add(column * width),
                    updates: updates.start::<u8>().add(first_update * width),
                    update_stride: updates.strides[0],
                    length: STRIP.min(inner - column),
                });
            })?;
        }
        Ok(())
    }
}
